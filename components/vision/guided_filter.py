"""The fast guided filter (He and Sun, 2015), which fits a coarse mask to the edges of a color image."""

import torch
from torch import Tensor
from torch.nn import functional

from ..models.fast.filters import resize_images


def apply_box_filter(images: Tensor, radius: int) -> Tensor:
    """Return the mean of `images` over square windows of `radius`."""
    padded = functional.pad(images, [radius] * 4, "replicate")
    rows = functional.avg_pool2d(padded, (2 * radius + 1, 1), 1)
    return functional.avg_pool2d(rows, (1, 2 * radius + 1), 1)


def apply_triangle_filter(images: Tensor, radius: int) -> Tensor:
    """Apply the box filter of `radius` twice, which approximates a Gaussian."""
    return apply_box_filter(apply_box_filter(images, radius), radius)


def apply_guided_filter(guide: Tensor, mask: Tensor, radius: int, regularization: float) -> Tensor:
    """Return `mask` at the size of the RGB `guide`, as a linear function of its colors in each window.

    `radius` is in pixels of `mask`. A color variance under `regularization` does not count as an edge.
    """
    colors = resize_images(guide, mask.shape[-1])
    color_mean = apply_box_filter(colors, radius)
    mask_mean = apply_box_filter(mask, radius)
    covariance = apply_box_filter(colors * mask, radius) - color_mean * mask_mean
    diagonal = regularization * torch.eye(3, device=guide.device)[..., None, None]
    rows = [
        apply_box_filter(colors * colors[:, [index]], radius)
        - color_mean * color_mean[:, [index]]
        + diagonal[index]
        for index in range(3)
    ]

    # Cramer's rule, because ONNX has no linear solver.
    cofactors = [torch.linalg.cross(rows[index - 2], rows[index - 1], dim=1) for index in range(3)]
    slopes = torch.cat([(cofactor * covariance).sum(1, keepdim=True) for cofactor in cofactors], 1)
    slopes = slopes / (cofactors[0] * rows[0]).sum(1, keepdim=True)
    intercept = mask_mean - (slopes * color_mean).sum(1, keepdim=True)
    coefficients = resize_images(apply_box_filter(torch.cat([slopes, intercept], 1), radius), guide.shape[-1])
    return (coefficients[:, :3] * guide).sum(1, keepdim=True) + coefficients[:, 3:]
