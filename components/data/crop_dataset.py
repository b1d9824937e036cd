"""Parquet files of JPEG crops, and random access to them.

The `image` column is stored with plain encoding and no compression, so each JPEG is a contiguous byte range.
A reader indexes the offsets once, and keeps no image in memory.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import FaceageError
from ..imaging.crop_spec import DatasetSpec, decode_crop
from ..imaging.decoding import ImageArray
from ..storage.files import check_format_version, write_atomically
from .jpeg_index import iter_jpeg_offsets

FORMAT_VERSION = 1
METADATA_KEY = b"faceage"


def write_crops(path: Path, table: pa.Table, spec: DatasetSpec) -> None:
    """Write `table` to the Parquet file `path`, with `spec` and the format version in its metadata."""
    table = table.replace_schema_metadata(
        {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **asdict(spec)})}
    )
    label_columns = [name for name in table.column_names if name != "image"]
    with write_atomically(path) as temp_path:
        pq.write_table(
            table, temp_path, compression="none", use_dictionary=label_columns, write_statistics=label_columns
        )


def list_parquet_files(directory: Path) -> list[Path]:
    """Return the Parquet files directly in `directory`, sorted by name."""
    return sorted(directory.glob("*.parquet"))


def is_readable_parquet(path: Path) -> bool:
    """Return whether `path` exists and has a valid footer. A power failure can leave an empty file."""
    try:
        pq.read_metadata(path)
    except (OSError, pa.ArrowInvalid):
        return False
    return True


def read_dataset_spec(directory: Path) -> DatasetSpec:
    """Return the spec that `write_crops` stored in the files of `directory`."""
    files = list_parquet_files(directory)
    if not files:
        raise FaceageError(f"{directory} contains no Parquet files.")
    stored = json.loads(pq.read_schema(files[0]).metadata[METADATA_KEY])
    check_format_version(files[0], stored["format"], FORMAT_VERSION)
    return DatasetSpec.from_json(stored)


def read_labels(directory: Path) -> pa.Table:
    """Return every column but `image` from the Parquet files in `directory`."""
    files = list_parquet_files(directory)
    columns = [name for name in pq.read_schema(files[0]).names if name != "image"]
    return pa.concat_tables(pq.ParquetFile(file).read(columns) for file in files)


class CropDataset:
    """The crops in `directory`, by row index. `labels` has their other columns, and `spec` their framing."""

    def __init__(self, directory: Path) -> None:
        self.spec = read_dataset_spec(directory)
        self.labels = read_labels(directory)
        self._jpeg_locations = [
            (file, *location)
            for file in list_parquet_files(directory)
            for location in iter_jpeg_offsets(file)
        ]

    def __len__(self) -> int:
        return len(self._jpeg_locations)

    def describe_sources(self) -> dict[str, dict[str, str]]:
        """Return the `name` and `terms` of each `source`, or {} for shards that lack those columns."""
        if "terms" not in self.labels.column_names:
            return {}
        rows = self.labels.group_by(["source", "dataset_name", "terms"]).aggregate([]).sort_by("source")
        return {
            row["source"]: {"name": row["dataset_name"], "terms": row["terms"]} for row in rows.to_pylist()
        }

    def find_row_indices(self, faces: pa.Table) -> list[int]:
        """Return the row index of each of `faces`, matched by the `digest` and `face` columns."""
        return [self._row_indices[key] for key in _iter_face_keys(faces)]

    @cached_property
    def _row_indices(self) -> dict[tuple[str, int], int]:
        return {key: row for row, key in enumerate(_iter_face_keys(self.labels))}

    def read_jpeg(self, row: int) -> bytes:
        """Return the JPEG at index `row`, or empty bytes if that row has no image."""
        file, offset, length = self._jpeg_locations[row]
        with file.open("rb", buffering=0) as stream:
            stream.seek(offset)
            return stream.read(length)

    def load_images(self, rows: Iterable[int], mirrored: Iterable[bool] = repeat(False)) -> ImageArray:
        """Return the crops at `rows` as one RGB array, flipped horizontally where `mirrored` is true."""
        images = (decode_crop(self.read_jpeg(row)) for row in rows)
        return np.stack(
            [cv2.flip(image, 1) if flip else image for image, flip in zip(images, mirrored, strict=False)]
        )

    def iter_batches(self, rows: Sequence[int] | np.ndarray, batch_size: int = 32) -> Iterator[ImageArray]:
        """Yield the crops at `rows` as RGB arrays of up to `batch_size` images."""
        return (
            self.load_images(rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)
        )


def _iter_face_keys(faces: pa.Table) -> Iterable[tuple[str, int]]:
    return zip(faces["digest"].to_pylist(), faces["face"].to_pylist(), strict=True)
