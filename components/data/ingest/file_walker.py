"""Iterating over the files under a path. Archives are read in place, so no member is written to disk."""

import io
import lzma
import os
import shutil
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from ...errors import FaceageError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_FILE_BYTES = 512 * 2**20
MAX_NESTING = 3
# An archive may expand to this many times its size, or to MIN_EXPANSION_LIMIT_BYTES if that is more.
MAX_EXPANSION = 100
MIN_EXPANSION_LIMIT_BYTES = 2**30
READ_ERRORS = (
    OSError,
    EOFError,
    NotImplementedError,
    UnicodeDecodeError,  # Raised for an invalid zip member name.
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


@dataclass(frozen=True, slots=True)
class File:
    """A file in a directory or an archive. It can be opened only until the iterator advances."""

    path: str
    size: int
    open: Callable[[], IO[bytes]]

    def read(self, max_bytes: int = -1) -> bytes:
        """Return the file's contents, or only the first `max_bytes`."""
        with self.open() as stream:
            return stream.read(max_bytes)


@dataclass(frozen=True)
class CorruptArchive:
    """An archive that could not be read to its end, such as an interrupted download."""

    path: str
    cause: str


@dataclass
class _ExpansionLimit:
    archive: str
    remaining_bytes: int

    def consume_bytes(self, size: int) -> None:
        self.remaining_bytes -= size + tarfile.BLOCKSIZE  # So that empty members count too.
        if self.remaining_bytes < 0:
            raise FaceageError(
                f"{self.archive} expands to over {MAX_EXPANSION} times its size. "
                "If you trust it, unpack it and use the directory."
            )


def walk_files(root: Path, excluded_directory: Path | None = None) -> Iterator[File | CorruptArchive]:
    """Yield the files under `root`, except in `excluded_directory`, in a deterministic order.

    Paths are relative to `root`, and an archive appears in them as a directory.
    """
    if not root.exists():
        raise FaceageError(f"{root} does not exist.")
    for name, location in iter_disk_files(root, excluded_directory):
        size = Path(location).stat().st_size if os.access(location, os.F_OK) else 0
        file = File(normalize_path(name), size, partial(io.FileIO, location))
        expansion_limit = _ExpansionLimit(file.path, max(size * MAX_EXPANSION, MIN_EXPANSION_LIMIT_BYTES))
        yield from _expand_archives(file, expansion_limit, depth=0)


def iter_disk_files(root: Path, excluded_directory: Path | None = None) -> Iterator[tuple[str, str]]:
    """Yield the relative and the full path of each file under `root`, except in `excluded_directory`.

    Symlinks to directories are followed. Hidden files are skipped, and archives are not opened.
    """

    def iter_directory(directory: str, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, str]]:
        real_path = Path(directory).resolve()
        if real_path in ancestors:
            return
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if _is_ignored_name(entry.name):
                continue
            if entry.is_dir():
                yield from iter_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
            elif entry.is_file() or entry.is_symlink():
                yield prefix + entry.name, entry.path

    return (
        iter_directory(str(root), "", frozenset([excluded_directory.resolve()] if excluded_directory else []))
        if root.is_dir()
        else iter([(root.name, str(root))])
    )


def normalize_path(name: str) -> str:
    """Return `name` with forward slashes, in Unicode NFC, and without empty or `.` components."""
    text = os.fsencode(name.replace("\\", "/")).decode(errors="backslashreplace")
    return "/".join(part for part in unicodedata.normalize("NFC", text).split("/") if part not in ("", "."))


def _is_ignored_name(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name.startswith("~$") or name == "__MACOSX"


def _expand_archives(
    file: File, expansion_limit: _ExpansionLimit, depth: int
) -> Iterator[File | CorruptArchive]:
    if not file.path.lower().endswith(ARCHIVE_SUFFIXES):
        yield file
        return
    if depth == MAX_NESTING:
        raise FaceageError(f"{file.path} is inside {MAX_NESTING} other archives, which is the limit.")
    iter_members = _iter_zip_members if file.path.lower().endswith(".zip") else _iter_tar_members
    try:
        with _copy_to_temp_file(file) if depth else file.open() as stream:
            for member in iter_members(stream, file.path):
                expansion_limit.consume_bytes(member.size)
                if not any(map(_is_ignored_name, member.path.split("/"))):
                    yield from _expand_archives(member, expansion_limit, depth + 1)
    except READ_ERRORS as error:
        yield CorruptArchive(file.path, str(error).splitlines()[0] if str(error) else type(error).__name__)


def _copy_to_temp_file(member: File) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    with member.open() as stream:
        shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy


def _iter_zip_members(stream: IO[bytes], path: str) -> Iterator[File]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise FaceageError(
                    f"{path} is encrypted. Unpack it with its password, and use the directory."
                )
            if not info.is_dir():
                yield File(
                    f"{path}/{normalize_path(info.filename)}", info.file_size, partial(archive.open, info)
                )


def _iter_tar_members(stream: IO[bytes], path: str) -> Iterator[File]:
    with tarfile.open(fileobj=stream) as archive:
        for info in archive:
            if info.isfile():
                opener = cast(Callable[[], IO[bytes]], partial(archive.extractfile, info))
                yield File(f"{path}/{normalize_path(info.name)}", info.size, opener)
        # tarfile takes a truncated or invalid header for the end of the archive. A real end is all zeros.
        tar_stream = cast(IO[bytes], archive.fileobj)
        if tar_stream.tell() - archive.offset < tarfile.BLOCKSIZE or tar_stream.read(2**20).strip(b"\0"):
            raise tarfile.ReadError("the end-of-archive marker is missing")
