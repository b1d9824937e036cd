"""A generator for whole heads, made of a face generator and an optional texture model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..imaging.crop_spec import CropSpec
from ..models.base import AgeGenerator, GeneratorOutput
from ..models.fast.generator import EditGenerator
from .eyeglasses import locate_glasses
from .face_structure import warp_images
from .texture_model import TextureFeatures, TextureModel

FEATHER_FRACTION = 0.06  # The face's residual falls to zero over this fraction of its window.
ESTIMATE_ERROR_YEARS = 10  # About the RMS error of an estimated source age.


class EncodedHeads(NamedTuple):
    """The result of `HeadGenerator.encode`. It has either `face` or `texture`."""

    images: Tensor
    face: Any = None
    texture: TextureFeatures | None = None


class HeadGenerator(AgeGenerator):
    """Takes images of any size framed as `crop`. `face_network` sees the window with `face_margin`.

    The texture changes first, so that the sagging and the face's warp move the new hair and wrinkles too.
    With `has_aged_texture`, the caller has applied the residuals and the flows of `texture` to the images.
    """

    is_age_continuous = True

    def __init__(
        self,
        face_network: EditGenerator,
        crop: CropSpec,
        face_margin: float,
        texture: TextureModel | None,
        has_aged_texture: bool,
    ) -> None:
        super().__init__()
        self.face_network = face_network
        self.crop = crop
        self.face_margin = face_margin
        self.texture = texture
        self.has_aged_texture = has_aged_texture

    def encode(self, images: Tensor) -> EncodedHeads:
        crop = self.crop.resize_to(images.shape[-1])
        if self.texture and not self.has_aged_texture:
            return EncodedHeads(images, texture=self.texture.extract_features(images, crop))
        return EncodedHeads(
            images, self.face_network.encode(images[..., *crop.locate_window(self.face_margin)])
        )

    def decode(
        self, features: EncodedHeads, ages: Tensor, source_ages: Tensor | None = None
    ) -> GeneratorOutput:
        images, face_features, texture_features = features
        size = images.shape[-1]
        crop = self.crop.resize_to(size)
        rows, columns = crop.locate_window(self.face_margin)
        if source_ages is None:
            source_ages = shrink_age_gaps(self.get_source_ages(features), ages)
        if self.texture and texture_features:
            residuals = self.texture.compute_residuals(texture_features, source_ages, ages)
            flows = self.texture.compute_flows(texture_features, source_ages, ages)
            images = images + residuals
            images = (images if flows is None else warp_images(images, flows, crop)).clamp(-1, 1)
            face_features = self.face_network.encode(images[..., rows, columns])
        strengths = (
            self.texture.compute_edit_strengths(images, crop, source_ages, ages) if self.texture else 1
        )
        face_crop = CropSpec(self.face_network.image_size, self.face_margin)
        sharp_masks = locate_glasses((images[..., rows, columns] + 1) / 2, face_crop)
        faces, masks = self.face_network.decode(face_features, ages, source_ages, strengths, sharp_masks)
        padding = columns.start, size - columns.stop, rows.start, size - rows.stop
        feather = _compute_feather_mask(faces.shape[-1], images.device)
        outputs = images + functional.pad((faces - images[..., rows, columns]) * feather, padding)
        if self.texture:
            outputs = self.texture.dull_teeth_and_eyes(outputs, crop, source_ages, ages)
        if masks is not None:
            masks = functional.interpolate(masks, faces.shape[-1], mode="bilinear")
            masks = 1 - functional.pad((1 - masks) * feather, padding)
        return GeneratorOutput(outputs.clamp(-1, 1), masks)

    def get_source_ages(self, features: EncodedHeads) -> Tensor:
        if features.texture:
            return features.texture.source_ages
        return self.face_network.get_source_ages(features.face)


def shrink_age_gaps(estimates: Tensor, target_ages: Tensor) -> Tensor:
    """Return source ages for the `estimates`, moved toward `target_ages` that are within their error.

    Such a gap is more likely the estimate's error than a change that the face needs.
    """
    gaps = target_ages - estimates
    return estimates + gaps * torch.exp(-((gaps / ESTIMATE_ERROR_YEARS) ** 2))


def _compute_feather_mask(size: int, device: torch.device) -> Tensor:
    centers = (torch.arange(size, device=device) + 0.5) / size
    ramp = (centers.minimum(1 - centers) / FEATHER_FRACTION).clamp(max=1)
    return ramp[:, None] * ramp
