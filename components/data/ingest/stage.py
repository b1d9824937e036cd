"""The `ingest` stage: lists a dataset's photos with their labels and content hashes."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...age_groups import MAX_AGE
from ...errors import FaceageError, RejectedImageError, RejectionReason
from ...imaging.decoding import CAMERA_RAW_SUFFIXES, PHOTO_SUFFIXES, open_photo
from ...progress import Progress
from ...settings import IngestSettings
from ...storage.files import hash_bytes
from ..schema import FaceRecord, build_face_table, write_faces
from .columns import ColumnOverrides, is_label_header, normalize_heading
from .file_index import FileIndex
from .file_walker import MAX_FILE_BYTES, READ_ERRORS, CorruptArchive, File, walk_files
from .label_table import TABLE_SOURCE, LabelTable, apply_label_tables, iter_label_tables
from .sources import SOURCES
from .table_reader import (
    MAX_HEADER_BYTES,
    MAX_TABLE_BYTES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    guess_header,
    iter_tables,
)

JPEG_SIGNATURE = b"\xff\xd8\xff"
LABEL_SUFFIXES = (".mat", *TABLE_SUFFIXES)
EXPECTED_HEADER = "a header row with the columns path and age (or age_min and age_max)"
MAX_LISTED_TABLES = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class FileStatus:
    """A readable photo's `digest`, or the reason that the file is `rejected` and its `detail`."""

    digest: str | None = None
    rejected: RejectionReason | None = None
    detail: str | None = None


@dataclass(frozen=True)
class DatasetScan:
    """Every photo that exists or is labeled, sorted by path, and a line about each table's columns."""

    faces: list[FaceRecord]
    table_notes: list[str]


def ingest_dataset(settings: IngestSettings, *, raw_directory: Path, output_directory: Path) -> None:
    """Write the records of the dataset in `raw_directory`, read with `settings`, to `output_directory`."""
    scan = scan_dataset(raw_directory, settings)
    for note in scan.table_notes:
        logger.info(f"ingest: {note}")
    check_scan(scan, raw_directory)
    _add_terms(scan.faces, settings)
    write_faces(output_directory, build_face_table(scan.faces))
    usable_count = sum(face.rejected is None for face in scan.faces)
    logger.info(f"ingest: {len(scan.faces):,} photos listed, {usable_count:,} of them present and labeled")


def read_dataset(raw_directory: Path, format_name: str = "auto", decode: bool = False) -> list[FaceRecord]:
    """Return the records of `scan_dataset`, with the default settings except for `format_name`."""
    return scan_dataset(raw_directory, IngestSettings(format_name), decode).faces


def scan_dataset(raw_directory: Path, settings: IngestSettings, decode: bool = False) -> DatasetScan:
    """Read the files and labels under `raw_directory`. With `decode`, each photo is also decoded."""
    format_names = ["auto", TABLE_SOURCE, *SOURCES]
    if settings.format not in format_names:
        raise FaceageError(
            f"ingest.format: there is no format {settings.format!r}. Choose from {', '.join(format_names)}."
        )

    index = FileIndex()
    statuses: dict[str, FileStatus] = {}
    damaged_files = []
    progress = Progress("ingest", None, "photos")
    for file in walk_files(raw_directory):
        if isinstance(file, CorruptArchive):
            damaged_files.append(
                FaceRecord(file.path, rejected=RejectionReason.DAMAGED_ARCHIVE, detail=file.cause)
            )
        elif file.path.lower().endswith(LABEL_SUFFIXES):
            try:
                index.label_files[file.path] = read_label_file(file, settings.columns)
            except RejectedImageError as error:
                damaged_files.append(FaceRecord(file.path, rejected=error.reason, detail=error.detail))
        elif is_photo(file):
            statuses[file.path] = _get_file_status(file, decode)
            progress.advance()
    index.photos = list(statuses)

    published_faces = _read_published_labels(index, settings.format)
    tables = list(iter_label_tables(index.label_files, settings.columns))
    table_notes = [table.describe_columns() for table in tables] + _describe_skipped_tables(index, tables)
    _check_overrides_are_used(settings.columns, tables, table_notes)
    faces = apply_label_tables(tables, index, published_faces)
    if not faces:
        raise FaceageError(_describe_missing_labels(raw_directory, index, damaged_files, table_notes))
    faces += [FaceRecord(path) for path in statuses.keys() - {face.path for face in faces}]
    for position, face in enumerate(faces):  # In place, to halve the peak memory.
        faces[position] = _validate_record(face, statuses.get(face.path))
    return DatasetScan(sorted(faces + damaged_files, key=lambda face: face.path), table_notes)


