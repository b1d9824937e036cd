"""The photos named on the command line: files, directories and archives."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from ...errors import FaceageError, RejectedImageError, RejectionReason
from ..ingest.file_walker import CorruptArchive, normalize_path, walk_files
from ..ingest.stage import is_photo, read_file

MAX_STEM_BYTES = 200


def read_photos(
    paths: Sequence[Path], excluded_directory: Path | None = None
) -> Iterator[tuple[str, bytes | RejectedImageError]]:
    """Yield the path of each photo under `paths`, with its bytes or the error that prevented reading.

    A subdirectory equal to `excluded_directory` is skipped.
    """
    if missing := [path for path in paths if not path.exists()]:
        raise FaceageError(f"{missing[0]} does not exist.")
    has_photos = False
    for root in paths:
        directory = root if root.is_dir() else root.parent
        is_root_excluded = excluded_directory and excluded_directory.resolve() == root.resolve()
        for file in walk_files(root, None if is_root_excluded else excluded_directory):
            path = posixpath.join(directory.anchor, normalize_path(str(directory / file.path)))
            if isinstance(file, CorruptArchive):
                yield path, RejectedImageError(RejectionReason.DAMAGED_ARCHIVE, file.cause)
            elif is_photo(file) or file.path == root.name:
                try:
                    yield path, read_file(file)
                except RejectedImageError as error:
                    yield path, error
            else:
                continue
            has_photos = True
    if not has_photos:
        raise FaceageError(f"There are no photos in {', '.join(map(str, paths))}.")


def iter_numbered_stems(stem: str) -> Iterator[str]:
    """Yield `stem`, `stem-2`, `stem-3` and so on, as candidates for an unused file name."""
    return (f"{stem}-{number}" if number > 1 else stem for number in count(1))


def truncate_stem(path: str) -> str:
    """Return the stem of `path`, cut to `MAX_STEM_BYTES` so that any file system accepts a suffix."""
    return Path(path).stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
