"""AgeDB: `<serial>_<Name>_<age>_<m|f>.jpg`. The serial numbers the photo, not the person."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..label_parsers import SEXES


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield a record for each photo in `index` whose file name has this format."""
    for path, match in index.iter_photos(r"\d+_([^_]+)_(\d{1,3})_([mf])\.\w+"):
        age = int(match[2])
        yield FaceRecord(path, age_min=age, age_max=age, person=match[1].strip(), sex=SEXES[match[3].lower()])


SOURCE = DatasetReader(
    read_records,
    "AgeDB",
    "Non-commercial research only; no redistribution",
    "AgeDB from https://ibug.doc.ic.ac.uk/resources/agedb/, unpacked with its password",
)
