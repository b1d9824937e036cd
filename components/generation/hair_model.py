"""The hair model, which grays hair or restores its color by as much as the training faces show."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import resize_images
from ..vision.hair_parser import TOKEN_CHANNELS, HairParser
from .face_geometry import compute_head_distances, measure_cheek_color
from .facial_hair import FacialHairRegions, compute_facial_hair_residuals, locate_facial_hair
from .hair_color import (
    HairColors,
    compute_luma,
    compute_weighted_mean,
    render_gray_hair,
    render_pigmented_hair,
)
from .hair_matte import extract_hair_layer, remove_detached_regions

GRAYING_YEARS = 7  # The scale of the logistic curve of grayness against age.


class ParsedHeads(NamedTuple):
    """The centered tokens, the mean of the head's uncentered ones, and where the hair is."""

    tokens: Tensor
    pooled_tokens: Tensor
    scalp_hair: Tensor
    facial_hair: FacialHairRegions

    @property
    def all_hair(self) -> Tensor:
        """The masks of the scalp hair and the beard together."""
        return self.scalp_hair.maximum(resize_images(self.facial_hair.beard, self.scalp_hair.shape[-1]))


class HairFeatures(NamedTuple):
    """The residuals of full graying and of its reversal, and the ages that scale them."""

    gray_residuals: Tensor
    pigment_residuals: Tensor
    midpoint_ages: Tensor
    source_ages: Tensor


class HairModel(nn.Module):
    """The parser, and two linear regressors on its tokens.

    One gives the age at which a face's hair is half gray, which depends on its sex. The other gives the
    face's age, more accurately than the face generator does.
    """

    midpoint_range: Tensor

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.parser = HairParser(pretrained)
        self.midpoint_regressor = nn.Linear(TOKEN_CHANNELS, 1)
        self.age_regressor = nn.Linear(TOKEN_CHANNELS, 1)
        self.register_buffer("midpoint_range", torch.zeros(2))

    def parse_heads(self, images: Tensor, tokens: Tensor, crop: CropSpec) -> ParsedHeads:
        """Locate the hair in `images` from 0 to 1, which are framed as `crop` and have `tokens`."""
        centered = self.parser.center_tokens(tokens)
        logits = self.parser(centered)
        medium = resize_images(images, 2 * logits.shape[-1])
        regions = locate_facial_hair(medium, self.parser.score_facial_parts(centered), crop)
        masks = torch.sigmoid(2 * logits) * (1 - resize_images(regions.beard, logits.shape[-1]))
        return ParsedHeads(
            centered, pool_head_tokens(tokens, crop), remove_detached_regions(masks, crop), regions
        )

    def extract_features(self, images: Tensor, heads: ParsedHeads, crop: CropSpec) -> HairFeatures:
        """Return the features of `images` from 0 to 1, which are framed as `crop` and parsed as `heads`."""
        _, pooled_tokens, masks, regions = heads
        colors = measure_colors(regions.images, masks, crop)
        mattes, hair = extract_hair_layer(images, regions.images, masks)
        facial_gray, facial_pigment = compute_facial_hair_residuals(images, regions, colors.skin, crop)
        return HairFeatures(
            torch.lerp(facial_gray, render_gray_hair(hair, colors) - hair, mattes),
            torch.lerp(facial_pigment, render_pigmented_hair(hair, colors) - hair, mattes),
            self.midpoint_regressor(pooled_tokens)[:, 0].clamp(
                self.midpoint_range[0], self.midpoint_range[1]
            ),
            self.age_regressor(pooled_tokens)[:, 0],
        )

    def compute_residuals(self, features: HairFeatures, source_ages: Tensor, target_ages: Tensor) -> Tensor:
        """Return the residuals that change the hair from `source_ages` to `target_ages`, in years."""
        source, target = (
            compute_grayness(ages, features.midpoint_ages)[:, None, None, None]
            for ages in (source_ages, target_ages)
        )
        # Each is the fraction of what can still change. The floor keeps it small at the curve's flat ends.
        graying = (target - source).relu() / (1 - source).clamp(min=0.5)
        pigmenting = (source - target).relu() / source.clamp(min=0.5)
        lightening = compute_luma(features.gray_residuals)
        fading = 1 - (1 - graying) ** 3  # Hair loses its hue first. Half-gray red hair would look pink.
        return (
            graying * lightening
            + fading * (features.gray_residuals - lightening)
            + pigmenting * features.pigment_residuals
        )


def compute_grayness(ages: Tensor, midpoint_ages: Tensor) -> Tensor:
    """Return the gray fraction of hair at `ages`, which is one half at `midpoint_ages`."""
    return torch.sigmoid((ages - midpoint_ages) / GRAYING_YEARS)


def pool_head_tokens(tokens: Tensor, crop: CropSpec) -> Tensor:
    """Return the mean of the `tokens` on the head, for images that are framed as `crop`."""
    return compute_weighted_mean(tokens, compute_head_distances(tokens, crop) < 0.8).flatten(1)


def measure_colors(images: Tensor, masks: Tensor, crop: CropSpec) -> HairColors:
    """Return the colors of the cheeks, and of the hair in `masks` near the head. `images` are from 0 to 1."""
    images = resize_images(images, masks.shape[-1])
    hair_weights = masks**3 * (compute_head_distances(masks, crop) < 1)
    return HairColors(compute_weighted_mean(images, hair_weights), measure_cheek_color(images, crop))
