"""A sweep's trial, and the trials that reproduce the ACGAN paper's Tables 11 to 13."""

from dataclasses import dataclass
from typing import Any

from ..errors import FaceageError

# The settings that each row changes in the recipe `paper`.
ABLATIONS: dict[str, dict[str, Any]] = {
    "paper": {},
    "no-channel-attention": {"attention": "none"},
    "no-mask": {"mask": False},
    "neither": {"attention": "none", "mask": False},
    "se": {"attention": "se"},
    "cbam": {"attention": "cbam"},
    "no-local-discriminator": {"local_weight": 0},
    "no-shortcut": {"shortcut": False},
    "no-identity-loss": {"identity_weight": 0},
    "no-age-to-discriminator": {"discriminator_age": False},
    "attention-weight-0.01": {"attention_weight": 0.01},
    "attention-weight-1": {"attention_weight": 1},
    "local-weight-0.4": {"local_weight": 0.4},
    "local-weight-40": {"local_weight": 40},
}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep. Trials that differ only in their seeds have the same `row_name`."""

    name: str
    row_name: str
    overrides: dict[str, Any]


def get_ablation_overrides(row: str) -> dict[str, Any]:
    """Return the overrides, such as `{"acgan.mask": False}`, that train the ablation `row`."""
    if row not in ABLATIONS:
        raise FaceageError(f"There is no row {row!r}. Choose from {', '.join(ABLATIONS)}.")
    return {f"acgan.{name}": value for name, value in ({"recipe": "paper"} | ABLATIONS[row]).items()}
