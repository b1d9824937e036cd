"""The training loop of every model. Calling it again with the same directory resumes."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from ..errors import FaceageError
from ..progress import Progress
from ..runtime.distributed import all_reduce_mean, get_rank, get_world_size
from ..storage.history import append_history, truncate_history
from .checkpoints import restore_checkpoint, save_checkpoint
from .prefetch import BatchSampler, prefetch_batches
from .step import TrainStep

LOG_INTERVAL_STEPS = 10
VALIDATION_COUNT = 10
EARLY_VALIDATION_STEPS = (250, 1000)  # They show a failing run within its first minutes.

logger = logging.getLogger(__name__)


def train_model(
    name: str,
    train_step: TrainStep,
    sampler: BatchSampler,
    work_directory: Path,
    checkpoint_seconds: float,
    validate: Callable[[int], dict[str, float]] | None = None,
) -> None:
    """Train for `step_count` steps, writing the history and checkpoints to `work_directory`.

    `name` labels the log. `validate(completed_steps)` runs on rank 0, and returns metrics for the history.
    """
    step_count = train_step.model.step_count
    is_rank_zero = get_rank() == 0
    start_step = restore_checkpoint(train_step, work_directory / "checkpoints")
    if is_rank_zero:
        truncate_history(work_directory, start_step)
        hardware = f"{get_world_size()} x {train_step.device.type}, {train_step.precision}"
        logger.info(f"{name}: steps {start_step:,} to {step_count:,} on {hardware}")

    steps = range(start_step, step_count)
    progress = Progress(name, step_count, "steps", done=start_step)
    accumulator = MetricAccumulator()
    checkpoint_time = time.monotonic()
    with closing(prefetch_batches(sampler, steps, train_step.device)) as batches:
        for step, batch in zip(steps, batches, strict=True):
            accumulator.add_metrics(train_step(batch, step))

            # Average the losses over recent steps and all workers.
            completed_steps = step + 1
            is_last = completed_steps == step_count
            is_log_step = is_last or completed_steps % LOG_INTERVAL_STEPS == 0
            metrics = accumulator.pop_means() if is_log_step else {}
            _check_finite(metrics, completed_steps)
            if not is_rank_zero:
                continue

            # Validate, log and checkpoint.
            progress.advance()
            ends_interval = (
                completed_steps * VALIDATION_COUNT // step_count > step * VALIDATION_COUNT // step_count
            )
            if validate and (ends_interval or completed_steps in EARLY_VALIDATION_STEPS):
                metrics |= validate(completed_steps)
            if metrics:
                append_history(work_directory, completed_steps, metrics)
            if is_last or (is_log_step and time.monotonic() - checkpoint_time >= checkpoint_seconds):
                save_checkpoint(train_step, completed_steps, work_directory / "checkpoints")
                checkpoint_time = time.monotonic()


class MetricAccumulator:
    """Running sums of metrics. They stay on the device, so adding to them does not synchronize."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()

    def add_metrics(self, metrics: dict[str, Tensor]) -> None:
        """Add one step's scalar `metrics`."""
        self.sums |= {
            name: torch.zeros_like(value) for name, value in metrics.items() if name not in self.sums
        }
        torch._foreach_add_([self.sums[name] for name in metrics], list(metrics.values()))
        self.counts.update(metrics.keys())

    def pop_means(self) -> dict[str, float]:
        """Return each metric's mean over steps and workers since the last call."""
        sums = torch.stack([self.sums[name] for name in self.counts])
        all_reduce_mean([sums])
        means = {
            name: total / self.counts[name] for name, total in zip(self.counts, sums.tolist(), strict=True)
        }
        torch._foreach_zero_(list(self.sums.values()))
        self.counts.clear()
        return means


def _check_finite(metrics: dict[str, float], step: int) -> None:
    if names := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise FaceageError(
            f"Training diverged by step {step:,}: {', '.join(names)} not finite. Lower learning_rate."
        )
