"""Copying a training directory into an MLflow run.

Training only writes files. They are copied while it runs and again at registration, so the run is
complete even if the server was down, or the model was restored from DVC's cache.
"""

from __future__ import annotations

import logging
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..storage.files import flatten_mapping
from ..storage.history import read_history

if TYPE_CHECKING:  # MLflow is slow to import, so each function imports it.
    from mlflow.entities import Run

PROVENANCE_FILE = "provenance.json"
TRAINING_KEY_TAG = "training_key"
WEIGHTS_HASH_TAG = "weights_hash"
COPIED_STEP_TAG = "copied_step"
GIT_COMMIT_TAG = "mlflow.source.git.commit"
COPY_INTERVAL_SECONDS = 15
COPY_TIMEOUT_SECONDS = 15

logger = logging.getLogger(__name__)


def activate_experiment(tracking_uri: str, name: str) -> str:
    """Make `name` MLflow's active experiment, creating it if necessary, and return its ID."""
    import mlflow

    mlflow.set_tracking_uri(tracking_uri)
    client = mlflow.MlflowClient()
    existing = client.get_experiment_by_name(name)
    if existing and existing.lifecycle_stage == "deleted":
        # A deleted experiment keeps its name reserved, and only an active one can be renamed.
        client.restore_experiment(existing.experiment_id)
        client.rename_experiment(existing.experiment_id, f"{name} (deleted {existing.experiment_id})")
        client.delete_experiment(existing.experiment_id)
    experiment_id = mlflow.set_experiment(name).experiment_id
    # Without this tag, the UI opens the experiment on its pages for language models.
    client.set_experiment_tag(experiment_id, "mlflow.experimentKind", "custom_model_development")
    return experiment_id


class RunLogger:
    """Writes to the MLflow run of one training, in the experiment named `experiment`.

    `provenance` has the keys of `provenance.json`. Its `key` identifies the run, so a resumed training
    continues it. `weights_hash` distinguishes trainings that have one key and different results.
    """

    def __init__(
        self,
        tracking_uri: str,
        experiment: str,
        provenance: Mapping[str, Any],
        weights_hash: str | None = None,
    ) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.experiment_id = activate_experiment(tracking_uri, experiment)
        self.client = MlflowClient()
        run = self._find_run(provenance["key"], weights_hash) or self._create_run(provenance)
        self.id = run.info.run_id
        self.tags = run.data.tags
        self.metrics = run.data.metrics
        if not run.data.params:
            params = [Param(name, str(value)) for name, value in provenance["settings"].items()]
            self.client.log_batch(self.id, params=params)
        if weights_hash:
            self.client.set_tag(self.id, WEIGHTS_HASH_TAG, weights_hash)

    def _find_run(self, training_key: str, weights_hash: str | None) -> Run | None:
        """Return the run with these weights, or else the one that has no weights yet."""
        runs = self.client.search_runs([self.experiment_id], f"tags.{TRAINING_KEY_TAG} = '{training_key}'")
        runs_by_weights = {run.data.tags.get(WEIGHTS_HASH_TAG): run for run in reversed(runs)}
        return runs_by_weights.get(weights_hash) or runs_by_weights.get(None)

    def _create_run(self, provenance: Mapping[str, Any]) -> Run:
        tags = {
            TRAINING_KEY_TAG: provenance["key"],
            "data_hash": provenance["data_hash"],
            "code_hash": provenance["code_hash"],
        }
        # Stages run in the workspace. MLflow's own lookup finds no commit with Git before 2.42.
        if commit := subprocess.getoutput("git rev-parse --verify HEAD 2>/dev/null"):
            tags[GIT_COMMIT_TAG] = commit
        return self.client.create_run(self.experiment_id, tags=tags, run_name=provenance.get("name"))

    def copy_training(self, directory: Path) -> None:
        """Log the history rows and the sample grids in `directory` that the run does not have yet."""
        copied_step = int(self.tags.get(COPIED_STEP_TAG, 0))
        if rows := [row for row in read_history(directory) if row["step"] > copied_step]:
            self._log_metrics(
                [
                    (f"train/{name}", row[name], int(row["step"]))
                    for row in rows
                    for name in row.keys() - {"step"}
                ]
            )
            self.tags[COPIED_STEP_TAG] = str(rows[-1]["step"])
            self.client.set_tag(self.id, COPIED_STEP_TAG, self.tags[COPIED_STEP_TAG])
        artifacts = self.client.list_artifacts(self.id, "samples")
        copied_names = {Path(artifact.path).name for artifact in artifacts}
        for grid_path in sorted(directory.glob("samples/*.png")):
            if grid_path.name not in copied_names:
                self.client.log_artifact(self.id, str(grid_path), "samples")

    def log_directory(self, directory: Path, artifact_path: str) -> None:
        """Log the files of `directory` under the run's `artifact_path`."""
        # DVC's linked files are read-only. MLflow would keep that mode, and then fail to replace them.
        with tempfile.TemporaryDirectory() as temp_directory:
            copy_directory = Path(temp_directory, artifact_path)
            shutil.copytree(directory, copy_directory, copy_function=shutil.copyfile)
            self.client.log_artifacts(self.id, str(copy_directory), artifact_path)

    def log_results(self, results: Mapping[str, object]) -> None:
        """Log each number in the nested `results` as a metric such as `test/model/age_error`."""
        self._log_metrics(
            [
                (name, value, 0)
                for name, value in flatten_mapping(results, "/").items()
                if isinstance(value, int | float) and self.metrics.get(name) != value
            ]
        )

    def _log_metrics(self, points: list[tuple[str, float, int]]) -> None:
        from mlflow.entities import Metric

        timestamp = int(time.time() * 1000)
        self.client.log_batch(self.id, [Metric(name, value, timestamp, step) for name, value, step in points])


