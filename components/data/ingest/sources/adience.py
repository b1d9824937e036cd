"""Adience: tab-separated fold files, and a directory of face crops for each uploader."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from ...schema import FaceRecord
from ..file_index import DatasetReader, FileIndex
from ..label_parsers import SEXES, parse_age
from ..table_reader import read_columns

COLUMNS = ("user_id", "original_image", "face_id", "age", "gender")


def read_records(index: FileIndex) -> Iterator[FaceRecord]:
    """Yield records for the photos in `index` that the fold files list, and for those that are missing."""
    photos = defaultdict(list)
    for path, match in index.iter_photos(r"(?:coarse_tilt|landmark)_aligned_face\.(\d+)\.(.+)"):
        photos[posixpath.basename(posixpath.dirname(path)), match[2], match[1]].append(path)

    seen_keys = set()  # Rows repeat, and the frontal folds are subsets of the others.
    for file, data in index.iter_label_files(r"fold_(frontal_)?\d_data\.txt"):
        for user, image, person, age, sex in read_columns(file, data, COLUMNS):
            key = user, image, person
            if key in seen_keys:
                continue
            seen_keys.add(key)
            # One revision of the files has a typo in its most common range.
            age_min, age_max = parse_age(age.replace("(25, 23)", "(25, 32)"), file)
            # With both archives present, each face has two files. One is used.
            path = min(photos[key], default=f"{user}/landmark_aligned_face.{person}.{image}")
            yield FaceRecord(
                path,
                age_min=age_min,
                age_max=age_max,
                person=person,
                sex=SEXES.get(sex),
                labels_central_face=True,
            )


SOURCE = DatasetReader(
    read_records,
    "Adience",
    "Research only; Flickr photos under Creative Commons licenses",
    "aligned.tar.gz and the five fold files from "
    "https://talhassner.github.io/home/projects/Adience/Adience-data.html (needs a login)",
)
