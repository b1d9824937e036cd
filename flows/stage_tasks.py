"""Reproducing one pipeline inside a flow, with a Prefect task for each stage. DVC decides what is cached."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import get_run_logger, task
from prefect.artifacts import create_link_artifact
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed, State

from ..errors import FaceageError
from ..runtime.environment import WARNING_PREFIX
from ..settings import Settings
from . import datasets, dvc_client
from .addresses import MLFLOW_RUN_PREFIX
from .params import format_overrides, resolve_settings
from .pretrained_networks import check_pretrained_networks
from .workspace import Workspace, check_dataset_name

CACHED = "Cached"


@contextmanager
def lock_dataset(workspace: Workspace, dataset: str) -> Iterator[None]:
    """Keep other flow runs from changing the outputs of `dataset` during the block."""
    check_dataset_name(dataset)
    lock_name = f"dataset-{dataset}"
    if workspace.is_locked(lock_name):
        get_run_logger().info(f"Waiting for another run on {dataset} to end.")
    with workspace.get_lock(lock_name):
        yield


def reproduce_pipeline(
    workspace: Workspace,
    dataset: str,
    model: str,
    overrides: Mapping[str, Any],
    stop_before: str | None = None,
) -> None:
    """Bring every stage of `model` on `dataset` up to date, with `overrides`. Call within `lock_dataset`.

    `stop_before` names a stage at which to return.
    """
    settings = resolve_settings(workspace.params_path, dataset, overrides)
    if settings == resolve_settings(workspace.params_path, dataset):
        overrides = {}
    datasets.require_dataset(workspace, dataset)
    workspace.add_pipeline(dataset, model)
    targets = [f"{name}@{model}-{dataset}" for name in ("networks", "register")]
    stages = dvc_client.list_upstream_stages(workspace, *targets)

    changed_stages: set[str] | None = None  # None after a stage has run, since that can change later ones.
    for index, stage in enumerate(stages):
        if changed_stages is None:
            changed_stages = dvc_client.find_changed_stages(workspace, stages[index:])
        stage_name = stage.partition("@")[0]
        if stage_name == stop_before:
            return
        options: dict[str, Any] = {"name": stage_name, "task_run_name": stage}
        if stage_name != "settings" and workspace.read_settings(dataset) != settings:
            raise FaceageError(f"Another command changed the settings of {dataset} during this run.")
        if stage_name == "align" and "shard" in _list_pending_stages(stages[index:], changed_stages):
            from ..data.bucket import check_age_groups  # Fail before the photos are aligned.

            ingest_directory = workspace.get_dataset_directory(dataset) / "ingest"
            check_age_groups(ingest_directory, model, getattr(settings.bucket, model))
        if stage_name == "settings" and overrides:
            run_task = apply_overrides.with_options(**options)
            state = run_task(workspace, stage, dataset, settings, overrides, return_state=True)
        elif stage_name == "networks":
            pending_stages = _list_pending_stages(stages[index + 1 : -1], changed_stages)
            run_check = check_networks.with_options(**options)
            is_changed = stage in changed_stages
            state = run_check(
                workspace, stage, settings, model, pending_stages, is_changed, return_state=True
            )
        else:
            run_dvc = reproduce_stage.with_options(**options)
            state = run_dvc(workspace, stage, stage in changed_stages, return_state=True)
        if not state.is_completed():
            raise FaceageError(state.message)
        if state.name != CACHED and stage_name != "networks":
            changed_stages = None


def _list_pending_stages(stages: Sequence[str], changed_stages: set[str]) -> list[str]:
    """Return the names of the ordered `stages` that may run: the first changed one, and all after it."""
    first_index = next((index for index, stage in enumerate(stages) if stage in changed_stages), len(stages))
    return [stage.partition("@")[0] for stage in stages[first_index:]]


@task(cache_policy=NO_CACHE)
def apply_overrides(
    workspace: Workspace, stage: str, dataset: str, settings: Settings, overrides: Mapping[str, Any]
) -> State:
    """Write `settings` as the output of the `settings` stage, and record `overrides` in its command."""
    try:
        workspace.write_settings(dataset, settings)
        dvc_client.commit_stage(workspace, stage, format_overrides(overrides))
    except FaceageError as error:
        return Failed(message=str(error))
    return Completed()


@task(cache_policy=NO_CACHE)
def check_networks(
    workspace: Workspace,
    stage: str,
    settings: Settings,
    model: str,
    pending_stages: list[str],
    is_changed: bool,
) -> State:
    """Run the `networks` stage for `pending_stages`, even if it once passed: a download can be deleted."""
    try:
        check_pretrained_networks(settings, model, pending_stages)
        if is_changed:
            dvc_client.commit_stage(workspace, stage)
    except FaceageError as error:
        return Failed(message=str(error))
    return Completed() if pending_stages else Completed(name=CACHED)


@task(cache_policy=NO_CACHE)
def reproduce_stage(workspace: Workspace, stage: str, is_changed: bool) -> State:
    """Have DVC run `stage` if it `is_changed`. Otherwise return the state Cached."""
    if not is_changed:
        return Completed(name=CACHED)
    try:
        dvc_client.reproduce_stage(workspace, stage, _log_stage_line)
    except FaceageError as error:
        return Failed(message=str(error))
    return Completed()


def _log_stage_line(line: str) -> None:
    if line.startswith(WARNING_PREFIX):
        get_run_logger().warning(line.removeprefix(WARNING_PREFIX))
        return
    get_run_logger().info(line)
    if line.startswith(MLFLOW_RUN_PREFIX):
        create_link_artifact(line.removeprefix(MLFLOW_RUN_PREFIX), "The training run in MLflow")
