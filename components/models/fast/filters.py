"""Differentiable resizing and blurring of NCHW tensors."""

import torch
from torch import Tensor
from torch.nn import functional


def resize_images(images: Tensor, size: int, mode: str = "bilinear") -> Tensor:
    """Return square `images` at `size` pixels, antialiased if they shrink."""
    if images.shape[-1] == size:
        return images
    return functional.interpolate(images, (size, size), mode=mode, antialias=size < images.shape[-1])


def blur_images(images: Tensor) -> Tensor:
    """Apply the 3x3 binomial filter. Sums are much faster than a convolution of so few channels."""
    padded = functional.pad(images, (1, 1, 1, 1), "replicate")
    rows = torch.add(padded[..., :-2, :] + padded[..., 2:, :], padded[..., 1:-1, :], alpha=2)
    return torch.add(rows[..., :-2] + rows[..., 2:], rows[..., 1:-1], alpha=2) / 16


def compute_gradients(images: Tensor) -> Tensor:
    """Return the central differences of one-channel `images` along x and y, as two channels."""
    padded = functional.pad(images, (1, 1, 1, 1), "replicate")
    differences = (
        padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2],
        padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1],
    )
    return torch.cat(differences, 1) / 2
