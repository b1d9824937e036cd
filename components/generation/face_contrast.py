"""The contrast and sharpness of a face in its photo, which an edit has to match.

Images are NCHW, sRGB, from 0 to 1. Results have the shape (batch, 1, 1, 1).
"""

from torch import Tensor

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import blur_images, resize_images
from .face_geometry import get_face_coordinates
from .hair_color import compute_log_luma, compute_ramp, compute_weighted_mean

EYE_DISTANCE = 32  # In pixels. At a higher resolution, the result would depend on the crop's resampling.
TYPICAL_CONTRAST = 0.042  # About the median of young adults in web photos.
GAIN_RANGE = (0.7, 1.25)
BLURRED_RATIO, SHARP_RATIO = 0.5, 0.62  # Of the contrast at `EYE_DISTANCE` to that at half of it.


def compute_contrast_gains(images: Tensor, crop: CropSpec) -> Tensor:
    """Return the factor on an edit of each of `images`, which are framed as `crop`. A typical face has 1.

    An edit of a fixed size would dominate a faint face, and cost it its identity.
    """
    return (_measure_contrast(images, crop, EYE_DISTANCE) / TYPICAL_CONTRAST).sqrt().clamp(*GAIN_RANGE)


def measure_sharpness(images: Tensor, crop: CropSpec) -> Tensor:
    """Return 0 for a blurred face in `images`, which are framed as `crop`, up to 1 for a sharp one."""
    fine, coarse = (_measure_contrast(images, crop, EYE_DISTANCE // factor) for factor in (1, 2))
    return compute_ramp(fine / (coarse + 1e-4), BLURRED_RATIO, SHARP_RATIO)


def _measure_contrast(images: Tensor, crop: CropSpec, eye_distance: int) -> Tensor:
    """Return the mean high-passed log luma of each face, at `eye_distance` pixels between its eyes."""
    luma = resize_images(compute_log_luma(images), round(crop.size * eye_distance / crop.eye_distance))
    x, y = get_face_coordinates(luma, crop)[0]
    detail = (luma - blur_images(blur_images(luma))).abs()
    return compute_weighted_mean(detail, (x.abs() < 0.7) & (y > -0.4) & (y < 1.3))
