"""The cleaning rules, in the order in which they apply.

Each takes the thresholds, the faces that are still kept and their features. It returns the columns `rejected`
and `detail` for the faces that it rejects, with the index of `faces`.
"""

import logging

import numpy as np
import pandas as pd

from ...errors import RejectionReason
from ...settings import CleanSettings
from ..measure.feature_store import FeatureStore, compute_rolling_median_by_age
from .duplicates import find_duplicates
from .identity_checks import compute_birth_year_gaps, compute_identity_scores

MIN_FACES_FOR_PROBES = 1000

logger = logging.getLogger(__name__)


def reject_duplicates(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject all but one of each set of exact or near duplicates."""
    return find_duplicates(faces, store, settings.duplicate_similarity)


def reject_tiny_faces(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject faces whose eye distance is under `min_eye_distance`."""
    eye_distances = faces["eye_distance"]
    return _build_rejections(
        eye_distances[eye_distances < settings.min_eye_distance],
        RejectionReason.TINY_FACE,
        "{:.0f} px between the eyes",
    )


def reject_extreme_pose(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject faces whose yaw is over `max_yaw`."""
    return _build_rejections(
        faces["yaw"][faces["yaw"] > settings.max_yaw], RejectionReason.POSE, "yaw of about {:.0f} degrees"
    )


def reject_blurred(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject faces whose sharpness, relative to the median at their age, is under `min_sharpness`."""
    sharpness = faces["sharpness"] / compute_rolling_median_by_age(
        faces["sharpness"].to_numpy(), faces["age"].to_numpy()
    )
    return _build_rejections(
        sharpness[sharpness < settings.min_sharpness], RejectionReason.BLUR, "sharpness {:.2f}"
    )


def reject_occluded(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject faces whose probability of occlusion is over `max_cover`."""
    probabilities = pd.Series(0.0, faces.index)
    features = _read_backbone_features(faces, store, "occlusion")
    if features is not None:
        from .probes import predict_occlusion_probabilities  # Needs torch.

        probabilities[:] = predict_occlusion_probabilities(
            features, store.read_vectors("occluded_features", faces, np.uint8)[1]
        )
    return _build_rejections(
        probabilities[probabilities > settings.max_cover],
        RejectionReason.OCCLUDED,
        "occlusion probability {:.2f}",
    )


def reject_birth_year_conflicts(
    settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore
) -> pd.DataFrame:
    """Reject ages that differ from the person's birth year by more than `max_birth_year_gap`."""
    gaps = compute_birth_year_gaps(faces)
    return _build_rejections(
        gaps[gaps > settings.max_birth_year_gap], RejectionReason.BIRTH_YEAR, "off by {:.0f} years"
    )


def reject_wrong_person(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject faces whose identity score is under `min_identity_score`."""
    scores = compute_identity_scores(faces, store, settings.min_identity_score)
    logger.info(f"clean: {scores.notna().sum():,} photos were compared with their person's other photos")
    return _build_rejections(
        scores[scores < settings.min_identity_score], RejectionReason.WRONG_PERSON, "identity score {:.2f}"
    )


def reject_age_outliers(settings: CleanSettings, faces: pd.DataFrame, store: FeatureStore) -> pd.DataFrame:
    """Reject faces whose age label has a surprise over `max_age_surprise`."""
    outlier_estimates = pd.Series(dtype=float)
    features = _read_backbone_features(faces, store, "age")
    if features is not None:
        from .probes import compute_age_surprise

        estimates, surprise = compute_age_surprise(faces, features)
        outlier_estimates = pd.Series(estimates, faces.index)[surprise > settings.max_age_surprise]
    return _build_rejections(outlier_estimates, RejectionReason.WRONG_AGE, "estimated at {:.0f}")


def _read_backbone_features(faces: pd.DataFrame, store: FeatureStore, rule_name: str) -> np.ndarray | None:
    _, features = store.read_vectors("backbone_features", faces, np.uint8)
    if len(features) >= MIN_FACES_FOR_PROBES:
        return features
    logger.info(
        f"clean: the {rule_name} rule is off: it needs measure.backbone and {MIN_FACES_FOR_PROBES:,} faces"
    )
    return None


def _build_rejections(evidence: pd.Series, reason: RejectionReason, detail: str) -> pd.DataFrame:
    return pd.DataFrame({"rejected": reason.value, "detail": evidence.map(detail.format)}, dtype="str")


RULES = (
    reject_duplicates,
    reject_tiny_faces,
    reject_extreme_pose,
    reject_blurred,
    reject_occluded,
    reject_birth_year_conflicts,
    reject_wrong_person,
    reject_age_outliers,
)
