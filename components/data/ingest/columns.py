"""Matching the headings of a label table to label fields."""

import re
from collections.abc import Mapping
from functools import lru_cache

ColumnOverrides = Mapping[
    str, str | None
]  # `ingest.columns`: a field's heading, or None to ignore the field.

_IMAGE = "(?:image|img|photo|picture|pic)"
_PERSON = "(?:person|identity|subject|subj|participant|patient|individual|child|volunteer|celeb|celebrity)"
# Patterns for headings in lowercase, without spaces or punctuation. The first that matches is used.
HEADING_PATTERNS = {
    "path": (
        f"(?:file|full|relative|rel|{_IMAGE})?path",
        f"(?:{_IMAGE})?file(?:name)?",
        f"{_IMAGE}(?:name)?|fname",
    ),
    "age": (
        "age(?:in)?(?:years?|yrs?|y)?",
        "(?:real|true|actual|chronological)age|ageat(?:photo|capture|image|visit)",
        "age(?:range|group|band|bracket)",
    ),
    "age_min": ("agemin|minage|agefrom",),
    "age_max": ("agemax|maxage|ageto",),
    "age_months": ("age(?:in)?(?:months?|mos?)",),
    "person": (
        "person",
        f"{_PERSON}id",
        f"{_PERSON}(?:no|nr|num|number|code|name)?|idnum|pid",
        "(?:full)?name",
    ),
    "sex": ("sex", "gender", "(?:sex|gender)(?:mf|fm)|biologicalsex"),
    "ethnicity": ("ethnicity", "race|raceethnicity|ethnicgroup"),
    "birth_year": ("birthdate|dateofbirth|dob|birthday", "birthyear|yearofbirth|yob|yearborn|born"),
    "photo_year": (
        f"(?:{_IMAGE}|capture|acquisition|session|visit)date|date(?:taken|of{_IMAGE})|doa",
        f"(?:{_IMAGE}|capture)year|year(?:taken|of{_IMAGE})|phototaken",
    ),
    "split": ("(?:data|dataset)?split|partition|subset",),
}
AGE_FIELDS = frozenset(("age", "age_min", "age_max", "age_months"))


def match_columns(header: list[str], overrides: ColumnOverrides) -> dict[str, int]:
    """Return the column index of each field that `header` has. `overrides` replace the usual headings."""
    headings = [normalize_heading(heading) for heading in header]
    indices = {
        field: headings.index(normalize_heading(heading))
        for field, heading in overrides.items()
        if heading and normalize_heading(heading) in headings
    }
    overrides_age = any(overrides.get(field) for field in AGE_FIELDS - {"age_min", "age_max"})
    overrides_range = any(overrides.get(field) for field in ("age_min", "age_max"))
    matches = sorted(
        (rank, index, field)
        for index, heading in enumerate(header)
        if index not in indices.values()
        for rank, field in _match_heading(heading)
    )
    for _, index, field in matches:
        is_replaced = field in AGE_FIELDS and (
            overrides_age or (overrides_range and field in ("age", "age_months"))
        )
        if field not in overrides and not is_replaced:
            indices.setdefault(field, index)
    return dict(sorted(indices.items(), key=lambda item: item[1]))


def has_age(fields: Mapping[str, object]) -> bool:
    """Return whether an age can be computed from `fields`."""
    alternatives = ({"age"}, {"age_months"}, {"age_min", "age_max"}, {"birth_year", "photo_year"})
    return any(required <= fields.keys() for required in alternatives)


def is_label_header(header: list[str], overrides: ColumnOverrides) -> bool:
    """Return whether `header` identifies photos or people, and gives their age, split or person."""
    fields = match_columns(header, overrides)
    has_key = "path" in fields or "person" in fields
    return has_key and (has_age(fields) or "split" in fields or {"path", "person"} <= fields.keys())


def normalize_heading(heading: str) -> str:
    """Return `heading` in lowercase, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", heading).casefold()


@lru_cache(maxsize=1024)
def _match_heading(heading: str) -> list[tuple[int, str]]:
    """Return the (pattern rank, field) pairs that `heading` matches."""
    if len(heading) > 100 or not any(map(str.isalpha, heading)):
        return []
    full_heading = normalize_heading(heading)
    # A note in brackets, as in `Sex (M/F)`, is ignored. After an age it is the unit, which must match.
    short_heading = normalize_heading(re.sub(r"[(\[].*", "", heading))
    return [
        (rank, field)
        for field, patterns in HEADING_PATTERNS.items()
        for rank, pattern in enumerate(patterns)
        if re.fullmatch(pattern, full_heading if field in AGE_FIELDS else short_heading)
    ]
