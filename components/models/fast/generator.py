"""A generator that predicts an edit map (warp, shading, detail and color) and applies it to its input.

Knots divide the age range into intervals. There is one edit basis for each interval and direction, and an
edit is their sum, weighted by the fraction of each interval that lies between the source and target ages.
So a target equal to the source age changes nothing, and the change grows with the age gap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...settings import AttentionType, FastGanSettings
from ..attention import build_attention
from ..base import AgeGenerator, GeneratorOutput
from .encoder import STAGE_CHANNELS, Encoder
from .filters import blur_images, resize_images

# The channels of an edit map.
FLOW, SHADING, DETAIL, COLOR = slice(0, 2), slice(2, 3), slice(3, 4), slice(4, 7)
FLOW_SCALE = 0.05  # The displacement for a flow of 1, in `grid_sample` coordinates.
DETAIL_LIMIT = 0.06  # The amplitude of wrinkles at the training size. Eyes and hair have more contrast.
GRAIN_LIMIT, FINE_WRINKLE_LIMIT = 0.025, 0.4  # The amplitudes of finer detail. Grain and pores are kept.
EDGE_CONTRAST = 0.1
AGE_MEAN, AGE_STD = 45, 20


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1
) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)
    nn.init.normal_(layer.weight, std=gain * layer.weight[0].numel() ** -0.5)
    return layer


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions and attention, with a skip connection."""

    def __init__(self, channels: int, attention_type: AttentionType) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _build_conv(channels, channels, gain=1.4),
            nn.LeakyReLU(0.2, inplace=True),
            _build_conv(channels, channels),
            build_attention(channels, attention_type),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


class SourceAgeRegressor(nn.Module):
    """Estimates the input's age in years from the encoder's last level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _build_conv(STAGE_CHANNELS[-1], width), nn.ReLU(), _build_conv(width, width, stride=2), nn.ReLU()
        )
        self.output = _build_conv(width, 1, 1, gain=0)
        # The slope and intercept of prediction against label. Inverting them undoes regression to the mean.
        self.calibration = nn.Parameter(torch.tensor([1.0, 0.0]))

    def _predict_standardized_age(self, features: Tensor) -> Tensor:
        return self.output(self.layers(features)).float().mean((1, 2, 3))

    def forward(self, features: Tensor) -> Tensor:
        slope, intercept = self.calibration[0], self.calibration[1]
        return (self._predict_standardized_age(features) - intercept) / slope.clamp(
            min=0.5
        ) * AGE_STD + AGE_MEAN

    def compute_loss(self, features: Tensor, ages: Tensor) -> Tensor:
        """Return the L1 error against `ages`, plus the calibration's squared error."""
        predictions = self._predict_standardized_age(features)
        labels = (ages - AGE_MEAN) / AGE_STD
        calibration_error = self.calibration[0] * labels + self.calibration[1] - predictions.detach()
        return (predictions - labels).abs().mean() + calibration_error.square().mean()


class EditFeatures(NamedTuple):
    """The features that do not depend on the ages: at strides 2 and 8, and the attention mask."""

    fine: Tensor
    coarse: Tensor
    mask: Tensor


