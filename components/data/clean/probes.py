"""MLP probes fitted to a frozen backbone's features, for age and for occlusion."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime.tensors import has_bf16
from ...vision.age_distribution import build_soft_labels, compute_age_quantiles
from ..measure.feature_store import compute_rolling_median_by_age

FOLD_COUNT = 4
BATCH_SIZE = 256
FACES_PER_FEATURE = 2.5  # With fewer faces per feature, the age probe trains for fewer steps.
AGE_BINS = torch.arange(0, 102, 3.0)
# Labels more than this many years from the first estimate are excluded from the second fit.
MAX_INLIER_ERROR = 22
# A label within this many years of the estimate is never an outlier.
MIN_OUTLIER_ERROR = 14


def compute_age_surprise(faces: pd.DataFrame, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold age estimate from `features` and the label's surprise, for each of `faces`.

    The surprise is the label's negative log-likelihood, less the median among faces of a similar age.
    """
    folds = pd.factorize(faces["person"].fillna(faces["digest"]), sort=True)[0] % FOLD_COUNT
    age_min, age_max = (
        faces[column].to_numpy(np.float32).clip(max=AGE_BINS[-1].item()) for column in ("age_min", "age_max")
    )
    labels = build_soft_labels(AGE_BINS, torch.from_numpy(age_min), torch.from_numpy(age_max))
    age_probabilities = torch.empty_like(labels)
    errors = np.zeros(len(faces))
    # Full-length training on a small dataset is overconfident, and rejects twice as many correct labels.
    step_fraction = np.clip(len(features) / (FACES_PER_FEATURE * features.shape[1]), 0.2, 1)
    for steps in (round(130 * step_fraction), round(400 * step_fraction)):
        for fold in range(FOLD_COUNT):  # Folds are disjoint by person.
            rows = np.flatnonzero((folds != fold) & (errors < MAX_INLIER_ERROR))
            if len(rows):
                age_probabilities[folds == fold] = _fit_and_predict(
                    features, labels, [rows], steps, np.flatnonzero(folds == fold)
                )
            else:
                age_probabilities[folds == fold] = labels[folds == fold]
        estimates = compute_age_quantiles(age_probabilities, AGE_BINS, [0.5])[:, 0]
        errors = np.abs(estimates - estimates.clip(age_min, age_max))

    surprise = -(age_probabilities * labels).sum(1).clamp(min=1e-12).log().numpy()
    median_surprise = compute_rolling_median_by_age(
        np.where(errors < MAX_INLIER_ERROR, surprise, np.nan), faces["age"].to_numpy()
    )
    return estimates, np.where(errors > MIN_OUTLIER_ERROR, surprise - np.nan_to_num(median_surprise), 0)


def predict_occlusion_probabilities(features: np.ndarray, occluded_features: np.ndarray) -> np.ndarray:
    """Fit a classifier of `features` against `occluded_features`, and return P(occluded) for `features`."""
    original_rows = np.arange(len(features))
    occluded_rows = len(features) + np.arange(len(occluded_features))
    labels = torch.eye(2).repeat_interleave(torch.tensor([len(original_rows), len(occluded_rows)]), 0)
    return _fit_and_predict(
        np.concatenate([features, occluded_features]),
        labels,
        [original_rows, occluded_rows],
        60,
        original_rows,
    )[:, 1].numpy()


def _fit_and_predict(
    features: np.ndarray, labels: Tensor, row_groups: list[np.ndarray], steps: int, query_rows: np.ndarray
) -> Tensor:
    """Train on batches drawn equally from `row_groups`, and return the probabilities for `query_rows`."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    inputs = torch.from_numpy(features)
    std, mean = torch.std_mean(inputs[torch.from_numpy(rng.choice(len(inputs), 4096))].float(), 0)
    network = nn.Sequential(
        nn.Linear(len(mean), 256), nn.GELU(), nn.Dropout(0.3), nn.Linear(256, labels.shape[1])
    )

    def compute_logits(rows: np.ndarray) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(torch.device("cpu"))):
            return network(inputs[rows].float().sub_(mean).div_(std + 1)).float()

    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.3, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 30, 1 - step / steps)
        rows = np.concatenate([rng.choice(group, BATCH_SIZE // len(row_groups)) for group in row_groups])
        functional.cross_entropy(compute_logits(rows), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.eval().requires_grad_(False)
    return torch.cat(
        [compute_logits(rows) for rows in np.array_split(query_rows, len(query_rows) // 4096 + 1)]
    ).softmax(1)
