"""The `shard` stage: one model's age groups as Parquet shards, in one directory for each split."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...age_groups import AgeRange, format_age_group
from ...errors import FaceageError
from ...imaging.crop_spec import CropSpec, DatasetSpec, decode_crop, encode_crop
from ...imaging.head_mask import remove_background
from ...imaging.matting import MattingModel
from ...progress import Progress
from ...settings import HeadsSettings
from ..bucket import NO_GROUP, assign_groups
from ..crop_dataset import CropDataset, write_crops
from ..schema import SPLITS, read_faces
from ..split import TEST_SOURCE_COLUMN
from .pairing_attributes import EYE_DISTANCE_COLUMN, PAIRING_ATTRIBUTES_COLUMN, compute_pairing_attributes

FACES_PER_SHARD = 2048
LABEL_COLUMNS = [
    *("path", "source", "age_min", "age_max", "person", "sex", "ethnicity", "private", "digest", "group"),
    *("dataset_name", "terms"),
]


def shard_dataset(
    groups: Sequence[AgeRange],
    heads: HeadsSettings,
    *,
    align_directory: Path,
    split_directory: Path,
    output_directory: Path,
) -> None:
    """Write the faces of `split_directory` that belong to `groups` to `output_directory`.

    The crops come from `align_directory`. `heads` selects how their background is removed, if it is.
    """
    faces = _prefer_test_source(add_group_column(read_faces(split_directory), groups))
    crops = CropDataset(align_directory)
    spec = DatasetSpec(crops.spec.crop, tuple(groups))
    matting = MattingModel(Path(heads.matting)) if heads.matting and spec.removes_background else None
    _require_every_group(faces.filter(pc.field("split") == "train"), groups)
    for name in SPLITS:
        write_shards(faces.filter(pc.field("split") == name), crops, spec, matting, output_directory / name)
    if matting:
        matting.save(output_directory)


def add_group_column(faces: pa.Table, groups: Sequence[AgeRange]) -> pa.Table:
    """Return the `faces` that belong to one of `groups`, shuffled, with its index as `group`."""
    faces = faces.append_column("group", pa.array(assign_groups(faces, groups), pa.int8()))
    return faces.filter(pc.field("group") != NO_GROUP).sort_by("digest")


def write_shards(
    faces: pa.Table, crops: CropDataset, spec: DatasetSpec, matting: MattingModel | None, directory: Path
) -> None:
    """Write `faces`, with their images from `crops`, to `directory`, masked if `spec` requires it."""
    progress = Progress(f"shard: {directory.name}", faces.num_rows, "faces")
    for shard_index, start in enumerate(range(0, max(1, faces.num_rows), FACES_PER_SHARD)):
        part = faces.slice(start, FACES_PER_SHARD)
        rows = crops.find_row_indices(part)
        images = [crops.read_jpeg(row) for row in rows]
        with ThreadPoolExecutor() as pool:
            if spec.removes_background:
                images = list(pool.map(partial(_remove_jpeg_background, spec.crop, matting), images))
            attributes = list(
                pool.map(lambda jpeg: compute_pairing_attributes(decode_crop(jpeg), spec.crop), images)
            )
        table = part.select(LABEL_COLUMNS).append_column(
            PAIRING_ATTRIBUTES_COLUMN, pa.array(attributes, pa.list_(pa.float32()))
        )
        eye_distances = [
            math.dist(points[:2], points[2:4])
            for points in crops.labels["landmarks"].take(pa.array(rows, pa.int64())).to_pylist()
        ]
        table = table.append_column(EYE_DISTANCE_COLUMN, pa.array(eye_distances, pa.float32()))
        table = table.append_column("image", pa.array(images, pa.binary()))
        write_crops(directory / f"{shard_index:05}.parquet", table, spec)
        progress.advance(part.num_rows)


def _prefer_test_source(faces: pa.Table) -> pa.Table:
    """Remove other sources' test faces from each group that has faces of `split.test_source`."""
    has_test_source = pc.field("group").isin(faces.filter(pc.field(TEST_SOURCE_COLUMN))["group"].unique())
    return faces.filter(pc.field(TEST_SOURCE_COLUMN) | ~has_test_source | (pc.field("split") != "test"))


def _remove_jpeg_background(crop: CropSpec, matting: MattingModel | None, jpeg: bytes) -> bytes:
    return encode_crop(remove_background(decode_crop(jpeg), crop, matting))


def _require_every_group(training_faces: pa.Table, groups: Sequence[AgeRange]) -> None:
    present = set(training_faces["group"].to_pylist())
    if empty_groups := [
        format_age_group(group) for index, group in enumerate(groups) if index not in present
    ]:
        raise FaceageError(
            f"No training faces are aged {' or '.join(empty_groups)}. "
            "Add some, or change bucket in params.yaml."
        )
