"""The attention-aware conditional GAN of Chen, Sun, Shu and Li (Neurocomputing, 2021).

Table and equation numbers are the paper's. docs/papers.md lists how its ambiguities are resolved.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..age_groups import AgeRange
from ..settings import AttentionType, PaperAcganSettings
from .attention import build_attention
from .base import AgeGenerator, Batch, Gan, GeneratorOutput, LossOutput, Phase, initialize_dcgan_weights
from .losses import compute_l1_loss, compute_lsgan_loss

PAPER_IMAGE_SIZE = 256


def _add_norm_and_relu(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.InstanceNorm2d(conv.out_channels, affine=True), nn.ReLU())


def _build_conv3x3(channels: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, bias=False)


def _append_age_planes(features: Tensor, groups: Tensor, group_count: int) -> Tensor:
    one_hot = functional.one_hot(groups, group_count).to(features.dtype)
    planes = one_hot[:, :, None, None].expand(-1, -1, *features.shape[2:])
    return torch.cat([features, planes.contiguous(memory_format=torch.channels_last)], 1)


class AttentionBlock(nn.Module):
    """The residual block with channel attention of Table 2."""

    def __init__(self, channels: int, attention_type: AttentionType) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _add_norm_and_relu(_build_conv3x3(channels)),
            _build_conv3x3(channels),
            nn.InstanceNorm2d(channels, affine=True),
            build_attention(channels, attention_type),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


class AcganGenerator(AgeGenerator):
    """The encoder-decoder of Table 1, conditioned on one of `group_count` age groups."""

    def __init__(self, settings: PaperAcganSettings, group_count: int) -> None:
        super().__init__()
        self.group_count = group_count
        self.has_shortcut = settings.shortcut
        self.has_mask = settings.mask
        width = settings.generator_width
        self.encoder = nn.Sequential(
            _add_norm_and_relu(nn.Conv2d(3, width, 9, padding=4, bias=False)),
            _add_norm_and_relu(nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False)),
            _add_norm_and_relu(nn.Conv2d(2 * width, 4 * width, 4, stride=2, padding=1, bias=False)),
            *(AttentionBlock(4 * width, settings.attention) for _ in range(settings.blocks)),
            _add_norm_and_relu(_build_conv3x3(4 * width)),
            _add_norm_and_relu(_build_conv3x3(4 * width)),
        )
        self.decoder = nn.Sequential(
            _add_norm_and_relu(nn.ConvTranspose2d(4 * width + group_count, 2 * width, 4, 2, 1, bias=False)),
            _add_norm_and_relu(nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False)),
        )
        self.output = nn.Conv2d(width, 3 + 1, 9, padding=4)  # CONV5 and CONV6 in one layer.

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return images, self.encoder(images)

    def decode(self, features: Any, ages: Tensor, source_ages: Tensor | None = None) -> GeneratorOutput:
        images, encoding = features
        hidden = self.decoder(_append_age_planes(encoding, ages, self.group_count))
        residual, mask_logits = self.output(hidden).to(images.dtype).split([3, 1], 1)
        color = torch.tanh(images + residual if self.has_shortcut else residual)
        mask = torch.sigmoid(mask_logits) * float(self.has_mask)
        return GeneratorOutput(color + mask * (images - color), mask)  # Equation 4.


class AcganDiscriminator(nn.Module):
    """Tables 3 and 4, with `layer_count` strided layers. If `group_count` is 0, it is unconditional."""

    def __init__(self, width: int, layer_count: int, group_count: int) -> None:
        super().__init__()
        self.group_count = group_count

        def build_block(in_channels: int, out_channels: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1, bias=False),
                nn.BatchNorm2d(out_channels, track_running_stats=False),  # It never runs in eval mode.
                nn.LeakyReLU(0.2, inplace=True),
            )

        widths = [width + group_count, *(width * 2**layer for layer in range(1, layer_count))]
        self.conv1 = build_block(3, width)
        self.body = nn.Sequential(
            *(build_block(*pair) for pair in pairwise(widths)),
            nn.Conv2d(widths[-1], 1, 4, stride=2, padding=1),
        )

    def forward(self, images: Tensor, groups: Tensor) -> Tensor:
        return self.score_batches([(images, groups)])[0]

    def score_batches(self, inputs: Sequence[tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        """Return the patch scores of each (images, groups) pair. Each has its own batch statistics."""
        batches = [self.conv1(images) for images, _ in inputs]
        if self.group_count:
            batches = [
                _append_age_planes(batch, groups, self.group_count)
                for batch, (_, groups) in zip(batches, inputs, strict=True)
            ]
        *blocks, output = self.body
        for conv, norm, activation in (block.children() for block in blocks):
            batches = [activation(norm(batch)) for batch in _convolve_batches(conv, batches)]
        return _convolve_batches(output, batches)


def _convolve_batches(conv: Any, batches: Sequence[Tensor]) -> Sequence[Tensor]:
    """Apply `conv` to each batch, in one call if its weight is larger than a batch."""
    if len(batches) > 1 and conv.weight.numel() > batches[0].numel():
        return conv(torch.cat(list(batches))).chunk(len(batches))
    return [conv(batch) for batch in batches]


def crop_center(images: Tensor) -> Tensor:
    """Return the middle half of each side of `images`, which the local discriminator sees."""
    margin = images.shape[-1] // 4
    return images[..., margin:-margin, margin:-margin].clone()


def compute_conditional_loss(discriminator: Any, batch: Batch, fakes: Tensor) -> Tensor:
    """Return the loss of Equations 7 and 8: real, fake, and real with a wrong age label."""
    sources, source_groups, reals, target_groups = batch
    inputs = [(reals, target_groups), (fakes, target_groups)]
    if discriminator.group_count:
        inputs += [(reals, source_groups), (sources, target_groups)]
    real_scores, *other_scores = discriminator.score_batches(inputs)
    fake_loss, *mislabeled_losses = [compute_lsgan_loss(scores, 0) for scores in other_scores]
    if mislabeled_losses:
        fake_loss = (fake_loss + sum(mislabeled_losses) / 2) / 2
    return compute_lsgan_loss(real_scores, 1) + fake_loss


def compute_attention_loss(masks: Tensor, smoothness_weight: float) -> Tensor:
    """Return Equation 10, rescaled so that the paper's weights have the same effect at any image size."""
    scale = PAPER_IMAGE_SIZE / masks.shape[-1]
    total_variation = sum(masks.diff(dim=axis).square().sum((1, 2, 3)) for axis in (2, 3))
    return (smoothness_weight * total_variation * scale**2 + masks.flatten(1).norm(dim=1) * scale).mean()


