"""The wrinkle model, which gives skin the wrinkles of the oldest training faces.

Images are NCHW, sRGB, from 0 to 1. Wrinkles are differences of log luma, so they suit any skin and light.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import blur_images, compute_gradients, resize_images
from ..vision.guided_filter import apply_guided_filter, apply_triangle_filter
from .face_atlas import ATLAS_CROP, PIXELS_PER_TOKEN, FaceAtlas, Registration, sample_atlas
from .face_contrast import compute_contrast_gains, measure_sharpness
from .face_geometry import compute_ellipse_distances, get_face_coordinates
from .face_structure import compute_sag_flows
from .hair_color import LOG_OFFSET, compute_luma, compute_ramp, compute_weighted_mean

FIRST_AGE, FULL_AGE = 46, 80  # Wrinkles deepen linearly between them.
TYPICAL_LUMA = 0.6  # Of skin.
CHANNEL_DEPTHS = (0.9, 1.05, 1.1)  # Red light scatters under the skin into a wrinkle.
FACIAL_FEATURES = {  # In the atlas, as `compute_ellipse_distances` takes them.
    "eyebrows": (0.5, -0.25, 0.36, 0.08),
    "eyes": (0.5, -0.02, 0.22, 0.11),
    "nose": (0, 0.52, 0.3, 0.2),
    "mouth": (0, 1.03, 0.42, 0.15),
}


class SkinFeatures(NamedTuple):
    """The residuals of full wrinkles, and the flows of full sagging."""

    wrinkle_residuals: Tensor
    sag_flows: Tensor


class WrinkleModel(nn.Module):
    """A face atlas, and one map of wrinkles in its coordinates."""

    wrinkles: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.atlas = FaceAtlas()
        self.register_buffer("wrinkles", torch.zeros(1, 1, ATLAS_CROP.size, ATLAS_CROP.size))

    def forward(self, images: Tensor, tokens: Tensor, hair: Tensor, crop: CropSpec) -> SkinFeatures:
        """Return the features of `images`, given centered `tokens` and `hair` masks."""
        size = images.shape[-1]
        medium = resize_images(images, PIXELS_PER_TOKEN * tokens.shape[-1])
        registration = self.atlas.register_faces(medium, tokens, crop)
        masks = segment_skin(medium, registration, hair, crop)
        # A camera compresses highlights, and gloss shows the wrinkles of dark skin.
        gains = (TYPICAL_LUMA / (compute_weighted_mean(compute_luma(medium), masks) + LOG_OFFSET)).sqrt()
        # On the near cheek of a turned head, the map is stretched into wide ripples.
        x_slopes = compute_gradients(registration.coordinates[:, :1])[:, :1]
        gains = gains * compute_ramp(x_slopes * crop.resize_to(medium.shape[-1]).eye_distance, 0.3, 0.95)
        gains = gains * compute_contrast_gains(images, crop)
        blurred = apply_triangle_filter(blur_images(self.wrinkles), 1)
        wrinkles = torch.lerp(blurred, self.wrinkles, measure_sharpness(images, crop))
        wrinkles = resize_images(wrinkles, min(size, ATLAS_CROP.size))  # Antialiases a small face's.
        depths = sample_atlas(wrinkles, resize_images(registration.coordinates, size), "bicubic")
        depths = depths * resize_images(masks * gains, size)
        residuals = (images + LOG_OFFSET) * depths * depths.new_tensor(CHANNEL_DEPTHS)[:, None, None]
        return SkinFeatures(residuals, compute_sag_flows(registration.coordinates))


def compute_wrinkle_amounts(source_ages: Tensor, target_ages: Tensor) -> Tensor:
    """Return the fraction of full wrinkles that a face gains between the ages, as (batch, 1, 1, 1)."""
    source, target = (compute_ramp(ages, FIRST_AGE, FULL_AGE) for ages in (source_ages, target_ages))
    return (target - source).relu()[:, None, None, None]


def segment_skin(images: Tensor, registration: Registration, hair: Tensor, crop: CropSpec) -> Tensor:
    """Return masks of the bare skin on the face and neck, at the size of `registration.coordinates`."""
    coordinates, matches, similarities = registration
    size = coordinates.shape[-1]
    images = resize_images(images, size)

    # The tokens of a hat, a hand or a microphone match no part of the atlas.
    x, y = get_face_coordinates(similarities, crop).split(1, 1)
    typical = compute_weighted_mean(similarities, (x.abs() < 0.7) & (y > -0.3) & (y < 1.3))
    masks = _locate_face_and_neck(matches) * compute_ramp(similarities / typical.clamp(min=0.05), 0.25, 0.55)
    masks = compute_ramp(apply_guided_filter(images, resize_images(masks, size // 2), 3, 3e-4), 0.25, 0.65)

    x, y = coordinates[:, :1].abs(), coordinates[:, 1:]
    masks = masks * _locate_face_and_neck(coordinates) * (1 - resize_images(hair, size))
    for ellipse in FACIAL_FEATURES.values():
        masks = masks * compute_ramp(compute_ellipse_distances(coordinates, *ellipse), 1, 1.4)

    # Skin has the color of the cheeks.
    colors = blur_images((images + LOG_OFFSET).log())
    differences = colors - compute_weighted_mean(colors, (x < 0.7) & (y > 0.2) & (y < 0.7))
    brightness = differences.mean(1, keepdim=True)
    chroma = (differences - brightness).square().sum(1, keepdim=True).sqrt()
    return masks * compute_ramp(chroma, 0.35, 0.18) * compute_ramp(brightness, -1.1, -0.7)


def _locate_face_and_neck(coordinates: Tensor) -> Tensor:
    x, y = coordinates[:, :1].abs(), coordinates[:, 1:]
    neck = compute_ramp(x, 0.85, 0.65) * compute_ramp(y, 1, 1.3) * compute_ramp(y, 2.9, 2.4)
    return neck.maximum(compute_ramp(compute_ellipse_distances(coordinates, 0, 0.35, 1.15, 1.7), 1, 0.85))
