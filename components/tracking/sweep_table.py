"""The table that compares the trials of a sweep, and its MLflow runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from ..evaluation.tables import write_table
from ..settings.ablations import Trial
from .run_logger import activate_experiment

BASELINE_ROW = "return the input"
GAP_PREFIX = "gap "


@dataclass(frozen=True)
class TrialResult:
    """What `trial` registered, and the `test` section of its evaluation's `metrics.json`."""

    trial: Trial
    model_uri: str
    training_run_id: str
    test_metrics: Mapping[str, Any]

    def get_scalar_metrics(self) -> dict[str, float]:
        """Return the model's overall metrics, and the age gap of each transition."""
        gaps = {GAP_PREFIX + name: values.get("gap") for name, values in self.test_metrics["moves"].items()}
        return _select_numbers(self.test_metrics["model"] | gaps)


def build_sweep_table(results: Sequence[TrialResult]) -> pd.DataFrame:
    """Return one row for each `row_name`, with each metric's mean and, over several seeds, its `_std`."""
    row_names = [result.trial.row_name for result in results]
    metrics = pd.DataFrame([result.get_scalar_metrics() for result in results]).groupby(row_names, sort=False)
    uris = pd.Series([result.model_uri for result in results]).groupby(row_names, sort=False)
    columns = {"model": uris.agg(" ".join)}
    has_repeats = len(set(row_names)) < len(row_names)
    for name, means in metrics.mean().items():
        columns[name] = means
        if has_repeats:
            columns[f"{name}_std"] = metrics[name].std()
    table = pd.DataFrame(columns).rename_axis("row").reset_index()
    # Trials with different data or evaluation settings have no common baseline.
    baselines = [_select_numbers(result.test_metrics["input"]) for result in results]
    if all(baseline == baselines[0] for baseline in baselines):
        baseline_row = pd.DataFrame([{"row": BASELINE_ROW, "model": ""} | baselines[0]])
        table = pd.concat([table, baseline_row], ignore_index=True)
    return table


def format_sweep_table(table: pd.DataFrame) -> str:
    """Return `table` as text for a terminal, without the transitions' gaps and the intervals."""
    is_detail = table.columns.str.startswith(GAP_PREFIX) | table.columns.str.contains("_low|_high")
    return table.loc[:, ~is_detail].to_string(index=False, na_rep="", float_format="{:.3g}".format)


def log_sweep(
    tracking_uri: str,
    sweep_name: str,
    dataset: str,
    results: Sequence[TrialResult],
    table: pd.DataFrame,
    *,
    output_directory: Path,
) -> Path:
    """Log `table` in the experiment `<sweep_name>-<dataset>`, with a nested run for each of `results`.

    Return the new directory in `output_directory` that has the table as `.csv` and `.tex`.
    """
    experiment_id = activate_experiment(tracking_uri, f"{sweep_name}-{dataset}")
    client = MlflowClient()
    parent_id = client.create_run(experiment_id, run_name=sweep_name).info.run_id
    timestamp = int(time.time() * 1000)
    for result in results:
        tags = {
            "mlflow.parentRunId": parent_id,
            "model_uri": result.model_uri,
            "training_run_id": result.training_run_id,
        }
        run_id = client.create_run(experiment_id, tags=tags, run_name=result.trial.name).info.run_id
        metrics = [Metric(name, value, timestamp, 0) for name, value in result.get_scalar_metrics().items()]
        params = [Param(name, str(value)) for name, value in result.trial.overrides.items()]
        client.log_batch(run_id, metrics, params)
        client.set_terminated(run_id)
    table_directory = output_directory / parent_id
    table_directory.mkdir(parents=True)
    write_table(table, table_directory / sweep_name)
    client.log_artifacts(parent_id, str(table_directory))
    # MLflow triggers a pandas warning on columns of the str dtype.
    client.log_table(parent_id, table.astype({"row": object, "model": object}), f"{sweep_name}.json")
    client.set_terminated(parent_id)
    return table_directory


def _select_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
