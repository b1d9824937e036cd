"""Dates in label tables. An ambiguous or partial date is kept as the range of days that it can mean."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache

from dateutil import parser

from ...errors import FaceageError

DateRange = tuple[date, date]  # The earliest and the latest possible day.

SPREADSHEET_EPOCH = date(1899, 12, 30)
# dateutil takes the parts that a date omits from a default. With these, the result spans all possibilities.
DEFAULT_DATES = (datetime(4, 1, 1), datetime(4, 12, 31))


class _PastYearInfo(parser.parserinfo):
    """Reads a two-digit year as the latest such year up to `max_year`."""

    def __init__(self, max_year: int) -> None:
        super().__init__()
        self.max_year = max_year

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 or century_specified else self.max_year - (self.max_year - year) % 100


def parse_date(text: str, max_year: int, source_location: str) -> DateRange:
    """Return the days that `text` can mean. A two-digit year is the latest such year up to `max_year`."""
    days = _list_possible_days(text, max_year)
    if not days:
        raise FaceageError(f"{source_location}: {text!r} is not a date. Write 1980-03-14 or 1980.")
    return min(days), max(days)


def compute_age_range(birth: DateRange, photo: DateRange) -> tuple[int, int]:
    """Return the lowest and highest completed years between a day in `birth` and a day in `photo`."""
    age_min = _count_completed_years(birth[1], photo[0])
    age_max = _count_completed_years(birth[0], photo[1])
    return max(age_min, min(age_max, 0)), age_max


def _count_completed_years(start: date, end: date) -> int:
    return end.year - start.year - ((end.month, end.day) < (start.month, start.day))


@lru_cache(maxsize=2**16)
def _list_possible_days(text: str, max_year: int) -> list[date]:
    if re.fullmatch(r"\d{5}(\.\d+)?", text):  # A spreadsheet's serial day number.
        return [SPREADSHEET_EPOCH + timedelta(float(text))]
    text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # EXIF's format.
    text = re.sub(r"^(\d{4})\.0+$", r"\1", text)
    day_first_options = [False] if re.match(r"\d{4}", text) else [False, True]
    with suppress(ValueError, ArithmeticError):
        date_parser = parser.parser(_PastYearInfo(max_year))
        days = [
            date_parser.parse(text, default, ignoretz=True, dayfirst=day_first).date()
            for day_first in day_first_options
            for default in DEFAULT_DATES
        ]
        if min(days).year >= 1800:  # Otherwise, the year came from the default.
            return days
    # Dates with unknown parts or other languages' month names, such as 1982-0-0 and 4 mars 1990.
    match = re.search(r"(?<!\d)(18|19|20)\d\d(?=\D|$|\d{4}$)", text)
    return [date(int(match[0]), 1, 1), date(int(match[0]), 12, 31)] if match else []
