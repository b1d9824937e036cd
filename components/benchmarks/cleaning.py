"""`faceage bench clean`: injects label noise, and counts the rules' true and false positives."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..data.clean.stage import apply_cleaning_rules
from ..data.measure.stage import MIN_PHOTOS_PER_PERSON
from ..data.schema import read_faces
from ..errors import RejectionReason
from ..settings import CleanSettings

NOISE_FRACTION = 0.1
MIN_AGE_ERROR = 25
MAX_AGE_ERROR = 50


def benchmark_label_noise(
    settings: CleanSettings, ingest_directory: Path, align_directory: Path, measure_directory: Path, seed: int
) -> dict[str, int]:
    """Corrupt `NOISE_FRACTION` of the people, and then of the ages, and apply the rules with `settings`.

    Returns how many wrong and correct labels there were, and how many of each the matching rule rejected.
    """
    photos = read_faces(ingest_directory).to_pandas().dropna(subset="digest")
    rng = np.random.default_rng(seed)
    counts: dict[str, int] = {}
    for name, reason, draw_wrong_labels in (
        ("people", RejectionReason.WRONG_PERSON, _draw_wrong_people),
        ("ages", RejectionReason.WRONG_AGE, _draw_wrong_ages),
    ):
        noisy_photos = photos.copy()
        wrong_labels = draw_wrong_labels(photos, rng)
        noisy_photos.update(wrong_labels)
        rejections = apply_cleaning_rules(settings, noisy_photos, align_directory, measure_directory)[
            "rejected"
        ]
        # Photos that another rule rejects are not counted.
        dropped = rejections[rejections.isna() | (rejections == reason)].notna()
        is_noisy = dropped.index.isin(wrong_labels.index)
        counts |= {
            f"wrong_{name}_planted": is_noisy.sum(),
            f"wrong_{name}_caught": dropped[is_noisy].sum(),
            f"right_{name}": (~is_noisy).sum(),
            f"right_{name}_dropped": dropped[~is_noisy].sum(),
        }
    return {name: int(count) for name, count in counts.items()}


def _draw_wrong_people(photos: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    eligible_photos = photos[photos.groupby("person")["path"].transform("size") >= MIN_PHOTOS_PER_PERSON]
    people = eligible_photos["person"].unique()
    chosen = eligible_photos.sample(frac=NOISE_FRACTION if len(people) > 1 else 0, random_state=rng)
    return chosen[["person"]].map(lambda person: rng.choice(people[people != person]))


def _draw_wrong_ages(photos: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return wrong ages for a sample of `photos`, drawn uniformly from the ages in the dataset."""
    ages = np.unique(photos["age_min"])
    wrong_labels = {}
    for photo in photos.sample(frac=NOISE_FRACTION, random_state=rng).itertuples():
        errors = np.abs(ages - ages.clip(photo.age_min, photo.age_max))
        choices = ages[(errors >= MIN_AGE_ERROR) & (errors <= MAX_AGE_ERROR)]
        if len(choices):
            wrong_labels[photo.Index] = [rng.choice(choices)] * 2
    return pd.DataFrame.from_dict(wrong_labels, orient="index", columns=["age_min", "age_max"])
