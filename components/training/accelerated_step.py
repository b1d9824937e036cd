"""`TrainStep` under `torch.compile` and CUDA graphs, which remove the cost of launching kernels."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.base import Batch, Phase, TrainableModel
from ..runtime.distributed import all_reduce_mean, get_rank, get_world_size
from .step import TrainStep

type StepFunction = Callable[[Batch], dict[str, Tensor]]

# Estimates: compiling takes one to two minutes, and saves about 10 ms a step over capture alone.
MIN_STEPS_TO_COMPILE = 8000
MIN_STEPS_TO_CAPTURE = 200
# Fused kernels round bf16 at other points than eager ones do.
METRIC_RTOL, METRIC_ATOL = 0.05, 0.02
MAX_GRADIENT_ERROR = 0.5

logger = logging.getLogger(__name__)


def create_train_step(model: TrainableModel, device: torch.device, precision: str = "auto") -> TrainStep:
    """Return the fastest step for training `model` on `device` for `model.step_count` steps."""
    if device.type != "cuda":
        return TrainStep(model, device, precision)
    return AcceleratedTrainStep(
        model,
        device,
        precision,
        use_compiler=model.step_count >= MIN_STEPS_TO_COMPILE,
        # With several workers the step holds collectives, and those are never captured.
        use_cuda_graph=model.step_count >= MIN_STEPS_TO_CAPTURE and get_world_size() == 1,
    )


class TrialResult(NamedTuple):
    """One step's metrics, and a multiple of each optimizer's flattened gradient."""

    metrics: dict[str, float]
    gradients: dict[str, Tensor]


class AcceleratedTrainStep(TrainStep):
    """Prepares one function for each set of phases and batch shape, when that first occurs.

    It is used only if it agrees with the eager step. Restore any checkpoint before the first call.
    """

    def __init__(
        self,
        model: TrainableModel,
        device: torch.device,
        precision: str,
        use_compiler: bool,
        use_cuda_graph: bool,
    ) -> None:
        super().__init__(model, device, precision)
        self.use_compiler = use_compiler
        self.use_cuda_graph = use_cuda_graph
        self.step_functions: dict[tuple, StepFunction] = {}

    def run_phases(self, phases: Sequence[Phase], batch: Batch) -> dict[str, Tensor]:
        key = (*(phase.optimizer for phase in phases), *(tensor.shape for tensor in batch))
        if key not in self.step_functions:
            self.step_functions[key] = self._select_step_function(phases, batch)
        return self.step_functions[key](batch)

    def _select_step_function(self, phases: Sequence[Phase], batch: Batch) -> StepFunction:
        eager_function = partial(super().run_phases, phases)
        if not (self.use_compiler or self.use_cuda_graph):
            return eager_function
        expected = self._run_trial(eager_function, batch)
        try:
            if self.use_compiler and get_world_size() > 1:  # No worker may wait for one without a compiler.
                with self._fail_on_all_workers():
                    torch.compile(torch.sin)(self.step)
            with self._fail_on_all_workers():
                step_function = self._accelerate_phases(phases, batch)
                _check_agreement(self._run_trial(step_function, batch), expected)
        except Exception as error:  # Dynamo, Inductor, Triton and CUDA share no narrower exception class.
            if get_rank() == 0:
                cause = str(error).strip().partition("\n")[0][:300]
                logger.warning(
                    f"Training continues eagerly, which is slower. {type(error).__name__}: {cause}"
                )
            self.use_compiler = self.use_cuda_graph = False
            return eager_function
        return step_function

    def _accelerate_phases(self, phases: Sequence[Phase], batch: Batch) -> StepFunction:
        if self.use_compiler:
            if get_rank() == 0 and not self.step_functions:
                logger.info("Compiling the training step. This takes a minute or two, unless it is cached.")
            compile_loss = partial(torch.compile, fullgraph=True, dynamic=False)
            phases = [phase._replace(compute_loss=compile_loss(phase.compute_loss)) for phase in phases]
        step_function = partial(super().run_phases, phases)
        if not self.use_cuda_graph:
            return step_function
        with self._preserve_state():
            return CapturedFunction(step_function, batch, self.device)

    def _run_trial(self, step_function: StepFunction, batch: Batch) -> TrialResult:
        """Run one step and undo it. From zero, Adam's first moment is a multiple of the gradient."""
        with self._preserve_state():
            for tensor in self._get_optimizer_tensors():
                tensor.zero_()
            metrics = {name: value.item() for name, value in step_function(batch).items()}
            moments = {
                name: [state["exp_avg"].flatten() for state in optimizer.state.values() if "exp_avg" in state]
                for name, optimizer in self.optimizers.items()
            }
            return TrialResult(metrics, {name: torch.cat(parts) for name, parts in moments.items() if parts})

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Restore weights, buffers, optimizer state and RNG in place, since a graph holds their addresses."""
        tensors = [*self.model.parameters(), *self.model.buffers(), *self._get_optimizer_tensors()]
        copies = [tensor.detach().clone() for tensor in tensors]
        try:
            with (
                torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
                warnings.catch_warnings(action="ignore"),
            ):
                yield
        finally:
            with torch.no_grad():
                for tensor in self._get_optimizer_tensors():  # Adam starts from zeros, if it had no state.
                    tensor.zero_()
                for tensor, saved in zip(tensors, copies, strict=True):
                    tensor.copy_(saved)
            self.model.zero_grad()

    def _get_optimizer_tensors(self) -> list[Tensor]:
        states = (state for optimizer in self.optimizers.values() for state in optimizer.state.values())
        return [tensor for state in states for tensor in state.values() if isinstance(tensor, Tensor)]

    @contextmanager
    def _fail_on_all_workers(self) -> Iterator[None]:
        """Raise on every worker if the block raises on any."""
        has_failed = torch.ones(1, device=self.device)
        try:
            yield
            has_failed.zero_()
        finally:
            all_reduce_mean([has_failed])
        if has_failed.item():
            raise RuntimeError("The step could not be compiled on another worker.")


class CapturedFunction:
    """`step_function` as a CUDA graph on `device`. Capturing runs it twice on `example_batch` as warm-up."""

    def __init__(self, step_function: StepFunction, example_batch: Batch, device: torch.device) -> None:
        self.inputs = [tensor.to(device, copy=True) for tensor in example_batch]
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                step_function(self.inputs)
                # A synchronizing call fails harmlessly here. During capture it would invalidate the stream.
                torch.cuda.set_sync_debug_mode("error")
                step_function(self.inputs)
                torch.cuda.set_sync_debug_mode("default")
                # The loader's threads allocate pinned memory meanwhile, which the default mode forbids.
                with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                    self.metrics = step_function(self.inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        for static_input, tensor in zip(self.inputs, batch, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return self.metrics


def _check_agreement(actual: TrialResult, expected: TrialResult) -> None:
    for name, value in expected.metrics.items():
        if not abs(actual.metrics[name] - value) <= METRIC_ATOL + METRIC_RTOL * abs(value):
            raise ArithmeticError(f"{name} is {actual.metrics[name]:.4g}, but {value:.4g} in the eager step.")
    for name, gradient in expected.gradients.items():
        error = ((actual.gradients[name] - gradient).norm() / (gradient.norm() + 1e-12)).item()
        logger.debug(f"The gradient of {name} differs from the eager step's by {error:.1%}.")
        if not error <= MAX_GRADIENT_ERROR:
            raise ArithmeticError(f"The gradient of {name} differs from the eager step's by {error:.0%}.")