class EditPredictor(nn.Module):
    """The trainable part of the generator. `knots` are the interval boundaries, in years."""

    knots: Tensor

    def __init__(self, settings: FastGanSettings, knots: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("knots", torch.tensor(knots, dtype=torch.float32))
        width = settings.generator_width
        widths = (2 * width, 3 * width, 4 * width)
        basis_count = 2 * (len(knots) - 1)
        self.has_mask = settings.mask
        self.age_regressor = SourceAgeRegressor(4 * width)
        self.input_projections = nn.ModuleList(
            _build_conv(*channels, 1) for channels in zip(STAGE_CHANNELS, widths, strict=True)
        )
        self.position_embedding = nn.Parameter(torch.randn(1, widths[1], 12, 12) / 4)
        self.decoder_levels = nn.ModuleList(
            nn.Sequential(
                *(ResidualBlock(channels, settings.attention) for _ in range(settings.blocks)),
                _build_conv(channels, out_channels, 1),
            )
            for out_channels, channels in zip((width, *widths), widths, strict=False)
        )
        self.pixel_projection = _build_conv(3, width, 4, stride=2, gain=2)
        self.output_conv = _build_conv(width, width, gain=1.4)
        self.mask_head = _build_conv(width, 1, 1, gain=0)
        # Zero weights make the untrained generator the identity.
        self.flow_weights = nn.Parameter(torch.zeros(basis_count, 2 * width, 2))
        self.appearance_weights = nn.Parameter(torch.zeros(basis_count, width, 5 * 4))

    def compute_interval_fractions(self, ages: Tensor) -> Tensor:
        """Return the fraction of each interval that lies below each of `ages`, as (batch, intervals)."""
        return ((ages[:, None] - self.knots[:-1]) / (self.knots[1:] - self.knots[:-1])).clamp(0, 1)

    def forward(
        self, images: Tensor, pyramid: Sequence[Tensor], source_ages: Tensor, target_ages: Tensor
    ) -> tuple[Tensor, Tensor]:
        features = self.encode(images, pyramid)
        return self.predict_edit_map(features, source_ages, target_ages), features.mask

    def encode(self, images: Tensor, pyramid: Sequence[Tensor]) -> EditFeatures:
        """Merge the encoder's `pyramid` and the pixels of `images`, from coarse to fine."""
        stride4, stride8, stride16 = [
            projection(level) for projection, level in zip(self.input_projections, pyramid, strict=True)
        ]
        stride8 = stride8 + resize_images(self.position_embedding, stride8.shape[-1])
        stride16 = self.decoder_levels[2](stride16)
        stride8 = self.decoder_levels[1](stride8 + resize_images(stride16, stride8.shape[-1]))
        stride4 = self.decoder_levels[0](stride4 + resize_images(stride8, stride4.shape[-1]))
        stride2 = self.pixel_projection(images)
        stride2 = functional.leaky_relu(stride2 + resize_images(stride4, stride2.shape[-1]), 0.2)
        stride2 = functional.leaky_relu(self.output_conv(stride2), 0.2)
        mask = resize_images(torch.sigmoid(self.mask_head(stride2).float()), images.shape[-1])
        return EditFeatures(stride2, stride8, mask * float(self.has_mask))

    def predict_edit_map(self, features: EditFeatures, source_ages: Tensor, target_ages: Tensor) -> Tensor:
        """Return the 7-channel edit map from `source_ages` to `target_ages`, at the training size."""
        fractions = self.compute_interval_fractions(target_ages) - self.compute_interval_fractions(
            source_ages
        )
        coefficients = torch.cat([fractions, -fractions], 1).relu() * fractions.shape[1] ** -0.5
        appearance = _apply_mixed_weights(features.fine, self.appearance_weights, coefficients)
        appearance = blur_images(functional.pixel_shuffle(appearance, 2))  # Removes checkerboard artifacts.
        flow = blur_images(_apply_mixed_weights(features.coarse, self.flow_weights, coefficients))
        return torch.cat([resize_images(flow, features.mask.shape[-1]), appearance], 1) * (1 - features.mask)


def _apply_mixed_weights(features: Tensor, bases: Tensor, coefficients: Tensor) -> Tensor:
    """Apply a 1x1 convolution whose weight, for each image, is its `coefficients` times the `bases`."""
    weights = (coefficients @ bases.flatten(1)).unflatten(1, bases.shape[1:])
    pixels = features.permute(0, 2, 3, 1)
    return (pixels.flatten(1, 2) @ weights).unflatten(1, pixels.shape[1:3]).permute(0, 3, 1, 2).float()


def apply_edit_map(images: Tensor, edit_map: Tensor) -> Tensor:
    """Return the edited `images`, unclamped. They may be larger than `edit_map`, and keep their detail."""
    image_size = images.shape[-1]
    map_size = edit_map.shape[-1]
    edit_map = resize_images(edit_map, image_size, "bicubic")
    centers = (torch.arange(image_size, device=images.device) * 2 + 1) / image_size - 1
    grid = torch.stack(torch.meshgrid(centers, centers, indexing="xy"), -1)
    grid = grid + FLOW_SCALE * edit_map[:, FLOW].permute(0, 2, 3, 1)
    warped = functional.grid_sample(images, grid, "bicubic", padding_mode="border", align_corners=False)

    downscaled = resize_images(warped, map_size)
    blurred = blur_images(blur_images(downscaled))
    low_pass = resize_images(blurred, image_size, "bicubic")
    band_limited = resize_images(downscaled, image_size, "bicubic")
    gain = torch.tanh(2 * edit_map[:, DETAIL])
    output = warped + gain * _soft_clip(band_limited - low_pass, DETAIL_LIMIT)
    output = (output + 1) * (1 + edit_map[:, SHADING]) - 1 + edit_map[:, COLOR] / 4
    if image_size <= map_size:
        return output
    # The network cannot see finer wrinkles. They are removed where it smooths, except beside an edge.
    contrast = blur_images(blur_images((downscaled - blurred).abs().mean(1, keepdim=True)))
    is_flat = resize_images(1 / (1 + (contrast / EDGE_CONTRAST) ** 4), image_size)
    fine = output - resize_images(blur_images(resize_images(output, map_size)), image_size, "bicubic")
    wrinkles = _soft_clip(fine, FINE_WRINKLE_LIMIT) - _soft_clip(fine, GRAIN_LIMIT)
    return output - gain.clamp(max=0).square() * is_flat * wrinkles


def _soft_clip(detail: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(detail / limit)


class EncodedImages(NamedTuple):
    """The result of `EditGenerator.encode`."""

    images: Tensor
    features: EditFeatures
    source_ages: Tensor


class EditGenerator(AgeGenerator):
    """Takes images of `image_size` pixels or more, and target ages in years."""

    is_age_continuous = True

    def __init__(self, settings: FastGanSettings, image_size: int, knots: Sequence[float]) -> None:
        super().__init__()
        self.image_size = image_size
        self.encoder = Encoder()
        self.edit_predictor = EditPredictor(settings, knots)

    def encode(self, images: Tensor) -> EncodedImages:
        inputs = resize_images(images, self.image_size)
        pyramid = self.encoder(inputs)
        predictor = self.edit_predictor
        return EncodedImages(images, predictor.encode(inputs, pyramid), predictor.age_regressor(pyramid[-1]))

    def decode(
        self,
        features: EncodedImages,
        ages: Tensor,
        source_ages: Tensor | None = None,
        strengths: Tensor | float = 1,
        sharp_masks: Tensor | None = None,
    ) -> GeneratorOutput:
        """Return the images at `ages`, with each edit multiplied by its factor in `strengths`.

        Nothing is smoothed where `sharp_masks`, which have the training size, are 1.
        """
        start_ages = self._snap_source_ages(
            features.source_ages if source_ages is None else source_ages, ages
        )
        edit_map = strengths * self.edit_predictor.predict_edit_map(features.features, start_ages, ages)
        if sharp_masks is not None:
            detail = edit_map[:, DETAIL] + sharp_masks * (-edit_map[:, DETAIL]).relu()
            edit_map = torch.cat([edit_map[:, : DETAIL.start], detail, edit_map[:, DETAIL.stop :]], 1)
        return GeneratorOutput(apply_edit_map(features.images, edit_map).clamp(-1, 1), features.features.mask)

    def get_source_ages(self, features: EncodedImages) -> Tensor:
        return features.source_ages

    def _snap_source_ages(self, source_ages: Tensor, target_ages: Tensor) -> Tensor:
        """With two domains, apply the whole edit, or none if the source is already in the target domain."""
        if len(self.edit_predictor.knots) > 2:
            return source_ages
        low, high = self.edit_predictor.knots.unbind()
        both_old = (target_ages >= high) & (source_ages >= high)
        both_young = (target_ages <= low) & (source_ages <= low)
        return torch.where(both_old | both_young, target_ages, low + high - target_ages)
