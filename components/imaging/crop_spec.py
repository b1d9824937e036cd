"""Aligned face crops: their framing, the similarity warp and their JPEG encoding.

Coordinates are continuous: pixel i covers the interval from i to i + 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from ..age_groups import ADULT_AGE, AgeRange
from .decoding import ImageArray

Points = NDArray[np.floating]

# Eyes, nose tip and mouth corners in a unit square that extends from the forehead to the chin.
TEMPLATE = np.array([[0.30, 0.29], [0.70, 0.29], [0.50, 0.525], [0.32, 0.695], [0.68, 0.695]])
HEAD_MARGIN = 0.3
FACE_MARGIN = 0.1  # From the hairline to just under the chin.
JPEG_QUALITY = 95


@dataclass(frozen=True)
class CropSpec:
    """The framing of a square crop of `size` pixels.

    `margin` is added on each side of `TEMPLATE`'s square, as a fraction of that square's width.
    """

    size: int
    margin: float

    @property
    def landmarks(self) -> Points:
        """The five landmark positions in a crop, in pixels, with shape (5, 2)."""
        # Most of the added height is above the face, where the hair is.
        offset = self.margin * np.array([1.0, 1.5])
        return (TEMPLATE + offset) / (1 + 2 * self.margin) * self.size

    @property
    def eye_distance(self) -> float:
        """The distance between the eyes in a crop, in pixels."""
        return float(self.landmarks[1, 0] - self.landmarks[0, 0])

    @property
    def face_coordinates(self) -> np.ndarray:
        """The x and y of each pixel, in eye distances from the eyes' midpoint, as (2, size, size)."""
        centers = np.indices((self.size, self.size))[::-1] + 0.5
        return ((centers - self.landmarks[:2].mean(0)[:, None, None]) / self.eye_distance).astype(np.float32)

    def resize_to(self, size: int) -> Self:
        """Return the same framing with `size` pixels on a side."""
        return replace(self, size=size)

    def locate_window(self, margin: float) -> tuple[slice, slice]:
        """Return the rows and columns of a crop that have the framing of the smaller `margin`."""
        size = round(self.size * (1 + 2 * margin) / (1 + 2 * self.margin))
        left, top = (self.landmarks[0] - CropSpec(size, margin).landmarks[0]).round().astype(int).tolist()
        return slice(top, top + size), slice(left, left + size)

    def extract_face(self, photo: Mipmap, landmarks: Points) -> ImageArray:
        """Return the aligned crop of the face that has `landmarks` in `photo`."""
        matrix = estimate_similarity_transform(landmarks, self.landmarks)
        return photo.warp_affine(matrix, self.size, self.size, bicubic=True)

    def reframe_image(self, image: ImageArray, target: CropSpec) -> ImageArray:
        """Return `image`, which has this framing, warped to the `target` framing."""
        return target.extract_face(Mipmap(image), self.landmarks)


class Mipmap:
    """An image and its lazily computed half-size levels, for fast downscaling without aliasing."""

    def __init__(self, pixels: ImageArray) -> None:
        self.levels = [pixels]
        self.height, self.width = pixels.shape[:2]

    def warp_affine(self, matrix: Points, width: int, height: int, bicubic: bool = False) -> ImageArray:
        """Return the image warped by the 2x3 `matrix` to `width` by `height`, with replicated borders."""
        scale = math.hypot(matrix[0, 0], matrix[0, 1])
        level = self._build_levels(max(0, int(0.3 - math.log2(scale))))
        opencv_matrix = convert_to_opencv_matrix(matrix * (2**level, 2**level, 1))
        flags = cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR
        warped = cv2.warpAffine(
            self.levels[level], opencv_matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        return np.asarray(warped)

    def _build_levels(self, max_level: int) -> int:
        """Compute the levels up to `max_level`, and return the highest that the image's size allows."""
        while len(self.levels) <= max_level and min(self.levels[-1].shape[:2]) >= 2:
            last = self.levels[-1]
            height = last.shape[0] // 2
            width = last.shape[1] // 2
            half = cv2.resize(last[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
            self.levels.append(np.asarray(half))
        return min(max_level, len(self.levels) - 1)


def convert_to_opencv_matrix(matrix: Points) -> Points:
    """Return the 2x3 `matrix` in OpenCV's coordinates, where a pixel's index is its center."""
    (a, b, x), (c, d, y) = matrix.tolist()
    return np.array([[a, b, x + (a + b - 1) / 2], [c, d, y + (c + d - 1) / 2]])


def estimate_similarity_transform(source: Points, target: Points) -> Points:
    """Return the 2x3 rotation, scaling and translation that maps `source` to `target` by least squares."""
    complex_source = source @ (1, 1j)
    complex_target = target @ (1, 1j)
    centered = complex_source - complex_source.mean()
    linear = np.vdot(centered, complex_target) / np.vdot(centered, centered)
    shift = complex_target.mean() - linear * complex_source.mean()
    return np.array([[linear.real, -linear.imag, shift.real], [linear.imag, linear.real, shift.imag]])


def invert_transform(matrix: Points) -> Points:
    """Return the inverse of the 2x3 `matrix`. A least-squares fit in the other direction is not that."""
    return np.asarray(cv2.invertAffineTransform(matrix))


def encode_crop(image: ImageArray) -> bytes:
    """Return the RGB `image` as a JPEG at `JPEG_QUALITY`."""
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))[1].tobytes()


def decode_crop(data: bytes) -> ImageArray:
    """Return the RGB pixels of `data`, a JPEG from `encode_crop`."""
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB))


@dataclass(frozen=True)
class DatasetSpec:
    """The framing of the crops in a Parquet file and, for shards, their age groups."""

    crop: CropSpec
    groups: tuple[AgeRange, ...] = ()

    @property
    def removes_background(self) -> bool:
        """Whether there is a group of children. All groups are then masked, so the mask reveals no age."""
        return bool(self.groups) and self.groups[0][1] < ADULT_AGE

    @classmethod
    def from_json(cls, stored: dict) -> DatasetSpec:
        """Return the spec in the `crop` and `groups` keys of the JSON object `stored`."""
        groups = tuple((age_min, age_max) for age_min, age_max in stored["groups"])
        return cls(CropSpec(**stored["crop"]), groups)
