"""Choosing between the CPU and a GPU. Every caller uses the one probe here."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from ..errors import FaceageError
from ..settings import ComputeSettings

if TYPE_CHECKING:
    import torch

NO_GPU = "no GPU was found"

logger = logging.getLogger(__name__)


@cache
def probe_cuda() -> str | None:
    """Run one kernel on the GPU. Return None if it runs, or else the cause and the remedy."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.device_count():  # NVML also counts GPUs that this build cannot use.
            return NO_GPU
        try:
            torch.ones(1, device="cuda").add_(1).item()
        except (RuntimeError, AssertionError) as error:
            cause = str(error).strip().partition("\n")[0]
            return (
                f"torch {torch.__version__} cannot use this GPU or its driver ({cause}). Install the build "
                "for your GPU and driver from https://pytorch.org/get-started/locally/"
            )
    return None


def should_use_gpu(compute: ComputeSettings, probe: Callable[[], str | None] | None = None) -> bool:
    """Return whether `compute.device` resolves to a GPU. `probe` replaces the local `probe_cuda`."""
    if compute.device == "cpu":
        return False
    problem = (probe or probe_cuda)()
    if problem and compute.device == "cuda":
        raise FaceageError(f"The device is set to cuda, but {problem}")
    if problem and problem != NO_GPU:
        _warn_once(f"Using the CPU, because {problem}")
    return not problem


def select_device(compute: ComputeSettings) -> torch.device:
    """Return the local device for `compute.device`."""
    import torch

    return torch.device("cuda" if should_use_gpu(compute) else "cpu")


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
