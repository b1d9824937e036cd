"""The settings of the data stages. docs/datasets.md and docs/cleaning.md define each key."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from ..age_groups import MAX_AGE, AgeRange
from .base import SettingsSection, define_field

LABEL_FIELDS = (
    *("path", "age", "age_min", "age_max", "age_months", "person", "sex", "ethnicity"),
    *("birth_year", "photo_year", "split"),
)


@dataclass(frozen=True)
class IngestSettings(SettingsSection):
    """How photos and labels are read."""

    format: str = "auto"
    columns: dict[str, str | None] = field(default_factory=dict, hash=False)
    name: str | None = None
    terms: str | None = None

    def __post_init__(self) -> None:
        for label_field in self.columns:
            if label_field not in LABEL_FIELDS:
                raise ValueError(
                    f"columns has the key {label_field!r}. Choose from {', '.join(LABEL_FIELDS)}"
                )


@dataclass(frozen=True)
class AlignSettings(SettingsSection):
    """The framing of the face crops."""

    size: int = define_field(256, ge=32, le=1024, multiple_of=4)
    margin: float | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.margin != "auto" and not 0 <= self.margin <= 1:
            raise ValueError("margin must be auto, or between 0 and 1")


@dataclass(frozen=True)
class IdentitySettings(SettingsSection):
    """The network that embeds faces, for cleaning and evaluation."""

    network: str = "vggface2"
    weights: str | None = None

    def __post_init__(self) -> None:
        if not (self.is_face_network or self.network == "none" or self.network.startswith("timm/")):
            raise ValueError("network must be vggface2, dlib, timm/<name> or none")

    @property
    def is_face_network(self) -> bool:
        """Whether `network` was trained for face recognition."""
        return self.network in ("vggface2", "dlib")


@dataclass(frozen=True)
class MeasureSettings(SettingsSection):
    """The timm network whose features the age and occlusion rules use."""

    backbone: str = "resnet18.tv_in1k"


@dataclass(frozen=True)
class CleanSettings(SettingsSection):
    """The thresholds of the cleaning rules."""

    min_eye_distance: float = define_field(14.0, ge=0)
    max_yaw: float = define_field(50.0, ge=0, le=90)
    min_sharpness: float = define_field(0.55, ge=0, le=1)
    max_cover: float = define_field(0.7, ge=0, le=1)
    duplicate_similarity: float = define_field(0.85, ge=0.5, le=1)
    min_identity_score: float = define_field(0.35, le=1)
    max_age_surprise: float = define_field(2.1, gt=0)
    max_birth_year_gap: int = define_field(2, ge=0)


@dataclass(frozen=True)
class SplitSettings(SettingsSection):
    """How faces are divided into train, validation and test."""

    by: Literal["person", "photo"] = "person"
    validation: float = define_field(0.05, gt=0, lt=0.5)
    test: float = define_field(0.15, gt=0, lt=0.5)
    test_source: str | None = None
    seed: int = define_field(0, ge=0)
    keep_published: bool = True


@dataclass(frozen=True)
class HeadsSettings(SettingsSection):
    """How the background is removed for a model with a group of children."""

    matting: str | None = None


@dataclass(frozen=True)
class BucketSettings(SettingsSection):
    """Each model's age groups."""

    acgan: tuple[AgeRange, ...] = ((14, 30), (31, 40), (41, 50), (51, MAX_AGE))
    cyclegan: tuple[AgeRange, AgeRange] = ((4, 10), (60, MAX_AGE))

    def __post_init__(self) -> None:
        for model, groups in vars(self).items():
            is_in_range = all(0 <= age_min <= age_max <= MAX_AGE for age_min, age_max in groups)
            is_ascending = all(earlier[1] < later[0] for earlier, later in pairwise(groups))
            if len(groups) < 2 or not is_in_range or not is_ascending:
                raise ValueError(
                    f"{model} needs two or more [age_min, age_max] ranges within 0 to {MAX_AGE}, "
                    "ascending and not overlapping"
                )
