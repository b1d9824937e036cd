"""Mapping between a full-size image and a face crop.

The generator's output is never pasted. Only its residual (output minus input) is warped back and added,
so the image keeps its own detail.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import cv2
import numpy as np
from PIL import Image

from ..generation.trained_generator import TrainedGenerator
from ..imaging.crop_spec import (
    CropSpec,
    Mipmap,
    Points,
    convert_to_opencv_matrix,
    estimate_similarity_transform,
    invert_transform,
)
from ..imaging.decoding import ImageArray
from ..imaging.head_mask import compute_head_distance_map
from .monochrome import ToneCurve, fit_tone_curve

Box = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.

MAX_CROP_SIZE = 512
BOX_ALIGNMENT = 64  # At such an offset, a box has the same mipmap pixels as the whole image has in training.
FEATHER_FRACTION = 0.1  # The residual falls to zero over this fraction of the crop's size.
MIN_VISIBLE_LEVEL, MIN_VISIBLE_OFFSET = 0.5, 0.02  # In 8-bit levels, and in pixels.
MAX_CUBIC_SCALE = 1.2  # Below it, a wrinkle can be one pixel wide, and bilinear interpolation would fade it.


def measure_face_size(landmarks: Points, crop: CropSpec) -> float:
    """Return the side, in image pixels, of the square that `crop` covers around `landmarks`."""
    return crop.size / math.hypot(*estimate_similarity_transform(landmarks, crop.landmarks)[0, :2])


def select_crop(generator: TrainedGenerator, landmarks: Points, max_size: int = MAX_CROP_SIZE) -> CropSpec:
    """Return the training crop, enlarged to the face's resolution up to `max_size` if `generator` allows."""
    trained = generator.spec.crop
    if not generator.is_age_continuous:
        return trained
    face_size = round(measure_face_size(landmarks, trained))
    return trained.resize_to(max(trained.size, min(face_size, max_size)))


@dataclass(frozen=True)
class FaceCrop:
    """An aligned face, and the `box` of the image that contains it. `landmarks` are relative to the box."""

    generator: TrainedGenerator
    spec: CropSpec
    box: Box
    landmarks: Points
    box_pixels: Mipmap

    @classmethod
    def from_landmarks(
        cls,
        generator: TrainedGenerator,
        spec: CropSpec,
        landmarks: Points,
        image_size: tuple[int, int],
        read_box: Callable[[Box], Mipmap],
    ) -> Self:
        """Align the face at `landmarks`. `read_box` returns sRGB pixels of an image of (width, height)."""
        crop_to_image = invert_transform(estimate_similarity_transform(landmarks, spec.landmarks))
        box = _bound_rectangle(
            (0, 0, spec.size, spec.size), crop_to_image, (0, 0, *image_size), BOX_ALIGNMENT
        )
        return cls(generator, spec, box, landmarks - box[:2], read_box(box))

    @cached_property
    def aligned(self) -> ImageArray:
        """The sRGB crop."""
        return self.spec.extract_face(self.box_pixels, self.landmarks)

    def extract_thumbnail(self, size: int) -> ImageArray:
        """Return the sRGB crop at `size` pixels, without computing `aligned`."""
        matrix = estimate_similarity_transform(self.landmarks, self.spec.resize_to(size).landmarks)
        return self.box_pixels.warp_affine(matrix, size, size)

    @cached_property
    def pixels(self) -> ImageArray:
        """The generator's input."""
        return self.generator.preprocess_crop(self.aligned)

    @cached_property
    def tone_curve(self) -> ToneCurve | None:
        """The tone curve of a monochrome face, or None."""
        return fit_tone_curve(self.aligned)

    def match_tone(self, pixels: ImageArray) -> ImageArray:
        """Return the RGB `pixels` in the tone of this face if it is monochrome, or else unchanged."""
        return self.tone_curve.apply_tone(pixels) if self.tone_curve else pixels

    def warp_residual(self, residual: np.ndarray, feather: bool = True) -> tuple[Box, np.ndarray]:
        """Return the image's box that a float32 RGB `residual` of the crop changes, and its pixels there.

        `feather` limits it to the head.
        """
        if feather:
            residual = residual * _compute_feather_mask(self.spec)
        return self._warp_to_image(residual, MIN_VISIBLE_LEVEL)

    def compute_flow_residual(
        self, read_box: Callable[[Box], ImageArray], flow: np.ndarray
    ) -> tuple[Box, np.ndarray]:
        """Return the box and the RGB residual that displace the image by the crop's `flow`, in eye distances.

        `read_box` returns the image's own RGB pixels. Moving the crop's would leave finer edges behind.
        """
        crop_to_image = invert_transform(estimate_similarity_transform(self.landmarks, self.spec.landmarks))
        offsets = cv2.transform(flow, crop_to_image[:, :2] * self.spec.eye_distance)
        box, offsets = self._warp_to_image(offsets, MIN_VISIBLE_OFFSET)
        pixels = read_box(box)
        return box, cv2.subtract(displace_pixels(pixels, offsets), pixels, dtype=cv2.CV_32F)

    def _warp_to_image(self, values: np.ndarray, threshold: float) -> tuple[Box, np.ndarray]:
        """Return the image's box in which the crop's `values` exceed `threshold`, and their pixels there."""
        face_size = measure_face_size(self.landmarks, self.spec)
        if face_size < len(values):
            size = max(2, round(face_size))
            values = cv2.resize(values, (size, size), interpolation=cv2.INTER_AREA)
        template = self.spec.resize_to(len(values)).landmarks
        matrix = invert_transform(estimate_similarity_transform(self.landmarks + self.box[:2], template))
        is_small = cv2.inRange(values, (-threshold,) * values.shape[2], (threshold,) * values.shape[2])
        x, y, width, height = cv2.boundingRect(cv2.bitwise_not(is_small))
        box = _bound_rectangle((x - 2, y - 2, x + width + 2, y + height + 2), matrix, self.box, 2)
        left, top, right, bottom = box
        matrix[:, 2] -= left, top
        flags = cv2.INTER_CUBIC if face_size < MAX_CUBIC_SCALE * len(values) else cv2.INTER_LINEAR
        box_size = right - left, bottom - top
        return box, cv2.warpAffine(values, convert_to_opencv_matrix(matrix), box_size, flags=flags)


