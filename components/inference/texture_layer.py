"""Applying the texture model to a photo. Long hair leaves the face's crop, so it has a wider one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch

from ..imaging.crop_spec import CropSpec, Points, estimate_similarity_transform
from ..imaging.decoding import ImageArray
from ..runtime.tensors import create_autocast, normalize_images
from .compositing import FaceCrop, displace_pixels, measure_face_size

HAIR_MARGIN = 0.62
DOWNWARD_SHIFT = 0.14  # As a fraction of the crop's size.
# In eye distances from the crop's top, sides and bottom. A long fade looks like grown-out dye, not a seam.
TOP_FADE, SIDE_FADE, BOTTOM_FADE = 0.2, 0.6, 1.4
BOUNDARY_WIDTH = 0.3  # In eye distances: the blend between two people's hair.


@dataclass(frozen=True)
class HairCropSpec(CropSpec):
    """A framing that reaches from above the head to the chest."""

    @property
    def landmarks(self) -> Points:
        return super().landmarks - (0, DOWNWARD_SHIFT * self.size)


def select_hair_crop(landmarks: Points, max_size: int) -> HairCropSpec:
    """Return the hair's framing at the resolution of the face at `landmarks`, up to `max_size` pixels."""
    size = round(measure_face_size(landmarks, HairCropSpec(max_size, HAIR_MARGIN)))
    return HairCropSpec(min(max(size, 160), max_size), HAIR_MARGIN)


class TextureEdit(NamedTuple):
    """An edit of a hair crop: its pixels move by `flow`, if any sag, and then gain the sRGB `residual`."""

    residual: np.ndarray
    flow: np.ndarray | None  # The x and y in eye distances, at a lower resolution.


class EncodedTexture:
    """The hair and skin in `crop`, parsed once for any target age.

    `neighbors` are the landmarks of the image's other faces. What is nearer to them is unchanged.
    """

    def __init__(self, crop: FaceCrop, neighbors: Sequence[Points]) -> None:
        assert crop.generator.texture
        self.crop = crop
        self.model = crop.generator.texture
        device = self.model.hair.midpoint_range.device
        images = normalize_images(torch.from_numpy(crop.pixels[np.newaxis]).to(device))
        with torch.inference_mode(), create_autocast(device, crop.generator.precision):
            self.features = self.model.extract_features(images, crop.spec)
        self.weights = _compute_border_fade(crop.spec) * _compute_ownership(crop, neighbors)

    def estimate_source_age(self, age: float) -> float:
        """Return the source age for the target `age`, as `HeadGenerator` chooses it."""
        return self.crop.generator.adjust_source_age(float(self.features.source_ages), age)

    @torch.inference_mode()
    def compute_edit(self, age: float, source_age: float) -> TextureEdit:
        """Return the edit that changes the texture from `source_age` to `age`."""
        source_ages, ages = self.features.source_ages.new_tensor([[source_age], [age]])
        residual = self._fade_map(127.5 * self.model.compute_residuals(self.features, source_ages, ages))
        flows = self.model.compute_flows(self.features, source_ages, ages)
        if flows is None or not flows.any():
            return TextureEdit(residual, None)
        flow = self._fade_map(flows)
        return TextureEdit(apply_flow(residual, self.crop.spec, flow), flow)

    def _fade_map(self, maps: torch.Tensor) -> np.ndarray:
        """Return the first of `maps` with its channels last, faded out at the borders and on other people."""
        weights = cv2.resize(self.weights, maps.shape[2:])
        return np.asarray(maps[0].permute(1, 2, 0).cpu().numpy() * weights[..., None])


def apply_flow(pixels: np.ndarray, spec: CropSpec, flow: np.ndarray | None) -> np.ndarray:
    """Return `pixels`, which are framed as `spec`, displaced by the `flow` of the same face's hair crop."""
    if flow is None:
        return pixels
    flow_spec = HairCropSpec(len(flow), HAIR_MARGIN)
    return displace_pixels(pixels, flow_spec.reframe_image(flow * spec.eye_distance, spec))


def add_texture_residual(pixels: ImageArray, spec: CropSpec, residual: np.ndarray) -> ImageArray:
    """Return `pixels`, which are framed as `spec`, plus the `residual` of the same face's hair crop."""
    residual_spec = HairCropSpec(len(residual), HAIR_MARGIN)
    if residual_spec != spec:
        residual = residual_spec.reframe_image(residual, spec)
    return np.asarray(cv2.add(pixels, residual, dtype=cv2.CV_8U))


def apply_texture_edit(crop: FaceCrop, edit: TextureEdit) -> ImageArray:
    """Return the pixels of `crop` with the `edit` of the same face's hair crop."""
    return add_texture_residual(apply_flow(crop.pixels, crop.spec, edit.flow), crop.spec, edit.residual)


def _compute_border_fade(spec: CropSpec) -> np.ndarray:
    from_start = (np.arange(spec.size, dtype=np.float32) + 0.5) / spec.eye_distance
    from_end = from_start[::-1]
    vertical = np.minimum(from_start / TOP_FADE, from_end / BOTTOM_FADE)
    return np.outer(vertical.clip(0, 1), (np.minimum(from_start, from_end) / SIDE_FADE).clip(0, 1))


def _compute_ownership(crop: FaceCrop, neighbors: Sequence[Points]) -> np.ndarray:
    """Return 1 where `crop`'s face is the nearest, and 0 where one of `neighbors` is."""
    coarse = crop.spec.resize_to(64)
    x, y = coarse.face_coordinates
    image_to_face = estimate_similarity_transform(
        crop.landmarks + crop.box[:2], (coarse.landmarks - coarse.landmarks[:2].mean(0)) / coarse.eye_distance
    )
    weights = np.ones_like(x)
    for landmarks in neighbors:
        left_eye, right_eye = landmarks[:2] @ image_to_face[:, :2].T + image_to_face[:, 2]
        other_x, other_y = (left_eye + right_eye) / 2
        other_distance = np.hypot(x - other_x, y - other_y) / np.hypot(*(right_eye - left_eye))
        weights *= (0.5 + (other_distance - np.hypot(x, y)) / (2 * BOUNDARY_WIDTH)).clip(0, 1)
    return cv2.resize(weights, (crop.spec.size,) * 2)
