"""Registration, `faceage compare` and `faceage promote`, with real models in a real registry."""

import pickle
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import mlflow
import pytest
import torch
from typer.testing import CliRunner

from faceage.data.crop_dataset import CropDataset
from faceage.evaluation import champion_comparison
from faceage.evaluation.comparison import load_compared_model
from faceage.evaluation.training_faces import TRAINING_FACES_FILE
from faceage.flows.cli import app
from faceage.flows.params import dump_yaml
from faceage.flows.workspace_setup import create_workspace
from faceage.storage.files import write_json
from faceage.tracking.champion import FAILED_CHECKS_TAG, get_champion
from faceage.tracking.registry import REPORT_PLACEHOLDER, ComparisonInputs, register_models
from faceage.vision.age_estimator import AgeEstimator
from tests.helpers import TINY, build_identity_generator, write_files

pytestmark = pytest.mark.xdist_group("registry")
SETTINGS = replace(TINY, evaluate=replace(TINY.evaluate, faces_per_group=2, curve_faces_per_group=1))


def write_training_outputs(directory, model, metrics):
    model.save(directory / "model")
    write_json(directory / "metrics.json", metrics)
    provenance = {"key": str(directory), "data_hash": str(directory), "code_hash": "code", "settings": {}}
    write_json(directory / "provenance.json", provenance | {"name": "<trial>"})
    return directory


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, demo_dataset, estimator_directory):
    workspace = create_workspace(tmp_path_factory.mktemp("workspace"))
    workspace.params_path.write_text(dump_yaml(asdict(SETTINGS)))
    workspace.add_pipeline("cacd", "acgan")
    shutil.copytree(estimator_directory, workspace.get_dataset_directory("cacd") / "judge")
    shutil.copytree(demo_dataset / "acgan", workspace.get_dataset_directory("cacd") / "acgan" / "shard")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(workspace.root)
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
        monkeypatch.setattr(champion_comparison, "MIN_FACES", 2)  # The validation split has one person.
        yield workspace
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def register_trial(workspace, demo_dataset, estimator_directory):
    """Registers sound models, and then a trial that claims lower errors. Returns the trial's call."""
    estimator = AgeEstimator.load(estimator_directory / "model")
    generator = build_identity_generator(demo_dataset)
    inputs = ComparisonInputs(
        SETTINGS,
        demo_dataset / "align",
        demo_dataset / "split",
        demo_dataset / "acgan",
        workspace.api_cache_directory,
    )
    for name, error in (("first", 9.0), ("trial", 1.0)):
        root = write_files(
            workspace.root / name, {"evaluate/report.html": REPORT_PLACEHOLDER, "report/report.html": ""}
        )
        write_json(root / "evaluate" / "metrics.json", {})
        write_json(
            root / "evaluate" / "verdict.json", {"contest": name, "age_error": error, "objections": []}
        )
        register = partial(
            register_models,
            workspace.tracking_uri,
            "cacd",
            "acgan",
            report_directory=root / "report",
            estimator_directory=write_training_outputs(
                root / "judge", estimator, {"validation": {"mean_absolute_error": error}}
            ),
            generator_directory=write_training_outputs(root / "train", generator, {"kept_step": 20}),
            evaluation_directory=root / "evaluate",
            comparison_inputs=inputs,
        )
        assert register().is_champion == (name == "first")
        # The trial's estimator is constant, and its generator has other weights but the same outputs.
        torch.nn.init.zeros_(estimator.backbone.network.get_classifier().weight)
        torch.nn.init.constant_(generator.network.output.bias, 2e4)
    return register


def test_trial_with_its_own_estimator_and_data_does_not_displace_champions(register_trial, workspace):
    client = mlflow.MlflowClient(workspace.tracking_uri)
    for name, metric in (("acgan-cacd", "age_error"), ("age-judge-cacd", "mean_absolute_error")):
        assert get_champion(client, name) == "1"
        assert f"does not beat version 1: {metric} is " in client.get_model_version(name, "2").description


def test_logged_report_names_run_and_version(register_trial):
    page = mlflow.artifacts.load_text(f"runs:/{register_trial().run_id}/evaluation/report.html")
    assert page == "Version 2 of acgan-cacd, from the run &quot;&lt;trial&gt;&quot;."


def test_registered_model_records_its_training_photos(register_trial, demo_dataset):
    digests = load_compared_model("models:/acgan-cacd/1", TINY.compute).training_digests
    assert digests >= set(CropDataset(demo_dataset / "acgan" / "train").labels["digest"].to_pylist())
    assert digests.isdisjoint(CropDataset(demo_dataset / "acgan" / "validation").labels["digest"].to_pylist())


def test_compare_command_scores_uri_and_directory(register_trial, workspace):
    result = CliRunner().invoke(app, ["compare", "models:/acgan-cacd/1", "trial/train", "--out", "compared"])
    assert "trial/train does not differ measurably from models:/acgan-cacd/1" in result.stdout
    assert (workspace.root / "compared" / "report.html").read_text().count("no record of its training") == 1


def test_better_estimator_wins_alias(register_trial, workspace):
    client = mlflow.MlflowClient(workspace.tracking_uri)
    client.set_registered_model_alias("age-judge-cacd", "champion", "2")
    client.delete_model_version_tag("age-judge-cacd", "1", FAILED_CHECKS_TAG)  # It is now a new version.
    register_trial(estimator_directory=workspace.root / "first" / "judge")
    assert get_champion(client, "age-judge-cacd") == "1"
    assert "because it beats version 2" in client.get_model_version("age-judge-cacd", "1").description


def test_champion_with_unknown_training_photos_stays(register_trial, workspace):
    client = mlflow.MlflowClient(workspace.tracking_uri)
    Path(client.get_model_version_download_uri("acgan-cacd", "1"), TRAINING_FACES_FILE).unlink()
    client.delete_model_version_tag("acgan-cacd", "2", FAILED_CHECKS_TAG)
    assert not register_trial().is_champion
    assert "no record of its training photos" in client.get_model_version("acgan-cacd", "2").description


def test_promoted_version_stays_and_repeated_registration_imports_no_torch(register_trial, workspace):
    assert CliRunner().invoke(app, ["promote", "models:/acgan-cacd/2"]).exit_code == 0
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)().is_champion, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(register_trial))
    assert output == b"True False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["promote", "acgan-cacd"], "takes a version such as"),
        (["promote", "models:/acgan-cacd/9"], "cannot promote"),
        (["compare", "a", "a", "--out", "new"], "two or more different models"),
        (
            ["compare", "models:/acgan-cacd/1", "models:/age-judge-cacd/1", "--out", "new"],
            "models:/age-judge-cacd/1 holds",
        ),
    ],
)
def test_invalid_command_arguments_are_explained(register_trial, arguments, message):
    assert message in str(CliRunner().invoke(app, arguments).exception)
