"""An ordered parallel map over this machine's cores and GPUs, or over a Ray cluster."""

import math
import multiprocessing
import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice

from ..errors import FaceageError
from ..settings import ComputeSettings
from .devices import should_use_gpu
from .environment import THREAD_VARIABLES, freeze_gc_after_imports
from .ray_cluster import count_usable_gpus, has_cluster, open_ray_session

type TaskFunction[Task, Result] = Callable[[Task, str], Result]  # Called with a task and a device name.

BYTES_PER_PART = 24 * 2**20
MIN_TASKS_FOR_POOL = 4
GPU_BYTES_PER_PROCESS = 2**30  # A CUDA context, the networks and one batch.
MAX_CLUSTER_TASKS_PER_GPU = 12  # Ray does not report GPU memory. This many fit in 16 GB.


def batch_by_size[File: tuple[str, Sized]](files: Iterable[File], max_count: int) -> Iterator[list[File]]:
    """Group (name, content) pairs into lists that end at `max_count` files or `BYTES_PER_PART` bytes."""
    part: list[File] = []
    byte_count = 0
    for file in files:
        part.append(file)
        byte_count += len(file[1])
        if len(part) == max_count or byte_count >= BYTES_PER_PART:
            yield part
            part = []
            byte_count = 0
    if part:
        yield part


def map_parallel[Task, Result](
    function: TaskFunction[Task, Result], tasks: Iterable[Task], compute: ComputeSettings
) -> Iterator[Result]:
    """Yield `function(task, device)` for each of `tasks`, in order, with only a few tasks in memory."""
    tasks = iter(tasks)
    first_tasks = list(islice(tasks, MIN_TASKS_FOR_POOL))
    if not first_tasks:
        return
    # Looking for the driver first saves most machines the import of torch.
    may_have_gpu = not has_cluster() and (compute.device == "cuda" or shutil.which("nvidia-smi"))
    use_gpu = bool(may_have_gpu) and should_use_gpu(compute)
    if len(first_tasks) < MIN_TASKS_FOR_POOL:
        yield from (function(task, "cuda" if use_gpu else "cpu") for task in first_tasks)
    elif has_cluster():
        with open_ray_session():
            yield from map_on_ray(function, chain(first_tasks, tasks), compute)
    else:
        yield from map_on_processes(function, chain(first_tasks, tasks), use_gpu)


def map_on_ray[Task, Result](
    function: TaskFunction[Task, Result], tasks: Iterable[Task], compute: ComputeSettings
) -> Iterator[Result]:
    """`map_parallel` in the open Ray session, with one task for each core. The tasks share the GPUs."""
    import ray

    gpu_count = count_usable_gpus(compute)
    core_count = int(ray.cluster_resources().get("CPU", 1))
    tasks_per_gpu = min(math.ceil(core_count / max(gpu_count, 1)), MAX_CLUSTER_TASKS_PER_GPU)

    # Without max_calls, Ray starts a new process for every GPU task.
    @ray.remote(num_cpus=1, num_gpus=1 / tasks_per_gpu if gpu_count else 0, max_calls=0)
    def run_task(task: Task) -> Result:
        return function(task, "cuda" if gpu_count else "cpu")

    return _iter_results((run_task.remote(task).future() for task in tasks), core_count)


def map_on_processes[Task, Result](
    function: TaskFunction[Task, Result], tasks: Iterable[Task], use_gpu: bool = False
) -> Iterator[Result]:
    """`map_parallel` with one local process for each core. With `use_gpu`, they share the GPUs."""
    from joblib import cpu_count  # It respects a container's CPU quota.

    context = multiprocessing.get_context("spawn")
    process_count = cpu_count()
    gpu_indices = None
    if use_gpu:
        import torch

        gpus = range(torch.cuda.device_count())
        assignments = assign_gpus(process_count, [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus])
        process_count = len(assignments)
        gpu_indices = context.SimpleQueue()
        for gpu in assignments:
            gpu_indices.put(gpu)
    with ProcessPoolExecutor(process_count, context, _initialize_worker, (gpu_indices,)) as pool:
        futures = (pool.submit(function, task, "cuda" if use_gpu else "cpu") for task in tasks)
        try:
            yield from _iter_results(futures, process_count)
        except BrokenProcessPool as error:
            raise FaceageError("A worker was killed, perhaps for lack of memory. Run again.") from error


def assign_gpus(core_count: int, free_bytes: Sequence[int]) -> list[int]:
    """Return a GPU index for each process: one process a core, as far as each GPU's `free_bytes` allow."""
    slots = [
        (slot, gpu) for gpu, free in enumerate(free_bytes) for slot in range(free // GPU_BYTES_PER_PROCESS)
    ]
    return [gpu for _, gpu in sorted(slots)[:core_count]] or [0]


def _initialize_worker(gpu_indices: "multiprocessing.SimpleQueue[int] | None") -> None:
    """Limit this worker to one thread and one GPU, and end it when its parent ends, even by SIGKILL."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    freeze_gc_after_imports()
    if gpu_indices:
        import torch

        torch.cuda.set_device(gpu_indices.get())

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _iter_results[Result](futures: Iterator[Future[Result]], worker_count: int) -> Iterator[Result]:
    pending = deque(islice(futures, 2 * worker_count))
    while pending:
        result = pending.popleft().result()
        pending.extend(islice(futures, 1))
        yield result
