"""The changes of an old face that are not skin texture: sagging tissue, and duller teeth and eyes.

A flow has the x and y displacement of each pixel, in eye distances.
"""

import torch
from torch import Tensor

from ..imaging.crop_spec import CropSpec
from ..models.fast.filters import resize_images
from .face_geometry import compute_ellipse_distances, get_face_coordinates, measure_cheek_color, sample_crops
from .hair_color import compute_ramp

SAGGING_REGIONS = {  # An ellipse in the atlas, and its outward and downward displacement at the center.
    "upper eyelids": ((0.6, -0.14, 0.22, 0.1), (0, 0.032)),
    "lower eyelids": ((0.5, 0.12, 0.2, 0.07), (0, -0.011)),
    "cheeks": ((0.6, 0.6, 0.3, 0.35), (-0.006, 0.03)),
    "nose tip": ((0, 0.62, 0.2, 0.15), (0, 0.018)),
    "nostrils": ((0.24, 0.56, 0.12, 0.15), (0.01, 0.003)),
    "earlobes": ((1.17, 0.75, 0.2, 0.3), (0.02, 0.07)),
    "upper lip": ((0, 0.9, 0.35, 0.07), (0, 0.027)),
    "lower lip": ((0, 1.2, 0.35, 0.1), (0, -0.04)),
    "jowls": ((0.7, 1.45, 0.28, 0.28), (0.035, 0.065)),
    "neck": ((0.7, 2.05, 0.3, 0.3), (0.035, 0)),
}
TEETH, EYES = (0, 1.05, 0.45, 0.2), (0.5, 0, 0.24, 0.12)  # Ellipses in an aligned crop.
DULLED_FRACTION = 0.5  # Of the amount by which a channel exceeds the skin's.
MAX_EXCESS = 0.3  # Without it, teeth beside dark skin would turn brown.


def compute_sag_flows(coordinates: Tensor) -> Tensor:
    """Return the flows of full sagging, for pixels that have the atlas `coordinates`."""
    regions = coordinates.new_tensor([ellipse + shift for ellipse, shift in SAGGING_REGIONS.values()])
    *ellipses, outward, downward = regions.T[..., None, None].unbind()
    distances = compute_ellipse_distances(coordinates, *ellipses)
    weights = (1 - distances.square() / 4).relu().square().square()  # Near a Gaussian, but 0 past 2.
    sides = (5 * coordinates[:, 0]).clamp(-1, 1)
    return torch.stack([sides * (weights * outward).sum(1), (weights * downward).sum(1)], 1)


def warp_images(images: Tensor, flows: Tensor, crop: CropSpec) -> Tensor:
    """Return `images`, which are framed as `crop`, displaced by `flows` of any size."""
    sources = get_face_coordinates(images, crop) - resize_images(flows, images.shape[-1])
    return sample_crops(images, crop, sources, "bicubic")


def compute_dulling_residuals(images: Tensor, crop: CropSpec) -> Tensor:
    """Return the residuals that move the teeth and the whites of the eyes toward the skin's color.

    `images` are from 0 to 1. No registration is needed, so in a video this follows the mouth and the lids.
    """
    positions = get_face_coordinates(images, crop)
    distances = compute_ellipse_distances(positions, *TEETH).minimum(
        compute_ellipse_distances(positions, *EYES)
    )
    excess = (images - measure_cheek_color(images, crop)).clamp(0.0, MAX_EXCESS)
    return -DULLED_FRACTION * compute_ramp(distances, 1.4, 0.8) * excess
