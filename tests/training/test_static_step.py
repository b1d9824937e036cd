"""What a CPU can prove about the step that a GPU compiles and captures."""

import logging
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from faceage.benchmarks.training import create_random_batch
from faceage.imaging.crop_spec import CropSpec
from faceage.models import get_gan_class, optimized_layers
from faceage.settings import JudgeSettings
from faceage.training import accelerated_step
from faceage.training.accelerated_step import AcceleratedTrainStep, create_train_step
from faceage.training.step import TrainStep
from faceage.vision.age_estimator import AgeEstimator
from tests.helpers import RECIPES, TINY, get_tiny_settings

CPU = torch.device("cpu")
MODELS = [*RECIPES, ("judge", None)]


def create_model_and_batch(model_name, recipe):
    torch.manual_seed(0)
    if model_name == "judge":
        estimator = AgeEstimator(JudgeSettings("test_resnet"), CropSpec(32, 0), pretrained=False)
        ages = torch.tensor([20.0, 40, 60, 80])
        return estimator, [torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8), ages, ages + 3]
    settings = get_tiny_settings(model_name, recipe)
    gan = get_gan_class(settings)(settings, 32, getattr(TINY.bucket, model_name))
    return gan, create_random_batch(gan, 32, CPU)


def run_steps(train_step, batch, count=3):
    return [{name: value.item() for name, value in train_step(batch, step).items()} for step in range(count)]


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its tensors' shapes and its other arguments' values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "profiler":
            self.calls.append(
                (operator, [getattr(leaf, "shape", leaf) for leaf in tree_leaves((args, kwargs))])
            )
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("model_name", "recipe"), MODELS)
def test_step_issues_the_same_operators_and_scalars_at_steps_0_and_1000(model_name, recipe):
    model, batch = create_model_and_batch(model_name, recipe)
    train_step = TrainStep(model, CPU, "float32")
    train_step(batch, 0)  # Adam allocates its state.
    recordings = []
    for step in (0, 1000):
        with OperatorRecorder() as recorder:
            train_step(batch, step)
        (fill_operator, (_, fill_value)), *calls = recorder.calls
        assert (fill_operator, fill_value) == (torch.ops.aten.fill_.Scalar, step)
        recordings.append(calls)
    assert len(recordings[0]) > 100 and recordings[0] == recordings[1]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(("model_name", "recipe"), MODELS)
def test_step_runs_on_fake_tensors_which_have_no_values_to_read(model_name, recipe, device, monkeypatch):
    """Autograd needs a real GPU for CUDA tensors, so the CUDA layers' backward runs on fake CPU ones."""
    model, batch = create_model_and_batch(model_name, recipe)

    def assign_zero_gradients(loss):
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.grad = torch.zeros_like(parameter)

    monkeypatch.setattr(torch, "_fused_adam_", lambda *_, **__: None)  # It has no fake implementation.
    if device == "cuda":
        monkeypatch.setattr(torch.Tensor, "backward", assign_zero_gradients)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Restores it afterwards.
    monkeypatch.setattr(optimized_layers, "move_to_device", lambda network, device: network)
    monkeypatch.setattr("faceage.training.step.update_in_memory_order", lambda optimizer: None)
    optimized_layers.optimize_layers(model, "cuda")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, mode.from_tensor(buffer).to(device))
            for name, parameter in module.named_parameters(recurse=False):
                fake = mode.from_tensor(parameter).detach().to(device)
                setattr(module, name, torch.nn.Parameter(fake, parameter.requires_grad))
        metrics = TrainStep(model, torch.device(device), "float32")(list(map(mode.from_tensor, batch)), 0)
        assert {value.device.type for value in metrics.values()} == {device}
        with pytest.raises(RuntimeError):
            metrics.popitem()[1].item()


@pytest.mark.parametrize(("model_name", "recipe"), MODELS)
def test_fullgraph_compiled_step_matches_eager_and_its_check_leaves_no_trace(model_name, recipe, monkeypatch):
    # This traces the forward and backward graphs. Inductor's kernels are tested on a GPU.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    model, batch = create_model_and_batch(model_name, recipe)
    expected = run_steps(TrainStep(model, CPU, "float32"), batch)
    model, batch = create_model_and_batch(model_name, recipe)
    rng_state = torch.get_rng_state()
    compiled = AcceleratedTrainStep(model, CPU, "float32", use_compiler=True, use_cuda_graph=False)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    for actual_metrics, expected_metrics in zip(run_steps(compiled, batch), expected, strict=True):
        assert actual_metrics == pytest.approx(expected_metrics, rel=2e-3, abs=1e-5)
    # A CUDA graph holds these addresses, so every update must be in place.
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    assert compiled.use_compiler and torch.get_rng_state().equal(rng_state)


def fail_to_compile(function, *arguments):
    raise RuntimeError("Failed to find C compiler.\nA second line.")


def change_metrics(function, *arguments):
    output = function(*arguments)
    return output._replace(metrics={name: value + 1 for name, value in output.metrics.items()})


def change_gradients(function, *arguments):
    output = function(*arguments)
    return output._replace(loss=-output.loss)


@pytest.mark.parametrize(
    ("compiled_function", "cause"),
    [
        (fail_to_compile, "Failed to find C compiler."),
        (change_metrics, "in the eager step"),
        (change_gradients, "gradient of generator differs"),
    ],
)
def test_failed_acceleration_warns_once_and_trains_exactly_as_eager(
    compiled_function, cause, monkeypatch, capsys
):
    monkeypatch.setattr(torch, "compile", lambda function, **_: partial(compiled_function, function))
    monkeypatch.setattr(accelerated_step.logger, "level", logging.WARNING)
    eager_model, batch = create_model_and_batch("acgan", "paper")
    expected = run_steps(TrainStep(eager_model, CPU, "float32"), batch)
    model, _ = create_model_and_batch("acgan", "paper")
    assert run_steps(AcceleratedTrainStep(model, CPU, "float32", True, False), batch) == expected
    torch.testing.assert_close(model.state_dict(), eager_model.state_dict(), rtol=0, atol=0)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Compiling")]
    assert "continues eagerly" in warning and cause in warning


@pytest.mark.parametrize(
    ("step_count", "world_size", "expected"),
    [
        (20, 1, (False, False)),
        (2000, 1, (False, True)),
        (90_000, 1, (True, True)),
        (90_000, 2, (True, False)),
    ],
)
def test_short_runs_skip_compilation_and_several_workers_skip_capture(
    step_count, world_size, expected, monkeypatch
):
    monkeypatch.setattr(accelerated_step, "get_world_size", lambda: world_size)
    monkeypatch.setattr(
        accelerated_step, "AcceleratedTrainStep", lambda *_, **options: tuple(options.values())
    )
    model, _ = create_model_and_batch("acgan", "paper")
    model.step_count = step_count
    assert create_train_step(model, torch.device("cuda")) == expected
