"""Atomic writes, content hashes, JSON, CSV and format versions."""

import csv
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..errors import FaceageError

HASH_LENGTH = 32
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.draft")
    try:
        yield temp_path
        sync_files(temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def sync_files(path: Path) -> None:
    """Flush the file `path`, or every file under it, to disk. Symbolic links are skipped.

    Without this, a power failure after a rename can leave an empty file under the final name.
    """
    if path.is_symlink():
        return
    if path.is_dir():
        for child in path.iterdir():
            sync_files(child)
    else:
        with path.open("rb") as stream:
            os.fsync(stream.fileno())


def require_empty_directory(directory: Path) -> None:
    """Raise `FaceageError` if `directory` exists and has entries."""
    if directory.exists() and any(directory.iterdir()):
        raise FaceageError(
            f"{directory} is not empty. Choose a new directory, so that nothing is overwritten."
        )


def hash_bytes(data: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def hash_files(*paths: Path) -> str:
    """Return one hash of the contents of the files and directories `paths`, whatever their location."""
    combined_hash = hashlib.sha256()
    for path in paths:
        for file_path in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file_path.is_file() and "__pycache__" not in file_path.parts:
                with file_path.open("rb") as stream:
                    combined_hash.update(hashlib.file_digest(stream, "sha256").digest())
    return combined_hash.hexdigest()[:HASH_LENGTH]


def link_or_copy(source: Path, destination: Path) -> None:
    """Make `destination` a hard link to the file `source`, or a copy where that is not possible."""
    try:
        os.link(source, destination)
    except OSError:  # Another device, or a file system without hard links.
        shutil.copyfile(source, destination)


def read_json(path: Path) -> Any:
    """Return the value in the UTF-8 JSON file `path`."""
    return json.loads(path.read_text("utf-8"))


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    with write_atomically(path) as temp_path:
        temp_path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def flatten_mapping(values: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Return the leaves of the nested `values`, each under its keys joined by `separator`."""
    leaves: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            for name, leaf in flatten_mapping(value, separator).items():
                leaves[key + separator + name] = leaf
        else:
            leaves[key] = value
    return leaves


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `stream`. Text that a spreadsheet would run as a formula is escaped."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `FaceageError` if `version`, the format version of `path`, is above `max_version`."""
    if version > max_version:
        raise FaceageError(
            f"{path} has format {version}, and this faceage reads up to {max_version}. Upgrade faceage."
        )
