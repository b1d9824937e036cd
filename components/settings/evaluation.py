"""The settings of the `evaluate` stage."""

from dataclasses import dataclass
from typing import Literal

from .base import SettingsSection, define_field


@dataclass(frozen=True)
class EvaluateSettings(SettingsSection):
    """The evaluators, the sample sizes and the champion criteria. docs/evaluation.md defines each key."""

    faces_per_group: int = define_field(500, ge=1, le=5000)
    curve_faces_per_group: int = define_field(25, ge=1, le=5000)
    judge: str | None = None
    verifier: Literal["identity", "facepp"] = "identity"
    inception: str = "inception_v3.tv_in1k"
    min_age_separation: float = define_field(0.5, ge=0, le=1)
    min_shift_share: float = define_field(0.25, ge=0, le=1)
    min_verified: float = define_field(0.9, ge=0, le=1)
    min_verified_across_childhood: float = define_field(0.05, ge=0, le=1)
    max_kid_ratio: float = define_field(1.5, gt=0)
