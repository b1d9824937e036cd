"""The index of a dataset's files, and the interface of the readers that use it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...errors import FaceageError
from ..schema import FaceRecord
from .file_walker import normalize_path


@dataclass
class FileIndex:
    """The paths of a dataset's photos, and the contents of its label files by path."""

    photos: list[str] = field(default_factory=list)
    label_files: dict[str, bytes] = field(default_factory=dict)
    used_label_files: set[str] = field(default_factory=set)  # Those that `iter_label_files` has yielded.

    def iter_photos(self, pattern: str) -> Iterator[tuple[str, re.Match[str]]]:
        """Yield the path and match of each photo whose file name fully matches `pattern`, ignoring case."""
        return _iter_matching_paths(self.photos, pattern)

    def iter_label_files(self, pattern: str) -> Iterator[tuple[str, bytes]]:
        """Yield the path and contents of each label file whose name matches `pattern`, ignoring case."""
        for path, _ in _iter_matching_paths(self.label_files, pattern):
            self.used_label_files.add(path)
            yield path, self.label_files[path]

    def find_photo(self, reference: str, label_file: str) -> str | None:
        """Return the photo that `reference` in `label_file` means, or None.

        Case, extra parent directories and a moved root directory are ignored.
        """
        name = normalize_path(reference)
        directory = posixpath.dirname(label_file)
        parts = name.split("/")
        suffixes = [posixpath.normpath(posixpath.join(directory, name)), name]
        if re.match(r"[/\\]|[A-Za-z]:|\.\.", reference):  # The path starts outside the dataset.
            suffixes += ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]
            # The file name alone matches only in the table's directory. Elsewhere, it may be another photo.
            suffixes.append(f"/{posixpath.join(directory, parts[-1])}")
        for suffix in suffixes:
            matches = self._paths_by_suffix.get(suffix.casefold(), [])
            if suffix in matches:
                return suffix
            if len(matches) > 1:
                raise FaceageError(
                    f"{label_file} names {reference}, which could be {matches[0]} or {matches[1]}. "
                    "Include its directory, or remove the extra copy."
                )
            if matches:
                return matches[0]
        return None

    @cached_property
    def _paths_by_suffix(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.photos:
            parts = f"/{path}".casefold().split("/")
            for start in range(len(parts)):
                index["/".join(parts[start:])].append(path)
            # Tables often omit the extension.
            index[posixpath.splitext(parts[-1])[0]].append(path)
        return {suffix: list(dict.fromkeys(paths)) for suffix, paths in index.items()}


def _iter_matching_paths(paths: Iterable[str], pattern: str) -> Iterator[tuple[str, re.Match[str]]]:
    match_name = re.compile(pattern, re.IGNORECASE).fullmatch
    return ((path, match) for path in paths if (match := match_name(posixpath.basename(path))))


@dataclass(frozen=True)
class DatasetReader:
    """A published dataset. `read_records` yields the photos that it recognizes, present or missing."""

    read_records: Callable[[FileIndex], Iterable[FaceRecord]]
    name: str
    terms: str
    download_instructions: str
