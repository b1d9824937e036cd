"""FG-NET: `<person>A<age>[a|b].JPG`."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield a record for each photo in `index` whose file name has this format."""
    for path, match in index.iter_photos(r"(\d{3})A(\d{2})[a-z]?\.\w+"):
        yield FaceRecord(path, age_min=int(match[2]), age_max=int(match[2]), person=match[1])


SOURCE = DatasetReader(
    read_records,
    "FG-NET",
    "No formal license; customarily used for research",
    "https://yanweifu.github.io/FG_NET_data/FGNET.zip (a mirror, with no formal license)",
)
