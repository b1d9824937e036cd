"""Random image augmentation, on uint8 RGB arrays."""

import cv2
import numpy as np

from ..imaging.decoding import ImageArray
from ..imaging.head_mask import BACKGROUND_VALUE


def translate_images(images: ImageArray, offsets: np.ndarray) -> ImageArray:
    """Shift each of the NHWC `images` by its integer (row, column) in `offsets`, replicating the edges."""
    margin = int(np.abs(offsets).max())
    padded = np.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)), "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:], (1, 2, 3))
    return windows[np.arange(len(images)), margin + offsets[:, 0], margin + offsets[:, 1], 0]


def augment_image(image: ImageArray, size: int, rng: np.random.Generator) -> ImageArray:
    """Return `image` at `size` pixels with a generator's typical artifacts, which must not count as age."""
    # Geometry and blur.
    image = np.asarray(cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA))
    matrix: np.ndarray = cv2.getRotationMatrix2D(
        (size / 2, size / 2), rng.normal(0, 4), rng.uniform(0.93, 1.1)
    )
    matrix[:, 2] += rng.normal(0, 0.025 * size, 2)
    warped = cv2.warpAffine(image, matrix, (size, size), borderMode=cv2.BORDER_REPLICATE)
    values: np.ndarray = warped.astype(np.float32)
    if rng.random() < 0.5:
        values = cv2.flip(values, 1)
    if rng.random() < 0.2:
        values = cv2.GaussianBlur(values, (0, 0), rng.uniform(0.4, 1.5))

    # Color and noise.
    saturation = 0.0 if rng.random() < 0.1 else rng.uniform(0.7, 1.3)
    contrast = rng.uniform(0.75, 1.25)
    color_matrix = (saturation * np.eye(3) + (1 - saturation) / 3) * rng.normal(contrast, 0.04, (3, 1))
    brightness = np.full(3, rng.normal(128 * (1 - contrast), 12))
    values = cv2.transform(values, np.column_stack([color_matrix, brightness]))
    if rng.random() < 0.2:
        values = values + rng.uniform(2, 12) * rng.standard_normal(values.shape, dtype=np.float32)

    # The plain background of a model with a group of children.
    if rng.random() < 0.1:
        rows, columns = np.indices((size, size)) / size - 0.5
        is_outside = np.hypot(columns / rng.uniform(0.35, 0.55), rows / rng.uniform(0.45, 0.6)) > 1
        values[is_outside] = BACKGROUND_VALUE
    return values.clip(0, 255).round().astype(np.uint8)
