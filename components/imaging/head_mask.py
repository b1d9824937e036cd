"""Background removal around a head, by GrabCut or by a portrait-matting model."""

import cv2
import numpy as np

from .crop_spec import CropSpec
from .decoding import ImageArray
from .matting import MattingModel

BACKGROUND_VALUE = 128
WORKING_SIZE = 64
FADE_FRACTION = 0.05  # A matte fades to 0 over this outer fraction of the largest seed ellipse.
# The GrabCut label, then the y offset from the eyes' midpoint and both semi-axes, in eye distances.
SEED_ELLIPSES = (
    (cv2.GC_PR_BGD, 0.05, 1.65, 2.05),
    (cv2.GC_PR_FGD, 0.15, 1.25, 1.75),
    (cv2.GC_FGD, 0.45, 0.85, 1.15),
    (cv2.GC_FGD, -0.7, 0.55, 0.8),  # Includes hair in the foreground color model.
)


def compute_head_distance_map(crop: CropSpec) -> np.ndarray:
    """Return, for each pixel of `crop`, 0 at the head's center and 1 on the largest seed ellipse."""
    return _compute_ellipse_distances(crop, *SEED_ELLIPSES[0][1:])


def _compute_ellipse_distances(crop: CropSpec, y_offset: float, width: float, height: float) -> np.ndarray:
    x, y = crop.face_coordinates
    return np.hypot(x / width, (y - y_offset) / height)


def remove_background(image: ImageArray, crop: CropSpec, matting: MattingModel | None = None) -> ImageArray:
    """Return `image`, framed as `crop`, with everything but the head set to `BACKGROUND_VALUE`.

    The matte comes from `matting`, or else from GrabCut. Pixels outside the largest seed ellipse, such as
    the body, are always removed.
    """
    matte = (
        matting(image) * ((1 - compute_head_distance_map(crop)) / FADE_FRACTION).clip(0, 1)
        if matting
        else _segment_with_grabcut(image, crop)
    )
    alpha = matte.clip(0, 1)[..., None]
    return (BACKGROUND_VALUE + alpha * (image.astype(np.float32) - BACKGROUND_VALUE)).round().astype(np.uint8)


def _segment_with_grabcut(image: ImageArray, crop: CropSpec) -> np.ndarray:
    """Return an unclipped matte for `image`, initialized from the landmark positions of `crop`."""
    working_crop = CropSpec(WORKING_SIZE, crop.margin)
    x, y = working_crop.landmarks[:2].mean(0)
    labels = np.full((WORKING_SIZE, WORKING_SIZE), cv2.GC_BGD, np.uint8)
    for label, *ellipse in SEED_ELLIPSES:
        labels[_compute_ellipse_distances(working_crop, *ellipse) <= 1] = label

    downscaled = cv2.resize(image, labels.shape, interpolation=cv2.INTER_AREA)
    cv2.setRNGSeed(0)  # GrabCut starts from k-means.
    cv2.grabCut(
        downscaled, labels, (0, 0, 0, 0), np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_MASK
    )

    foreground = np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD)).astype(np.uint8)
    components = cv2.connectedComponents(foreground)[1]
    matte = cv2.GaussianBlur((components == components[int(y), int(x)]).astype(np.float32), (0, 0), 1.2)
    return 3 * cv2.resize(matte, (crop.size, crop.size)) - 1
