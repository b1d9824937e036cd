"""Turning the hair parser's coarse masks into a layer that follows the strands."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import resize_images
from ..vision.guided_filter import apply_box_filter, apply_guided_filter, apply_triangle_filter
from .face_geometry import compute_head_distances
from .hair_color import compute_ramp, compute_weighted_mean

PURITY_EXPONENT = 8  # On a blurred matte. It leaves the pixels that are far from an edge.
MIN_CONTRAST, FULL_CONTRAST = 0.08, 0.3  # The RGB distances at which color starts to decide, and decides.


class HairLayer(NamedTuple):
    """The hair's opacity, and its own colors, without the skin or background that shows through it."""

    mattes: Tensor
    images: Tensor


def remove_detached_regions(masks: Tensor, crop: CropSpec) -> Tensor:
    """Return the parts of `masks` that are connected to the head, by morphological reconstruction."""
    connected = masks * (compute_head_distances(masks, crop) < 0.8)
    for _ in range(masks.shape[-1] // 4):
        connected = functional.max_pool2d(connected, 5, 1, 2).minimum(masks)
    return connected


def extract_hair_layer(images: Tensor, medium: Tensor, masks: Tensor) -> HairLayer:
    """Return the hair of `images`. `medium` has them at twice the size of `masks`.

    Near an edge, a pixel is a mixture of the nearby hair's color and the nearby surroundings'. Recoloring
    all of it would draw a gray rim on the forehead.
    """
    rough_mattes = compute_ramp(apply_guided_filter(medium, masks, 2, 1e-3), 0.25, 0.75)
    coarse, coarse_mattes = (resize_images(item, masks.shape[-1]) for item in (medium, rough_mattes))
    hair_shares = apply_box_filter(coarse_mattes, 1)
    hair, surroundings = (
        _compute_nearby_colors(coarse, shares**PURITY_EXPONENT) for shares in (hair_shares, 1 - hair_shares)
    )
    is_edge = compute_ramp(apply_box_filter(1 - hair_shares, 1), 0, 0.15)
    maps = resize_images(torch.cat([hair, hair - surroundings, is_edge], 1), images.shape[-1])
    hair, contrasts, is_edge = maps.split(3, 1)

    squared_contrasts = contrasts.square().sum(1, keepdim=True) + 1e-4
    projections = 1 + ((images - hair) * contrasts).sum(1, keepdim=True) / squared_contrasts
    confidences = is_edge * compute_ramp(squared_contrasts.sqrt(), MIN_CONTRAST, FULL_CONTRAST)
    mattes = resize_images(rough_mattes, images.shape[-1])
    mattes = torch.lerp(mattes, compute_ramp(projections, 0.15, 1).minimum(2 * mattes), confidences)
    unmixed = (images + (1 - mattes) * is_edge * contrasts).clamp(0, 1)
    return HairLayer(mattes, torch.lerp(hair, unmixed, mattes.square()))


def _compute_nearby_colors(images: Tensor, weights: Tensor) -> Tensor:
    """Return the local mean of `images` under `weights`, or the whole image's where no weight is near."""
    sums = apply_triangle_filter(torch.cat([images * weights, weights], 1), 2)
    return (sums[:, :3] + 1e-3 * compute_weighted_mean(images, weights)) / (sums[:, 3:] + 1e-3)
