"""Label tables: one row of labels for each photo or person, with freely named columns."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from ...errors import FaceageError
from ..schema import FaceRecord
from .columns import ColumnOverrides, has_age, is_label_header, match_columns, normalize_heading
from .dates import compute_age_range, parse_date
from .file_index import FileIndex
from .file_walker import normalize_path
from .label_parsers import MISSING_VALUES, SPLIT_NAMES, parse_age, parse_sex, parse_split
from .table_reader import MAX_HEADER_BYTES, TABLE_SUFFIXES, Table, get_cell, iter_tables

TABLE_SOURCE = "table"

Cells = dict[str, str]  # A row's text, by field.


@dataclass(frozen=True)
class LabelTable:
    """A table with a label header. `columns` has the index of each field that is read."""

    table: Table
    columns: dict[str, int]
    split_word: (
        str | None
    )  # The word that names a split in the sheet, file or directory name, such as `valid`.

    def describe_columns(self) -> str:
        """Return one line that names each column that is used and each that is ignored."""
        header = self.table.header
        used = [
            field if header[index] == field else f"{header[index]} as {field}"
            for field, index in self.columns.items()
        ]
        ignored = [name for index, name in enumerate(header) if name and index not in self.columns.values()]
        line = f"{self.table.location}: used {', '.join(used)}; ignored {', '.join(ignored) or 'no column'}"
        return f"{line}; its name assigns {SPLIT_NAMES[self.split_word]}" if self.split_word else line

    def iter_rows(self) -> Iterator[tuple[str, Cells]]:
        """Yield each row's location, for messages, and its cells. This can be called only once."""
        for number, row in self.table.rows:
            location = f"{self.table.location}, row {number}"
            if any(row[len(self.table.header) :]):
                raise FaceageError(
                    f"{location} has more cells than the header. Quote text that contains the delimiter."
                )
            cells = {field: get_cell(row, index) for field, index in self.columns.items()}
            if any("\N{REPLACEMENT CHARACTER}" in cell for cell in cells.values()):
                raise FaceageError(
                    f"{location} is not UTF-8, so its accents are ambiguous. Save it as CSV UTF-8 or .xlsx."
                )
            yield location, cells

    def find_photo(self, index: FileIndex, reference: str) -> str | None:
        """Return the path in `index` for a `path` cell. The split's directory is searched first."""
        path = self.split_word and index.find_photo(f"{self.split_word}/{reference}", self.table.path)
        return path or index.find_photo(reference, self.table.path)


def iter_label_tables(label_files: Mapping[str, bytes], overrides: ColumnOverrides) -> Iterator[LabelTable]:
    """Yield each table in `label_files` that has a label header. `overrides` is `ingest.columns`."""
    for path, data in label_files.items():
        if _may_be_label_table(path, data, overrides):
            for table in iter_tables(path, data, partial(is_label_header, overrides=overrides)):
                columns = match_columns(table.header, overrides)
                _check_unique_headings(table, columns)
                is_split_named = "split" not in columns and "split" not in overrides
                yield LabelTable(table, columns, _find_split_word(table) if is_split_named else None)


def apply_label_tables(
    tables: list[LabelTable], index: FileIndex, published_faces: list[FaceRecord]
) -> list[FaceRecord]:
    """Return `published_faces`, which the publishers' readers found, with the labels of `tables` applied.

    Each row with a path and an age gives a record. Other rows then update the records of their photo or
    person. A table's value replaces a reader's.
    """
    by_path = {face.path: face for face in published_faces}
    table_faces: dict[FaceRecord, None] = {}  # An ordered set, since rows may repeat.
    updates: dict[tuple[str, str], dict] = defaultdict(dict)
    for table in tables:
        defines_records = has_age(table.columns)
        for location, cells in table.iter_rows():
            labels = _parse_labels(cells, location)
            if table.split_word:
                labels["published_split"] = SPLIT_NAMES[table.split_word]
            if "path" not in cells:  # One row per person, as in CAFE's spreadsheet.
                if person := labels.get("person"):
                    _add_update(updates["person", person.casefold()], labels, location)
                continue
            if not cells["path"]:
                raise FaceageError(f"{location}: the path is empty.")
            path = table.find_photo(index, cells["path"]) or normalize_path(cells["path"])
            if defines_records:
                table_faces[replace(by_path.get(path) or FaceRecord(path, TABLE_SOURCE), **labels)] = None
            else:
                _add_update(updates["path", path], labels, location)

    table_paths = {face.path for face in table_faces}
    faces = [face for face in published_faces if face.path not in table_paths] + list(table_faces)
    if not updates:
        return faces
    faces = [replace(face, **updates.get(("path", face.path), {})) for face in faces]
    return [_apply_person_labels(face, updates, face.path in table_paths) for face in faces]


