"""Checks that use the `person` label."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ..measure.feature_store import FeatureStore, compute_rolling_median_by_age, normalize_rows
from ..measure.stage import MIN_PHOTOS_PER_PERSON

PERSON_COLUMNS = ["source", "person"]
MIN_PERSON_COUNT = 8
MAX_IMPOSTOR_COUNT = 256
SHRINKAGE = 3
# Below this median z-score against impostors, the network does not separate the people of an age.
MIN_MEDIAN_Z_SCORE = 1.5


def compute_birth_year_gaps(faces: pd.DataFrame) -> pd.Series:
    """Return the years between each age in `faces` and the age implied by the person's median birth year."""
    implied_birth_years = faces["photo_year"] - (faces["age_min"] + faces["age_max"]) / 2
    birth_years = faces["birth_year"].astype(float).fillna(implied_birth_years)
    median_birth_years = birth_years.groupby(
        [faces["source"], faces["person"].fillna(faces["path"])]
    ).transform("median")
    expected_ages = faces["photo_year"] - median_birth_years
    return (expected_ages - expected_ages.clip(faces["age_min"], faces["age_max"])).abs()


def choose_faces(candidates: pd.DataFrame, features: FeatureStore) -> pd.DataFrame:
    """Return one row of `candidates` for each `photo`, indexed by it.

    It is the face whose embedding in `features` is most similar to the labeled person's. Without
    embeddings, it is the most central face if `labels_central_face` is set, and otherwise the largest.
    """
    preference = candidates["center_offset"].where(candidates["labels_central_face"], candidates["face"])
    candidates = candidates.assign(preference=preference, cosine_similarity=0.0).sort_values(
        ["photo", "preference"]
    )
    if candidates["photo"].duplicated().any():
        labeled_faces, embeddings = features.read_vectors(
            "identity", candidates.dropna(subset="person"), np.float16
        )
        cosine_similarity, _ = _compute_person_similarities(
            labeled_faces, embeddings, is_reference=~labeled_faces["photo"].duplicated().to_numpy()
        )
        candidates.loc[labeled_faces.index, "cosine_similarity"] = np.nan_to_num(cosine_similarity)
    ranked = candidates.sort_values(
        ["photo", "cosine_similarity", "preference"], ascending=[True, False, True]
    )
    return ranked.drop_duplicates("photo").set_index("photo")


def compute_identity_scores(faces: pd.DataFrame, features: FeatureStore, min_score: float) -> pd.Series:
    """Return a score for `faces`: about 1 for a typical photo of the labeled person, and 0 for an impostor.

    It is NaN where it cannot be computed. Faces under `min_score` are not used as references.
    """
    labeled_faces, embeddings = features.read_vectors("identity", faces.dropna(subset="person"), np.float16)
    scores = np.full(len(labeled_faces), np.nan)
    if labeled_faces.groupby(PERSON_COLUMNS).ngroups >= MIN_PERSON_COUNT:
        # The second pass excludes the first pass's outliers from each person's centroid.
        for _ in range(2):
            _, z_scores = _compute_person_similarities(
                labeled_faces, embeddings, is_reference=~(scores < min_score)
            )
            median_z_scores = compute_rolling_median_by_age(z_scores, labeled_faces["age"].to_numpy())
            scores = np.where(median_z_scores >= MIN_MEDIAN_Z_SCORE, z_scores / median_z_scores, np.nan)
    return pd.Series(scores, labeled_faces.index)


def _compute_person_similarities(
    faces: pd.DataFrame, embeddings: np.ndarray, is_reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each face's cosine with its person's other reference photos, and its z-score among impostors."""
    if faces.empty:
        return np.empty(0), np.empty(0)
    person_indices = faces.groupby(PERSON_COLUMNS).ngroup().to_numpy()
    photo_indices = pd.factorize(faces.get("photo", faces.index))[0]
    vectors = _normalize_embeddings(embeddings.astype(np.float32), faces["age"].to_numpy(), person_indices)
    sums = _sum_by_group(vectors, person_indices, is_reference)
    counts = np.bincount(person_indices, is_reference)
    photo_sums = _sum_by_group(vectors, photo_indices, is_reference)
    photo_counts = np.bincount(photo_indices, is_reference)
    impostor_centroids = normalize_rows(sums[:MAX_IMPOSTOR_COUNT].copy())

    cosines = np.empty(len(faces))
    z_scores = np.empty(len(faces))
    for rows in np.array_split(np.arange(len(faces)), len(faces) // 4096 + 1):
        cosines[rows] = (
            vectors[rows] * normalize_rows(sums[person_indices[rows]] - photo_sums[photo_indices[rows]])
        ).sum(1)
        impostor_cosines = np.ma.array(
            vectors[rows] @ impostor_centroids.T,
            mask=person_indices[rows, None] == np.arange(len(impostor_centroids)),
        )
        z_scores[rows] = ((cosines[rows] - impostor_cosines.mean(1)) / impostor_cosines.std(1)).filled(np.nan)
    lacks_references = counts[person_indices] - photo_counts[photo_indices] < MIN_PHOTOS_PER_PERSON - 1
    return np.where(lacks_references, np.nan, cosines), np.where(lacks_references, np.nan, z_scores)


def _normalize_embeddings(vectors: np.ndarray, ages: np.ndarray, person_indices: np.ndarray) -> np.ndarray:
    """Regress age out of `vectors` in place, and whiten by the within-person covariance."""
    if person_indices.max() + 1 < MIN_PERSON_COUNT:  # Too few people to estimate either effect.
        return normalize_rows(vectors)
    age_basis = np.vander(np.log(ages + 2) - 3, 4).astype(np.float32)
    vectors -= age_basis @ np.linalg.lstsq(age_basis.T @ age_basis, age_basis.T @ vectors, rcond=None)[0]
    counts = np.bincount(person_indices)[:, None].astype(np.float32)
    sums = _sum_by_group(vectors, person_indices, np.ones(len(person_indices), bool))
    variances, eigenvectors = np.linalg.eigh(vectors.T @ vectors - sums.T @ (sums / counts))
    return normalize_rows(
        vectors @ (eigenvectors / np.sqrt(variances.clip(0) + SHRINKAGE * abs(variances.mean()) + 1e-9))
    )


def _sum_by_group(vectors: np.ndarray, groups: np.ndarray, included: np.ndarray) -> np.ndarray:
    return csr_array((included.astype(np.float32), (groups, np.arange(len(groups))))) @ vectors
