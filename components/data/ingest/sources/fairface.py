"""FairFace: `fairface_label_train.csv` and `fairface_label_val.csv`, which are read as label tables."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..table_reader import read_columns


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield an unlabeled record for each photo in `index` that the tables list."""
    for table_path, data in index.iter_label_files(r"fairface_label_(train|val)\.csv"):
        for (reference,) in read_columns(table_path, data, ["file"]):
            if path := index.find_photo(reference, table_path):
                yield FaceRecord(path, labels_central_face=True)


SOURCE = DatasetReader(
    read_records, "FairFace", "CC BY 4.0", "FairFace's photos and its two label files (CC BY 4.0)"
)
