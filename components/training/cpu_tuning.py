"""Memory settings that speed up training on a CPU, and do not change its results."""

import ctypes
import platform
from functools import partial
from typing import Any

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From malloc.h.
# Only the main thread's arena can keep large blocks, and Ray trains in another thread.
SINGLE_ARENA_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}
MIN_PERMUTED_WEIGHT_COUNT = 2**15  # Smaller layers gain nothing.


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which would zero them again at every step."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def update_in_memory_order(optimizer: torch.optim.Optimizer) -> None:
    """Show `optimizer` channels-last tensors as contiguous ones. Fused Adam would copy them otherwise."""

    def permute_tensors(order: tuple[int, ...], *_: Any) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if weight.dim() == 4 and weight.numel() >= MIN_PERMUTED_WEIGHT_COUNT and weight.grad is not None:
                for tensor in (weight, weight.grad, *optimizer.state[weight].values()):
                    if tensor.dim() == 4:
                        tensor.data = tensor.data.permute(order)

    optimizer.register_step_pre_hook(partial(permute_tensors, (0, 2, 3, 1)))
    optimizer.register_step_post_hook(partial(permute_tensors, (0, 3, 1, 2)))
