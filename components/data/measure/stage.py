"""The `measure` stage: computes each aligned face's features once, for any cleaning thresholds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...imaging.crop_spec import CropSpec, decode_crop
from ...progress import Progress
from ...runtime.parallel import map_parallel
from ...settings import ComputeSettings, IdentitySettings, MeasureSettings
from ...storage.files import hash_bytes, link_or_copy, write_atomically
from ..crop_dataset import is_readable_parquet, list_parquet_files, read_dataset_spec
from ..determinism import use_single_torch_thread
from ..schema import read_faces
from . import image_features

MIN_PHOTOS_PER_PERSON = 3
OCCLUSION_SAMPLE_INTERVAL = 8
BATCH_SIZE = 32

# Each vector is the bytes of a NumPy array: float16, except for the uint8 `_features` columns.
FEATURE_SCHEMA = pa.schema(
    {
        "digest": pa.string(),
        "face": pa.int8(),
        "sharpness": pa.float32(),
        "dct_descriptor": pa.binary(),
        "identity": pa.binary(),
        "backbone_features": pa.binary(),
        "occluded_features": pa.binary(),
    }
)


@dataclass(frozen=True)
class Part:
    """One file of the `align` stage, its photos that need an identity embedding, and its output file."""

    crop_path: Path
    digests_to_embed: frozenset[str]
    feature_path: Path


def measure_faces(
    settings: MeasureSettings,
    identity: IdentitySettings,
    compute: ComputeSettings,
    *,
    ingest_directory: Path,
    align_directory: Path,
    work_directory: Path,
    output_directory: Path,
) -> None:
    """Write the features of the crops in `align_directory` to `output_directory`.

    The labels in `ingest_directory` decide which faces `identity` embeds. Completed parts stay in
    `work_directory`, and are not computed again.
    """
    crop = read_dataset_spec(align_directory).crop
    digests_to_embed = _select_digests_to_embed(ingest_directory) if identity.is_face_network else set()
    parts = list(_iter_parts(align_directory, crop, digests_to_embed, work_directory))
    pending_parts = [part for part in parts if not is_readable_parquet(part.feature_path)]
    tasks = (
        (pq.read_table(part.crop_path, filters=pc.field("rejected").is_null()), part.digests_to_embed)
        for part in pending_parts
    )
    progress = Progress("measure", len(parts), "parts", done=len(parts) - len(pending_parts))
    for table, part in zip(
        map_parallel(partial(_measure_part, settings, identity, crop), tasks, compute),
        pending_parts,
        strict=True,
    ):
        with write_atomically(part.feature_path) as temp_path:
            pq.write_table(table, temp_path, use_dictionary=False, write_statistics=False)
        progress.advance()
    for stale in set(list_parquet_files(work_directory)) - {part.feature_path for part in parts}:
        stale.unlink()
    for part in parts:
        link_or_copy(part.feature_path, output_directory / part.feature_path.name)


def _select_digests_to_embed(ingest_directory: Path) -> set[str]:
    """Select the photos of people with enough photos for the identity score, and those with no person."""
    faces = read_faces(ingest_directory).filter(pc.field("rejected").is_null())
    people = faces.group_by(["source", "person"]).aggregate([("digest", "list")]).to_pylist()
    return {
        digest
        for row in people
        if row["person"] is None or len(row["digest_list"]) >= MIN_PHOTOS_PER_PERSON
        for digest in row["digest_list"]
    }


def _iter_parts(
    align_directory: Path, crop: CropSpec, digests_to_embed: set[str], work_directory: Path
) -> Iterator[Part]:
    for file in list_parquet_files(align_directory):
        part_digests = frozenset(
            digests_to_embed.intersection(pq.ParquetFile(file).read(["digest"])["digest"].to_pylist())
        )
        yield Part(
            file,
            part_digests,
            work_directory / f"{hash_bytes(repr((file.name, crop, sorted(part_digests))).encode())}.parquet",
        )


def _measure_part(
    settings: MeasureSettings,
    identity: IdentitySettings,
    crop: CropSpec,
    task: tuple[pa.Table, frozenset[str]],
    device: str,
) -> pa.Table:
    table, digests_to_embed = task
    rows = table.select(["digest", "face", "image"]).to_pylist()
    for batch in map(list, batched(rows, BATCH_SIZE)):
        for row in batch:
            row["pixels"] = decode_crop(row["image"])
            row["inner_face"] = inner_face = crop.reframe_image(row["pixels"], image_features.INNER_FACE)
            row["sharpness"] = image_features.compute_sharpness(inner_face)
            row["dct_descriptor"] = (
                image_features.compute_dct_descriptor(inner_face).astype(np.float16).tobytes()
            )
        if rows_to_embed := [row for row in batch if row["digest"] in digests_to_embed]:
            _add_embeddings(rows_to_embed, identity, crop, device)
        if settings.backbone != "none":
            _add_backbone_features(batch, settings.backbone, device)
    return pa.Table.from_pylist(rows, FEATURE_SCHEMA)


@use_single_torch_thread()
def _add_embeddings(rows: list[dict], identity: IdentitySettings, crop: CropSpec, device: str) -> None:
    from ...vision.face_embedding import embed_faces

    embeddings = embed_faces(identity, np.stack([row["pixels"] for row in rows]), crop, device)
    _set_vectors(rows, "identity", embeddings.astype(np.float16))


@use_single_torch_thread()
def _add_backbone_features(rows: list[dict], backbone: str, device: str) -> None:
    occlusion_rows = [row for row in rows if int(row["digest"], 16) % OCCLUSION_SAMPLE_INTERVAL == 0]
    occluded_images = [
        image_features.draw_synthetic_occlusion(
            row["inner_face"], np.random.default_rng(int(row["digest"], 16))
        )
        for row in occlusion_rows
    ]
    images = np.stack([row["inner_face"] for row in rows] + occluded_images)
    features = image_features.extract_backbone_features(images, backbone, device)
    _set_vectors(rows, "backbone_features", features[: len(rows)])
    _set_vectors(occlusion_rows, "occluded_features", features[len(rows) :])


def _set_vectors(rows: list[dict], column: str, vectors: np.ndarray) -> None:
    for row, vector in zip(rows, vectors, strict=True):
        row[column] = vector.tobytes()
