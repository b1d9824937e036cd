"""Every setting, with its default and its bounds.

These are plain dataclasses, so that the models need no pydantic. `parsing.py` validates them.
"""

from dataclasses import dataclass, field
from typing import Literal

from .base import SettingsSection, define_field
from .data import (
    AlignSettings,
    BucketSettings,
    CleanSettings,
    HeadsSettings,
    IdentitySettings,
    IngestSettings,
    MeasureSettings,
    SplitSettings,
)
from .evaluation import EvaluateSettings
from .models import (
    RECIPES,
    AttentionType,
    FastGanSettings,
    GanSettings,
    JudgeSettings,
    PaperAcganSettings,
    PaperCycleganSettings,
)

__all__ = [
    "RECIPES",
    "AlignSettings",
    "AttentionType",
    "BucketSettings",
    "CleanSettings",
    "ComputeSettings",
    "EvaluateSettings",
    "FastGanSettings",
    "GanSettings",
    "HeadsSettings",
    "IdentitySettings",
    "IngestSettings",
    "JudgeSettings",
    "MeasureSettings",
    "PaperAcganSettings",
    "PaperCycleganSettings",
    "Settings",
    "SplitSettings",
]


@dataclass(frozen=True)
class ComputeSettings(SettingsSection):
    """Where and how stages run. These are not DVC parameters, so a change reruns nothing."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: int | None = define_field(None, ge=1)
    precision: Literal["auto", "bf16", "float32"] = "auto"
    checkpoint_seconds: float = define_field(120.0, ge=0)


@dataclass(frozen=True)
class Settings(SettingsSection):
    """One dataset's settings, with a field for each section of `params.yaml`."""

    ingest: IngestSettings = field(default_factory=IngestSettings)
    align: AlignSettings = field(default_factory=AlignSettings)
    identity: IdentitySettings = field(default_factory=IdentitySettings)
    measure: MeasureSettings = field(default_factory=MeasureSettings)
    clean: CleanSettings = field(default_factory=CleanSettings)
    split: SplitSettings = field(default_factory=SplitSettings)
    bucket: BucketSettings = field(default_factory=BucketSettings)
    heads: HeadsSettings = field(default_factory=HeadsSettings)
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    acgan: GanSettings = RECIPES["acgan"]["fast"]
    cyclegan: GanSettings = RECIPES["cyclegan"]["fast"]
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    compute: ComputeSettings = field(default_factory=ComputeSettings)