@contextmanager
def stream_to_mlflow(
    tracking_uri: str,
    experiment: str,
    provenance: Mapping[str, Any],
    directory: Path,
    on_start: Callable[[RunLogger], None] | None = None,
) -> Iterator[None]:
    """Copy the training `directory` to its run periodically while the block trains, and set its status.

    `on_start` is called with the run once it exists. The other parameters are those of `RunLogger`.
    """
    stop_event = threading.Event()
    run: RunLogger | None = None

    def update_run(status: str) -> None:
        nonlocal run
        try:
            if run is None:
                run = RunLogger(tracking_uri, experiment, provenance)
                if on_start:
                    on_start(run)
            run.copy_training(directory)
            if status == "RUNNING":
                run.client.update_run(run.id, status)
            else:
                run.client.set_terminated(run.id, status)
        except Exception as error:  # No failure of the server may stop training.
            logger.warning("The MLflow run could not be updated, and will be retried: %.200s", error)

    def update_periodically() -> None:
        update_run("RUNNING")
        while not stop_event.wait(COPY_INTERVAL_SECONDS):
            update_run("RUNNING")

    thread = threading.Thread(target=update_periodically, daemon=True)
    thread.start()
    status = "KILLED"
    try:
        yield
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        stop_event.set()
        thread.join(COPY_TIMEOUT_SECONDS)
        if run and not thread.is_alive():
            update_run(status)


def set_run_tags(tracking_uri: str, run_id: str, tags: Mapping[str, object]) -> None:
    """Set `tags` on the run `run_id`. Unlike parameters, tags can be replaced."""
    from mlflow import MlflowClient
    from mlflow.entities import RunTag

    run_tags = [RunTag(name, str(value)) for name, value in tags.items()]
    MlflowClient(tracking_uri).log_batch(run_id, tags=run_tags)


def mark_training_killed(tracking_uri: str, training_key: str) -> None:
    """Set the status of every running run with `training_key` to KILLED."""
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri)
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    query = f"tags.{TRAINING_KEY_TAG} = '{training_key}' AND attributes.status = 'RUNNING'"
    for run in client.search_runs(experiment_ids, query):
        client.set_terminated(run.info.run_id, "KILLED")
