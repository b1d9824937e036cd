"""APPA-REAL: one directory and one `gt_avg_<split>.csv` for each split. These are label tables."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..table_reader import read_columns


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield an unlabeled record for each photo in `index` that the tables list."""
    for table_path, data in index.iter_label_files(r"gt_avg_(train|valid|test)\.csv"):
        directory = table_path.rpartition("_")[2].removesuffix(".csv")
        for (name,) in read_columns(table_path, data, ["file_name"]):
            path = index.find_photo(f"{directory}/{name}", table_path) or index.find_photo(name, table_path)
            if path:
                yield FaceRecord(path)


SOURCE = DatasetReader(
    read_records,
    "APPA-REAL",
    "Non-commercial research only",
    "appa-real-release.zip from ChaLearn Looking at People (non-commercial research only)",
)
