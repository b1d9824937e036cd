"""Parsing label values: ages, sexes, split names and MATLAB structs."""

import io
import math
import multiprocessing
import re
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from datetime import MAXYEAR
from typing import Any

from ...age_groups import MAX_AGE
from ...errors import FaceageError

MISSING_VALUES = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown"}
SEXES = dict.fromkeys(("m", "male", "man", "boy"), "male") | dict.fromkeys(
    ("f", "w", "female", "woman", "girl"), "female"
)
UNSTATED_SEX_PATTERN = (
    r"[uxod]|nb|other.*|diverse|non.?binary|intersex|trans.*|gender.+|(prefer|rather).*|declined?.*"
    r"|(not|no) .+|un(specified|disclosed|sure|stated|clear)"
)
SPLIT_NAMES = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
    | dict.fromkeys(("test", "testing"), "test")
)
_YEARS = r"\s*(?:years?(?: old)?|yrs?|y|yo)?"
_INTEGER = r"(\d{1,3})"
_EXACT_AGE = re.compile(r"(-?\d{1,5}(?:[.,]\d+)?(?:e[-+]0[0-2])?)" + _YEARS)
# Each pattern, and the function from its numbers to (age_min, age_max).
_AGE_RANGES: dict[str, Callable[..., tuple[int, int]]] = {
    rf"{_INTEGER}\s*(?:[-\u2010-\u2015]|to|\.\.)\s*{_INTEGER}{_YEARS}": lambda first, last: (first, last),
    rf"[(\[]{_INTEGER},\s*{_INTEGER}[)\]]": lambda first, last: (first, last),
    rf"{_INTEGER}{_YEARS}\s*(?:\+|plus|(?:and|or) (?:over|older|above|more|up)){_YEARS}": lambda age: (
        age,
        MAX_AGE,
    ),
    # In completed years, a person who is "more than 70" can be 70.
    rf"(?:>=?|\u2265|more than|older than|over|above)\s*{_INTEGER}{_YEARS}": lambda age: (age, MAX_AGE),
    rf"(?:<|less than|younger than|under|below)\s*{_INTEGER}{_YEARS}": lambda age: (0, age - 1),
    rf"(?:<=|\u2264|up to)\s*{_INTEGER}{_YEARS}": lambda age: (0, age),
    rf"{_INTEGER}{_YEARS}\s*(?:and|or) (?:under|younger|below|less)": lambda age: (0, age),
    rf"{_INTEGER}\s*(?:months?(?: old)?|mos?)": lambda months: (months // 12, months // 12),
}


def parse_age(text: str, source_location: str) -> tuple[int, int] | tuple[None, None]:
    """Return (age_min, age_max) in completed years for `text`, such as `25.5`, `25-32`, `60+` or `<1`.

    A missing value gives (None, None). Other text raises a `FaceageError` that names `source_location`.
    """
    normalized = text.casefold().removeprefix("'")
    if normalized in MISSING_VALUES:
        return None, None
    if match := _EXACT_AGE.fullmatch(normalized):
        years = math.floor(float(match[1].replace(",", ".")))
        return years, years
    for pattern, convert in _AGE_RANGES.items():
        if match := re.fullmatch(pattern, normalized):
            return convert(*map(int, match.groups()))
    raise FaceageError(
        f"{source_location}: {text!r} is not an age. Write 25, 25-32 or 60+. "
        "If a spreadsheet converted a range to a date, use the two columns age_min and age_max."
    )


def parse_sex(text: str, source_location: str) -> str | None:
    """Return `male`, `female` or None for `text`, or raise a `FaceageError` that names `source_location`."""
    normalized = text.casefold()
    if normalized in SEXES or re.fullmatch(UNSTATED_SEX_PATTERN, normalized):
        return SEXES.get(normalized)
    raise FaceageError(
        f"{source_location}: the sex {text!r} is ambiguous, because codes differ between datasets. "
        "Write male or female, leave it empty, or set ingest.columns.sex to null."
    )


def parse_split(text: str, source_location: str) -> str:
    """Return the split that `text` names, or raise a `FaceageError` that names `source_location`."""
    if text.casefold() not in SPLIT_NAMES:
        raise FaceageError(
            f"{source_location}: {text!r} is not a split. Write train, validation or test, "
            "or set ingest.columns.split to null."
        )
    return SPLIT_NAMES[text.casefold()]


def parse_calendar_year(value: float) -> int:
    """Return `value` as an integer year, or raise `ValueError` if it is out of range."""
    if not 0 <= value <= MAXYEAR:
        raise ValueError(f"{value} is not a year")
    return int(value)


def read_matlab_struct(
    path: str,
    data: bytes,
    struct_name: str,
    optional_fields: Collection[str] = (),
    **converters: Callable[[Any], Any],
) -> list[tuple]:
    """Return a tuple for each entry of `struct_name` in the MAT file `data`.

    `converters` maps each field to the function that converts its values. Those of `optional_fields` that
    the struct lacks are None.
    """
    import numpy as np
    from scipy.io import loadmat  # Slow to import, and few datasets need it.

    try:
        # A corrupt file can segfault scipy's reader, so it runs in a separate process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            future = pool.submit(loadmat, io.BytesIO(data), variable_names=[struct_name], simplify_cells=True)
        struct = future.result()[struct_name]
        columns = {
            name: list(map(convert, np.atleast_1d(struct[name]).tolist()))
            for name, convert in converters.items()
            if name in struct or name not in optional_fields
        }
        nulls = [None] * max(map(len, columns.values()))
        return list(zip(*(columns.get(name, nulls) for name in converters), strict=True))
    except Exception as error:  # scipy raises many exception types on corrupt files.
        raise FaceageError(
            f"{path} is damaged or not the publisher's file ({error!r}). "
            "Download it again, or remove it: the photos' file names are enough."
        ) from error
