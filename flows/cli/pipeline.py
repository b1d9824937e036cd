"""The commands that create a workspace and run its pipelines."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ...errors import FaceageError
from .options import Model, Overrides

if TYPE_CHECKING:
    from ..workspace import Workspace

commands = typer.Typer()

Dataset = Annotated[str, Argument(metavar="NAME", help="The dataset.")]


@commands.command("init")
def initialize_workspace(directory: Annotated[Path, Argument(metavar="[DIR]")] = Path()) -> None:
    """Create a workspace: dvc.yaml, params.yaml and data/."""
    from ..prefect_settings import clear_stale_api_url
    from ..workspace_setup import create_workspace

    workspace = create_workspace(directory)
    clear_stale_api_url(workspace)
    print(f"{workspace.root} is a workspace. In it, try `faceage run demo`, or `faceage add NAME PATH`.")


@commands.command("run")
def run_pipeline(dataset: Dataset, model: Model = "acgan", assignments: Overrides = None) -> None:
    """Take a dataset to a registered model. It needs no server."""
    from ..params import parse_overrides

    overrides = parse_overrides(assignments or ())
    workspace = _validate_runs(dataset, [overrides])
    message = _run_flow(workspace, f"{model}-pipeline", dataset=dataset, overrides=overrides)
    dataset_directory = workspace.get_dataset_directory(dataset)
    print(
        f"\n{message}\n"
        f"Pictures:    {dataset_directory / model / 'evaluate' / 'grids'}\n"
        f"Data report: {dataset_directory / 'report' / 'report.html'}\n"
        "To open the MLflow and Prefect UIs: faceage up"
    )


@commands.command("ablate")
def run_ablations(
    dataset: Dataset,
    only: Annotated[list[str] | None, Option(metavar="ROW", help="Run this row, and not all.")] = None,
    assignments: Overrides = None,
) -> None:
    """Compare the rows of the ACGAN paper's Tables 11 to 13."""
    from ..params import parse_overrides
    from ..sweep_grid import list_ablation_trials

    overrides = parse_overrides(assignments or ())
    workspace = _validate_runs(dataset, [trial.overrides for trial in list_ablation_trials(overrides, only)])
    print(_run_flow(workspace, "acgan-ablations", dataset=dataset, overrides=overrides, only=only))


@commands.command("sweep")
def run_sweep(
    dataset: Dataset,
    grid: Annotated[list[str], Option("--set", metavar="KEY=VALUE,...", help="A setting and its values.")],
    model: Model = "acgan",
) -> None:
    """Train each combination of some settings, and compare them."""
    from ..sweep_grid import list_grid_trials

    workspace = _validate_runs(dataset, [trial.overrides for trial in list_grid_trials(grid)])
    print(_run_flow(workspace, "sweep", dataset=dataset, model=model, grid=grid))


def _validate_runs(dataset: str, run_overrides: list[dict[str, Any]]) -> Workspace:
    """Check each run's overrides, and return the workspace. A flow checks them too, but starts slowly."""
    from ..datasets import require_dataset
    from ..params import resolve_settings
    from ..workspace import Workspace

    workspace = Workspace.find()
    for overrides in run_overrides:
        resolve_settings(workspace.params_path, dataset, overrides)
    require_dataset(workspace, dataset)
    return workspace


def _run_flow(workspace: Workspace, flow_name: str, **parameters: object) -> str:
    """Run the flow `flow_name` in this process, and return its final message."""
    from ..ephemeral_server import ensure_prefect_server
    from ..prefect_settings import configure_prefect

    configure_prefect(workspace)
    with ensure_prefect_server(workspace):
        from ..log_filters import hide_final_state_message
        from ..pipeline import FLOWS

    hide_final_state_message()
    flow, fixed_parameters = FLOWS[flow_name]
    state = flow(**fixed_parameters, **parameters, return_state=True)
    if not state.is_completed():
        raise FaceageError(state.message)
    return state.message


@commands.command("up")
def start_servers(
    prefect_port: Annotated[
        int | None, Option(min=1, max=65535, help="By default 4200, if it is free.")
    ] = None,
    mlflow_port: Annotated[
        int | None, Option(min=1, max=65535, help="By default 5000, if it is free.")
    ] = None,
) -> None:
    """Serve Prefect, its deployments and MLflow until Ctrl-C."""
    from ..servers import serve_workspace
    from ..workspace_setup import open_workspace

    serve_workspace(open_workspace(), prefect_port, mlflow_port)


@commands.command("stage", hidden=True)
def run_single_stage(
    stage: str,
    dataset: Annotated[str, Argument()] = "",
    model: Annotated[str, Argument()] = "",
    assignments: Overrides = None,
) -> None:
    """Run one stage, as dvc.yaml does."""
    from ..params import parse_overrides
    from ..stages import run_stage
    from ..workspace import Workspace
    from ..workspace_setup import upgrade_workspace

    workspace = Workspace.find()
    if upgrade_workspace(workspace):  # DVC has already read the previous graph.
        raise FaceageError("faceage has updated dvc.yaml or pipelines.yaml. Run again.")
    os.chdir(workspace.original_root)  # MLflow's artifacts, and paths in the settings, are relative to it.
    run_stage(workspace, stage, dataset, model, parse_overrides(assignments or ()))
