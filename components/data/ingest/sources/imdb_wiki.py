"""IMDB-WIKI: `imdb.mat` or `wiki.mat`, or else the dates in `<person>[_rm…]_<birth date>_<year>.jpg`."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..file_walker import normalize_path
from ..label_parsers import parse_calendar_year, read_matlab_struct

FILE_NAME_PATTERN = r"(nm\d+|\d+)(?:_rm\d+)?_(\d{4})-(\d{1,2})-(\d{1,3})\D?_(\d{4})\.jpe?g"
MATLAB_DAYS_BEFORE_YEAR_ONE = 366
SEXES = {0: "female", 1: "male"}


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield records for the rows of the MAT files in `index`, and for other photos named with dates."""
    photos = {match[0]: path for path, match in index.iter_photos(r".+\.jpe?g")}
    metadata_names = set()
    for file, data in index.iter_label_files(r"(imdb|wiki)\.mat"):
        struct = posixpath.basename(file)[:4].lower()
        rows = read_matlab_struct(
            file,
            data,
            struct,
            optional_fields=["name"],
            full_path=normalize_path,
            dob=_convert_matlab_date,
            photo_taken=parse_calendar_year,
            gender=SEXES.get,
            name=_convert_person_name,
        )
        for reference, birth, year, sex, person_name in rows:
            name = posixpath.basename(reference)
            if name not in metadata_names:
                metadata_names.add(name)
                record = _build_record(photos.get(name, reference), birth.timetuple()[:3], year, sex)
                yield replace(record, person_name=person_name)
    for path, match in index.iter_photos(FILE_NAME_PATTERN):
        if match[0] not in metadata_names:
            yield _build_record(path, (int(match[2]), int(match[3]), int(match[4])), int(match[5]), None)


def _convert_matlab_date(day_number: float) -> date:
    return date.fromordinal(max(1, int(day_number) - MATLAB_DAYS_BEFORE_YEAR_ONE))


def _convert_person_name(value: object) -> str | None:
    """Remove a Wikipedia title's suffix, as in `Name (actor)`. scipy reads an empty name as an array."""
    return value.partition("(")[0].strip() or None if isinstance(value, str) else None


def _build_record(path: str, birth: tuple[int, ...], year: int, sex: str | None) -> FaceRecord:
    age = year - birth[0] - (birth[1:] > (7, 1))  # The publisher dates every photo 1 July.
    person = posixpath.basename(path).partition("_")[0]
    return FaceRecord(
        path,
        age_min=age,
        age_max=age,
        person=person,
        sex=sex,
        birth_year=birth[0],
        photo_year=year,
        labels_central_face=True,
    )


SOURCE = DatasetReader(
    read_records,
    "IMDB-WIKI",
    "Academic research only",
    "imdb_crop.tar or wiki_crop.tar from https://data.vision.ee.ethz.ch/cvl/rrothe/imdb-wiki/ "
    "(academic research only)",
)
