"""Collective operations between training workers. Each one is a no-op without a process group."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed


def get_rank() -> int:
    """Return this worker's index, from 0."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of workers."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank_slice(batch_size: int) -> slice:
    """Return this worker's rows of a global batch of `batch_size`."""
    row_count = batch_size // get_world_size()
    return slice(get_rank() * row_count, (get_rank() + 1) * row_count)


def all_gather_rows(rows: Tensor) -> Tensor:
    """Return the global batch, given this worker's `rows`. It is not differentiable."""
    if get_world_size() == 1:
        return rows
    batch = rows.new_empty((get_world_size() * len(rows), *rows.shape[1:]))
    distributed.all_gather_into_tensor(batch, rows.contiguous())
    return batch


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Replace each of `tensors`, in place, with its mean over the workers, in one all-reduce."""
    if get_world_size() == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(get_world_size())
    distributed.all_reduce(flat)
    for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))


class WorkerMean(torch.autograd.Function):
    """The differentiable mean of a tensor over the workers."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        mean = values.clone()
        all_reduce_mean([mean])
        return mean

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return WorkerMean.forward(context, gradient)
