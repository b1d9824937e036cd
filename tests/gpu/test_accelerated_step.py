"""The compiled and captured step on a real GPU. These need only torch 2.11, Python 3.12 and pytest:

python -m pytest --noconftest tests/gpu
"""

import logging
from dataclasses import replace

import pytest
import torch

from components.benchmarks.training import create_random_batch
from components.models import get_gan_class
from components.models.base import Phase
from components.settings import RECIPES, BucketSettings
from components.storage.history import read_history
from components.training.accelerated_step import AcceleratedTrainStep, CapturedFunction
from components.training.loop import train_model
from components.training.step import TrainStep

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CUDA = torch.device("cuda")
IMAGE_SIZE = 48
RECIPE_NAMES = [(model_name, recipe) for model_name in RECIPES for recipe in ("paper", "fast")]


def create_gan(model_name, recipe):
    sizes = {"steps": 40, "batch_size": 4, "generator_width": 16, "discriminator_width": 16, "blocks": 1}
    settings = replace(RECIPES[model_name][recipe], **sizes)
    torch.manual_seed(0)
    return get_gan_class(settings)(settings, IMAGE_SIZE, getattr(BucketSettings(), model_name))


def create_batches(gan, count):
    torch.manual_seed(1)
    return [create_random_batch(gan, IMAGE_SIZE, torch.device("cpu")) for _ in range(count)]


def run_steps(train_step, count):
    batches = create_batches(train_step.model, count)
    return [
        {name: value.item() for name, value in train_step(batch, step).items()}
        for step, batch in enumerate(batches)
    ]


def is_captured(train_step):
    return {type(function) for function in train_step.step_functions.values()} == {CapturedFunction}


@pytest.mark.parametrize("use_compiler", [False, True])
@pytest.mark.parametrize(("model_name", "recipe"), RECIPE_NAMES)
def test_captured_bf16_step_matches_eager_float32(model_name, recipe, use_compiler):
    eager = TrainStep(create_gan(model_name, recipe), CUDA, "float32")
    captured = AcceleratedTrainStep(create_gan(model_name, recipe), CUDA, "bf16", use_compiler, True)
    for actual, expected in zip(run_steps(captured, 4), run_steps(eager, 4), strict=True):
        assert actual == pytest.approx(expected, rel=0.05, abs=0.02)
    assert is_captured(captured)
    assert {parameter.dtype for parameter in captured.model.parameters()} == {torch.float32}


@pytest.fixture
def deterministic_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.usefixtures("deterministic_kernels")
def test_capture_leaves_no_trace_in_weights_optimizer_or_rng():
    eager = TrainStep(create_gan("acgan", "paper"), CUDA)
    expected_metrics = run_steps(eager, 6)
    expected_rng = torch.cuda.get_rng_state()
    captured = AcceleratedTrainStep(create_gan("acgan", "paper"), CUDA, "auto", False, True)
    assert run_steps(captured, 6) == expected_metrics
    assert is_captured(captured) and torch.cuda.get_rng_state().equal(expected_rng)
    torch.testing.assert_close(captured.model.state_dict(), eager.model.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("deterministic_kernels")
@pytest.mark.parametrize("use_compiler", [False, True])
def test_resumed_run_equals_an_uninterrupted_one(tmp_path, use_compiler):
    def train(work_directory, interrupted_step=None):
        gan = create_gan("acgan", "paper")
        batches = create_batches(gan, gan.step_count)
        gan.step_count = interrupted_step or gan.step_count
        train_step = AcceleratedTrainStep(gan, CUDA, "auto", use_compiler, True)
        train_model("acgan", train_step, batches.__getitem__, work_directory, checkpoint_seconds=0)
        assert is_captured(train_step)
        return gan.state_dict()

    expected = train(tmp_path / "uninterrupted")
    train(tmp_path / "resumed", interrupted_step=20)
    torch.testing.assert_close(train(tmp_path / "resumed"), expected, rtol=0, atol=0)
    assert read_history(tmp_path / "resumed") == read_history(tmp_path / "uninterrupted")


def test_captured_step_follows_the_learning_rate_schedule_and_updates_the_ema():
    eager = TrainStep(create_gan("acgan", "fast"), CUDA, "float32")
    captured = AcceleratedTrainStep(create_gan("acgan", "fast"), CUDA, "float32", False, True)
    for train_step in (eager, captured):
        run_steps(train_step, 15)
    assert captured.learning_rate.item() == pytest.approx(0.5e-3)
    actual, expected = (each.model.generator.edit_predictor.appearance_weights for each in (captured, eager))
    assert (actual - expected).norm() < 0.2 * expected.norm()


def test_step_that_synchronizes_runs_eagerly_with_one_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("components"), "propagate", True)
    gan = create_gan("acgan", "paper")

    def compute_loss(batch, step, carry):
        step.item()
        return gan.compute_generator_loss(batch, step, carry)

    gan.get_phases = lambda: [Phase("generator", compute_loss)]
    train_step = AcceleratedTrainStep(gan, CUDA, "auto", False, True)
    assert len(run_steps(train_step, 3)) == 3 and not is_captured(train_step)
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "continues eagerly" in warning and "synchroniz" in warning
    assert torch.rand(1, device=CUDA).isfinite()
