"""The losses that the models share. They are computed in float32."""

from torch import Tensor


def compute_lsgan_loss(scores: Tensor, target: float) -> Tensor:
    """Return the mean squared distance of discriminator `scores` from `target`: 1 for real, 0 for fake."""
    return (scores.float() - target).square().mean()


def compute_l1_loss(images: Tensor, targets: Tensor) -> Tensor:
    """Return the mean absolute difference between `images` and `targets`."""
    return (images.float() - targets).abs().mean()
