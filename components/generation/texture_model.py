"""The texture model: the hair model and the wrinkle model, on one pass of the parser's backbone."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..imaging.crop_spec import CropSpec
from ..storage.model_directory import load_weights, save_weights
from .face_contrast import compute_contrast_gains
from .face_structure import compute_dulling_residuals
from .hair_model import HairFeatures, HairModel
from .wrinkle_model import SkinFeatures, WrinkleModel, compute_wrinkle_amounts

HAIR_FILE, WRINKLE_FILE = TEXTURE_FILES = "hair.safetensors", "wrinkles.safetensors"
WRINKLE_SHARE = 0.4  # With both in full, a face is older than its target, and half no longer verify.


class TextureFeatures(NamedTuple):
    """The result of `TextureModel.extract_features`."""

    hair: HairFeatures
    skin: SkinFeatures | None

    @property
    def source_ages(self) -> Tensor:
        """The estimated age of each face, in years."""
        return self.hair.source_ages


class TextureModel(nn.Module):
    """Changes the hair and the fine wrinkles, which are outside the face generator's crop or resolution."""

    def __init__(self, hair: HairModel, wrinkles: WrinkleModel | None) -> None:
        super().__init__()
        self.hair = hair
        self.wrinkles = wrinkles

    @classmethod
    def load_if_present(cls, directory: Path, device: torch.device | str = "cpu") -> Self | None:
        """Return the texture model stored in `directory`, on `device`, or None if there is none."""
        if not (directory / HAIR_FILE).exists():
            return None
        with torch.device("meta"):  # Random initialization would take longer than loading.
            model = cls(
                HairModel(pretrained=False), WrinkleModel() if (directory / WRINKLE_FILE).exists() else None
            )
        for network, name in model.to_empty(device=device)._list_networks():
            load_weights(network, directory / name)
        return model.eval()

    def save(self, directory: Path) -> None:
        """Write the model to `TEXTURE_FILES` in `directory`."""
        for network, name in self._list_networks():
            save_weights(network, directory / name)

    def _list_networks(self) -> list[tuple[nn.Module, str]]:
        """Return the networks and their files. `HAIR_FILE` is last, so it shows that a save has finished."""
        return [*([(self.wrinkles, WRINKLE_FILE)] if self.wrinkles else []), (self.hair, HAIR_FILE)]

    def extract_features(self, images: Tensor, crop: CropSpec) -> TextureFeatures:
        """Return the features of `images` in [-1, 1], which are framed as `crop`."""
        tokens = self.hair.parser.extract_tokens(images, crop)
        images = (images.contiguous() + 1) / 2  # Arithmetic on three interleaved channels is twice as slow.
        with torch.autocast(images.device.type, enabled=False):
            heads = self.hair.parse_heads(images, tokens, crop)
            return TextureFeatures(
                self.hair.extract_features(images, heads, crop),
                self.wrinkles(images, heads.tokens, heads.all_hair, crop) if self.wrinkles else None,
            )

    def compute_residuals(
        self, features: TextureFeatures, source_ages: Tensor, target_ages: Tensor
    ) -> Tensor:
        """Return the residuals for images in [-1, 1], from `source_ages` to `target_ages` in years."""
        residuals = self.hair.compute_residuals(features.hair, source_ages, target_ages)
        if features.skin:
            amounts = compute_wrinkle_amounts(source_ages, target_ages)
            residuals = residuals + amounts * features.skin.wrinkle_residuals
        return 2 * residuals

    def compute_flows(
        self, features: TextureFeatures, source_ages: Tensor, target_ages: Tensor
    ) -> Tensor | None:
        """Return the sagging from `source_ages` to `target_ages`, or None without a wrinkle model."""
        if not features.skin:
            return None
        return compute_wrinkle_amounts(source_ages, target_ages) * features.skin.sag_flows

    def dull_teeth_and_eyes(
        self, images: Tensor, crop: CropSpec, source_ages: Tensor, target_ages: Tensor
    ) -> Tensor:
        """Return `images` in [-1, 1], which are framed as `crop`, dulled by as much as they gain wrinkles."""
        if not self.wrinkles:
            return images
        residuals = compute_dulling_residuals((images + 1) / 2, crop)
        return images + 2 * compute_wrinkle_amounts(source_ages, target_ages) * residuals

    def compute_edit_strengths(
        self, images: Tensor, crop: CropSpec, source_ages: Tensor, target_ages: Tensor
    ) -> Tensor | float:
        """Return factors on the face generator's edit of `images` in [-1, 1], which are framed as `crop`.

        They leave part of the age gap to the wrinkles, and match the edit to the face's contrast.
        """
        if not self.wrinkles:
            return 1
        shares = 1 - WRINKLE_SHARE * compute_wrinkle_amounts(source_ages, target_ages) ** 1.5
        return shares * compute_contrast_gains((images + 1) / 2, crop)
