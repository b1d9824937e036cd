"""Counting the paid cloud API calls of an evaluation before it makes them."""

import logging
import math
from collections.abc import Sequence

from ..data.crop_dataset import CropDataset
from ..settings import EvaluateSettings
from .age_backends import CLOUD_APIS
from .age_curve import CURVE_AGES
from .scoring import sample_faces

logger = logging.getLogger(__name__)


def count_api_calls(settings: EvaluateSettings, faces: CropDataset, method_count: int = 1) -> int:
    """Return the most cloud API calls that evaluating `method_count` methods on `faces` can make."""
    groups = faces.spec.groups
    group_sizes = sample_faces(faces, settings.faces_per_group, skip_private=True)["group"].value_counts()
    input_count = group_sizes.get(0, 0) + group_sizes.get(len(groups) - 1, 0)
    call_count = 0
    if settings.judge in CLOUD_APIS:
        curve_age_count = sum(age_min <= age <= age_max for age in CURVE_AGES for age_min, age_max in groups)
        curve_count = group_sizes.clip(upper=settings.curve_faces_per_group).sum() * (curve_age_count + 1)
        call_count += group_sizes.sum() + method_count * (input_count * len(groups) + curve_count)
    if settings.verifier == "facepp":
        # Each output with its input, each pair of outputs in other groups, and the input with itself.
        call_count += input_count * (method_count * (len(groups) + math.comb(len(groups) - 1, 2)) + 1)
    return int(call_count)


def log_api_calls(settings: EvaluateSettings, datasets: Sequence[CropDataset], method_count: int = 1) -> None:
    """Log a warning with the total `count_api_calls` of `datasets`, unless it is 0."""
    if call_count := sum(count_api_calls(settings, faces, method_count) for faces in datasets):
        logger.warning(
            f"Evaluation makes up to {call_count:,} paid cloud API calls, less those already cached. "
            "Lower evaluate.faces_per_group for fewer."
        )
