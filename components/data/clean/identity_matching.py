"""Finding photos of the same person among those that have no `person` label."""

import numpy as np
import pandas as pd

from ..measure.feature_store import FeatureStore
from .neighbors import find_nearest_neighbors, label_components

MATCHED_PERSON_PREFIX = "match-"
REFERENCE_RANK = 32
MAX_DISTANCE_RATIO = 0.65
MAX_GLOBAL_DISTANCE_RATIO = 0.45


def match_unlabeled_people(faces: pd.DataFrame, store: FeatureStore) -> pd.Series:
    """Return a generated `person` for each of `faces` that has none and almost certainly matches another."""
    faces, embeddings = store.read_vectors("identity", faces[faces["person"].isna()], np.float16)
    if faces.empty:
        return pd.Series(dtype="str")
    clusters = faces["digest"].groupby(cluster_embeddings(embeddings.astype(np.float32)))
    return (MATCHED_PERSON_PREFIX + clusters.transform("min"))[clusters.transform("size") > 1]


def cluster_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Return a cluster index for each of `embeddings`, by a ratio test.

    Two faces match if their distance is under `MAX_DISTANCE_RATIO` of each one's distance to its
    `REFERENCE_RANK`th neighbor. A fixed threshold would merge whole groups that a network barely separates,
    such as infants. In a small dataset that neighbor is far away, so the distance must also be under
    `MAX_GLOBAL_DISTANCE_RATIO` of the root-mean-square distance between all faces.
    """
    count = len(embeddings)
    if count <= 2 * REFERENCE_RANK:
        return np.arange(count)
    squared_distances, neighbors = find_nearest_neighbors(embeddings, embeddings, REFERENCE_RANK + 1)
    references = np.where(neighbors[:, -1] < 0, 0, squared_distances[:, -1])
    is_match = squared_distances < MAX_DISTANCE_RATIO**2 * np.minimum(
        references[:, None], references[neighbors]
    )
    is_match &= squared_distances < MAX_GLOBAL_DISTANCE_RATIO**2 * 2 * embeddings.var(0).sum()
    return label_components(count, is_match.nonzero()[0], neighbors[is_match])
