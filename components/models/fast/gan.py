"""The losses and the weight average (EMA) of the fast recipes. docs/models.md gives the reason for each."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...age_groups import ADULT_AGE, AgeRange, merge_adjacent_ranges
from ...settings import FastGanSettings
from ..base import Batch, Gan, LossOutput, Phase
from ..losses import compute_l1_loss
from .discriminator import MultiScaleDiscriminator
from .encoder import PRETRAINED
from .generator import FLOW, EditGenerator, apply_edit_map

MAX_KNOT_AGE = 85
INTERVAL_COUNT = 4
EMA_FRACTION = 0.05  # The EMA's time constant, as a fraction of the steps so far.
WARMUP_STEPS = 30
SMALL_GAP_YEARS = 12
MIN_GAP_WEIGHT = 0.2
MAX_OVERSHOOT_YEARS = 9
FACE_SEMI_AXES = (0.76, 1.0)  # Width and height, as fractions of half the image's size.
LIKENESS_SIZE = 24  # Pixels. Wrinkles are invisible at this size, and identity is not.


class FastGan(Gan):
    """Each face of a pair is aged to the other's age, and the other is its real example."""

    settings: FastGanSettings
    generator: EditGenerator

    def __init__(
        self, settings: FastGanSettings, image_size: int, groups: Sequence[AgeRange], faces_per_epoch: int = 1
    ) -> None:
        super().__init__(settings, image_size, groups, faces_per_epoch)
        # This copy is trained, and the generator's is its EMA.
        self.edit_predictor = copy.deepcopy(self.generator.edit_predictor)
        self.generator.requires_grad_(False)
        self.discriminators = MultiScaleDiscriminator(
            settings.discriminator_width, len(self.edit_predictor.knots)
        )

    @staticmethod
    def build_generator(
        settings: FastGanSettings, image_size: int, groups: Sequence[AgeRange]
    ) -> EditGenerator:
        youngest_group, oldest_group = groups[0], groups[-1]
        if len(groups) == len(merge_adjacent_ranges(groups)) == 2:  # Two domains with a gap between them.
            return EditGenerator(settings, image_size, (youngest_group[1], oldest_group[0]))
        first_knot = max(youngest_group[0], ADULT_AGE) if youngest_group[1] > ADULT_AGE else youngest_group[0]
        knots = torch.linspace(first_knot, min(oldest_group[1], MAX_KNOT_AGE), INTERVAL_COUNT + 1)
        return EditGenerator(settings, image_size, knots.tolist())

    def initialize_from_data(self, images: Tensor, load_backbone: Callable[[str], nn.Module]) -> None:
        if self.settings.pretrained:
            self.generator.encoder.load_resnet_weights(load_backbone(PRETRAINED))
        self.generator.encoder.fit_whitening(images)

    def initialize_from_generator(self, generator: nn.Module) -> None:
        super().initialize_from_generator(generator)
        self.edit_predictor.load_state_dict(self.generator.edit_predictor.state_dict())

    def create_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        age_parameters = dict.fromkeys(self.edit_predictor.age_regressor.parameters())
        edit_parameters = [
            weight for weight in self.edit_predictor.parameters() if weight not in age_parameters
        ]
        return {
            "age": torch.optim.Adam(list(age_parameters), fused=True),
            "generator": torch.optim.Adam(edit_parameters, betas=(0.5, 0.99), fused=True),
            "discriminators": torch.optim.Adam(
                self.discriminators.parameters(), betas=(0.5, 0.99), fused=True
            ),
        }

    def compute_learning_rate(self, step: Tensor) -> Tensor:
        return self.settings.learning_rate * ((step + 1) / WARMUP_STEPS).clamp(max=1)

    def get_phases(self) -> Sequence[Phase]:
        return (
            Phase("age", self.compute_source_age_loss),
            Phase("generator", self.compute_generator_loss),
            Phase("discriminators", self.compute_discriminator_loss),
        )

    def compute_source_age_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return the source age regressor's loss, and carry the real images' feature pyramid."""
        reals, ages, _ = _concatenate_pairs(batch)
        pyramid = self.generator.encoder(reals)
        loss = self.edit_predictor.age_regressor.compute_loss(pyramid[-1], ages)
        return LossOutput(loss, {"source_age_loss": loss}, pyramid)

    def compute_generator_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return the generator's loss, and carry the real and fake images and features, concatenated."""
        settings = self.settings
        reals, ages, target_ages = _concatenate_pairs(batch)
        edit_map, masks = self.edit_predictor(reals, carry, ages, target_ages)
        fakes = apply_edit_map(reals, edit_map)
        clamped_fakes = fakes.clamp(-1, 1).contiguous(memory_format=torch.channels_last)
        fake_pyramid = self.generator.encoder(clamped_fakes)
        logits = self.discriminators(clamped_fakes, fake_pyramid)
        age_loss = self._compute_age_margin_loss(logits[0] + logits[1], ages, target_ages)
        adversarial_global, adversarial_local = self._compute_logistic_losses(
            logits, target_ages, is_real=True
        )
        terms = {
            "adversarial_global": adversarial_global,
            "adversarial_local": adversarial_local,
            "age": age_loss,
            "identity": edit_map.square().mean() + compute_l1_loss(fakes, reals),
            "likeness": functional.adaptive_avg_pool2d(fakes - reals, LIKENESS_SIZE).square().mean(),
            "tone": _compute_tone_loss(fakes - reals),
            "surroundings": _compute_surroundings_loss(edit_map[:, FLOW.stop :]),
            "attention": (1 - masks).mean(),
            "smoothness": _compute_flow_smoothness_loss(edit_map[:, FLOW]),
        }
        if settings.cycle_weight:
            inverse_map, _ = self.edit_predictor(clamped_fakes, fake_pyramid, target_ages, ages)
            terms["cycle"] = compute_l1_loss(apply_edit_map(clamped_fakes, inverse_map), reals)
        loss = (
            settings.adversarial_weight * (adversarial_global + settings.local_weight * adversarial_local)
            + settings.age_weight * terms["age"]
            + settings.identity_weight * terms["identity"]
            + settings.likeness_weight * terms["likeness"]
            + settings.cycle_weight * terms.get("cycle", 0)
            + settings.tone_weight * terms["tone"]
            + settings.surroundings_weight * terms["surroundings"]
            + settings.attention_weight * terms["attention"]
            + settings.smoothness_weight * terms["smoothness"]
        )
        pairs = zip((reals, *carry), (clamped_fakes, *fake_pyramid), strict=True)
        discriminator_inputs = [torch.cat([real, fake.detach()]) for real, fake in pairs]
        return LossOutput(loss, terms | {"mask_mean": masks.mean()}, discriminator_inputs)

    def compute_discriminator_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return the loss on real images, fake images, and real images with a wrong age."""
        _, ages, target_ages = _concatenate_pairs(batch)
        halves = [logits.chunk(2) for logits in self.discriminators(carry[0], carry[1:])]
        real_logits = [real for real, _ in halves]
        fake_logits = [fake for _, fake in halves]
        real = self._compute_logistic_losses(real_logits, ages, is_real=True)
        fake = self._compute_logistic_losses(fake_logits, target_ages, is_real=False)
        mislabeled = self._compute_logistic_losses(real_logits, target_ages, is_real=False)
        terms = {
            name: real[index] + 0.5 * fake[index] + 0.5 * mislabeled[index]
            for index, name in enumerate(("discriminator_global", "discriminator_local"))
        }
        return LossOutput(terms["discriminator_global"] + terms["discriminator_local"], terms)

    @torch.no_grad()
    def finish_step(self, step: Tensor) -> None:
        """Update the EMA of the edit predictor's weights."""
        averages = list(self.generator.edit_predictor.parameters())
        differences = torch._foreach_sub(list(self.edit_predictor.parameters()), list(averages))
        torch._foreach_mul_(differences, (1 / (1 + EMA_FRACTION * step)).float())
        torch._foreach_add_(list(averages), differences)

    def _compute_age_margin_loss(self, logits: Tensor, ages: Tensor, target_ages: Tensor) -> Tensor:
        """Require a higher logit at an age past the target than at the source age.

        Over a small age gap, an unedited face would otherwise be the most realistic output. Against the
        target itself, half of the edit would be enough.
        """
        overshoot_ages = target_ages + (target_ages - ages).clamp(-MAX_OVERSHOOT_YEARS, MAX_OVERSHOOT_YEARS)
        margins = self._interpolate_logits(logits, overshoot_ages) - self._interpolate_logits(logits, ages)
        gap_weights = (SMALL_GAP_YEARS / (target_ages - ages).abs().clamp(min=SMALL_GAP_YEARS)).square()
        if len(self.edit_predictor.knots) > 2:  # With two domains every gap is large.
            gap_weights = gap_weights.clamp(min=MIN_GAP_WEIGHT)
        return (gap_weights * functional.softplus(-margins.flatten())).mean()

    def _compute_logistic_losses(
        self, head_logits: Sequence[Tensor], ages: Tensor, is_real: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the global and the local heads' non-saturating loss for the label `is_real` at `ages`."""
        sign = -1 if is_real else 1
        losses = torch.stack(
            [
                functional.softplus(sign * self._interpolate_logits(logits, ages)).mean()
                for logits in head_logits
            ]
        )
        return losses[:2].mean(), losses[2:].mean()

    def _interpolate_logits(self, logits: Tensor, ages: Tensor) -> Tensor:
        """Return the logits at `ages`, interpolated linearly between the knots."""
        fractions = self.edit_predictor.compute_interval_fractions(ages)
        knot_weights = -functional.pad(functional.pad(fractions, (1, 0), value=1), (0, 1)).diff()
        return (logits * knot_weights[:, :, None]).sum(1)


def _concatenate_pairs(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return both faces of every pair as one batch: images, their ages, and their partners' ages."""
    first, first_ages, second, second_ages = batch
    return (
        torch.cat([first, second]),
        torch.cat([first_ages, second_ages]),
        torch.cat([second_ages, first_ages]),
    )


def _compute_tone_loss(change: Tensor) -> Tensor:
    """Return the change in the brightness of large regions, where wrinkles cancel out, and in chroma."""
    region_means = functional.adaptive_avg_pool2d(change, 4)
    return region_means.abs().mean() + 4 * (change - change.mean(1, keepdim=True)).abs().mean()


def _compute_surroundings_loss(appearance: Tensor) -> Tensor:
    """Return the size of the `appearance` edit outside the face, where hair and background are."""
    centers = torch.linspace(-1, 1, appearance.shape[-1], device=appearance.device)
    distances = torch.hypot(centers / FACE_SEMI_AXES[0], centers[:, None] / FACE_SEMI_AXES[1])
    return (appearance.abs() * (5 * (distances - 1)).clamp(0, 1)).mean()


def _compute_flow_smoothness_loss(flow: Tensor) -> Tensor:
    """Return the mean squared gradient of `flow`, independent of the image size."""
    vertical, horizontal = [flow.diff(dim=axis).square().mean() for axis in (2, 3)]
    return (vertical + horizontal) * flow.shape[-1] ** 2 / 100
