"""The byte offsets of the JPEGs in a Parquet file, for random access."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import FaceageError


def iter_jpeg_offsets(file: Path) -> Iterable[tuple[int, int]]:
    """Yield the (offset, length) of each `image` value in `file`, or (0, 0) for a null."""
    data = file.read_bytes()
    offset = 0
    for image in pq.ParquetFile(pa.BufferReader(data)).read(["image"])["image"].to_pylist():
        if image is None:
            yield 0, 0
            continue
        # Parquet's plain encoding is the length, then the bytes.
        offset = data.find(len(image).to_bytes(4, "little") + image[:16], offset) + 4
        if not data.startswith(image, offset):
            raise FaceageError(
                f"{file} was rewritten with its image column compressed. Restore it with dvc checkout."
            )
        yield offset, len(image)
        offset += len(image)
