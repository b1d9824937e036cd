"""What all settings classes share."""

from dataclasses import field
from typing import Any, ClassVar


class SettingsSection:
    """The base of each section's dataclass. pydantic rejects its unknown keys and non-finite numbers."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}


def define_field(default: Any, **bounds: float) -> Any:
    """Return a dataclass field with pydantic's `bounds`, such as `ge=0`."""
    return field(default=default, metadata=bounds)