def _bound_rectangle(rectangle: Box, matrix: Points, limits: Box, alignment: int) -> Box:
    """Return a non-empty box within `limits` around `rectangle`, transformed by the 2x3 `matrix`.

    Its start is a multiple of `alignment`, and its end is even, so that it also fits subsampled chroma.
    """
    left, top, right, bottom = rectangle
    corners = np.array([[left, top, 1], [right, top, 1], [left, bottom, 1], [right, bottom, 1]]) @ matrix.T
    start = (corners.min(0) - 2).clip(limits[:2], np.subtract(limits[2:], 1)) // alignment * alignment
    end = (np.ceil(corners.max(0) / 2 + 1) * 2).clip(start + 2).clip(max=limits[2:])
    left, top, right, bottom = map(int, (*start, *end))
    return left, top, right, bottom


def add_residual(image: Image.Image, box: Box, residual: np.ndarray) -> None:
    """Add a float32 RGB `residual` to the pixels in `box` of an L, RGB or RGBA `image`, in place."""
    if image.mode != "RGB":
        residual = residual.mean(2) if image.mode == "L" else np.pad(residual, ((0, 0), (0, 0), (0, 1)))
    image.paste(Image.fromarray(cv2.add(np.asarray(image.crop(box)), residual, dtype=cv2.CV_8U)), box)


def displace_pixels(pixels: ImageArray, offsets: np.ndarray) -> ImageArray:
    """Return `pixels`, each moved by the x and y in the float32 `offsets`."""
    flags = cv2.INTER_CUBIC | cv2.WARP_RELATIVE_MAP
    return np.asarray(cv2.remap(pixels, -offsets, None, flags, borderMode=cv2.BORDER_REPLICATE))


@lru_cache(maxsize=8)
def _compute_feather_mask(crop: CropSpec) -> np.ndarray:
    """Return 1 on the face, with a smoothstep to 0 at the crop's border and around the head."""
    centers = (np.arange(crop.size) + 0.5) / crop.size
    border = np.minimum(centers, 1 - centers) / FEATHER_FRACTION
    head = (1 - compute_head_distance_map(crop)) / (2 * FEATHER_FRACTION)
    ramps = (ramp.clip(0, 1) for ramp in (border[:, None], border[None], head))
    return np.asarray(math.prod(ramp**2 * (3 - 2 * ramp) for ramp in ramps), np.float32)[..., None].repeat(
        3, 2
    )
