"""Measuring and changing the color of hair. Images are NCHW, sRGB, from 0 to 1."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..imaging.decoding import LUMA_WEIGHTS

BLACK_LEVEL = 0.03  # Added before a ratio of lumas, so that noise in black hair is not amplified.
LOG_OFFSET = 0.08  # Added before a logarithm, for the same reason.
GRAY_CONTRAST = 0.65  # The exponent on a ratio of lumas. Gray hair scatters light into its own shadows.
HIGHLIGHT_KNEE = 0.7
BROWN = (0.27, 0.2, 0.155)  # The color that gray hair gets, beside skin of a luma of 0.55.
MAX_GRAY_WARMTH = 0.35  # Warmer hair is blond, red or brown.


class HairColors(NamedTuple):
    """The mean RGB colors of each face's hair and skin, with shape (batch, 3, 1, 1)."""

    hair: Tensor
    skin: Tensor


def compute_luma(images: Tensor) -> Tensor:
    """Return the luma channel of `images`."""
    return (images * images.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)


def compute_log_luma(images: Tensor) -> Tensor:
    """Return the logarithm of the luma of `images`, in which shading is additive."""
    return (compute_luma(images) + LOG_OFFSET).log()


def compute_ramp(values: Tensor, start: float, end: float) -> Tensor:
    """Return 0 where `values` are at `start`, rising linearly to 1 at `end`."""
    return ((values - start) / (end - start)).clamp(0, 1)


def compute_warmth(images: Tensor) -> Tensor:
    """Return red minus blue, over luma."""
    return (images[:, :1] - images[:, 2:]) / (compute_luma(images) + BLACK_LEVEL)


def compute_weighted_mean(images: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of each channel of each of `images` under `weights`."""
    return (images * weights).sum((2, 3), keepdim=True) / (weights.sum((-2, -1), keepdim=True) + 1e-3)


def estimate_light_color(skin: Tensor) -> Tensor:
    """Return the tint of the light, with a luma of about 1, from the color of the `skin`."""
    return ((skin + BLACK_LEVEL) / (compute_luma(skin) + BLACK_LEVEL)) ** 0.2


def render_gray_hair(images: Tensor, colors: HairColors) -> Tensor:
    """Return the color of each pixel as gray hair. Strands and shadows keep their order of brightness."""
    luma = compute_luma(images)
    hair_luma, skin_luma = map(compute_luma, colors)
    mean_gray = (0.3 + 0.45 * skin_luma).maximum(hair_luma)
    exponent = GRAY_CONTRAST + (1 - GRAY_CONTRAST) * (hair_luma / mean_gray) ** 2
    gray = mean_gray * ((luma + BLACK_LEVEL) / (hair_luma + BLACK_LEVEL)) ** exponent
    headroom = 1 - HIGHLIGHT_KNEE
    gray = gray.clamp(max=HIGHLIGHT_KNEE) + headroom * torch.tanh((gray - HIGHLIGHT_KNEE).relu() / headroom)
    return gray * estimate_light_color(colors.skin) + 0.05 * (images - luma)


def render_pigmented_hair(images: Tensor, colors: HairColors) -> Tensor:
    """Return the color of each pixel as brown hair, or unchanged for a face whose hair is not gray."""
    hair_luma, skin_luma = map(compute_luma, colors)
    brown = images.new_tensor(BROWN)[:, None, None] * (0.5 + skin_luma / 1.1)
    brown = brown * (0.5 * hair_luma / compute_luma(brown)).clamp(max=1)  # Partly gray hair was darker.
    relative = (images + BLACK_LEVEL) / (colors.hair + BLACK_LEVEL)
    pigmented = (brown * relative * compute_luma(relative) ** (1 / GRAY_CONTRAST - 1)).minimum(images)
    hair_warmth, skin_warmth = map(compute_warmth, colors)
    max_warmth = (1.05 * skin_warmth).clamp(min=MAX_GRAY_WARMTH)  # Warm light tints gray hair too.
    is_light = compute_ramp(hair_luma / (skin_luma + BLACK_LEVEL), 0.25, 0.45)
    is_gray = torch.sigmoid(25 * (max_warmth - hair_warmth)) * is_light
    return torch.lerp(images, pigmented, is_gray)
