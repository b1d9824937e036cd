"""MORPH Album 2: `<id>_<picture><M|F><age>.JPG`. Its CSV is read as any label table is."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..label_parsers import SEXES


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield a record for each photo in `index` whose file name has this format."""
    for path, match in index.iter_photos(r"(\d{5,6})_\d{1,3}([MF])(\d{1,3})\.\w+"):
        age = int(match[3])
        yield FaceRecord(
            path, age_min=age, age_max=age, person=str(int(match[1])), sex=SEXES[match[2].lower()]
        )


SOURCE = DatasetReader(
    read_records,
    "MORPH Album 2",
    "A paid license from UNC Wilmington",
    "MORPH Album 2 from https://uncw.edu/oic/tech/morph.html (a paid license)",
)