def check_archives(scan: DatasetScan) -> None:
    """Raise `FaceageError` if `scan` includes an archive that could not be read to its end."""
    for face in scan.faces:
        if face.rejected == RejectionReason.DAMAGED_ARCHIVE:
            raise FaceageError(
                f"The archive {face.path} is damaged or incomplete: {face.detail}. Download it again. "
                "To use only its intact part, unpack it and add the directory."
            )


def check_scan(scan: DatasetScan, raw_directory: Path) -> None:
    """Raise `FaceageError` if `scan`, of `raw_directory`, has a damaged archive or no usable photo."""
    check_archives(scan)
    if all(face.rejected for face in scan.faces):
        reason_counts = Counter(face.rejected for face in scan.faces)
        summary = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.items())
        message = f"{raw_directory} has no usable photo: {summary}. The first is {scan.faces[0].path}."
        raise FaceageError("\n".join([message, *scan.table_notes]))


def is_photo(file: File) -> bool:
    """Return whether `file` has an image suffix or, like some of UTKFace's files, only a JPEG signature."""
    with suppress(*READ_ERRORS):
        return file.path.lower().endswith(PHOTO_SUFFIXES) or file.read(3) == JPEG_SIGNATURE
    return False


def read_file(file: File, max_bytes: int = -1) -> bytes:
    """Return the contents of `file`, or only its first `max_bytes`, or raise `RejectedImageError`."""
    if file.size > MAX_FILE_BYTES and max_bytes < 0:
        raise RejectedImageError(RejectionReason.TOO_LARGE, f"over {MAX_FILE_BYTES // 2**20} MB")
    if file.path.lower().endswith(CAMERA_RAW_SUFFIXES):
        raise RejectedImageError(RejectionReason.UNREADABLE, "camera raw: export it as JPEG or TIFF")
    try:
        return file.read(max_bytes)
    except READ_ERRORS as error:
        detail = getattr(error, "strerror", None) or str(error)
        raise RejectedImageError(RejectionReason.UNREADABLE, detail) from error


def read_label_file(file: File, overrides: ColumnOverrides) -> bytes:
    """Return the contents of `file`, which has one of `LABEL_SUFFIXES`.

    Over `MAX_TABLE_BYTES`, a label table raises `FaceageError`, and other text `RejectedImageError`.
    """
    if file.size <= MAX_TABLE_BYTES or not file.path.lower().endswith(TABLE_SUFFIXES):
        return read_file(file)
    limit = f"over the limit of {MAX_TABLE_BYTES // 2**20} MB for a label table"
    is_header = partial(is_label_header, overrides=overrides)
    is_workbook = file.path.lower().endswith(WORKBOOK_SUFFIXES)
    if is_workbook or any(iter_tables(file.path, read_file(file, MAX_HEADER_BYTES), is_header)):
        raise FaceageError(f"{file.path} is {limit}. Remove the columns that are not labels, or divide it.")
    raise RejectedImageError(RejectionReason.TOO_LARGE, limit)


def _get_file_status(file: File, decode: bool) -> FileStatus:
    try:
        data = read_file(file)
        if decode:
            open_photo(data, min_size=32)
    except RejectedImageError as error:
        return FileStatus(rejected=error.reason, detail=error.detail)
    return FileStatus(hash_bytes(data))


