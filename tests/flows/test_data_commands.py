"""`faceage add` and `faceage inspect`."""

import os

import pytest
from typer.testing import CliRunner

from faceage.data.ingest.stage import scan_dataset
from faceage.errors import FaceageError
from faceage.flows import datasets
from faceage.flows.cli.data import commands
from faceage.flows.params import resolve_settings
from tests.helpers import write_files


def run_command(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_ages(workspace, dataset):
    datasets.require_dataset(workspace, dataset)
    settings = resolve_settings(workspace.params_path, dataset).ingest
    faces = scan_dataset(workspace.get_raw_directory(dataset), settings).faces
    return sorted(face.age_min for face in faces if not face.rejected)


def test_inspect_names_used_and_ignored_columns(tmp_path):
    files = {"t.csv": "File,age,Subject No,camera\na.jpg,3,1,x", "other.csv": "x,y\n1,2", "a.jpg": None}
    output = run_command("inspect", write_files(tmp_path, files))
    assert "t.csv: used File as path, age, Subject No as person; ignored camera" in output
    assert "other.csv: skipped" in output


def test_add_rejects_unknown_headings_and_stores_column_options(workspace, tmp_path):
    table = write_files(tmp_path / "photos", {"t.csv": "bild,alter\na.jpg,3", "a.jpg": None}) / "t.csv"
    with pytest.raises(FaceageError, match="its columns are bild, alter"):
        run_command("add", "mine", table)
    with pytest.raises(FaceageError, match=r"(?s)columns.path is 'foto'.*bild, alter"):
        run_command("add", "mine", table, "--column", "path=foto")
    assert not workspace.get_raw_directory("mine").exists()
    assert workspace.read_pipelines().added == set()

    original_text = workspace.params_path.read_text()
    other_settings = resolve_settings(workspace.params_path, "demo")
    run_command("add", "mine", table, "--column", "path=bild", "--column", "age=alter")
    assert read_ages(workspace, "mine") == [3]
    assert resolve_settings(workspace.params_path, "demo") == other_settings
    assert workspace.params_path.read_text().count("#") == original_text.count("#")


def test_joined_dataset_follows_added_and_deleted_photos(workspace, tmp_path):
    write_files(tmp_path, dict.fromkeys(["a/20_A_0001.jpg", "b/x.jpg"]) | {"b/t.csv": "path,age\nx.jpg,30"})
    run_command("add", "mine", tmp_path / "a", tmp_path / "b" / "t.csv")
    write_files(
        tmp_path, dict.fromkeys(["a/21_A_0002.jpg", "b/y.jpg"]) | {"b/t.csv": "path,age\nx.jpg,30\ny.jpg,31"}
    )
    (tmp_path / "a" / "20_A_0001.jpg").unlink()
    assert read_ages(workspace, "mine") == [21, 30, 31]
    assert not os.path.lexists(workspace.get_raw_directory("mine") / "a" / "20_A_0001.jpg")


def test_tables_in_different_directories_keep_their_own_photos(tmp_path):
    files = {"a/train.csv": "path,age\n1.jpg,5", "b/test.csv": "path,age\n1.jpg,6"}
    write_files(tmp_path, files | dict.fromkeys(["a/1.jpg", "b/1.jpg"]))
    output = run_command("inspect", "--csv", tmp_path / "a/train.csv", tmp_path / "b/test.csv")
    assert "1/a/1.jpg,5,5,,,\n2/b/1.jpg,6,6,,,\n" in output


def test_table_over_size_limit_is_rejected_without_reading_it(tmp_path):
    table = write_files(tmp_path, {"t.csv": "path,age\na.jpg,3\n"}) / "t.csv"
    os.truncate(table, 2**30)
    for path in (table, tmp_path):
        with pytest.raises(FaceageError, match=r"t\.csv is over the limit of 100 MB"):
            run_command("inspect", path)
