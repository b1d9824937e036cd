"""UTKFace: `<age>_<sex>_<race>_<time>.jpg`, with `.chip.jpg` added for the aligned set."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex

SEXES = {"0": "male", "1": "female"}
ETHNICITIES = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "other"}


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield a record for each photo in `index` whose file name has this format."""
    for path, match in index.iter_photos(r"(\d{1,3})_((?:\d?_){0,2})\d{14,}.*"):
        # A few names lack one field, so the remaining code is ambiguous.
        codes = match[2].split("_")[:-1]
        sex, race = codes if len(codes) == 2 and all(codes) else ("", "")
        yield FaceRecord(
            path,
            age_min=int(match[1]),
            age_max=int(match[1]),
            sex=SEXES.get(sex),
            ethnicity=ETHNICITIES.get(race),
            is_tight_crop=".chip." in match[0].lower(),
        )


SOURCE = DatasetReader(
    read_records,
    "UTKFace",
    "Non-commercial research only",
    "the archives from https://susanqq.github.io/UTKFace/ (non-commercial research only)",
)
