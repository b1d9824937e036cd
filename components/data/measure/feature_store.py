"""Reading the `measure` stage's output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from ..crop_dataset import list_parquet_files

MIN_WINDOW_SIZE = 30


class FeatureStore:
    """The features in `directory`. `table` lists the aligned faces, and its `row` indexes their vectors."""

    def __init__(self, directory: Path) -> None:
        self.files = list_parquet_files(directory)
        parts = [
            pq.ParquetFile(file).read(["digest", "face", "sharpness"]).to_pandas() for file in self.files
        ]
        self.table = pd.concat(parts, ignore_index=True).rename_axis("row").reset_index()

    def read_vectors(
        self, column: str, faces: pd.DataFrame, dtype: DTypeLike
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the rows of `faces` that have a vector in `column`, and the vectors as `dtype` rows."""
        stored = [
            vector for file in self.files for vector in pq.ParquetFile(file).read([column])[0].to_pylist()
        ]
        selected = [stored[row] for row in faces["row"]]
        faces = faces[np.array([vector is not None for vector in selected], bool)]
        buffer = bytearray().join(vector for vector in selected if vector is not None)
        return faces, np.frombuffer(buffer, dtype).reshape(len(faces), -1 if buffer else 0)


def compute_rolling_median_by_age(values: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the median over faces with similar `ages`, to remove age bias."""
    window = max(MIN_WINDOW_SIZE, len(ages) // 20)
    order = np.lexsort((np.random.default_rng(0).random(len(ages)), ages))
    medians = pd.Series(values[order], order).rolling(window, min_periods=1, center=True).median()
    return medians.sort_index().groupby(ages).transform("median").to_numpy()


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to unit length in place, and return `vectors`."""
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-9
    return vectors
