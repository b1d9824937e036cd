"""Training batches. Each depends only on the seed and the step, so a resumed run sees the same ones.

Every worker draws the whole global batch, and decodes only its own rows.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from ..data.bucket import compute_midpoint_ages
from ..data.shard.pairing_attributes import ATTRIBUTE_WEIGHTS, PAIRING_ATTRIBUTES_COLUMN
from ..runtime.distributed import get_rank_slice
from .augmentation import translate_images
from .face_dataset import TrainingDataset

AGE_BAND_YEARS = 10
PARTNER_AGE_DRAWS = 8
PARTNER_CANDIDATE_COUNT = 64
CATEGORY_PENALTY = 20  # What a different sex or ethnicity adds to the squared distance between attributes.


class EpochShuffler:
    """An endless sequence of `rows`, with a new permutation in every epoch."""

    def __init__(self, rows: np.ndarray, seed: int) -> None:
        self.row_count = len(rows)
        self._permute = lru_cache(4)(lambda epoch: np.random.default_rng([seed, 0, epoch]).permutation(rows))

    def get_batch(self, step: int, batch_size: int) -> np.ndarray:
        """Return the `batch_size` rows of `step`."""
        positions = range(step * batch_size, (step + 1) * batch_size)
        return np.array(
            [self._permute(index // self.row_count)[index % self.row_count] for index in positions]
        )


class RowPartition:
    """The dataset's rows by their label in `labels`, which are integers from 0, for vectorized sampling."""

    def __init__(self, labels: np.ndarray) -> None:
        self.rows = np.argsort(labels, kind="stable")
        self.sizes = np.bincount(labels)
        self.starts = np.cumsum(self.sizes) - self.sizes

    def draw_rows(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a uniformly random row with each of `labels`, in the same shape."""
        return self.rows[self.starts[labels] + rng.integers(self.sizes[labels])]


class RandomPairSampler:
    """Batches of faces from `source_groups`, their groups, random faces of other groups, and those groups."""

    def __init__(
        self, dataset: TrainingDataset, source_groups: Sequence[int], batch_size: int, seed: int
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.seed = seed
        self.groups = dataset.labels["group"].to_numpy().astype(np.int64)
        self.partition = RowPartition(self.groups)
        self.shuffler = EpochShuffler(np.flatnonzero(np.isin(self.groups, source_groups)), seed)

    def __call__(self, step: int) -> list[torch.Tensor]:
        rng = np.random.default_rng([self.seed, 1, step])
        group_count = len(self.dataset.spec.groups)
        sources = self.shuffler.get_batch(step, self.batch_size)
        target_groups = (self.groups[sources] + rng.integers(1, group_count, self.batch_size)) % group_count
        reals = self.partition.draw_rows(target_groups, rng)
        is_mirrored = rng.random((2, self.batch_size)) < 0.5

        rank_slice = get_rank_slice(self.batch_size)
        batch = []
        for rows, flips in zip(
            (sources[rank_slice], reals[rank_slice]), is_mirrored[:, rank_slice], strict=True
        ):
            batch += [self.dataset.load_images(rows, flips), self.groups[rows]]
        return [torch.from_numpy(array) for array in batch]


class MatchedPairSampler:
    """Batches of faces, their ages in years, similar faces of other age groups, and those ages.

    Without the matching, a model learns whatever else is common among the old, such as glasses, as age.
    """

    def __init__(self, dataset: TrainingDataset, batch_size: int, seed: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.seed = seed
        labels = dataset.labels.to_pandas()
        self.ages = compute_midpoint_ages(dataset.labels)
        self.groups = labels["group"].to_numpy()
        attributes = np.stack(labels[PAIRING_ATTRIBUTES_COLUMN])
        self.attributes = attributes / (attributes.std(0) + 1e-6) * ATTRIBUTE_WEIGHTS
        self.category_codes = np.stack([labels[name].factorize()[0] for name in ("sex", "ethnicity")], 1)

        # Rare ages are oversampled, but only by a square root, so that a few faces do not dominate them.
        age_bands = (self.ages // AGE_BAND_YEARS).astype(int)
        weights = np.bincount(age_bands)[age_bands] ** -0.5
        self.strata = labels.groupby([self.groups, age_bands]).ngroup().to_numpy()
        self.partition = RowPartition(self.strata)
        stratum_weights = np.bincount(self.strata, weights)
        stratum_groups = self.groups[self.partition.rows[self.partition.starts]]
        # The first face of a pair is also balanced by sex, and its partner is matched to it.
        cells = labels.groupby([age_bands, self.category_codes[:, 0]]).ngroup().to_numpy()
        self.row_cdf = _build_cdf(np.bincount(cells)[cells] ** -0.5)
        # Row g is the distribution of the strata outside group g.
        is_other_group = np.arange(self.groups.max() + 1)[:, None] != stratum_groups
        self.other_group_cdfs = _build_cdf(stratum_weights * is_other_group)

    def __call__(self, step: int) -> list[torch.Tensor]:
        rng = np.random.default_rng([self.seed, 2, step])
        first = self.row_cdf.searchsorted(rng.random(self.batch_size), "right")
        second = self._match_partners(first, rng)
        is_mirrored = rng.random(self.batch_size) < 0.5
        # Whole-pixel shifts blur nothing, and keep the discriminators from memorizing images.
        shifts = rng.normal(0, self.dataset.spec.crop.size / 64, (2, self.batch_size, 2)).round().astype(int)

        rank_slice = get_rank_slice(self.batch_size)
        batch = []
        for rows, offsets in zip((first[rank_slice], second[rank_slice]), shifts[:, rank_slice], strict=True):
            images = self.dataset.load_images(rows, is_mirrored[rank_slice])
            batch += [translate_images(images, offsets), self.ages[rows]]
        return [torch.from_numpy(array) for array in batch]

    def _match_partners(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each of `rows`, draw an age band, favoring large age gaps, and return a similar face in it."""
        batch_indices = np.arange(len(rows))
        cdfs = self.other_group_cdfs[self.groups[rows], None]
        others = self.partition.draw_rows(
            _draw_indices(cdfs, rng.random((len(rows), PARTNER_AGE_DRAWS))), rng
        )
        gap_cdfs = _build_cdf(np.abs(self.ages[others] - self.ages[rows, None]))
        strata = self.strata[others[batch_indices, _draw_indices(gap_cdfs, rng.random(len(rows)))]]

        candidates = self.partition.draw_rows(strata[:, None].repeat(PARTNER_CANDIDATE_COUNT, 1), rng)
        distances = ((self.attributes[candidates] - self.attributes[rows, None]) ** 2).sum(2)
        mismatch_counts = (self.category_codes[candidates] != self.category_codes[rows, None]).sum(2)
        return candidates[batch_indices, (distances + CATEGORY_PENALTY * mismatch_counts).argmin(1)]


def _build_cdf(weights: np.ndarray) -> np.ndarray:
    totals = weights.cumsum(-1, dtype=float)
    return totals / totals[..., -1:]


def _draw_indices(cdf: np.ndarray, uniform_values: np.ndarray) -> np.ndarray:
    """Invert `cdf`, whose leading axes broadcast against `uniform_values`."""
    return (cdf <= uniform_values[..., None]).sum(-1)
