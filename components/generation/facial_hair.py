"""Recoloring beards and eyebrows, whose hairs are mixed with skin. Images are NCHW, sRGB, from 0 to 1."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import resize_images
from ..vision.guided_filter import apply_box_filter, apply_guided_filter
from .face_geometry import get_face_coordinates
from .hair_color import (
    BLACK_LEVEL,
    GRAY_CONTRAST,
    HairColors,
    compute_luma,
    compute_ramp,
    compute_warmth,
    compute_weighted_mean,
    estimate_light_color,
    render_pigmented_hair,
)

MAX_EYEBROW_OPACITY = 0.7  # Eyebrows are seldom fully gray.
MAX_PIGMENT_OPACITY = 0.8  # Skin shows through a beard.
MAX_GAIN = 5
STRAND_RADIUS = 0.17  # In eye distances. A dark line up to twice as wide is compared with the skin beside it.


class FacialHairRegions(NamedTuple):
    """Soft masks of the regions that have a beard or an eyebrow, skin included, and of the mouth."""

    images: Tensor  # At the size of the masks.
    beard: Tensor
    eyebrows: Tensor
    mouth: Tensor


def locate_facial_hair(images: Tensor, scores: Tensor, crop: CropSpec) -> FacialHairRegions:
    """Return the regions in `images`, which are framed as `crop`, from the parser's `scores`."""
    size = images.shape[-1]
    beard, mouth, eyebrows = resize_images(scores, size // 2, "bicubic").split(1, 1)
    x, y = get_face_coordinates(beard, crop)[0]
    x = x.abs()
    has_beard = compute_ramp(compute_weighted_mean(beard, (x < 0.7) & (y > 0.7) & (y < 1.7)), 0.15, 0.4)
    is_lower_face = compute_ramp((x**2 + (y - 1) ** 2).sqrt(), 1.5, 1.3) * compute_ramp(y + x / 2, 0.6, 0.8)
    beard = has_beard * is_lower_face * compute_ramp(beard, 0.3, 0.8) * compute_ramp(mouth, 0.9, 0.5)
    return FacialHairRegions(
        images,
        compute_ramp(apply_guided_filter(images, beard, 2, 1e-3), 0.1, 0.8),
        resize_images(compute_ramp(eyebrows, 0.35, 0.65) * compute_ramp(y, -0.08, -0.18), size),
        resize_images(compute_ramp(mouth, 0.2, 0.5), size),
    )


def compute_facial_hair_residuals(
    images: Tensor, regions: FacialHairRegions, skin: Tensor, crop: CropSpec
) -> tuple[Tensor, Tensor]:
    """Return the residuals that gray the facial hair of `images`, and that pigment it. `skin` is a color."""
    coarse = regions.images
    luma, skin_luma = compute_luma(coarse) + BLACK_LEVEL, compute_luma(skin) + BLACK_LEVEL
    nearby_skin_luma = _remove_dark_lines(
        luma, round(STRAND_RADIUS * crop.resize_to(coarse.shape[-1]).eye_distance)
    )
    is_lip = regions.mouth * compute_ramp(_compute_redness(coarse) - _compute_redness(skin), 0.02, 0.12)
    # A shadow or a plain background is as dark as a beard, but has no texture.
    texture = apply_box_filter((luma / apply_box_filter(luma, 1) - 1).abs(), 2)
    beard = regions.beard * (1 - is_lip) * compute_ramp(texture, 0.005, 0.04)

    # The darker a pixel is than the skin, the more of it is hair.
    dense_luma = torch.lerp(nearby_skin_luma, nearby_skin_luma.maximum(skin_luma), regions.beard)
    dark_beard = beard * compute_ramp(1 - luma / dense_luma, 0.05, 0.45)
    dark_eyebrows = (
        MAX_EYEBROW_OPACITY * regions.eyebrows * compute_ramp(1 - luma / nearby_skin_luma, 0.08, 0.35)
    )
    eyebrow_gain = ((0.1 + 0.6 * nearby_skin_luma) / apply_box_filter(luma, 1)).clamp(1, MAX_GAIN)
    gains = dark_beard * _compute_beard_gain(luma, dark_beard, skin_luma) + dark_eyebrows * eyebrow_gain
    skin_warmth = compute_warmth(skin)
    paleness = (skin_warmth - compute_warmth(coarse)) / skin_warmth.clamp(min=0.3)
    gray_beard = (
        regions.beard
        * compute_ramp(paleness, -0.05, 0.3)
        * compute_ramp(texture, 0, 0.02)
        * MAX_PIGMENT_OPACITY
    )

    maps = torch.cat([dark_beard + dark_eyebrows, gains, gray_beard], 1)
    opacity, gains, gray_opacity = resize_images(maps, images.shape[-1]).split(1, 1)
    light_color = estimate_light_color(skin)
    gray = gains * (compute_luma(images) + BLACK_LEVEL) * light_color - opacity * (images + BLACK_LEVEL)
    pigmented = render_pigmented_hair(images, HairColors(compute_weighted_mean(coarse, gray_beard), skin))
    return gray, gray_opacity * (pigmented - images)


def _compute_beard_gain(luma: Tensor, opacity: Tensor, skin_luma: Tensor) -> Tensor:
    """Return the smooth factor on `luma` that makes a beard gray, and keeps its strands and shadows."""
    weights = opacity + 1e-4
    mean_luma = compute_weighted_mean(luma, weights)
    local_luma = apply_box_filter(weights * luma, 2) / apply_box_filter(weights, 2)
    gray_luma = (0.17 + 0.55 * skin_luma).maximum(mean_luma) * (local_luma / mean_luma) ** GRAY_CONTRAST
    return (gray_luma / local_luma).clamp(1, MAX_GAIN)


def _remove_dark_lines(luma: Tensor, radius: int) -> Tensor:
    """Return the morphological closing of `luma`, by a square of `radius` pixels."""
    for sign in (1, -1):
        rows = functional.max_pool2d(sign * luma, (2 * radius + 1, 1), 1, (radius, 0))
        luma = sign * functional.max_pool2d(rows, (1, 2 * radius + 1), 1, (0, radius))
    return apply_box_filter(luma, 1)


def _compute_redness(images: Tensor) -> Tensor:
    return (images[:, :1] - images[:, 1:2]) / (compute_luma(images) + 0.15)
