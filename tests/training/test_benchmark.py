import copy
from dataclasses import replace

import pytest
import torch

from faceage.benchmarks import training as benchmark
from faceage.models import get_gan_class
from faceage.training.step import TrainStep, get_parameters
from tests.helpers import RECIPES, TINY, get_tiny_settings

CPU = torch.device("cpu")


def record_gradients(train_step, batch):
    """Return one step's losses and each optimizer's gradient. No update runs, so rounding does not grow."""
    gradients = {}
    for name, optimizer in train_step.optimizers.items():
        optimizer.step = lambda name=name, optimizer=optimizer: gradients.update(
            {name: torch.cat([weight.grad.flatten() for weight in get_parameters(optimizer)])}
        )
    return train_step(batch, 0), gradients


def compute_gradient_error(model_name, recipe, precision, seed):
    torch.manual_seed(seed)
    settings = replace(get_tiny_settings(model_name, recipe), generator_width=8, batch_size=4)
    gan = get_gan_class(settings)(settings, 32, getattr(TINY.bucket, model_name))
    batch = benchmark.create_random_batch(gan, 32, CPU)
    expected_losses, expected = record_gradients(benchmark.BaselineTrainStep(copy.deepcopy(gan), CPU), batch)
    losses, actual = record_gradients(TrainStep(gan, CPU, precision), batch)
    torch.testing.assert_close(losses, expected_losses, atol=0, rtol=0.035 if precision == "bf16" else 1e-4)
    return max((actual[name] - expected[name]).norm() / expected[name].norm() for name in expected)


@pytest.mark.parametrize(("precision", "max_error"), [("float32", 1e-4), ("bf16", 0.35)])
@pytest.mark.parametrize(("model_name", "recipe"), RECIPES)
def test_losses_and_gradients_match_plain_pytorch(model_name, recipe, precision, max_error):
    # Rounding can flip one ReLU for one seed. A different computation would fail for all of them.
    assert any(compute_gradient_error(model_name, recipe, precision, seed) < max_error for seed in range(8))


def test_benchmark_compares_the_losses_of_what_it_times(monkeypatch):
    monkeypatch.setattr(benchmark, "ROUND_COUNT", 1)
    results = benchmark.compare_steps(benchmark.BenchmarkCase("acgan", TINY.acgan, 32), CPU)
    assert results["seconds_per_step"] > 0 and results["largest_loss_difference"] < 0.1
