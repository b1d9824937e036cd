"""Starting or joining Ray, without the requests that it sends to other hosts by default."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FaceageError
from ..settings import ComputeSettings
from .devices import NO_GPU, probe_cuda, should_use_gpu
from .environment import freeze_gc_after_imports

START_ATTEMPTS = 3
MAX_TEMP_PATH_BYTES = 36  # Ray appends up to 71 bytes, and a Unix socket's path holds 107.
COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Show each worker line once, except the warning that Ray Train repeats when there is no dashboard.
    "RAY_DEDUP_LOGS_ALLOW_REGEX": "^(?!.*State API)",
    "RAY_DEDUP_LOGS_SKIP_REGEX": "State API",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
}
LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
    "RAY_AUTH_MODE": "token",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # A single machine is never drained.
    "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1",  # NCCL needs it for peer-to-peer transfers.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # Otherwise it lists its directory ten times a second.
}

logger = logging.getLogger(__name__)


def has_cluster() -> bool:
    """Return whether `RAY_ADDRESS` names an existing cluster."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


@contextmanager
def open_ray_session() -> Iterator[dict[str, float]]:
    """Join the cluster at `RAY_ADDRESS`, or start a private one on loopback. Yield its resources.

    Import Ray only inside this block, because it reads the variables when it is imported.
    """
    os.environ.update(COMMON_VARIABLES)
    if not has_cluster():
        os.environ.update(LOCAL_VARIABLES)
        os.environ.setdefault("RAY_worker_niceness", "0")  # Otherwise any other process starves training.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        temp_path = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR", "")
        if len(os.fsencode(temp_path)) > MAX_TEMP_PATH_BYTES:
            os.environ["RAY_TMPDIR"] = "/tmp"
    import ray

    with tempfile.TemporaryDirectory(prefix="faceage-ray-") as private_home:
        if has_cluster():
            ray.init(logging_level=logging.WARNING)
        else:
            _start_local_ray(private_home)
        try:
            yield ray.cluster_resources()
        finally:
            ray.shutdown()


def count_usable_gpus(compute: ComputeSettings) -> int:
    """Return how many GPUs of the open session to use. On a cluster, the probe runs on a GPU node."""
    import ray

    gpu_count = int(ray.cluster_resources().get("GPU", 0))

    def probe_session() -> str | None:
        if not gpu_count:
            return NO_GPU
        return (
            ray.get(ray.remote(num_gpus=1)(lambda: probe_cuda()).remote()) if has_cluster() else probe_cuda()
        )

    return gpu_count if should_use_gpu(compute, probe_session) else 0


def _start_local_ray(private_home: str) -> None:
    import psutil
    import ray
    from joblib import cpu_count

    # Even with statistics off, Ray queries the cloud metadata addresses unless this file is in its HOME.
    Path(private_home, "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    runtime_env = {"env_vars": {"HOME": home}, "worker_process_setup_hook": _initialize_worker}
    earlier_processes = set(psutil.Process().children(recursive=True))
    for attempt in range(1, START_ATTEMPTS + 1):
        os.environ["HOME"] = private_home
        try:
            ray.init(
                "local",
                num_cpus=cpu_count(),  # Ray's own count ignores the CPU affinity, which Slurm sets.
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env=runtime_env,
            )
            return
        except Exception as error:  # Ray raises a bare Exception when its start times out.
            ray.shutdown()  # It does not know the processes of a node that never finished starting.
            for process in set(psutil.Process().children(recursive=True)) - earlier_processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if attempt == START_ATTEMPTS:
                raise FaceageError(f"Ray did not start in {START_ATTEMPTS} attempts: {error}") from error
            logger.info("Ray did not start, possibly because the machine is busy. Retrying.")
        finally:
            os.environ["HOME"] = home


def _initialize_worker() -> None:
    import ray

    freeze_gc_after_imports()
    # Ray Train's helper actors find their cluster by this variable, and fail if another run has one too.
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
