"""Dense registration of a face to the mean of the training faces, across pose and expression.

Atlas coordinates are those of `CropSpec.face_coordinates`: eye distances from the eyes' midpoint.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..imaging.crop_spec import HEAD_MARGIN, CropSpec
from ..models.fast.filters import blur_images, compute_gradients, resize_images
from ..vision.guided_filter import apply_box_filter, apply_triangle_filter
from ..vision.hair_parser import TOKEN_CHANNELS
from .face_geometry import compute_ellipse_distances, get_face_coordinates, sample_crops
from .hair_color import compute_log_luma, compute_ramp

ATLAS_CROP = CropSpec(256, HEAD_MARGIN)
ATLAS_GRID_SIZE = 16  # The parser's tokens on a side of `ATLAS_CROP`.
PIXELS_PER_TOKEN = 8  # The resolution of the refinement.
MATCH_TEMPERATURE = 0.06
MATCH_DISTANCE = 0.25  # The standard deviation of a token's displacement, in eye distances.
REFINEMENT_STEPS = 5
REFINEMENT_DAMPING = 12  # A window with a smaller squared gradient moves less.


class Registration(NamedTuple):
    """The atlas x and y of each pixel, and of each token's own match in the atlas, with their cosine."""

    coordinates: Tensor
    matches: Tensor
    similarities: Tensor


class FaceAtlas(nn.Module):
    """The mean of registered faces, as centered tokens and as `extract_edges` gives them."""

    tokens: Tensor
    edges: Tensor

    def __init__(self) -> None:
        super().__init__()
        size = PIXELS_PER_TOKEN * ATLAS_GRID_SIZE
        self.register_buffer("tokens", torch.zeros(1, TOKEN_CHANNELS, ATLAS_GRID_SIZE, ATLAS_GRID_SIZE))
        self.register_buffer("edges", torch.zeros(1, 1, size, size))

    def register_faces(self, images: Tensor, tokens: Tensor, crop: CropSpec) -> Registration:
        """Register `images` from 0 to 1, which are framed as `crop` and have the centered `tokens`."""
        matches, similarities = self._match_tokens(tokens, crop)
        positions = get_face_coordinates(tokens, crop)
        weights = similarities.relu().square() * _compute_face_weights(positions) + 0.02
        sums = apply_box_filter(blur_images(torch.cat([(matches - positions) * weights, weights], 1)), 1)
        edges = extract_edges(images, PIXELS_PER_TOKEN * tokens.shape[-1])
        flow = resize_images(sums[:, :2] / sums[:, 2:], edges.shape[-1])
        return Registration(self._refine_flow(flow, edges, crop), matches, similarities)

    def _match_tokens(self, tokens: Tensor, crop: CropSpec) -> tuple[Tensor, Tensor]:
        """Return the position of each token's soft nearest neighbor in the atlas, and their cosine."""
        atlas_positions = get_face_coordinates(self.tokens, ATLAS_CROP)[0].flatten(1)[..., None, None]
        offsets = atlas_positions - get_face_coordinates(tokens, crop)[0, :, None]
        cosines = functional.conv2d(tokens, self.tokens[0].flatten(1).T[..., None, None])
        logits = cosines / MATCH_TEMPERATURE - offsets.square().sum(0) / (2 * MATCH_DISTANCE**2)
        attention = logits.softmax(1)
        return functional.conv2d(attention, atlas_positions), (attention * cosines).sum(1, keepdim=True)

    def _refine_flow(self, flow: Tensor, edges: Tensor, crop: CropSpec) -> Tensor:
        """Return atlas coordinates from `flow`, after Lucas-Kanade steps that fit the atlas to `edges`."""
        eye_distance = ATLAS_CROP.resize_to(self.edges.shape[-1]).eye_distance
        maps = torch.cat([self.edges, compute_gradients(self.edges) * eye_distance], 1)
        positions = get_face_coordinates(edges, crop)
        weights = _compute_face_weights(positions)
        coordinates = positions + flow
        for _ in range(REFINEMENT_STEPS):
            atlas_edges, gradients = sample_atlas(maps, coordinates).split([1, 2], 1)
            gradients = gradients * weights
            products = torch.cat([gradients * (edges - atlas_edges), gradients.square()], 1)
            sums = apply_triangle_filter(functional.avg_pool2d(products, 4), 1)
            steps = sums[:, :2] / (sums[:, 2:] + REFINEMENT_DAMPING)
            coordinates = coordinates + resize_images(blur_images(steps), edges.shape[-1])
        return coordinates


def sample_atlas(maps: Tensor, coordinates: Tensor, mode: str = "bilinear") -> Tensor:
    """Return the values at `coordinates` of `maps`, which are framed as `ATLAS_CROP`."""
    return sample_crops(maps, ATLAS_CROP, coordinates, mode)


def extract_edges(images: Tensor, size: int) -> Tensor:
    """Return the band-passed luma of `images` at `size` pixels, with its local contrast normalized."""
    luma = compute_log_luma(resize_images(images, size))
    edges = blur_images(luma) - apply_triangle_filter(luma, 4)
    return edges / (apply_triangle_filter(edges.square(), 6).sqrt() + 0.03)


def _compute_face_weights(coordinates: Tensor) -> Tensor:
    return compute_ramp(compute_ellipse_distances(coordinates, 0, 0.45, 1.15, 1.55), 1.15, 0.9)
