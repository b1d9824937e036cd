"""Extracting the wrinkles of each face, and blending those of many into one map. Depths are in log luma."""

import torch
from torch import Tensor
from torch.nn import functional

from ..generation.face_atlas import ATLAS_CROP
from ..generation.face_geometry import compute_ellipse_distances, get_face_coordinates
from ..generation.hair_color import compute_ramp
from ..models.fast.filters import blur_images, compute_gradients, resize_images
from ..vision.guided_filter import apply_triangle_filter

WRINKLE_RADIUS = 4  # In pixels of the atlas. Wider shading is the face generator's.
MAX_DEPTH = 0.25  # A greater difference is an edge.
EXAMPLE_COUNT = 32  # The old faces in the blend. Fewer would leave one person's skin in the model.
MEAN_GAIN, COARSE_GAIN, FINE_GAIN = 2.2, 0.7, 1.7
MAX_CONTRAST = 0.07  # The limit on the blend's local RMS.
CENTER_GAIN = 0.45  # Lines around the nose and mouth cost the most identity.


def extract_wrinkles(luma: Tensor, masks: Tensor) -> Tensor:
    """Return the log `luma` minus the mean of the nearby skin in `masks`, and 0 where there is no skin."""
    masks = resize_images(masks, luma.shape[-1])
    sums = apply_triangle_filter(torch.cat([luma * (masks + 1e-3), masks + 1e-3], 1), WRINKLE_RADIUS)
    return masks * MAX_DEPTH * torch.tanh((luma - sums[:, :1] / sums[:, 1:]) / MAX_DEPTH)


def blend_wrinkles(old: Tensor, young: Tensor) -> Tensor:
    """Return one map from the registered wrinkles of `old` and `young` faces.

    The difference of their means has only the folds that all old faces share. Each one's other lines are
    weighted by how well they follow the usual direction, which stray hairs, spots and noise do not.
    """
    old = (old + blur_images(old)) / 2  # Weakens sensor noise and JPEG artifacts.
    fine = old - apply_triangle_filter(old, 2)
    selected = _measure_line_strengths(fine).mean((1, 2, 3)).argsort(descending=True)[:EXAMPLE_COUNT]
    old, fine = old[selected], fine[selected]
    strengths = apply_triangle_filter(_measure_line_strengths(fine), 6)
    scores = ((strengths - strengths.mean(0)) / (strengths.std(0) + 1e-6)).clamp(max=1.8)
    weights = functional.normalize(scores.exp(), dim=0)  # A unit sum would fade the lines.
    details = COARSE_GAIN * (old - fine) + FINE_GAIN * fine
    lines = (weights * (details - details.mean(0))).sum(0, keepdim=True)
    blend = MEAN_GAIN * (old.mean(0) - blur_images(young).mean(0)) + lines
    blend = blend / (1 + apply_triangle_filter(blend.square(), 5) / MAX_CONTRAST**2).sqrt()
    return blend * _compute_position_gains(get_face_coordinates(blend, ATLAS_CROP))


def _compute_position_gains(coordinates: Tensor) -> Tensor:
    """Return less at the face's center, and near the outline, where most lines are registration errors."""
    y = coordinates[:, 1:]
    is_inside = compute_ramp(compute_ellipse_distances(coordinates, 0, 0.35, 1.05, 1.5), 1, 0.78)
    is_neck_or_temple = compute_ramp(y, -1.2, 0) * compute_ramp(y, 2.1, 1.9)
    is_center = compute_ramp(compute_ellipse_distances(coordinates, 0, 0.6, 0.75, 1.05), 1, 0.6)
    return is_inside.maximum(0.7 * is_neck_or_temple) * (1 - (1 - CENTER_GAIN) * is_center)


def _measure_line_strengths(wrinkles: Tensor) -> Tensor:
    """Return the structure tensor of each of `wrinkles`, projected on the orientation of their mean one."""
    dx, dy = compute_gradients(blur_images(wrinkles)).split(1, 1)
    tensors = apply_triangle_filter(torch.cat([dx**2 - dy**2, 2 * dx * dy], 1) / (dx.hypot(dy) + 1e-6), 4)
    return (tensors * functional.normalize(tensors.mean(0, keepdim=True))).sum(1, keepdim=True)
