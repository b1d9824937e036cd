"""Training a sweep's trials at the same time, one on each free GPU.

A workspace holds one trial's outputs, so DVC runs trials in turn. Training takes most of the time, and it
resumes from its work directory. So it is done here first, and a trial's `train` stage then only publishes.
"""

import os
import selectors
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ..runtime.ray_cluster import has_cluster
from ..settings import ComputeSettings, EvaluateSettings, Settings
from ..settings.ablations import Trial
from .params import format_overrides, resolve_settings
from .processes import start_process_group
from .workspace import Workspace


def list_free_gpus(compute: ComputeSettings) -> list[str]:
    """Return the indices of the visible local GPUs that run no process, if `compute` allows using them."""
    if (
        compute.device == "cpu"
        or (compute.workers or 1) > 1
        or has_cluster()
        or not shutil.which("nvidia-smi")
    ):
        return []
    busy_uuids = {uuid for (uuid,) in _query_nvidia_smi("--query-compute-apps=gpu_uuid")}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        index
        for index, uuid in _query_nvidia_smi("--query-gpu=index,uuid")
        if uuid not in busy_uuids and (visible is None or {index, uuid} & set(visible.split(",")))
    ]


def _query_nvidia_smi(query: str) -> list[list[str]]:
    result = subprocess.run(["nvidia-smi", query, "--format=csv,noheader"], capture_output=True, text=True)
    return [] if result.returncode else [line.split(", ") for line in result.stdout.splitlines()]


def group_trials(
    workspace: Workspace, dataset: str, model: str, trials: Sequence[Trial]
) -> list[list[Trial]]:
    """Group those `trials` that share their shards and age estimator, leaving out repeats of one training."""
    groups: dict[str, dict[str, Trial]] = {}
    for trial in trials:
        settings = resolve_settings(workspace.params_path, dataset, trial.overrides)
        upstream = replace(settings, evaluate=EvaluateSettings(), **{model: getattr(Settings(), model)})
        groups.setdefault(repr(upstream), {}).setdefault(repr(getattr(settings, model)), trial)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def train_concurrently(
    workspace: Workspace,
    dataset: str,
    model: str,
    trials: Sequence[Trial],
    gpus: Sequence[str],
    log_line: Callable[[str], None],
) -> None:
    """Train `trials`, whose upstream stages are current, with one process on each of `gpus` at a time.

    A trial that fails is left to its `train` stage, which resumes it and reports any error that recurs.
    """
    from mlflow import MlflowClient

    MlflowClient(workspace.tracking_uri)  # Creates the database, which the trials must not do at once.
    pending = deque(trials)
    with selectors.DefaultSelector() as selector, ExitStack() as all_processes:

        def start_next_trial(gpu: str) -> None:
            if not pending:
                return
            trial = pending.popleft()
            variables = ["CUDA_DEVICE_ORDER=PCI_BUS_ID", f"CUDA_VISIBLE_DEVICES={gpu}"]  # nvidia-smi's order.
            command = ["env", *variables, "faceage", "stage", "train-trial", dataset, model]
            command += format_overrides(trial.overrides)
            stack = all_processes.enter_context(ExitStack())
            # Unbuffered, since the selector cannot see lines that are already in a buffer.
            process = stack.enter_context(
                start_process_group(
                    command, workspace.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
                )
            )
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ, (trial, gpu, process, stack))

        for gpu in gpus:
            start_next_trial(gpu)
        while selector.get_map():
            for key, _ in selector.select():
                trial, gpu, process, stack = key.data
                if line := process.stdout.readline():
                    log_line(f"{trial.name} on GPU {gpu}: {line.decode(errors='replace').strip()}")
                else:
                    selector.unregister(key.fileobj)
                    process.wait()
                    stack.close()
                    start_next_trial(gpu)