def _may_be_label_table(path: str, data: bytes, overrides: ColumnOverrides) -> bool:
    """Datasets ship thousands of .txt files, such as landmarks. Searching them is faster than parsing."""
    if not path.lower().endswith(".txt") or overrides:
        return path.lower().endswith(TABLE_SUFFIXES)
    first_bytes = data[:MAX_HEADER_BYTES].replace(b"\0", b"").lower()
    return bool(re.search(rb"age|birth|born|dob|yob|split|partition|subset|path|file|img|photo", first_bytes))


def _add_update(update: dict, labels: dict, location: str) -> None:
    for name, value in labels.items():
        if update.setdefault(name, value) != value and name != "person":
            raise FaceageError(f"{location}: {name} is {value}, but an earlier row gives {update[name]}.")


def _apply_person_labels(
    face: FaceRecord, updates: dict[tuple[str, str], dict], has_own_row: bool
) -> FaceRecord:
    """A person's row replaces a reader's labels, but only completes those of the photo's own row."""
    labels = updates.get(("person", (face.person or "").casefold()), {})
    if has_own_row:
        labels = {name: value for name, value in labels.items() if getattr(face, name) is None}
    return replace(face, **labels)


def _check_unique_headings(table: Table, columns: dict[str, int]) -> None:
    headings = list(map(normalize_heading, table.header))
    for index in columns.values():
        if headings.count(headings[index]) > 1:
            raise FaceageError(f"{table.location} has two columns named {table.header[index]}. Rename one.")


def _find_split_word(table: Table) -> str | None:
    directory, file_name = posixpath.split(table.path)
    for name in (table.sheet_name or "", file_name):
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
        split_words = [word for word in words if word in SPLIT_NAMES]
        if split_words:  # A table such as train_val.csv is training data, from which validation is cut.
            return min(split_words, key=list(SPLIT_NAMES).index)
    directory_name = posixpath.basename(directory).lower()
    return directory_name if directory_name in SPLIT_NAMES else None


def _parse_labels(cells: Cells, location: str) -> dict[str, Any]:
    """Return the `FaceRecord` fields that `cells` give a value for."""
    values = {
        field: " ".join(unicodedata.normalize("NFKC", text).split())
        for field, text in cells.items()
        if text.casefold() not in MISSING_VALUES
    }
    if "age" in values:
        age_min, age_max = parse_age(values["age"], location)
    elif "age_months" in values:
        months = re.sub(r"(?i)\s*(months?|mos?)$", "", values["age_months"])
        age_min, age_max = (count and count // 12 for count in parse_age(months, location))
    else:
        age_min = parse_age(values.get("age_min", ""), location)[0]
        age_max = parse_age(values.get("age_max", ""), location)[1]

    labels: dict[str, Any] = {"person": values.get("person"), "ethnicity": values.get("ethnicity")}
    max_year = date.today().year
    if "photo_year" in values:
        photo_dates = parse_date(values["photo_year"], max_year, location)
        labels["photo_year"] = max_year = photo_dates[1].year
    if "birth_year" in values:
        # A two-digit birth year is the one nearest to what the age implies.
        max_birth_year = max_year if age_min is None else min(max_year, max_year - age_min + 50)
        birth_dates = parse_date(values["birth_year"], max_birth_year, location)
        labels["birth_year"] = birth_dates[1].year
        if age_min is None and age_max is None and "photo_year" in values:
            age_min, age_max = compute_age_range(birth_dates, photo_dates)
    if "sex" in values:
        labels["sex"] = parse_sex(values["sex"], location)
    if "split" in values:
        labels["published_split"] = parse_split(values["split"], location)
    labels |= {"age_min": age_min, "age_max": age_max}
    return {name: value for name, value in labels.items() if value is not None}
