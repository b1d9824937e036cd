import socket
import subprocess
from contextlib import suppress

import mlflow
import pytest
from mlflow import MlflowClient, MlflowException

from faceage.flows.abandoned_runs import end_abandoned_mlflow_runs, mark_run_active
from faceage.flows.processes import start_process_group
from faceage.flows.workspace import Workspace
from faceage.storage.history import append_history
from faceage.tracking import run_logger
from faceage.tracking.run_logger import RunLogger, stream_to_mlflow
from tests.helpers import wait_until

PROVENANCE = {"key": "k", "data_hash": "d", "code_hash": "c", "settings": {"acgan.steps": 20}}


@pytest.fixture(scope="module")
def database_path(tmp_path_factory):
    """One database for all tests, since creating its schema takes seconds."""
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture
def uri(database_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database_path}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # Activating an experiment sets both variables.
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    yield f"sqlite:///{database_path}"
    mlflow.set_tracking_uri(None)


def get_status(run):
    return run.client.get_run(run.id).info.status


def test_resumed_training_continues_its_run_while_it_trains(uri, tmp_path, monkeypatch):
    monkeypatch.setattr(run_logger, "COPY_INTERVAL_SECONDS", 0.1)
    client = MlflowClient(uri)
    experiment_id = client.create_experiment("resumed")

    def read_steps():
        run_ids = [run.info.run_id for run in client.search_runs([experiment_id])]
        return [
            [point.step for point in client.get_metric_history(run_id, "train/loss")] for run_id in run_ids
        ]

    for step, expected in ((10, [[10]]), (20, [[10, 20]])):
        with stream_to_mlflow(uri, "resumed", PROVENANCE, tmp_path):
            append_history(tmp_path, step, {"loss": 1.0})
            wait_until(lambda expected=expected: read_steps() == expected, 30)


@pytest.mark.parametrize(("error", "expected"), [(ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_run_status_tells_how_training_ended(uri, tmp_path, error, expected):
    runs = []
    with pytest.raises(error), stream_to_mlflow(uri, expected, PROVENANCE, tmp_path, runs.append):
        wait_until(lambda: runs, 60)
        raise error
    assert get_status(runs[0]) == expected


def test_only_a_run_without_a_live_process_is_marked_killed(uri, tmp_path):
    workspace = Workspace(tmp_path)
    run = RunLogger(uri, "abandoned", PROVENANCE | {"key": "abandoned"})
    with pytest.raises(SystemExit), mark_run_active(workspace, "mlflow", "abandoned"):
        end_abandoned_mlflow_runs(workspace)
        assert get_status(run) == "RUNNING"
        raise SystemExit
    end_abandoned_mlflow_runs(workspace)
    assert get_status(run) == "KILLED"


def test_deleted_experiment_stays_deleted_and_a_new_one_takes_its_name(uri):
    first_run = RunLogger(uri, "deleted", PROVENANCE)
    first_run.client.delete_experiment(first_run.experiment_id)
    second_run = RunLogger(uri, "deleted", PROVENANCE)
    assert second_run.client.get_experiment_by_name("deleted").experiment_id == second_run.experiment_id
    assert second_run.client.get_experiment(first_run.experiment_id).lifecycle_stage == "deleted"


def test_run_records_the_git_commit_of_the_workspace(uri):
    command = "git init -q && git -c user.name=test -c user.email=test@example.org commit -qm x --allow-empty"
    commit = subprocess.check_output(f"{command} && git rev-parse HEAD", shell=True, text=True).strip()
    assert RunLogger(uri, "commit", PROVENANCE).tags["mlflow.source.git.commit"] == commit


def test_training_continues_while_the_server_is_down_and_is_logged_later(uri, tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    server_uri = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(run_logger, "COPY_INTERVAL_SECONDS", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = ["mlflow", "server", "--workers", "1", "--port", port, "--backend-store-uri", uri]

    def read_metrics():
        with suppress(MlflowException):
            client = MlflowClient(server_uri)
            if experiment := client.get_experiment_by_name("remote"):
                return [run.data.metrics for run in client.search_runs([experiment.experiment_id])]
        return None

    with stream_to_mlflow(server_uri, "remote", PROVENANCE, tmp_path):
        append_history(tmp_path, 10, {"loss": 1.0})
        wait_until(lambda: "Warning: The MLflow run could not be updated" in capsys.readouterr().err)
        with start_process_group(command, tmp_path):
            wait_until(lambda: read_metrics() == [{"train/loss": 1.0}])
