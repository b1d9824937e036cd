import csv

import pytest

from faceage.data.ingest.stage import read_dataset
from faceage.errors import FaceageError
from faceage.flows import datasets, stages
from tests.helpers import TINY, draw_jpeg, write_files


def read_ages(workspace, dataset):
    faces = read_dataset(workspace.get_raw_directory(dataset))
    return sorted(face.age_min for face in faces if face.rejected is None)


def test_adult2child_is_joined_from_the_sources_in_the_workspace(workspace):
    write_files(workspace.get_raw_directory("cacd"), ["61_Drawn_Person_0001.jpg"])
    with pytest.raises(FaceageError, match="any of UTKFace"):
        datasets.require_dataset(workspace, "adult2child")
    write_files(workspace.get_raw_directory("utkface"), {"5_0_0_20170101000000000.jpg": draw_jpeg()})
    datasets.require_dataset(workspace, "adult2child")
    assert read_ages(workspace, "adult2child") == [5, 61]


def test_missing_dataset_error_names_its_source_and_directory(workspace, run_cli):
    message = run_cli("run", "cacd")
    assert "bcsiriuschen.github.io/CARC" in message
    assert str(workspace.get_raw_directory("cacd")) in message
    assert workspace.read_pipelines().added == set()


def test_add_links_a_directory_and_joins_several(workspace, run_cli, tmp_path):
    first_directory = write_files(tmp_path / "a" / "photos", ["30_P_0001.jpg"])
    second_directory = write_files(tmp_path / "b" / "photos", ["40_P_0001.jpg"])
    run_cli("add", "mine", first_directory)
    write_files(first_directory, ["31_P_0001.jpg"])
    assert read_ages(workspace, "mine") == [30, 31]
    run_cli("add", "mine", first_directory, second_directory)
    assert read_ages(workspace, "mine") == [30, 31, 40]
    run_cli("add", "mine", second_directory)
    assert read_ages(workspace, "mine") == [40]
    assert len(list(first_directory.iterdir())) == 2


def test_add_never_replaces_regular_files(workspace, run_cli, tmp_path):
    write_files(workspace.get_raw_directory("mine"), ["30_P_0001.jpg"])
    new_directory = write_files(tmp_path / "new", ["40_P_0001.jpg"])
    assert "choose another name" in run_cli("add", "mine", new_directory)
    assert "Added mine" in run_cli("add", "mine", workspace.get_raw_directory("mine"))
    assert read_ages(workspace, "mine") == [30]


def test_add_links_the_photos_that_a_label_table_references(workspace, run_cli, tmp_path):
    table = f"path;age\n../up.jpg;1\n{tmp_path}/far/a.jpg;2\nDEEP.JPG;3\ngone.jpg;4"
    tables = {"t/labels.csv": table, "t/old.csv": "path,age\ndeep.jpg,99"}
    write_files(tmp_path, tables | dict.fromkeys(["up.jpg", "far/a.jpg", "t/in/deep.jpg", "t/unlisted.jpg"]))
    table_path = tmp_path / "t" / "labels.csv"
    assert "Added mine" in run_cli("add", "mine", table_path)
    assert read_ages(workspace, "mine") == [1, 2, 3]

    rows = list(csv.reader(run_cli("inspect", table_path, "--csv").splitlines()))
    assert rows[0] == ["path", "age_min", "age_max", "person", "sex", "rejected"]
    expected = [("1", ""), ("2", ""), ("3", ""), ("4", "photo missing")]
    assert sorted((row[1], row[5]) for row in rows[1:]) == expected
    assert "3 of 4 photos would be read" in run_cli("inspect", table_path)


def test_ingest_rejects_a_nested_directory_symlink(workspace, tmp_path):
    photo_directory = write_files(tmp_path / "photos", ["30_P_0001.jpg"])
    workspace.get_raw_directory("mine").mkdir()
    (workspace.get_raw_directory("mine") / "photos").symlink_to(photo_directory)
    workspace.write_settings("mine", TINY)
    with pytest.raises(FaceageError, match="faceage add mine"):
        stages.run_stage(workspace, "ingest", "mine", "")
