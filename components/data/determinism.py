"""Making a network's output independent of the process that computes it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def use_single_torch_thread() -> Iterator[None]:
    """Run torch on one thread, as the pool's workers do. Its rounding depends on the thread count.

    A resumed stage may have so few parts left that they run in the main process.
    """
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
