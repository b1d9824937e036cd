"""Inception Score, Fréchet Inception Distance (FID) and Kernel Inception Distance (KID)."""

import numpy as np
import torch
from scipy.special import rel_entr
from torch.nn import functional

from ..imaging.decoding import ImageArray
from ..runtime.devices import select_device
from ..runtime.tensors import create_autocast, move_to_device, normalize_images, select_batch_size
from ..settings import ComputeSettings
from ..vision.backbone import Backbone

FACES_PER_SPLIT = 50
MAX_SPLITS = 10


class Inception:
    """The pretrained timm classifier `name`, as the feature extractor of the image-quality metrics."""

    def __init__(self, name: str, compute: ComputeSettings) -> None:
        self.name = name
        self.device = select_device(compute)
        self.precision = compute.precision
        self.backbone = move_to_device(Backbone(name, pretrained=True).eval(), self.device)

    @torch.inference_mode()
    def __call__(self, images: ImageArray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pooled features and the class probabilities of `images`."""
        inputs = normalize_images(torch.from_numpy(images).to(self.device))
        inputs = functional.interpolate(inputs, self.backbone.input_size, mode="bilinear", antialias=True)
        batch_size = select_batch_size(self.device, self.backbone.input_size)
        batches = self.backbone.standardize_images(inputs).split(batch_size)
        network = self.backbone.network
        with create_autocast(self.device, self.precision):
            feature_maps = torch.cat([network.forward_features(batch) for batch in batches])
        features = network.forward_head(feature_maps.float(), pre_logits=True)
        logits = network.forward_head(feature_maps.float())
        return features.cpu().numpy(), logits.softmax(1).cpu().numpy()


def compute_inception_score(probabilities: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of the score over splits of the class `probabilities`."""
    splits = np.array_split(probabilities, np.clip(len(probabilities) // FACES_PER_SPLIT, 1, MAX_SPLITS))
    scores = [np.exp(rel_entr(split, split.mean(0)).sum(1).mean()) for split in splits]
    return float(np.mean(scores)), float(np.std(scores, ddof=1)) if len(scores) > 1 else np.nan


def compute_fid(first: np.ndarray, second: np.ndarray) -> float:
    """Return the FID between two (face count, feature count) arrays."""
    a, b = ((rows - rows.mean(0)).astype(float) / np.sqrt(len(rows) - 1) for rows in (first, second))
    # The trace of the square root of the covariances' product, without forming 2048 x 2048 matrices.
    cross_trace = np.linalg.svd(a @ b.T, compute_uv=False).sum()
    mean_term = ((first.mean(0) - second.mean(0)) ** 2).sum()
    return float(mean_term + (a**2).sum() + (b**2).sum() - 2 * cross_trace)


def compute_kid(first: np.ndarray, second: np.ndarray) -> float:
    """Return the KID between two feature arrays. Unlike FID, it is unbiased at any face count."""

    def compute_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.astype(float) @ b.T.astype(float) / a.shape[1] + 1) ** 3

    within_sum = sum(
        compute_kernel(rows, rows)[~np.eye(len(rows), dtype=bool)].mean() for rows in (first, second)
    )
    return float(within_sum - 2 * compute_kernel(first, second).mean())
