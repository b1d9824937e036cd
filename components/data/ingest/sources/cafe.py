"""CAFE: `[<asset>-]<expression>_<F|M>-<group>-<number>.jpg`. The file names have no age."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..label_parsers import SEXES

ETHNICITIES = {
    "AA": "African American",
    "AS": "Asian",
    "EA": "European American",
    "LA": "Latino",
    "PI": "Pacific Islander",
    "SA": "South Asian",
}


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield a record for each photo in `index` whose file name has this format."""
    for path, match in index.iter_photos(r"(?:\d+-)?[a-z_]+_(([FM])-([A-Z]{2})-\d+)\b.*"):
        yield FaceRecord(
            path,
            age_min=2,
            age_max=8,
            person=match[1].upper(),
            sex=SEXES[match[2].lower()],
            ethnicity=ETHNICITIES.get(match[3].upper()),
            private=True,
        )


SOURCE = DatasetReader(
    read_records,
    "CAFE",
    "Authorized Databrary investigators only; the photos may not be published or shared",
    "CAFE from https://databrary.org/volume/30 (needs your institution's authorization)",
)
