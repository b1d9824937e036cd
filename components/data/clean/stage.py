"""The `clean` stage: selects one face for each ingested photo, or one reason to reject it."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ...errors import FaceageError, RejectionReason
from ...settings import CleanSettings
from ...storage.files import write_json
from ..bucket import compute_midpoint_ages
from ..crop_dataset import read_labels
from ..measure.feature_store import FeatureStore
from ..schema import AGE_OUTLIER_COLUMN, FACE_SCHEMA, read_faces, write_dropped_csv, write_faces
from .identity_checks import choose_faces
from .identity_matching import match_unlabeled_people
from .pose import estimate_eye_distance_and_yaw
from .rules import RULES

REJECTION_COLUMNS = ["rejected", "detail"]
CLEAN_SCHEMA = pa.schema([*FACE_SCHEMA, ("face", pa.int8()), (AGE_OUTLIER_COLUMN, pa.string())])

logger = logging.getLogger(__name__)


def clean_dataset(
    settings: CleanSettings,
    *,
    ingest_directory: Path,
    align_directory: Path,
    measure_directory: Path,
    output_directory: Path,
) -> None:
    """Apply the rules to the earlier stages' outputs, with the thresholds in `settings`.

    Writes every photo's record, `dropped.csv` and `counts.json` to `output_directory`. Age outliers are
    only marked, since validation and test keep them.
    """
    photos = read_faces(ingest_directory).to_pandas()
    photos = apply_cleaning_rules(settings, photos, align_directory, measure_directory)
    is_age_outlier = photos["rejected"] == RejectionReason.WRONG_AGE
    photos[AGE_OUTLIER_COLUMN] = photos["detail"].where(is_age_outlier)
    photos.loc[is_age_outlier, REJECTION_COLUMNS] = None

    store = FeatureStore(measure_directory)
    faces = photos[photos["rejected"].isna()].join(
        store.table.set_index(["digest", "face"]), ["digest", "face"]
    )
    people = match_unlabeled_people(faces, store)
    if not people.empty:
        photos.loc[people.index, "person"] = people
        logger.info(
            f"clean: {len(people):,} photos without a person were matched to {people.nunique():,} people"
        )
    _write_outputs(photos, output_directory)


def apply_cleaning_rules(
    settings: CleanSettings, photos: pd.DataFrame, align_directory: Path, measure_directory: Path
) -> pd.DataFrame:
    """Return a copy of the ingested `photos`, with the selected `face` and each rule's rejections."""
    photos = photos.copy()
    detections = read_labels(align_directory).to_pandas()
    failed = photos[photos["rejected"].isna()][["digest"]].join(
        detections.dropna(subset="rejected").set_index("digest"), on="digest"
    )
    photos.loc[failed.index, REJECTION_COLUMNS] = failed[REJECTION_COLUMNS]

    store = FeatureStore(measure_directory)
    candidates = (
        photos[photos["rejected"].isna()]
        .reset_index(names="photo")
        .merge(detections.drop(columns=REJECTION_COLUMNS), on="digest")
        .merge(store.table, on=["digest", "face"])
    )
    photos["face"] = 0
    if not candidates.empty:
        candidates["age"] = compute_midpoint_ages(candidates).astype(float)
        kept = choose_faces(candidates, store)
        kept["eye_distance"], kept["yaw"] = estimate_eye_distance_and_yaw(np.stack(kept["landmarks"]))
        photos.loc[kept.index, "face"] = kept["face"]
        for rule in RULES:
            rejections = rule(settings, kept, store)
            photos.loc[rejections.index, REJECTION_COLUMNS] = rejections[REJECTION_COLUMNS]
            kept = kept.drop(rejections.index)
            if kept.empty:
                break
    return photos


def _write_outputs(photos: pd.DataFrame, output_directory: Path) -> None:
    dropped = photos.dropna(subset="rejected")
    reasons = dropped["rejected"].value_counts()
    reason_counts = {reason.value: int(reasons[reason]) for reason in RejectionReason if reason in reasons}
    summary = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.items())
    if len(dropped) == len(photos):
        raise FaceageError(f"Cleaning left no photo. Dropped: {summary}.")

    write_faces(output_directory, pa.Table.from_pandas(photos, CLEAN_SCHEMA, preserve_index=False))
    write_dropped_csv(output_directory, dropped)
    counts = {"ingested": len(photos), "kept": len(photos) - len(dropped), "dropped": len(dropped)}
    write_json(output_directory / "counts.json", counts | {"reasons": reason_counts})
    logger.info(
        f"clean: kept {counts['kept']:,} of {len(photos):,}" + (f"; dropped {summary}" if summary else "")
    )
