"""Face aging, from a published dataset to a registered model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .errors import FaceageError
from .runtime.environment import configure_libraries

if TYPE_CHECKING:
    from .inference.model import Model

__all__ = ["FaceageError", "load"]

configure_libraries()


def load(model: str | os.PathLike[str], device: str | None = None, trust_code: bool = False) -> Model:
    """Load `model`, an exported directory or a URI such as `models:/acgan-utkface@champion`.

    `device` is a torch device name. By default it is a usable GPU, or else the CPU.
    `trust_code` allows a model with a custom recipe to run the Python code that it contains.
    """
    from .inference.model import Model  # Deferred, so that importing faceage does not import torch.

    return Model.load(str(model), device, trust_code)
