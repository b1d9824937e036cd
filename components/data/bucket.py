"""Assigning faces to age groups."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..age_groups import AgeRange, format_age_group
from ..errors import FaceageError
from .schema import read_faces

NO_GROUP = -1
MAX_LISTED_RANGES = 12

logger = logging.getLogger(__name__)


def assign_groups(faces: pa.Table, groups: Sequence[AgeRange]) -> np.ndarray:
    """Return, for each of `faces`, the index of the group that contains its age range, or `NO_GROUP`."""
    age_min = faces["age_min"].to_numpy()
    age_max = faces["age_max"].to_numpy()
    is_inside = [(group_min <= age_min) & (age_max <= group_max) for group_min, group_max in groups]
    return np.select(is_inside, list(range(len(groups))), NO_GROUP)


def compute_midpoint_ages(faces: pa.Table) -> np.ndarray:
    """Return the midpoint of each age range in `faces`, but at most 10 years above `age_min`, as for 60+."""
    age_min = faces["age_min"].to_numpy()
    age_max = faces["age_max"].to_numpy()
    return np.minimum((age_min + age_max) / 2, age_min + 10).astype(np.float32)


def compute_group_mean_ages(faces: pa.Table) -> tuple[int, ...]:
    """Return the rounded mean age for each value of the `group` column of `faces`."""
    groups = faces["group"].to_numpy()
    return tuple(
        map(round, (np.bincount(groups, compute_midpoint_ages(faces)) / np.bincount(groups)).tolist())
    )


def check_age_groups(ingest_directory: Path, model_name: str, groups: Sequence[AgeRange]) -> None:
    """Raise `FaceageError` if one of the model's `groups` contains no photo of `ingest_directory`.

    Logs a warning for each source whose age ranges overlap a group without lying inside one.
    """
    faces = read_faces(ingest_directory).filter(pc.field("rejected").is_null())
    indices = assign_groups(faces, groups)
    empty_groups = [format_age_group(group) for index, group in enumerate(groups) if index not in indices]
    if empty_groups:
        raise FaceageError(
            f"No photo's age lies inside the group {' or '.join(empty_groups)} of bucket.{model_name}. "
            f"The dataset's ages are {_describe_ages(faces)}. "
            f"Add photos, or set bucket.{model_name} for this dataset in params.yaml."
        )
    age_min = faces["age_min"].to_numpy()
    age_max = faces["age_max"].to_numpy()
    overlaps = np.any([(age_min <= last) & (first <= age_max) for first, last in groups], axis=0)
    unassigned = faces.filter(overlaps & (indices == NO_GROUP))
    for source, count in Counter(unassigned["source"].to_pylist()).items():
        ages = _describe_ages(unassigned.filter(pc.field("source") == source))
        logger.warning(
            f"bucket.{model_name}: {count:,} photos of {source} are not used, "
            f"because their ages ({ages}) cross the boundary of a group."
        )


def _describe_ages(faces: pa.Table) -> str:
    counts = Counter(zip(faces["age_min"].to_pylist(), faces["age_max"].to_pylist(), strict=True))
    commonest = sorted(age_range for age_range, _ in counts.most_common(MAX_LISTED_RANGES))
    labels = ", ".join(format_age_label(*age_range) for age_range in commonest)
    if len(counts) <= MAX_LISTED_RANGES:
        return labels
    return f"{min(counts)[0]} to {max(age_max for _, age_max in counts)}, most often {labels}"


def format_age_label(age_min: int, age_max: int) -> str:
    """Return `25` for an exact age, and otherwise a range such as `25-32` or `60+`."""
    return str(age_min) if age_min == age_max else format_age_group((age_min, age_max))
