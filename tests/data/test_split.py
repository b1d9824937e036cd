import csv

import pyarrow as pa
import pytest

from faceage.data.clean import probes, rules
from faceage.data.clean.stage import CLEAN_SCHEMA
from faceage.data.schema import read_faces, write_faces
from faceage.data.split import split_dataset
from faceage.settings import SplitSettings
from tests.helpers import draw_jpeg, make_directory, run_data_stages, write_files


def build_rows(prefix, count, **labels):
    return [{"path": f"{prefix}{index}", "digest": f"{prefix}{index}", **labels} for index in range(count)]


def read_dropped_rows(directory):
    return list(csv.reader((directory / "dropped.csv").read_text().splitlines()))[1:]


@pytest.fixture
def split_rows(tmp_path):
    """A function that runs the stage on rows of the clean stage's table, and returns the split by path."""

    def run(rows, **settings):
        write_faces(tmp_path, pa.Table.from_pylist(rows, CLEAN_SCHEMA))
        output_directory = make_directory(tmp_path / "split")
        split_dataset(SplitSettings(**settings), clean_directory=tmp_path, output_directory=output_directory)
        return read_faces(output_directory).to_pandas().set_index("path")["split"]

    return run


@pytest.mark.parametrize(
    ("published", "expected_counts"),
    [
        ("test", {"train": 95, "validation": 5, "test": 40}),
        ("validation", {"train": 85, "validation": 40, "test": 15}),
    ],
)
def test_published_split_is_kept_and_missing_part_is_cut_from_train(split_rows, published, expected_counts):
    rows = build_rows("a", 100, published_split="train") + build_rows("b", 40, published_split=published)
    splits = split_rows(rows)
    assert splits.value_counts().to_dict() == expected_counts
    assert set(splits.filter(like="b")) == {published}
    assert split_rows(rows, keep_published=False).value_counts()["train"] == 112


def test_published_split_without_train_is_not_used(split_rows, capsys):
    assert split_rows(build_rows("a", 100, published_split="validation")).value_counts()["train"] == 80
    assert "assign no photo to train" in capsys.readouterr().err


def test_person_in_published_test_is_dropped_from_train(split_rows, tmp_path):
    rows = build_rows("a", 20, published_split="train") + build_rows(
        "b", 2, published_split="test", person="P"
    )
    splits = split_rows(rows + build_rows("c", 1, published_split="train", person="P"))
    assert "c0" not in splits
    assert read_dropped_rows(tmp_path / "split") == [
        ["c0", "person also in validation or test", "P is in test"]
    ]


def test_test_source_people_are_matched_by_name(split_rows):
    rows = [{"path": f"{index}", "digest": f"{index}", "person": f"nm{index}"} for index in range(50)]
    rows += build_rows("imdb", 2, source="imdb-wiki", person="nm245", person_name="Dessinée O'Drawn")
    rows += build_rows("wiki", 2, source="imdb-wiki", person="17", person_name="Dessinee O'Drawn")
    rows += build_rows("cacd", 2, source="cacd", person="Dessinée_O'Drawn")
    for seed in range(3):
        assert set(split_rows(rows, test_source="cacd", seed=seed)[50:]) == {"test"}


def test_imdb_wiki_without_names_warns_of_test_source_leak(split_rows, capsys):
    split_rows(build_rows("a", 9, source="imdb-wiki") + build_rows("b", 1, source="cacd"), test_source="cacd")
    assert "people of cacd may be trained on" in capsys.readouterr().err


def test_duplicates_and_age_outliers_leave_only_train(tmp_path, monkeypatch):
    splits = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    table = "path,age,split\n" + "".join(f"{index}.jpg,30,{split}\n" for index, split in enumerate(splits))
    files = {f"{index}.jpg": draw_jpeg(index) for index in range(8)} | {"0.jpg": draw_jpeg(7), "t.csv": table}
    monkeypatch.setattr(
        rules, "_read_backbone_features", lambda faces, _, name: faces if name == "age" else None
    )
    monkeypatch.setattr(
        probes,
        "compute_age_surprise",
        lambda faces, _: (faces["age"] + 40, 9 * faces["path"].isin(["1.jpg", "4.jpg", "6.jpg"]).to_numpy()),
    )
    run_data_stages(write_files(tmp_path / "raw", files), tmp_path)
    assert read_dropped_rows(tmp_path / "clean") == [
        ["0.jpg", "exact duplicate", "same as 7.jpg, which is in test"]
    ]
    assert read_dropped_rows(tmp_path / "split") == [["1.jpg", "age far from estimate", "estimated at 70"]]
    assert read_faces(tmp_path / "split")["path"].to_pylist() == [f"{index}.jpg" for index in range(2, 8)]
