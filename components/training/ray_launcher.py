"""The adapter to Ray Train: run one function on each of a group of workers."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ..errors import FaceageError
from ..runtime.environment import configure_logging
from ..runtime.ray_cluster import count_usable_gpus, has_cluster, open_ray_session
from ..settings import ComputeSettings
from .cpu_tuning import SINGLE_ARENA_ENVIRONMENT
from .worker_plan import WorkerPlan, plan_workers
from .workspace_sync import start_file_server, sync_directory

MAX_RESTARTS = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerJob:
    """Each worker calls `function(**input_directories, work_directory=..., device=...)`.

    Only rank 0 may write, and only to `work_directory`.
    """

    function: Callable[..., object]
    input_directories: Mapping[str, Path]
    work_directory: Path


def run_on_workers(job: WorkerJob, compute: ComputeSettings, batch_size: int, image_size: int) -> None:
    """Run `job` on workers that suit the global `batch_size` and `image_size`, restarting after a crash.

    An exception on any worker stops all of them. A `FaceageError` is raised here, with no restart.
    """
    inputs = {name: directory.absolute() for name, directory in job.input_directories.items()}
    job = WorkerJob(job.function, inputs, job.work_directory.absolute())
    for stale_directory in job.work_directory.glob(".ray-*"):
        shutil.rmtree(stale_directory)
    with open_ray_session():
        import ray
        from ray.train import TrainingFailedError

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        plan = plan_workers(compute.workers, batch_size, image_size, count_usable_gpus(compute), nodes)
        file_server = start_file_server() if has_cluster() else None
        for restart_count in range(MAX_RESTARTS + 1):
            try:
                _run_trainer(job, plan, file_server)
                return
            except TrainingFailedError as error:
                for cause in getattr(error, "worker_failures", {}).values():
                    if isinstance(cause, FaceageError):
                        raise cause from None
                if restart_count == MAX_RESTARTS:
                    raise FaceageError(f"Training failed. Run again to resume.\n{error}") from error
                cause = str(error).strip().splitlines()[-1]
                logger.warning(f"A training worker failed, so all restart from the last checkpoint: {cause}")


def _run_trainer(job: WorkerJob, plan: WorkerPlan, file_server: Any) -> None:
    from ray.train import LoggingConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    # Ray's torch backend opens a store on every interface. On one machine, the workers use a file instead.
    trainer_class = TorchTrainer if has_cluster() else DataParallelTrainer
    with tempfile.TemporaryDirectory(prefix=".ray-", dir=job.work_directory) as storage_path:
        trainer_class(
            partial(_run_worker, job, plan, Path(storage_path), file_server),
            scaling_config=ScalingConfig(
                num_workers=plan.worker_count,
                use_gpu=plan.use_gpu,
                resources_per_worker={"CPU": plan.core_count, "GPU": int(plan.use_gpu)},
            ),
            run_config=RunConfig(  # type: ignore[call-arg]  # Ray's annotations are for Train's version 1.
                storage_path=storage_path,
                worker_runtime_env={"env_vars": SINGLE_ARENA_ENVIRONMENT},
                # Ray Train logs tracebacks for timeouts that it retries, and for errors that `fit` raises.
                logging_config=LoggingConfig(log_level="CRITICAL"),
            ),
        ).fit()


def _run_worker(job: WorkerJob, plan: WorkerPlan, storage_path: Path, file_server: Any) -> None:
    import ray.train.torch

    rank = ray.train.get_context().get_world_rank()
    device = ray.train.torch.get_device() if plan.use_gpu else torch.device("cpu")
    logging.getLogger().setLevel(logging.WARNING)
    configure_logging()
    torch.set_num_threads(plan.core_count)
    if plan.use_gpu:
        torch.cuda.set_device(device)
    if plan.worker_count > 1 and not distributed.is_initialized():
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        distributed.init_process_group(
            "nccl" if plan.use_gpu else "gloo",
            store=distributed.FileStore(str(storage_path / "store"), plan.worker_count),
            rank=rank,
            world_size=plan.worker_count,
        )
    directories = {**job.input_directories, "work_directory": job.work_directory}
    with ExitStack() as stack:
        if not storage_path.exists():  # This node cannot see the workspace.
            for name, directory in directories.items():
                upload = rank == 0 and name == "work_directory"
                directories[name] = stack.enter_context(sync_directory(file_server, directory, upload))
        job.function(**directories, device=device)
