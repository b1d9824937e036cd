"""CACD: `<age>_<Name>_<serial>.jpg`. The optional metadata adds years, and names the missing photos."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..file_walker import normalize_path
from ..label_parsers import parse_calendar_year, read_matlab_struct

FILE_NAME_PATTERN = r"(\d{1,3})_(.*[^\W\d].*)_\d{4}\.jpe?g"


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield records for the photos in `index` with a CACD name, and for the metadata's other rows."""
    metadata_records = {}
    for path, data in index.iter_label_files(r"celebrity2000_meta\.mat"):
        rows = read_matlab_struct(
            path,
            data,
            "celebrityImageData",
            name=normalize_path,
            birth=parse_calendar_year,
            year=parse_calendar_year,
        )
        for name, birth, year in rows:
            if match := re.fullmatch(FILE_NAME_PATTERN, name):
                metadata_records[name] = replace(
                    _build_record(name, match), birth_year=birth, photo_year=year
                )
    for path, match in index.iter_photos(FILE_NAME_PATTERN):
        record = metadata_records.pop(posixpath.basename(path), None)
        yield replace(record, path=path) if record else _build_record(path, match)
    yield from metadata_records.values()


def _build_record(path: str, name: re.Match[str]) -> FaceRecord:
    return FaceRecord(path, age_min=int(name[1]), age_max=int(name[1]), person=name[2])


SOURCE = DatasetReader(
    read_records,
    "CACD",
    "Academic research only",
    "CACD2000.tar.gz from https://bcsiriuschen.github.io/CARC/ (academic research only)",
)
