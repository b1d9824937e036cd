"""Age ranges, in completed years."""

from collections.abc import Sequence

ADULT_AGE = 18
MAX_AGE = 120

AgeRange = tuple[int, int]  # (age_min, age_max), both inclusive.


def merge_adjacent_ranges(groups: Sequence[AgeRange]) -> list[AgeRange]:
    """Return the ascending `groups`, with consecutive ones such as 14-30 and 31-40 merged."""
    ranges: list[AgeRange] = []
    for age_min, age_max in groups:
        is_adjacent = ranges and ranges[-1][1] + 1 == age_min
        ranges.append((ranges.pop()[0] if is_adjacent else age_min, age_max))
    return ranges


def format_age_group(group: AgeRange) -> str:
    """Return a label such as `31-40`, or `51+` for a group that ends at `MAX_AGE`."""
    age_min, age_max = group
    return f"{age_min}+" if age_max == MAX_AGE else f"{age_min}-{age_max}"
