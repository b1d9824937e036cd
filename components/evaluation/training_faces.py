"""The record, stored with a registered model, of the photos that it was trained on."""

from pathlib import Path

import pyarrow.compute as pc

from ..data.schema import read_faces

TRAINING_FACES_FILE = "training_faces.txt"


def write_training_faces(split_directory: Path, directory: Path) -> Path:
    """Write the digests of the training photos in `split_directory` to `directory`, and return the file."""
    digests = read_faces(split_directory).filter(pc.field("split") == "train")["digest"].to_pylist()
    path = directory / TRAINING_FACES_FILE
    path.write_text("\n".join(sorted(set(digests))) + "\n", "ascii")
    return path


def read_training_faces(directory: Path) -> frozenset[str] | None:
    """Return the digests recorded in the MLflow model in `directory`, or None if it has no record."""
    path = directory / TRAINING_FACES_FILE
    return frozenset(path.read_text("ascii").split()) if path.exists() else None