def _read_published_labels(index: FileIndex, format_name: str) -> list[FaceRecord]:
    faces: dict[str, FaceRecord] = {}
    for name, reader in SOURCES.items():
        if format_name in ("auto", name):
            for face in reader.read_records(index):
                faces.setdefault(face.path, replace(face, source=name))
    return list(faces.values())


def _validate_record(face: FaceRecord, status: FileStatus | None) -> FaceRecord:
    if status is None:
        return replace(face, rejected=RejectionReason.MISSING)
    if face.age_min is None or face.age_max is None:
        return replace(face, rejected=RejectionReason.NO_LABEL)
    if status.rejected:
        return replace(face, rejected=status.rejected, detail=status.detail)
    is_possible = 0 <= face.age_min <= face.age_max <= MAX_AGE
    return replace(
        face, digest=status.digest, rejected=None if is_possible else RejectionReason.IMPOSSIBLE_AGE
    )


def _add_terms(faces: list[FaceRecord], settings: IngestSettings) -> None:
    """Set `dataset_name` and `terms` in `faces`. `settings` describe the table source, or else all."""
    sources = {face.source for face in faces if face.source and not face.rejected}
    names = {source: SOURCES[source].name if source in SOURCES else "Unnamed dataset" for source in sources}
    terms = {source: SOURCES[source].terms if source in SOURCES else "Not stated" for source in sources}
    for source in {TABLE_SOURCE} & sources or sources:
        names[source] = settings.name or names[source]
        terms[source] = settings.terms or terms[source]
    for position, face in enumerate(faces):
        if face.source in names:
            faces[position] = replace(face, dataset_name=names[face.source], terms=terms[face.source])


def _describe_skipped_tables(index: FileIndex, tables: list[LabelTable]) -> list[str]:
    used_paths = index.used_label_files | {table.table.path for table in tables}
    paths = [
        path for path in index.label_files if path.lower().endswith(TABLE_SUFFIXES) and path not in used_paths
    ]
    if used_paths:  # Datasets ship many text files that are not tables, such as landmarks and READMEs.
        paths = [path for path in paths if not path.lower().endswith(".txt")]
    notes = [
        f"{path}: skipped, since it lacks {EXPECTED_HEADER}; "
        f"its columns are {', '.join(guess_header(path, index.label_files[path]))[:500]}"
        for path in sorted(paths, key=lambda path: path.lower().endswith(".txt"))[:MAX_LISTED_TABLES]
    ]
    if len(paths) > MAX_LISTED_TABLES:
        notes.append(f"{len(paths) - MAX_LISTED_TABLES:,} more files are skipped for the same reason")
    return notes


def _check_overrides_are_used(
    overrides: ColumnOverrides, tables: list[LabelTable], table_notes: list[str]
) -> None:
    headings = {normalize_heading(heading) for table in tables for heading in table.table.header}
    for field, heading in overrides.items():
        if heading and normalize_heading(heading) not in headings:
            message = f"ingest.columns.{field} is {heading!r}, but no label table has that column."
            raise FaceageError("\n".join([message, *table_notes]))


def _describe_missing_labels(
    raw_directory: Path, index: FileIndex, damaged_files: list[FaceRecord], table_notes: list[str]
) -> str:
    lines = [
        f"None of the {len(index.photos):,} photos in {raw_directory} has a label."
        if index.photos
        else f"There are no photos {'listed ' if table_notes else ''}in {raw_directory}."
    ]
    lines += [f"{face.path} is damaged or incomplete: {face.detail}." for face in damaged_files]
    lines += [f"{note}." for note in table_notes]
    lines.append(f"Expected a published dataset ({', '.join(SOURCES)}), or a table with {EXPECTED_HEADER}.")
    if table_notes:
        lines.append(
            "Name other headings with --column path=HEADING --column age=HEADING, or ingest.columns."
        )
    return "\n".join(lines)
