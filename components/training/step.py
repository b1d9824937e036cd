"""One training step of any model, on one worker or many.

The step is static: it never reads a tensor's value in Python, and everything that depends on the step index
is computed from a device tensor. `accelerated_step.py` can therefore compile and capture it unchanged.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.base import Batch, Phase, TrainableModel
from ..models.optimized_layers import optimize_layers
from ..runtime.distributed import all_reduce_mean, get_world_size
from ..runtime.tensors import create_autocast, normalize_images, resolve_precision
from .cpu_tuning import keep_freed_memory, update_in_memory_order
from .sync_batch_norm import synchronize_batch_norm


class TrainStep:
    """Trains `model` on `device`, eagerly. `precision` is a value of `compute.precision`."""

    use_cuda_graph = False

    def __init__(self, model: TrainableModel, device: torch.device, precision: str = "auto") -> None:
        self.model = optimize_layers(model, device).train()
        if get_world_size() > 1:
            synchronize_batch_norm(model)
        self.device = device
        self.precision = resolve_precision(device, precision)
        self.phases = model.get_phases()
        self.optimizers = model.create_optimizers()
        self.step = torch.zeros((), dtype=torch.float64, device=device)
        # Fused Adam needs a float32 learning rate on CUDA.
        self.learning_rate = self.step.clone() if device.type == "cpu" else self.step.float()
        if device.type == "cpu":
            keep_freed_memory()
            for optimizer in self.optimizers.values():
                update_in_memory_order(optimizer)
        else:
            torch.backends.cudnn.benchmark = True

    def __call__(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Train on `batch`, whose uint8 tensors are NHWC images. The metrics last until the next call."""
        self.step.fill_(step)
        return self.run_phases([phase for phase in self.phases if step % phase.interval == 0], batch)

    def run_phases(self, phases: Sequence[Phase], batch: Batch) -> dict[str, Tensor]:
        """Apply each of `phases` at the index in `self.step`, without waiting for the device."""
        batch = [tensor.to(self.device, non_blocking=True) for tensor in batch]
        batch = [normalize_images(tensor) if tensor.dtype == torch.uint8 else tensor for tensor in batch]
        self.learning_rate.copy_(self.model.compute_learning_rate(self.step))
        metrics: dict[str, Tensor] = {}
        carry: Sequence[Tensor] = ()
        for phase in phases:
            optimizer = self.optimizers[phase.optimizer]
            for other in self.optimizers.values():  # The other networks' weight gradients are not computed.
                for parameter in get_parameters(other):
                    parameter.requires_grad_(other is optimizer)
            with create_autocast(self.device, self.precision):
                loss, phase_metrics, carry = phase.compute_loss(batch, self.step, carry)
            loss.backward()
            all_reduce_mean([weight.grad for weight in get_parameters(optimizer) if weight.grad is not None])
            for group in optimizer.param_groups:  # Loading a checkpoint replaces these entries.
                group.update(lr=self.learning_rate, capturable=self.use_cuda_graph)
            optimizer.step()
            optimizer.zero_grad()
            metrics |= {name: value.detach().float() for name, value in phase_metrics.items()}
        self.model.finish_step(self.step)
        return metrics


def get_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the parameters that `optimizer` updates."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
