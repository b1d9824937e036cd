"""CycleGAN (Zhu, Park, Isola and Efros, 2017) between children and seniors, as in Adult2Child."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..age_groups import AgeRange
from ..settings import PaperCycleganSettings
from .base import AgeGenerator, Batch, Gan, GeneratorOutput, LossOutput, Phase, initialize_dcgan_weights
from .image_pool import ImagePool
from .losses import compute_l1_loss, compute_lsgan_loss

CHILD, SENIOR = 0, 1  # Group indices.


def _add_norm(conv: nn.Conv2d | nn.ConvTranspose2d, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(conv, nn.InstanceNorm2d(conv.out_channels), activation)


def _build_reflection_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, padding_mode="reflect")


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions with a skip connection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _add_norm(_build_reflection_conv(channels, channels, 3), nn.ReLU()),
            _add_norm(_build_reflection_conv(channels, channels, 3), nn.Identity()),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


def build_resnet_generator(width: int, block_count: int) -> nn.Module:
    """Return one direction's generator, with `width` channels in its first layer."""
    relu = nn.ReLU()
    return nn.Sequential(
        _add_norm(_build_reflection_conv(3, width, 7), relu),
        *(_add_norm(nn.Conv2d(channels, 2 * channels, 3, 2, 1), relu) for channels in (width, 2 * width)),
        *(ResidualBlock(4 * width) for _ in range(block_count)),
        *(
            _add_norm(nn.ConvTranspose2d(2 * channels, channels, 3, 2, 1, 1), relu)
            for channels in (2 * width, width)
        ),
        _build_reflection_conv(width, 3, 7),
        nn.Tanh(),
    )


def build_patch_discriminator(width: int) -> nn.Module:
    """Return a PatchGAN discriminator with a receptive field of 70x70 pixels."""
    leaky_relu = nn.LeakyReLU(0.2)
    return nn.Sequential(
        nn.Conv2d(3, width, 4, 2, 1),
        leaky_relu,
        _add_norm(nn.Conv2d(width, 2 * width, 4, 2, 1), leaky_relu),
        _add_norm(nn.Conv2d(2 * width, 4 * width, 4, 2, 1), leaky_relu),
        _add_norm(nn.Conv2d(4 * width, 8 * width, 4, 1, 1), leaky_relu),
        nn.Conv2d(8 * width, 1, 4, 1, 1),
    )


class CycleganGenerators(AgeGenerator, nn.ModuleList):
    """One generator for each target group."""

    def decode(self, features: Tensor, ages: Tensor, source_ages: Tensor | None = None) -> GeneratorOutput:
        if torch.compiler.is_exporting():  # An exported graph cannot branch on its input.
            children, seniors = (generator(features) for generator in self)
            return GeneratorOutput(torch.where(ages[:, None, None, None] == CHILD, children, seniors))
        outputs = torch.empty_like(features)
        for group in ages.unique().tolist():
            outputs[ages == group] = self[group](features[ages == group]).to(features.dtype)
        return GeneratorOutput(outputs)


class Cyclegan(Gan):
    """Two generators and two discriminators. A batch's sources are seniors, and its reals are children."""

    settings: PaperCycleganSettings
    generator: CycleganGenerators
    discriminators: nn.ModuleList

    def __init__(
        self,
        settings: PaperCycleganSettings,
        image_size: int,
        groups: Sequence[AgeRange],
        faces_per_epoch: int = 1,
    ) -> None:
        super().__init__(settings, image_size, groups, faces_per_epoch)
        self.source_groups = (SENIOR,)
        self.discriminators = nn.ModuleList(
            build_patch_discriminator(settings.discriminator_width) for _ in range(2)
        )
        # Each slot holds a fake child and a fake senior, concatenated along the channels.
        self.pool = ImagePool(settings.pool_size, (6, image_size, image_size), settings.seed)
        initialize_dcgan_weights(self)

    @staticmethod
    def build_generator(
        settings: PaperCycleganSettings, image_size: int, groups: Sequence[AgeRange]
    ) -> CycleganGenerators:
        block_count = (9 if image_size >= 256 else 6) if settings.blocks == "auto" else settings.blocks
        return CycleganGenerators(
            build_resnet_generator(settings.generator_width, block_count) for _ in groups
        )

    def compute_learning_rate(self, step: Tensor) -> Tensor:
        """Return a rate that is constant for half of the run, and then decays linearly to 0."""
        return self.settings.learning_rate * (2 * (1 - step / self.step_count)).clamp(max=1)

    def get_phases(self) -> Sequence[Phase]:
        return (
            Phase("generator", self.compute_generator_loss),
            Phase("discriminators", self.compute_discriminator_loss),
        )

    def compute_generator_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return the adversarial, cycle-consistency and identity losses, and carry the fakes."""
        seniors, _, children, _ = batch
        to_child, to_senior = self.generator
        child_discriminator, senior_discriminator = self.discriminators

        # Instance normalization treats each image separately, so two passes can share a batch.
        reals = torch.cat([seniors, children])
        fake_children, identity_children = to_child(reals).chunk(2)
        identity_seniors, fake_seniors = to_senior(reals).chunk(2)
        terms = {
            "adversarial": compute_lsgan_loss(child_discriminator(fake_children), 1)
            + compute_lsgan_loss(senior_discriminator(fake_seniors), 1),
            "cycle": compute_l1_loss(to_senior(fake_children), seniors)
            + compute_l1_loss(to_child(fake_seniors), children),
            "identity": compute_l1_loss(identity_children, children)
            + compute_l1_loss(identity_seniors, seniors),
        }
        loss = (
            terms["adversarial"]
            + self.settings.cycle_weight * terms["cycle"]
            + self.settings.identity_weight * terms["identity"]
        )
        return LossOutput(loss, terms, [torch.cat([fake_children, fake_seniors], 1).detach()])

    def compute_discriminator_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return both discriminators' loss on fakes from the image pool."""
        seniors, _, children, _ = batch
        child_discriminator, senior_discriminator = self.discriminators
        fake_children, fake_seniors = self.pool(carry[0], step).chunk(2, 1)
        terms = {
            "discriminator_child": _compute_patch_loss(child_discriminator, children, fake_children),
            "discriminator_senior": _compute_patch_loss(senior_discriminator, seniors, fake_seniors),
        }
        return LossOutput(terms["discriminator_child"] + terms["discriminator_senior"], terms)


def _compute_patch_loss(discriminator: nn.Module, reals: Tensor, fakes: Tensor) -> Tensor:
    real_scores, fake_scores = discriminator(torch.cat([reals, fakes])).chunk(2)
    return (compute_lsgan_loss(real_scores, 1) + compute_lsgan_loss(fake_scores, 0)) / 2
