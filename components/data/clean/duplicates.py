"""Duplicate photos: identical files, and resized, recompressed, retouched or mirrored copies."""

import logging

import numpy as np
import pandas as pd

from ...errors import RejectionReason
from ..measure.feature_store import FeatureStore, normalize_rows
from ..measure.image_features import mirror_dct_descriptors
from .neighbors import find_nearest_neighbors, label_components

MIN_FACES_FOR_STATISTICS = 100
NEIGHBOR_COUNT = 8
SPLIT_PRIORITIES = {"test": 2, "validation": 1}

logger = logging.getLogger(__name__)


def find_duplicates(faces: pd.DataFrame, store: FeatureStore, min_similarity: float) -> pd.DataFrame:
    """Return `rejected` and `detail` for the duplicates among `faces`.

    Each set of copies keeps one: the one in a published test or validation split, or else the largest face.
    If their ages do not overlap, it keeps none.
    """
    distinct_faces, descriptors = store.read_vectors(
        "dct_descriptor", faces.drop_duplicates("row"), np.float16
    )
    clusters = pd.Series(cluster_near_duplicates(descriptors, min_similarity), distinct_faces["row"])
    faces = faces.assign(priority=faces["published_split"].map(SPLIT_PRIORITIES).fillna(0))
    faces = faces.sort_values(["priority", "eye_distance", "path"], ascending=[False, False, True])
    copies = faces.groupby(faces["row"].map(clusters))

    ages_conflict = copies["age_min"].transform("max") > copies["age_max"].transform("min")
    reason = np.where(faces["row"].duplicated(), RejectionReason.DUPLICATE, RejectionReason.NEAR_DUPLICATE)
    first_path, last_path = (copies["path"].transform(end) for end in ("first", "last"))
    detail = "same as " + first_path.where(first_path != faces["path"], last_path)
    crosses_split = copies["priority"].transform("first") > faces["priority"]
    kept_split = copies["published_split"].transform("first").fillna("")
    rejections = pd.DataFrame(
        {
            "rejected": np.where(ages_conflict, RejectionReason.CONFLICTING_DUPLICATE, reason),
            "detail": detail.mask(crosses_split, detail + ", which is in " + kept_split),
        }
    )
    if crosses_split.any():
        logger.warning(
            f"clean: {crosses_split.sum():,} duplicates cross the published split, and are dropped."
        )
    return rejections[ages_conflict | (copies.cumcount() > 0)]


def cluster_near_duplicates(descriptors: np.ndarray, min_similarity: float) -> np.ndarray:
    """Return a cluster index for each of `descriptors`.

    Two are linked if their standardized values, or those of one's mirror image, have a cosine of at least
    `min_similarity`. Memory is linear in the number of descriptors, even if all of them match.
    """
    clusters = np.arange(len(descriptors))
    if len(descriptors) < MIN_FACES_FOR_STATISTICS or min_similarity == 1:
        return clusters
    # All aligned faces are similar, so descriptors are compared by their deviation from the mean.
    mean = descriptors.mean(0, dtype=np.float32)
    std = descriptors.std(0, dtype=np.float32) + 1e-6
    vectors = normalize_rows((descriptors - mean) / std)
    mirrored_vectors = normalize_rows((mirror_dct_descriptors(descriptors) - mean) / std)

    rows = clusters.copy()
    while True:
        queries = np.concatenate([vectors[rows], mirrored_vectors[rows]])
        distances, neighbors = find_nearest_neighbors(vectors[rows], queries, NEIGHBOR_COUNT)
        is_match = distances <= 2 * (1 - min_similarity)
        query_rows = np.tile(rows, 2)
        first_clusters = clusters[query_rows[is_match.nonzero()[0]]]
        clusters = label_components(len(clusters), first_clusters, clusters[rows[neighbors[is_match]]])[
            clusters
        ]
        # A row whose neighbors all match may have more matches. Search again among one such row per cluster.
        saturated_rows = query_rows[is_match.all(1)]
        next_rows = saturated_rows[np.unique(clusters[saturated_rows], return_index=True)[1]]
        if len(next_rows) < 2 or len(next_rows) == len(rows):
            return clusters
        rows = next_rows
