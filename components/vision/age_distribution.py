"""Age as a probability distribution over evenly spaced years."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor


def build_soft_labels(years: Tensor, age_min: Tensor, age_max: Tensor) -> Tensor:
    """Return a distribution over `years` for each label: flat inside it, with tails that widen with age."""
    age_min, age_max = age_min[:, None], age_max[:, None]
    std = (1 + years[1] - years[0]) / 2 + age_min / 20
    return (-(((years - years.clamp(age_min, age_max)) / std) ** 2) / 2).softmax(1)


def compute_age_quantiles(probabilities: Tensor, years: Tensor, quantiles: Sequence[float]) -> np.ndarray:
    """Return the `quantiles` of each row of `probabilities` in years, as (rows, quantiles)."""
    bin_width = float(years[1] - years[0])
    bin_edges = np.arange(len(years) + 1) * bin_width - bin_width / 2
    cdfs = probabilities.cumsum(1).cpu().numpy()
    return np.array([np.interp(quantiles, np.pad(cdf, (1, 0)), bin_edges) for cdf in cdfs]).clip(0)
