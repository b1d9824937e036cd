"""Loading batches ahead of the training step."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..models.base import Batch

type BatchSampler = Callable[[int], Batch]  # Its result depends only on the step index.

MAX_GPU_THREADS = 8


def prefetch_batches(sampler: BatchSampler, steps: range, device: torch.device) -> Generator[Batch]:
    """Yield `sampler(step)` for each of `steps`, in pinned memory if `device` is a GPU.

    Threads are enough, because JPEG decoding releases the GIL. Unlike processes, they need no shared memory.
    """
    is_cuda = device.type == "cuda"
    thread_count = min(torch.get_num_threads(), MAX_GPU_THREADS) if is_cuda else 1

    def load_batch(step: int) -> Batch:
        batch = sampler(step)
        if not is_cuda:
            return batch
        with torch.cuda.device(device):
            return [tensor.pin_memory() for tensor in batch]

    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for step in steps:
            pending.append(pool.submit(load_batch, step))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
