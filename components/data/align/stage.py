"""The `align` stage: detects and crops the faces of every ingested photo, incrementally."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import FaceageError, RejectionReason
from ...imaging.crop_spec import HEAD_MARGIN, CropSpec, DatasetSpec, encode_crop
from ...imaging.decoding import make_thumbnail
from ...progress import Progress
from ...runtime.parallel import batch_by_size, map_parallel
from ...settings import AlignSettings, ComputeSettings
from ...storage.files import hash_bytes, link_or_copy
from ..crop_dataset import is_readable_parquet, list_parquet_files, write_crops
from ..determinism import use_single_torch_thread
from ..ingest.file_walker import File, walk_files
from ..schema import read_faces

MAX_FACES_PER_PHOTO = 4
PHOTOS_PER_PART = 256
MAX_TIGHT_FRACTION = 0.05  # Above this fraction of tight crops, a model would learn the margin's padding.

# One row per face, largest first. A rejected photo has one row, with its reason and possibly a thumbnail.
ALIGNED_SCHEMA = pa.schema(
    {
        "digest": pa.string(),
        "face": pa.int8(),
        "rejected": pa.string(),
        "detail": pa.string(),
        "landmarks": pa.list_(pa.float32()),
        "confidence": pa.float32(),
        "center_offset": pa.float32(),
        "image": pa.binary(),
    }
)

KeyedImage = tuple[str, bytes]  # A digest or path, and the file's contents.

logger = logging.getLogger(__name__)


def align_dataset(
    settings: AlignSettings,
    compute: ComputeSettings,
    *,
    raw_directory: Path,
    ingest_directory: Path,
    work_directory: Path,
    output_directory: Path,
) -> None:
    """Write the crops of the photos listed in `ingest_directory` to `output_directory`.

    The photos are read from `raw_directory`. Completed parts stay in `work_directory`, so that a later
    call aligns only new photos.
    """
    faces = read_faces(ingest_directory).filter(pc.field("digest").is_valid())
    has_tight_crops = pc.mean(faces["is_tight_crop"]).as_py() > MAX_TIGHT_FRACTION
    margin = (0.0 if has_tight_crops else HEAD_MARGIN) if settings.margin == "auto" else settings.margin
    spec = DatasetSpec(CropSpec(settings.size, margin))
    part_directory = work_directory / f"margin-{margin}"

    digests = dict(zip(faces["path"].to_pylist(), faces["digest"].to_pylist(), strict=True))
    required_digests = set(digests.values())
    pending_digests = required_digests - _prune_parts(required_digests, part_directory, spec)
    progress = Progress(
        "align", len(required_digests), "photos", done=len(required_digests) - len(pending_digests)
    )
    logger.info(f"align: {len(pending_digests):,} photos pending, {progress.done:,} already aligned")
    for part in align_in_parts(
        _iter_pending_photos(raw_directory, digests, pending_digests), spec.crop, compute, MAX_FACES_PER_PHOTO
    ):
        _write_part(part, part_directory, spec)
        progress.advance(len(part["digest"].unique()))
    for file in list_parquet_files(part_directory):
        link_or_copy(file, output_directory / file.name)


def align_in_parts(
    photos: Iterable[KeyedImage], crop: CropSpec, compute: ComputeSettings, max_faces: int
) -> Iterator[pa.Table]:
    """Align up to `max_faces` faces in each of `photos` to `crop`, in parallel.

    Yields tables with `ALIGNED_SCHEMA`, whose `digest` column has each photo's key.
    """
    return map_parallel(
        partial(_align_part, crop, max_faces), batch_by_size(photos, PHOTOS_PER_PART), compute
    )


def _align_part(crop: CropSpec, max_faces: int, photos: list[KeyedImage], device: str) -> pa.Table:
    from ...vision.face_aligner import align_photos  # Only the workers need torch.

    with use_single_torch_thread():
        results = align_photos([data for _, data in photos], crop, device, max_faces)
    rows: list[dict] = []
    for (digest, data), result in zip(photos, results, strict=True):
        if isinstance(result, list):
            rows += (
                vars(face)
                | {
                    "digest": digest,
                    "face": rank,
                    "landmarks": face.landmarks.ravel(),
                    "image": encode_crop(face.image),
                }
                for rank, face in enumerate(result)
            )
        else:
            image = make_thumbnail(data) if result.reason == RejectionReason.NO_FACE else None
            rows.append(
                {
                    "digest": digest,
                    "face": 0,
                    "rejected": result.reason,
                    "detail": result.detail,
                    "image": image,
                }
            )
    return pa.Table.from_pylist(rows, ALIGNED_SCHEMA)


def _write_part(part: pa.Table, part_directory: Path, spec: DatasetSpec) -> None:
    name = hash_bytes("".join(part["digest"].to_pylist()).encode())
    write_crops(part_directory / f"{name}.parquet", part, spec)


def _prune_parts(required_digests: set[str], part_directory: Path, spec: DatasetSpec) -> set[str]:
    """Keep only `required_digests` in the completed parts, and return the digests that remain."""
    completed_digests: set[str] = set()
    for file in list_parquet_files(part_directory):
        if not is_readable_parquet(file):
            logger.warning(f"align: {file} is corrupt, so its photos are aligned again.")
            file.unlink()
            continue
        digests = pq.ParquetFile(file).read(["digest"])["digest"].to_pylist()
        is_kept = [digest in required_digests and digest not in completed_digests for digest in digests]
        if not all(is_kept):
            pruned_part = pq.read_table(file).filter(is_kept)
            file.unlink()
            if pruned_part.num_rows:
                _write_part(pruned_part, part_directory, spec)
        completed_digests.update(required_digests.intersection(digests))
    return completed_digests


def _iter_pending_photos(
    raw_directory: Path, digests: dict[str, str], pending_digests: set[str]
) -> Iterator[KeyedImage]:
    remaining_digests = set(pending_digests)
    for file in walk_files(raw_directory) if remaining_digests else ():
        if isinstance(file, File) and digests.get(file.path) in remaining_digests:
            data = file.read()
            if hash_bytes(data) == digests[file.path]:
                remaining_digests.remove(digests[file.path])
                yield digests[file.path], data
    if remaining_digests:
        raise FaceageError(
            f"{len(remaining_digests):,} photos in {raw_directory} changed after ingest. Run again."
        )
