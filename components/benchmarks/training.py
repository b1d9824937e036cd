"""`faceage bench train`: the training step beside the same models in plain PyTorch.

It needs only torch. In a bare checkout: python -m components.benchmarks.training
"""

import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models import get_gan_class
from ..models.base import Batch, Gan
from ..runtime.devices import select_device
from ..runtime.environment import configure_logging
from ..runtime.tensors import normalize_images, resolve_precision
from ..settings import RECIPES, BucketSettings, ComputeSettings, GanSettings
from ..storage.files import flatten_mapping
from ..training.accelerated_step import create_train_step

ROUND_COUNT = 4
MIN_SECONDS_PER_ROUND = 1


class BenchmarkCase(NamedTuple):
    """A model to time, on images of `image_size` pixels."""

    model_name: str
    settings: GanSettings
    image_size: int


CASES = {
    "acgan": BenchmarkCase("acgan", RECIPES["acgan"]["paper"], 256),
    "cyclegan": BenchmarkCase("cyclegan", RECIPES["cyclegan"]["paper"], 256),
    "fast_gpu": BenchmarkCase("acgan", RECIPES["acgan"]["fast-gpu"], 192),
}
FACES_PER_EPOCH = 2000


class BaselineTrainStep:
    """Plain PyTorch: eager, float32, channels-first, with stock layers and the default Adam."""

    def __init__(self, gan: Gan, device: torch.device) -> None:
        self.model = gan.to(device)
        self.device = device
        self.optimizers = {
            name: torch.optim.Adam(optimizer.param_groups[0]["params"], betas=optimizer.defaults["betas"])
            for name, optimizer in gan.create_optimizers().items()
        }

    def __call__(self, batch: Batch, step: int) -> dict[str, Tensor]:
        batch = [normalize_images(part).contiguous() if part.dtype == torch.uint8 else part for part in batch]
        learning_rate = self.model.compute_learning_rate(torch.tensor(float(step))).item()
        step_tensor = torch.full((), float(step), device=self.device)
        metrics: dict[str, Tensor] = {}
        carry: Batch = ()
        for phase in self.model.get_phases():
            if step % phase.interval == 0:
                optimizer = self.optimizers[phase.optimizer]
                optimizer.param_groups[0]["lr"] = learning_rate
                optimizer.zero_grad()
                loss, phase_metrics, carry = phase.compute_loss(batch, step_tensor, carry)
                loss.backward()
                optimizer.step()
                metrics |= {name: value.detach() for name, value in phase_metrics.items()}
        self.model.finish_step(step_tensor)
        return metrics


def benchmark_training() -> dict[str, object]:
    """Return the timings of every case. The `acgan` case's keys have no prefix."""
    device = select_device(ComputeSettings())
    results = {name: compare_steps(case, device) for name, case in CASES.items()}
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    machine = {"device": name, "precision": resolve_precision(device, "auto")}
    return machine | results.pop("acgan") | flatten_mapping(results, "_")


def compare_steps(case: BenchmarkCase, device: torch.device) -> dict[str, object]:
    """Time both steps in alternating rounds. Each has a process, since ours changes malloc and cuDNN."""
    create_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), configure_logging)
    with create_pool() as baseline_pool, create_pool() as product_pool:

        def run_on_both[Result](function: Callable[..., Result]) -> list[Result]:
            sides = (baseline_pool, BaselineTrainStep), (product_pool, create_train_step)
            return [pool.submit(function, factory, case, device).result() for pool, factory in sides]

        expected, actual = run_on_both(_warm_up_step)
        rounds = [run_on_both(_time_steps) for _ in range(ROUND_COUNT)]
    baseline_seconds, seconds = map(fmean, zip(*rounds, strict=True))
    ratios = [baseline / product for baseline, product in rounds]
    return {
        "seconds_per_step": round(seconds, 5),
        "plain_seconds_per_step": round(baseline_seconds, 5),
        "speedup": round(baseline_seconds / seconds, 2),
        "speedup_range": [round(min(ratios), 2), round(max(ratios), 2)],
        # An untrained fast generator is the identity, so some of its losses are only rounding error.
        "largest_loss_difference": max(
            abs(actual[name] - value) / max(abs(value), 1e-3) for name, value in expected.items()
        ),
    }


def create_random_batch(gan: Gan, image_size: int, device: torch.device) -> list[Tensor]:
    """Return a batch of noise for `gan`, with sources in its second age group and reals in its first."""
    batch_size = gan.settings.batch_size
    sources, reals = torch.randint(256, (2, batch_size, image_size, image_size, 3), dtype=torch.uint8)
    labels = torch.tensor([65.0, 20.0] if gan.generator.is_age_continuous else [1, 0]).repeat(batch_size, 1)
    return [part.contiguous().to(device) for part in (sources, labels[:, 0], reals, labels[:, 1])]


def _warm_up_step(*arguments: Any) -> dict[str, float]:
    """Run a step with and without the discriminators' update, and return the first one's losses."""
    run_step = _get_step_runner(*arguments)
    losses = [{name: value.item() for name, value in run_step().items()} for _ in range(2)]
    return losses[0]


def _time_steps(*arguments: Any) -> float:
    """Return the seconds for a step, over an even number of steps. Reading a loss waits for the GPU."""
    run_step = _get_step_runner(*arguments)
    step_count = 0
    start_time = time.perf_counter()
    while not step_count or time.perf_counter() - start_time < MIN_SECONDS_PER_ROUND:
        run_step()
        next(iter(run_step().values())).item()
        step_count += 2
    return (time.perf_counter() - start_time) / step_count


@cache
def _get_step_runner(
    factory: Callable, case: BenchmarkCase, device: torch.device
) -> Callable[[], dict[str, Tensor]]:
    torch.manual_seed(0)
    groups = getattr(BucketSettings(), case.model_name)
    gan = get_gan_class(case.settings)(case.settings, case.image_size, groups, FACES_PER_EPOCH)
    batch = create_random_batch(gan, case.image_size, device)
    train_step = factory(gan, device)
    steps = count()
    return lambda: train_step(batch, next(steps))


if __name__ == "__main__":
    print(json.dumps(benchmark_training()))
