"""The addresses of a workspace's Prefect and MLflow servers."""

import os
from pathlib import Path

from ..storage.files import read_json
from .workspace import Workspace

HOST = "127.0.0.1"
DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5000}
MLFLOW_RUN_PREFIX = "MLflow run: "  # Starts the log line from which a flow takes the run's URL.


def get_ports_path(workspace: Workspace) -> Path:
    """Return the JSON file with the port of each server that `faceage up` last started."""
    return workspace.state_directory / "ports.json"


def has_tracking_server(workspace: Workspace) -> bool:
    """Return whether `workspace` logs to an HTTP tracking server, which serves its own UI."""
    return workspace.tracking_uri.startswith(("http://", "https://"))


def get_mlflow_url(workspace: Workspace) -> str:
    """Return the base URL of the MLflow UI of `workspace`, without credentials."""
    if has_tracking_server(workspace):
        scheme, _, location = workspace.tracking_uri.partition("://")
        return f"{scheme}://{location.rpartition('@')[2].rstrip('/')}"
    ports_path = get_ports_path(workspace)
    ports = read_json(ports_path) if ports_path.exists() else DEFAULT_PORTS
    return f"http://{HOST}:{ports['mlflow']}"


def get_mlflow_start_url(workspace: Workspace) -> str:
    """Return the URL of the runs of the last registered pipeline, or else of the UI's home page.

    Only an experiment's URL can switch the UI from its pages for language models to those for training.
    """
    latest_path = max(workspace.registration_directory.glob("*.json"), key=os.path.getmtime, default=None)
    if not latest_path:
        return get_mlflow_url(workspace)
    experiment_id = read_json(latest_path)["experiment_id"]
    return f"{get_mlflow_url(workspace)}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"


def get_mlflow_run_url(workspace: Workspace, experiment_id: str, run_id: str) -> str:
    """Return the URL of the run `run_id`, of the experiment `experiment_id`, in the MLflow UI."""
    return f"{get_mlflow_url(workspace)}/#/experiments/{experiment_id}/runs/{run_id}"
