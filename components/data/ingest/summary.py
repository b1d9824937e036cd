"""The output of `faceage inspect`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TextIO

from ...storage.files import write_csv
from ..schema import FaceRecord

CSV_COLUMNS = ("path", "age_min", "age_max", "person", "sex", "rejected")


def write_records_csv(stream: TextIO, faces: Sequence[FaceRecord]) -> None:
    """Write the `CSV_COLUMNS` of `faces` to `stream`."""
    write_csv(stream, CSV_COLUMNS, ([getattr(face, column) for column in CSV_COLUMNS] for face in faces))


def format_summary(faces: Sequence[FaceRecord]) -> str:
    """Return the counts of `faces` by format, sex, published split and rejection reason, as text."""
    usable = [face for face in faces if face.rejected is None]
    lines = [f"{len(usable):,} of {len(faces):,} photos would be read."]
    if usable:
        ages = [age for face in usable for age in (face.age_min, face.age_max) if age is not None]
        people = {(face.source, face.person) for face in usable if face.person}
        anonymous_count = sum(not face.person for face in usable)
        lines += [
            f"Formats: {_format_counts(face.source for face in usable)}",
            f"Ages:    {min(ages)} to {max(ages)}",
            f"People:  {len(people):,} named; {anonymous_count:,} photos have no person",
            f"Sex:     {_format_counts(face.sex or 'not stated' for face in usable)}",
        ]
    if any(face.published_split for face in usable):
        lines.append(f"Splits:  {_format_counts(face.published_split or 'not stated' for face in usable)}")
    for reason, count in Counter(face.rejected for face in faces if face.rejected).most_common():
        example = next(face for face in faces if face.rejected == reason)
        detail = f" ({example.detail})" if example.detail else ""
        lines.append(f"{count:,} {reason}, such as {example.path}{detail}")
    return "\n".join(lines)


def _format_counts(values: Iterable[str | None]) -> str:
    return ", ".join(f"{count:,} {value}" for value, count in Counter(values).most_common())
