"""The Prefect flows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import flow, get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact
from prefect.states import Completed, Failed, State

from ..errors import FaceageError
from ..settings import RECIPES
from ..settings.ablations import Trial
from ..storage.files import read_json
from .abandoned_runs import end_abandoned_mlflow_runs, end_abandoned_prefect_runs, mark_run_active
from .addresses import get_mlflow_run_url
from .concurrent_trials import group_trials, list_free_gpus, train_concurrently
from .log_filters import install_duplicate_error_filters
from .params import parse_overrides, resolve_settings
from .stage_tasks import lock_dataset, reproduce_pipeline
from .sweep_grid import list_ablation_trials, list_grid_trials
from .workspace import Workspace
from .workspace_setup import open_workspace

Overrides = list[str] | dict[str, Any] | None

install_duplicate_error_filters()  # A deployment's process imports only this module.


def _generate_run_name() -> str:
    """Keep the name that the user typed. Prefix one such as `brave-otter`, which Prefect generates."""
    name = runtime.flow_run.name
    if not re.fullmatch(r"[a-z]+-[a-z]+", name, re.IGNORECASE):
        return name
    parameters = runtime.flow_run.parameters
    return f"{parameters.get('model', 'acgan')}-{parameters['dataset']} {name}"


@flow(flow_run_name=_generate_run_name)
def pipeline(dataset: str, model: str, overrides: Overrides = None) -> State:
    """Take a dataset from raw photos to a registered model.

    Args:
        dataset: The dataset's name, as in data/raw.
        model: acgan or cyclegan.
        overrides: Settings for this run alone, as KEY=VALUE items such as acgan.steps=2000, or a mapping.
    """
    try:
        with _enter_workspace() as workspace:
            override_values = _normalize_overrides(overrides)
            resolve_settings(workspace.params_path, dataset, override_values)  # Fail before waiting.
            with lock_dataset(workspace, dataset):
                reproduce_pipeline(workspace, dataset, model, override_values)
                return Completed(message=_publish_results(workspace, dataset, model))
    except FaceageError as error:
        return Failed(message=str(error))


@flow(name="acgan-ablations", flow_run_name=_generate_run_name)
def acgan_ablations(dataset: str, overrides: Overrides = None, only: list[str] | None = None) -> State:
    """Train the paper's ACGAN once for each row of its Tables 11 to 13.

    Args:
        dataset: The dataset's name, as in data/raw.
        overrides: Settings for every row, as KEY=VALUE items such as acgan.steps=2000, or a mapping.
        only: The names of the rows to train. By default, all of them.
    """
    try:
        trials = list_ablation_trials(_normalize_overrides(overrides), only)
        return Completed(message=_run_trials("ablations", dataset, "acgan", trials))
    except FaceageError as error:
        return Failed(message=str(error))


@flow(name="sweep", flow_run_name=_generate_run_name)
def sweep(dataset: str, model: str = "acgan", grid: list[str] | None = None) -> State:
    """Train one model for each combination of some settings' values, and compare them in one table.

    Args:
        dataset: The dataset's name, as in data/raw.
        model: acgan or cyclegan.
        grid: KEY=VALUE,VALUE items, such as acgan.seed=0,1,2.
    """
    try:
        return Completed(message=_run_trials("sweeps", dataset, model, list_grid_trials(grid or ())))
    except FaceageError as error:
        return Failed(message=str(error))


# Each flow by name, with the parameters that all its runs share.
FLOWS: dict[str, tuple[Any, dict[str, str]]] = {
    f"{model}-pipeline": (pipeline.with_options(name=f"{model}-pipeline"), {"model": model})
    for model in RECIPES
} | {acgan_ablations.name: (acgan_ablations, {}), sweep.name: (sweep, {})}


@contextmanager
def _enter_workspace() -> Iterator[Workspace]:
    """Yield the current workspace, with this flow run marked as active and abandoned runs ended."""
    workspace = open_workspace()
    end_abandoned_prefect_runs(workspace)
    end_abandoned_mlflow_runs(workspace)
    try:
        with mark_run_active(workspace, "prefect", runtime.flow_run.id):
            yield workspace
    finally:
        end_abandoned_mlflow_runs(workspace)  # An interrupted `train` stage cannot end its own run.


def _run_trials(sweep_name: str, dataset: str, model: str, trials: list[Trial]) -> str:
    """Reproduce the pipeline for each of `trials`, log their table, and return the flow's final message."""
    from ..tracking.sweep_table import TrialResult, build_sweep_table, format_sweep_table, log_sweep

    with _enter_workspace() as workspace:
        for trial in trials:
            resolve_settings(workspace.params_path, dataset, trial.overrides)
        _train_on_free_gpus(workspace, dataset, model, trials)
        dataset_directory = workspace.get_dataset_directory(dataset)
        results = []
        for number, trial in enumerate(trials, 1):
            get_run_logger().info(f"Trial {number} of {len(trials)}: {trial.name}")
            with lock_dataset(workspace, dataset):  # Another run must not replace the outputs yet.
                reproduce_pipeline(workspace, dataset, model, trial.overrides)
                metrics = read_json(dataset_directory / model / "evaluate" / "metrics.json")
                registration = read_json(workspace.get_registration_path(dataset, model))
            results.append(TrialResult(trial, registration["uri"], registration["run_id"], metrics["test"]))
        table = build_sweep_table(results)
        output_directory = dataset_directory / "sweeps"
        table_directory = log_sweep(
            workspace.tracking_uri, sweep_name, dataset, results, table, output_directory=output_directory
        )
    return (
        f"{format_sweep_table(table)}\n"
        f"The table is in {table_directory}, and in MLflow's experiment {sweep_name}-{dataset}."
    )


def _train_on_free_gpus(workspace: Workspace, dataset: str, model: str, trials: list[Trial]) -> None:
    """If several GPUs are free, train the `trials` that share their data at the same time."""
    for group in group_trials(workspace, dataset, model, trials):
        gpus = list_free_gpus(resolve_settings(workspace.params_path, dataset, group[0].overrides).compute)
        if len(gpus) > 1:
            with lock_dataset(workspace, dataset):
                reproduce_pipeline(workspace, dataset, model, group[0].overrides, stop_before="train")
                train_concurrently(workspace, dataset, model, group, gpus, get_run_logger().info)


def _normalize_overrides(overrides: Overrides) -> dict[str, Any]:
    return overrides if isinstance(overrides, dict) else parse_overrides(overrides or ())


def _publish_results(workspace: Workspace, dataset: str, model: str) -> str:
    """Create the Prefect artifact that links to the results, and return the flow's final message."""
    registration = read_json(workspace.get_registration_path(dataset, model))
    run_url = get_mlflow_run_url(workspace, registration["experiment_id"], registration["run_id"])
    champion_status = "the champion" if registration["is_champion"] else "not the champion"
    create_markdown_artifact(
        f"Registered `{registration['uri']}`, which is {champion_status}.\n\n"
        f"- [The run in MLflow]({run_url})\n"
        f"- [The evaluation report]({run_url}/artifacts/evaluation/report.html)\n"
        f"- [The data report]({run_url}/artifacts/data/report.html)\n",
        description=f"Results of {model}-{dataset}",
    )
    report_path = workspace.get_dataset_directory(dataset) / model / "evaluate" / "report.html"
    return f"Registered {registration['uri']}, which is {champion_status}.\nEvaluation:  {report_path}"
