"""How many training workers to start, and with which resources."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import FaceageError

type NodeResources = Sequence[dict[str, float]]  # Ray's resources of each node.

# Several workers cannot use a CUDA graph. With less work each, launching kernels is estimated to take them
# longer than one GPU takes for the whole captured step.
MIN_PIXELS_PER_GPU = 16 * 256**2


class WorkerPlan(NamedTuple):
    """The number of workers, and the resources of each."""

    worker_count: int
    core_count: int
    use_gpu: bool


def plan_workers(
    requested_count: int | None, batch_size: int, image_size: int, gpu_count: int, nodes: NodeResources
) -> WorkerPlan:
    """Plan `requested_count` workers. By default: as many GPUs as speed the run up, or one CPU worker."""
    core_count = int(sum(node.get("CPU", 0) for node in nodes))
    useful_count = max(1, min(gpu_count, batch_size * image_size**2 // MIN_PIXELS_PER_GPU))
    count = requested_count or max(n for n in range(1, useful_count + 1) if batch_size % n == 0)
    if count > (gpu_count or core_count):
        available = f"{gpu_count} GPUs" if gpu_count else f"{core_count} cores"
        raise FaceageError(f"compute.workers is {count}, but there are {available}.")
    if batch_size % count:
        divisible_size = count * math.ceil(batch_size / count)
        rate_factor = math.sqrt(divisible_size / batch_size)
        raise FaceageError(
            f"A batch of {batch_size} cannot be divided equally among {count} workers. Use fewer, or "
            f"set batch_size to {divisible_size} and multiply learning_rate by {rate_factor:.2f}."
        )
    return WorkerPlan(count, _count_cores_per_worker(nodes, count, gpu_count > 0), gpu_count > 0)


def _count_cores_per_worker(nodes: NodeResources, worker_count: int, use_gpu: bool) -> int:
    """Return the most cores that every worker can have, given that a worker cannot span two nodes."""

    def count_slots(cores: int) -> float:
        return sum(
            min(node.get("CPU", 0) // cores, node.get("GPU", 0) if use_gpu else worker_count)
            for node in nodes
        )

    max_cores = int(max(node.get("CPU", 0) for node in nodes))
    return max((cores for cores in range(1, max_cores + 1) if count_slots(cores) >= worker_count), default=1)
