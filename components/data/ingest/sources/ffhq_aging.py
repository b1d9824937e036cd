"""FFHQ-Aging: `ffhq_aging_labels.csv`, and photos named by their number."""

from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..label_parsers import SEXES, parse_age
from ..table_reader import read_columns


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield records for the rows of the label file in `index`."""
    photos = {
        match[1]: path
        for path, match in index.iter_photos(r"(\d{5})\.\w+")
        if "parsings" not in path.split("/")  # Segmentation masks with the photos' file names.
    }
    for file, data in index.iter_label_files(r"ffhq_aging_labels\.csv"):
        for number, ages, sex in read_columns(file, data, ("image_number", "age_group", "gender")):
            name = number.zfill(5)
            age_min, age_max = parse_age(ages, f"{file}, image {number}")
            path = photos.get(name, f"{name[:2]}000/{name}.png")
            yield FaceRecord(
                path, age_min=age_min, age_max=age_max, sex=SEXES.get(sex), labels_central_face=True
            )


SOURCE = DatasetReader(
    read_records,
    "FFHQ-Aging",
    "CC BY-NC-SA 4.0",
    "the photos and labels from https://github.com/royorel/FFHQ-Aging-Dataset (CC BY-NC-SA 4.0)",
)
