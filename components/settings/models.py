"""The settings of each training algorithm, and the named recipes that are instances of them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from .base import SettingsSection, define_field

AttentionType = Literal["channel", "se", "cbam", "none"]


@dataclass(frozen=True)
class JudgeSettings(SettingsSection):
    """The age estimator, which the `judge` stage trains."""

    backbone: str = "resnet18.tv_in1k"
    pretrained: bool = True
    size: int = define_field(96, ge=32, le=512)
    steps: int = define_field(2000, ge=1)
    coarse_share: float = define_field(0.0, ge=0, lt=1)
    batch_size: int = define_field(64, ge=2, le=8192)
    learning_rate: float = define_field(1e-3, gt=0)
    seed: int = define_field(0, ge=0)


@dataclass(frozen=True)
class GanSettings(SettingsSection):
    """The settings that every GAN has."""

    recipe: str = "fast"
    steps: int | Literal["auto"] = 5000
    epochs: int = define_field(102, ge=1)  # The run's length if `steps` is auto.
    batch_size: int = define_field(4, ge=1, le=8192)
    learning_rate: float = define_field(1e-3, gt=0)
    keep: Literal["best", "last"] = "best"
    start_from: str | None = None
    seed: int = define_field(0, ge=0)

    def __post_init__(self) -> None:
        if self.steps != "auto" and self.steps < 1:
            raise ValueError(f"steps must be auto or at least 1, not {self.steps}")

    def count_steps(self, faces_per_epoch: int) -> int:
        """Return the number of training steps."""
        if self.steps == "auto":
            return math.ceil(self.epochs * faces_per_epoch / self.batch_size)
        return self.steps

    @property
    def is_extendable(self) -> bool:
        """Whether a run with more `steps` can resume from a shorter run's checkpoint."""
        return self.steps != "auto"


@dataclass(frozen=True)
class FastGanSettings(GanSettings):
    """The `fast` and `fast-gpu` recipes of both models."""

    face_size: int = define_field(128, ge=32, le=1024, multiple_of=4)  # Or the crops' size, if that is less.
    hair: bool = True
    wrinkles: bool = True  # They need the hair model's parser.
    generator_width: int = define_field(24, ge=4, le=512)
    discriminator_width: int = define_field(48, ge=4, le=512)
    blocks: int = define_field(1, ge=1, le=64)
    attention: AttentionType = "channel"
    mask: bool = True
    pretrained: bool = True
    adversarial_weight: float = define_field(1.0, ge=0)
    local_weight: float = define_field(1.0, ge=0)
    age_weight: float = define_field(3.0, ge=0)
    identity_weight: float = define_field(1.0, ge=0)  # The size of the edit.
    likeness_weight: float = define_field(60.0, ge=0)
    cycle_weight: float = define_field(0.0, ge=0)
    tone_weight: float = define_field(1.0, ge=0)
    surroundings_weight: float = define_field(3.0, ge=0)
    attention_weight: float = define_field(0.02, ge=0)
    smoothness_weight: float = define_field(0.1, ge=0)


@dataclass(frozen=True)
class PaperAcganSettings(GanSettings):
    """The `paper` recipe of `acgan`."""

    recipe: str = "paper"
    steps: int | Literal["auto"] = 90_000
    batch_size: int = define_field(8, ge=1, le=8192)
    learning_rate: float = define_field(1e-4, gt=0)
    generator_width: int = define_field(32, ge=4, le=512)
    discriminator_width: int = define_field(64, ge=4, le=512)
    blocks: int = define_field(4, ge=1, le=64)
    attention: AttentionType = "channel"
    mask: bool = True
    adversarial_weight: float = define_field(500.0, ge=0)
    local_weight: float = define_field(4.0, ge=0)
    identity_weight: float = define_field(10.0, ge=0)  # Equation 9: the round trip's L1 error.
    attention_weight: float = define_field(0.1, ge=0)
    smoothness_weight: float = define_field(1e-4, ge=0)
    shortcut: bool = True
    discriminator_age: bool = True
    discriminator_every: int = define_field(2, ge=1)


@dataclass(frozen=True)
class PaperCycleganSettings(GanSettings):
    """The `paper` recipe of `cyclegan`."""

    recipe: str = "paper"
    steps: int | Literal["auto"] = "auto"
    batch_size: int = define_field(1, ge=1, le=8192)
    learning_rate: float = define_field(2e-4, gt=0)
    generator_width: int = define_field(64, ge=4, le=512)
    discriminator_width: int = define_field(64, ge=4, le=512)
    blocks: int | Literal["auto"] = "auto"
    cycle_weight: float = define_field(10.0, ge=0)
    identity_weight: float = define_field(5.0, ge=0)  # The L1 change to a face of the target group.
    pool_size: int = define_field(50, ge=0, le=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blocks != "auto" and not 1 <= self.blocks <= 64:
            raise ValueError(f"blocks must be auto or from 1 to 64, not {self.blocks}")

    @property
    def is_extendable(self) -> bool:
        return False  # The learning rate schedule depends on the number of steps.


_FAST_CYCLEGAN = FastGanSettings(
    steps=4000,
    age_weight=20.0,  # The age loss is scaled down for large age gaps, and every gap here is large.
    identity_weight=0.1,
    likeness_weight=0.0,  # A child's face has other proportions.
    cycle_weight=2.0,
    surroundings_weight=0.0,  # The whole head changes.
    smoothness_weight=0.02,
)
_FAST_GPU: dict[str, Any] = {
    "recipe": "fast-gpu",
    "steps": 30_000,
    "batch_size": 16,
    "face_size": 192,
    "generator_width": 48,
    "discriminator_width": 96,
    "blocks": 2,
}

# By model name, then by recipe name. Each model also has age groups in `BucketSettings`.
RECIPES: dict[str, dict[str, GanSettings]] = {
    "acgan": {
        "fast": FastGanSettings(),
        "fast-gpu": FastGanSettings(**_FAST_GPU),
        "paper": PaperAcganSettings(),
    },
    "cyclegan": {
        "fast": _FAST_CYCLEGAN,
        "fast-gpu": replace(_FAST_CYCLEGAN, **_FAST_GPU),
        "paper": PaperCycleganSettings(),
    },
}