class Acgan(Gan):
    """The generator, with a global and a local discriminator."""

    settings: PaperAcganSettings
    discriminators: nn.ModuleList

    def __init__(
        self,
        settings: PaperAcganSettings,
        image_size: int,
        groups: Sequence[AgeRange],
        faces_per_epoch: int = 1,
    ) -> None:
        super().__init__(settings, image_size, groups, faces_per_epoch)
        layer_count = int(math.log2(min(image_size, PAPER_IMAGE_SIZE))) - 2
        group_count = len(groups) if settings.discriminator_age else 0
        self.discriminators = nn.ModuleList(
            AcganDiscriminator(settings.discriminator_width, depth, group_count)
            for depth in (layer_count, layer_count - 1)
        )
        initialize_dcgan_weights(self)

    @staticmethod
    def build_generator(
        settings: PaperAcganSettings, image_size: int, groups: Sequence[AgeRange]
    ) -> AcganGenerator:
        return AcganGenerator(settings, len(groups))

    def get_phases(self) -> Sequence[Phase]:
        return (
            Phase("generator", self.compute_generator_loss),
            Phase("discriminators", self.compute_discriminator_loss, self.settings.discriminator_every),
        )

    def compute_generator_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return Equation 11, and carry the fakes."""
        settings = self.settings
        global_discriminator, local_discriminator = self.discriminators
        sources, source_groups, _, target_groups = batch
        fakes, masks = self.generator(sources, target_groups)
        terms = {
            "adversarial_global": compute_lsgan_loss(global_discriminator(fakes, target_groups), 1),
            "adversarial_local": compute_lsgan_loss(
                local_discriminator(crop_center(fakes), target_groups), 1
            ),
            "identity": compute_l1_loss(self.generator(fakes, source_groups).images, sources),
            "attention": compute_attention_loss(masks, settings.smoothness_weight),
        }
        adversarial = terms["adversarial_global"] + settings.local_weight * terms["adversarial_local"]
        loss = (
            settings.adversarial_weight * adversarial
            + settings.identity_weight * terms["identity"]
            + settings.attention_weight * terms["attention"]
        )
        return LossOutput(loss, terms | {"mask_mean": masks.mean()}, [fakes.detach()])

    def compute_discriminator_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return both discriminators' loss on the fakes in `carry`."""
        global_discriminator, local_discriminator = self.discriminators
        sources, source_groups, reals, target_groups = batch
        (fakes,) = carry
        center_batch = crop_center(sources), source_groups, crop_center(reals), target_groups
        terms = {
            "discriminator_global": compute_conditional_loss(global_discriminator, batch, fakes),
            "discriminator_local": compute_conditional_loss(
                local_discriminator, center_batch, crop_center(fakes)
            ),
        }
        loss = terms["discriminator_global"] + self.settings.local_weight * terms["discriminator_local"]
        return LossOutput(loss, terms)
