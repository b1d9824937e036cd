"""Reading delimited text files and workbooks as rows of text cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from ...errors import FaceageError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
DELIMITERS = ",;\t|"
MAX_TABLE_BYTES = 100 * 2**20
MAX_TABLE_ROWS = 1_000_000
# The header must be among the first filled rows and, in a text file, the first bytes.
MAX_HEADER_ROWS = 50
MAX_HEADER_BYTES = 2**16

Row = tuple[int, list[str]]  # The row number, from 1, and the cells.
HeaderPredicate = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Table:
    """A text file or worksheet. `rows` lazily yields the filled rows below `header`."""

    path: str
    sheet_name: str | None
    header: list[str]
    rows: Iterator[Row]

    @property
    def location(self) -> str:
        """The file and worksheet, for messages."""
        return f"{self.path}, sheet {self.sheet_name}" if self.sheet_name else self.path


def iter_tables(path: str, data: bytes, is_header: HeaderPredicate) -> Iterator[Table]:
    """Yield the text file `data`, or each of its visible worksheets, if a row satisfies `is_header`."""
    if path.lower().endswith(WORKBOOK_SUFFIXES):
        for sheet_name, rows in _iter_worksheets(path, data):
            if header := _find_header(rows, is_header):
                yield Table(path, sheet_name, header[1], _iter_body(path, rows, header))
        return
    for delimiter in DELIMITERS:
        first_rows = _parse_lines(_iter_lines(data[:MAX_HEADER_BYTES]), delimiter)
        if header := _find_header(first_rows, is_header):
            # Counting lines rejects a long file at once. Spreadsheets can append a million empty rows.
            _check_row_count(path, data.rstrip(f"{DELIMITERS}\r\n\0".encode()).count(b"\n") + 1 - header[0])
            records = _iter_csv_records(path, data, delimiter, header)
            yield Table(path, None, header[1], _iter_body(path, records, header))
            return


def guess_header(path: str, data: bytes) -> list[str]:
    """Return the first of the widest rows at the top of the table file `data`, for error messages."""
    candidates: list[list[str]] = [[]]

    def collect_row(cells: list[str]) -> bool:
        candidates.append([cell for cell in cells if cell])
        return False

    list(iter_tables(path, data, collect_row))
    return max(candidates, key=len)


def read_columns(path: str, data: bytes, headings: Sequence[str]) -> Iterator[list[str]]:
    """Return the cells under `headings`, for each row of the publisher's table file `data`."""
    table = next(iter_tables(path, data, set(headings).issubset), None)
    if table is None:
        raise FaceageError(
            f"{path} must have the columns {', '.join(headings)}, "
            f"but has: {', '.join(guess_header(path, data))}."
        )
    indices = [table.header.index(heading) for heading in headings]
    return ([get_cell(cells, index) for index in indices] for _, cells in table.rows)


def get_cell(cells: list[str], index: int) -> str:
    """Return `cells[index]`, or an empty string if the row is shorter."""
    return cells[index] if index < len(cells) else ""


def _iter_filled_rows(rows: Iterable[Sequence[object]]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        # A workbook stores the ID 7 as 7.0.
        cells = [
            str(int(cell) if type(cell) is float and cell.is_integer() else cell).strip() for cell in row
        ]
        if any(cells):
            yield number, cells


def _find_header(rows: Iterable[Sequence[object]], is_header: HeaderPredicate) -> Row | None:
    return next((row for row in islice(_iter_filled_rows(rows), MAX_HEADER_ROWS) if is_header(row[1])), None)


def _iter_body(path: str, rows: Iterable[Sequence[object]], header: Row) -> Iterator[Row]:
    for number, cells in _iter_filled_rows(rows):
        _check_row_count(path, number - header[0])
        if number > header[0] and cells != header[1]:
            yield number, cells


def _check_row_count(path: str, row_count: int) -> None:
    if row_count > MAX_TABLE_ROWS:
        raise FaceageError(f"{path} is over the limit of {MAX_TABLE_ROWS:,} rows for a label table.")


def _iter_worksheets(path: str, data: bytes) -> Iterator[tuple[str | None, list[list]]]:
    """Yield the rows of each visible worksheet, with its name if there are several."""
    has_merged_ranges = not path.lower().endswith(".ods")  # calamine does not read them from ODS.
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [
            sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
        ]
        for name in names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_ranges)
            rows = sheet.to_python(skip_empty_area=False)
            if has_merged_ranges:
                _fill_merged_cells(sheet, rows)
            yield name if len(names) > 1 else None, rows
    except CalamineError as error:
        raise FaceageError(f"{path} cannot be read as a table: {error}") from error


def _fill_merged_cells(sheet: CalamineSheet, rows: list[list]) -> None:
    """Copy the value of each vertically merged cell to every one of `rows` that it spans."""
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row):
                row[column] = rows[first_row][column]


def _iter_lines(data: bytes) -> Iterable[str]:
    # The encoding is UTF-8, or the UTF-16 that Excel also writes.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace", newline="")


def _parse_lines(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _iter_csv_records(path: str, data: bytes, delimiter: str, header: Row) -> Iterator[list[str]]:
    """Yield every record of `data`, or raise `FaceageError` at one that has an unclosed quote."""
    record_lines: list[str] = []

    def iter_recorded_lines() -> Iterator[str]:
        for line in _iter_lines(data):
            record_lines.append(line)
            yield line

    row_number = 1
    try:
        for record in _parse_lines(iter_recorded_lines(), delimiter):
            if len(record_lines) > 1 or record_lines[0].count('"') % 2:
                _check_quotes(record_lines, delimiter, len(header[1]))
            record_lines.clear()
            yield record
            row_number += 1
    except csv.Error as error:
        raise FaceageError(
            f'{path}, row {row_number}: a cell starts with a " that is not closed ({error}). '
            "Close or remove the quote."
        ) from error


def _check_quotes(record_lines: list[str], delimiter: str, column_count: int) -> None:
    """Raise `csv.Error` unless `record_lines` are one record. By default, csv reads on to any next quote."""
    list(_parse_lines(record_lines, delimiter, strict=True))
    for line in record_lines[1:]:
        if line.count(delimiter) == column_count - 1 and re.search(
            r"\.[A-Za-z]{3}|\d", line.split(delimiter)[0]
        ):
            raise csv.Error("it includes the next row")
