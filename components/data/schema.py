"""The record of one labeled photo, and its Arrow schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.files import write_csv

if TYPE_CHECKING:
    import pandas as pd

FACES_FILE = "faces.parquet"
SPLITS = ("train", "validation", "test")
# Added by `clean`: the evidence that the age label is wrong. `split` drops such faces from train only.
AGE_OUTLIER_COLUMN = "age_outlier"


@dataclass(frozen=True, slots=True)
class FaceRecord:
    """A photo and its labels. Ages are completed years, and `age_min` and `age_max` are inclusive."""

    path: str
    source: str | None = None  # The reader's format name, or `table`.
    age_min: int | None = None
    age_max: int | None = None
    person: str | None = None
    person_name: str | None = None  # Matches people across sources, where `person` is an opaque ID.
    sex: str | None = None
    ethnicity: str | None = None
    birth_year: int | None = None
    photo_year: int | None = None
    published_split: str | None = None  # One of `SPLITS`, if a label table assigns one.
    is_tight_crop: bool = False  # The publisher cropped the photo closely around the face.
    labels_central_face: bool = False  # In a group photo, the labels describe the central face.
    private: bool = False  # The terms forbid showing or sharing the photo.
    dataset_name: str | None = None
    terms: str | None = None
    digest: str | None = None  # The hash of the file's contents.
    rejected: str | None = None  # A `RejectionReason`.
    detail: str | None = None  # The evidence for `rejected`.


FACE_SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "source": pa.string(),
        "age_min": pa.int32(),
        "age_max": pa.int32(),
        "person": pa.string(),
        "person_name": pa.string(),
        "sex": pa.string(),
        "ethnicity": pa.string(),
        "birth_year": pa.int32(),
        "photo_year": pa.int32(),
        "published_split": pa.string(),
        "is_tight_crop": pa.bool_(),
        "labels_central_face": pa.bool_(),
        "private": pa.bool_(),
        "dataset_name": pa.string(),
        "terms": pa.string(),
        "digest": pa.string(),
        "rejected": pa.string(),
        "detail": pa.string(),
    }
)


def build_face_table(faces: Sequence[FaceRecord]) -> pa.Table:
    """Return `faces` as a table with `FACE_SCHEMA`."""
    columns = {name: [getattr(face, name) for face in faces] for name in FACE_SCHEMA.names}
    return pa.table(columns, FACE_SCHEMA)


def read_faces(directory: Path) -> pa.Table:
    """Return the face table in a stage's output `directory`."""
    return pq.read_table(directory / FACES_FILE)


def write_faces(directory: Path, faces: pa.Table) -> None:
    """Write the table `faces` to a stage's output `directory`, without pandas metadata."""
    pq.write_table(faces.replace_schema_metadata(), directory / FACES_FILE)


def write_dropped_csv(directory: Path, dropped: "pd.DataFrame") -> None:
    """Write the path, reason and detail of the `dropped` photos to `dropped.csv` in `directory`."""
    rows = dropped[["path", "rejected", "detail"]].fillna("").to_numpy()
    with (directory / "dropped.csv").open("w", encoding="utf-8", newline="") as stream:
        write_csv(stream, ["path", "reason", "detail"], rows)
