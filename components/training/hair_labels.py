"""Hair labels from pixels: hair has the color and texture of its head's seeds, and the skin has others.

`x` is each pixel's absolute x and `y` its y, in eye distances from the eyes' midpoint.
"""

import cv2
import numpy as np
import torch
from torch import Tensor

from ..generation.hair_color import compute_ramp, compute_weighted_mean
from ..imaging.decoding import ImageArray

NECK_PRIOR = -0.4  # The chin's shadow often has the color of the hair.
BIN_COUNT = 16  # For each Lab channel.
LAB_ORIGIN, LAB_BIN_WIDTH = (0, 110, 105), (16, 4, 5)  # In OpenCV's 8-bit units.


def quantize_colors(images: ImageArray, size: int) -> Tensor:
    """Return the Lab histogram bin of each pixel of `images`, resized to `size`."""
    resized = (cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA) for image in images)
    lab = np.stack([cv2.cvtColor(image, cv2.COLOR_RGB2LAB) for image in resized])
    indices = ((lab - np.array(LAB_ORIGIN)) // LAB_BIN_WIDTH).clip(0, BIN_COUNT - 1)
    return torch.from_numpy(indices @ (BIN_COUNT**2, BIN_COUNT, 1))[:, None]


def measure_textures(images: ImageArray, size: int) -> Tensor:
    """Return the logarithm of the local contrast of fine detail in `images`, resized to `size`."""
    textures = []
    for image in images:
        luma = np.log(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + np.float32(20))
        detail = np.abs(luma - cv2.GaussianBlur(luma, (0, 0), len(luma) / size / 3))
        resized = cv2.resize(detail, (size, size), interpolation=cv2.INTER_AREA)
        textures.append(cv2.morphologyEx(resized, cv2.MORPH_OPEN, np.ones((3, 3))))  # Removes single edges.
    return (torch.from_numpy(np.stack(textures))[:, None] + 0.003).log()


def compare_textures(textures: Tensor, seeds: Tensor) -> Tensor:
    """Return a logit that is negative where an image is smoother than its hair, as a dark shadow is."""
    return 3 * (textures - compute_weighted_mean(textures, seeds) + 0.5).clamp(-1, 0.25)


def compute_hair_labels(
    bins: Tensor, seeds: Tensor, masks: Tensor, priors: Tensor, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Return soft hair labels, and weights that are low where the hair has the color of the skin.

    The hair's color comes from `seeds`, and the logits `priors` are fixed. Labels that followed the parser's
    `masks` alone would spread over the background.
    """
    is_cheek = (x < 0.6) & (y > 0.2) & (y < 0.6)
    is_forehead = (x < 0.45) & (y > -0.7) & (y < -0.35)
    is_face = (x < 0.8) & (y > -0.4) & ((y < 1.4) | (x < 0.6))
    bare_forehead = is_forehead * compute_ramp(compute_weighted_mean(masks, is_forehead), 1 / 3, 0)
    hair = _compute_color_likelihoods(bins, masks * seeds)
    skin = _compute_color_likelihoods(bins, (is_cheek + bare_forehead) * (1 - masks))
    other = _compute_color_likelihoods(bins, (1 - masks) ** 2)
    logits = (hair / other).log().clamp(-4, 4) + 0.3 * masks.clamp(0.03, 0.95).logit() + priors
    logits += NECK_PRIOR * ((x < 0.9) & (y > 1.4))
    skin_weights = torch.where(x < 1.1, 1, 0.2)  # Beside the face, that color is more likely blond hair.
    not_skin = hair / (hair + skin * skin_weights)
    labels = torch.sigmoid(1.5 * logits) * not_skin * ~is_face
    return labels.maximum(_trace_bangs(labels, not_skin, x, y)), 1 - 3.6 * not_skin * (1 - not_skin)


def _trace_bangs(labels: Tensor, not_skin: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Continue the `labels` above the forehead down each column, to the first skin or to the eyes.

    The tokens of bangs are like an eyebrow's, but an eyebrow has skin above it.
    """
    is_root = (y > -0.85) & (y <= -0.7)
    is_forehead = (x < 0.8) & (y > -0.7) & (y < -0.1)
    return torch.where(is_root, labels, not_skin.where(is_forehead, 1)).cummin(2).values * is_forehead


def _compute_color_likelihoods(bins: Tensor, weights: Tensor) -> Tensor:
    """Return each pixel's likelihood under its image's smoothed color histogram, weighted by `weights`."""
    histograms = weights.new_zeros(len(bins), BIN_COUNT**3)
    histograms.scatter_add_(1, bins.flatten(1), weights.flatten(1))
    indices = torch.arange(BIN_COUNT, device=bins.device)
    kernel = torch.exp(-((indices[:, None] - indices) ** 2) / 1.5)
    cubes = histograms.unflatten(1, [BIN_COUNT] * 3)
    smoothed = torch.einsum("nabc,ax,by,cz->nxyz", cubes, kernel, kernel, kernel).flatten(1)
    densities = smoothed / (smoothed.sum(1, keepdim=True) + 1e-3)
    return densities.gather(1, bins.flatten(1)).view_as(weights) + 1e-5
