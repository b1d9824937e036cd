import mlflow
import pandas as pd
import pytest

from faceage.flows.sweep_grid import list_grid_trials
from faceage.tracking.sweep_table import TrialResult, build_sweep_table, log_sweep

GRID = ["acgan.learning_rate=1e-3,5e-4", "acgan.seed=0,1,2", "bucket.acgan=[[14,30],[51,120]]"]


def build_results(age_errors, baseline_errors=(20,) * 6):
    results = []
    for index, trial in enumerate(list_grid_trials(GRID)):
        metrics = {
            "model": {"age_error": age_errors[index], "kid": None},
            "input": {"age_error": baseline_errors[index]},
            "moves": {"14-30 to 51-up": {"gap": -1.0}},
        }
        results.append(TrialResult(trial, f"models:/m/{index}", "run", metrics))
    return results


def test_grid_splits_only_on_top_level_commas():
    trials = list_grid_trials(GRID)
    assert len(trials) == 6
    assert trials[4].name == "acgan.learning_rate=0.0005 acgan.seed=1"
    expected = {"acgan.learning_rate": 5e-4, "acgan.seed": 1, "bucket.acgan": [[14, 30], [51, 120]]}
    assert trials[4].overrides == expected


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["acgan.seed"], "takes KEY=VALUE,VALUE"),
        (["acgan.seed=1,1"], "repeats a value"),
        (["acgan.seed=1,-1"], "acgan.seed"),
        (["acgan.seed=[1"], "not valid YAML"),
        ([f"{name}.seed=0,1,2,3,4,5,6,7,8,9,10" for name in ("acgan", "judge", "split")], "1,331 trials"),
    ],
)
def test_invalid_grid_fails_before_any_trial(workspace, run_cli, assignments, expected):
    assert expected in run_cli("sweep", "demo", *(f"--set={assignment}" for assignment in assignments))


def test_table_has_the_mean_and_standard_deviation_over_seeds():
    table = build_sweep_table(build_results([1, 2, 3, 4, 6, 8])).set_index("row")
    assert list(table.index) == [
        "acgan.learning_rate=0.001",
        "acgan.learning_rate=0.0005",
        "return the input",
    ]
    assert list(table["age_error"]) == [2, 6, 20]
    assert list(table["age_error_std"][:2]) == [1, 2]


def test_table_has_no_baseline_if_the_trials_have_different_ones():
    assert len(build_sweep_table(build_results(range(6), baseline_errors=range(6)))) == 2


def test_each_trial_is_a_nested_run_of_the_run_with_the_table(workspace, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", workspace.tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # Activating an experiment sets both variables.
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    request.addfinalizer(lambda: mlflow.set_tracking_uri(None))
    results = build_results([1, 2, 3, 4, 6, 8])
    table = build_sweep_table(results)
    directory = log_sweep(
        workspace.tracking_uri, "sweeps", "d", results, table, output_directory=workspace.root
    )

    assert list(pd.read_csv(directory / "sweeps.csv")["age_error"]) == [2, 6, 20]
    runs = mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{directory.name}'")
    assert sorted(runs["metrics.age_error"]) == [1, 2, 3, 4, 6, 8]
    artifacts = mlflow.MlflowClient().list_artifacts(directory.name)
    assert {artifact.path for artifact in artifacts} == {"sweeps.csv", "sweeps.json", "sweeps.tex"}
