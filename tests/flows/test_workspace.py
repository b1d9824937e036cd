import shutil

import pytest

from faceage.flows.workspace import Workspace
from faceage.flows.workspace_setup import TEMPLATE_DIRECTORY, upgrade_workspace
from tests.helpers import write_files


def test_upgrade_replaces_the_graph_unless_it_was_edited(workspace, run_cli, tmp_path, monkeypatch):
    template_directory = shutil.copytree(TEMPLATE_DIRECTORY, tmp_path / "templates")
    monkeypatch.setattr("faceage.flows.workspace_setup.TEMPLATE_DIRECTORY", template_directory)

    def append_line(path, line):
        path.write_text(f"{path.read_text()}{line}\n")

    append_line(template_directory / "graph.yaml", "# Second release")
    assert "Second release" not in Workspace.find().graph_path.read_text()
    assert "Run again" in run_cli("stage", "settings", "mine")
    assert workspace.graph_path.read_text().endswith("# Second release\n")
    append_line(workspace.graph_path, "# Edited")
    append_line(template_directory / "graph.yaml", "# Third release")
    assert not upgrade_workspace(workspace)
    assert workspace.graph_path.read_text().endswith("# Edited\n")


def test_init_overwrites_nothing(workspace, run_cli, tmp_path):
    workspace.params_path.write_text("align: {size: 64}")
    assert "is a workspace" in run_cli("init", workspace.root)
    assert workspace.params_path.read_text() == "align: {size: 64}"
    other_project = write_files(tmp_path / "other", {"dvc.yaml": "x"})
    assert "already has its own dvc.yaml" in run_cli("init", other_project)


@pytest.mark.parametrize("name", ["why?", "my%20work"])
def test_init_rejects_a_path_that_mlflow_would_misread(run_cli, tmp_path, name):
    assert "MLflow would misread" in run_cli("init", tmp_path / name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "Added"),
        ("added:\npipelines:", "Added"),
        ("added: demo", "should be a list"),
        ("pipelines: {x: {dataset: demo, model: [acgan]}}", "needs a dataset and a known model"),
        ("- x", "pipelines.yaml"),
    ],
)
def test_edited_pipeline_list_is_read_or_its_error_is_named(workspace, run_cli, tmp_path, content, expected):
    workspace.pipelines_path.write_text(content)
    assert expected in run_cli("add", "mine", write_files(tmp_path / "photos", ["30_P_0001.jpg"]))


def test_corrupt_mlflow_database_is_named(workspace, run_cli):
    (workspace.root / "mlflow.db").write_text("not a database " * 9)
    assert "mlflow.db cannot be used" in run_cli("init", workspace.root)


@pytest.mark.parametrize("name", ["../x", "a b", "a;ls", "raw", "2020", "x" * 65])
def test_unsafe_dataset_name_is_rejected(workspace, run_cli, name):
    assert "cannot name a dataset" in run_cli("add", name, workspace.root)
