"""Finding eyeglasses, whose thin frames the face generator would smooth away as wrinkles."""

from torch import Tensor
from torch.nn import functional

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import resize_images
from .face_geometry import compute_ellipse_distances, get_face_coordinates
from .hair_color import compute_log_luma, compute_ramp, compute_weighted_mean

EYE_DISTANCE = 32  # In pixels. A wire frame is about one wide.
FRAMES = (0.5, 0.08, 0.55, 0.42)  # An ellipse in an aligned crop.
BARE_SCORE, FRAME_SCORE = 0.3, 0.7  # Three quarters of old faces score beyond these, on the correct side.


def locate_glasses(images: Tensor, crop: CropSpec) -> Tensor:
    """Return masks around any glasses, at `crop.size`. `images` are from 0 to 1, of any size."""
    luma = resize_images(compute_log_luma(images), round(crop.size * EYE_DISTANCE / crop.eye_distance))
    has_glasses = compute_ramp(_score_glasses(luma, crop), BARE_SCORE, FRAME_SCORE)
    distances = compute_ellipse_distances(images.new_tensor(crop.face_coordinates)[None], *FRAMES)
    return has_glasses * compute_ramp(distances, 1.25, 1)


def _score_glasses(luma: Tensor, crop: CropSpec) -> Tensor:
    """Return the contrast of the lines across the nose and under both eyes, against the face's own."""
    x, y = get_face_coordinates(luma, crop)[0]
    curvatures = functional.pad(luma[:, :, 2:] - 2 * luma[:, :, 1:-1] + luma[:, :, :-2], (0, 0, 1, 1))
    lines = functional.avg_pool2d(curvatures, (1, 3), 1, (0, 1)).abs()
    bridge, left_rim, right_rim = (
        (lines * is_region).amax((2, 3), keepdim=True)
        for is_region in (
            (x.abs() < 0.08) & (y > -0.3) & (y < 0.15),
            *(((x - center).abs() < 0.15) & (y > 0.25) & (y < 0.6) for center in (-0.55, 0.55)),
        )
    )
    typical = compute_weighted_mean(lines, (x.abs() < 0.6) & (y > 0.2) & (y < 1.5))
    return bridge * left_rim.minimum(right_rim) / (typical + 1e-3)
