from dataclasses import replace

import pandas as pd
import pytest

from faceage.data.crop_dataset import CropDataset
from faceage.evaluation.champion_comparison import (
    IncomparableError,
    StoredChampion,
    compare_estimators,
    compare_generators,
)
from faceage.evaluation.comparison import ComparedModel, write_comparison
from faceage.evaluation.evaluators import Evaluators
from faceage.imaging.crop_spec import CropSpec, DatasetSpec
from tests.helpers import TINY, build_identity_generator, build_untrained_generator, is_synthetic

SETTINGS = replace(TINY, evaluate=replace(TINY.evaluate, faces_per_group=6, curve_faces_per_group=3))


@pytest.fixture
def compare_with_champion(demo_dataset, estimator_directory, tmp_path):
    """Compares a `fast` generator with a champion, on the training faces, which are more numerous."""
    build_untrained_generator(demo_dataset, "acgan", "fast").save(tmp_path / "challenger")
    (tmp_path / "validation").symlink_to(demo_dataset / "acgan" / "train")

    def compare(champion, training_digests=()):
        champion.save(tmp_path / "champion")
        return compare_generators(
            SETTINGS,
            StoredChampion(tmp_path / "champion", frozenset(training_digests)),
            generator_directory=tmp_path / "challenger",
            shard_directory=tmp_path,
            estimator_directory=estimator_directory,
            api_cache_directory=tmp_path,
        )

    return compare


def read_digests(directory):
    return CropDataset(directory).labels["digest"].to_pylist()


def test_generators_that_take_years_are_ranked_by_curve_error(compare_with_champion, demo_dataset):
    difference = compare_with_champion(build_untrained_generator(demo_dataset, "acgan", "fast"))
    assert (difference.metric, difference.faces) == ("curve_error", 12)
    assert difference.difference_low == difference.difference_high == 0 < difference.value


def test_champion_is_not_scored_on_its_training_photos(compare_with_champion, demo_dataset):
    digests = read_digests(demo_dataset / "acgan" / "train")
    with pytest.raises(IncomparableError, match="outside its training set"):
        compare_with_champion(build_identity_generator(demo_dataset), digests[5:])


def test_champion_estimator_is_not_scored_on_its_training_photos(demo_dataset, estimator_directory):
    champion = StoredChampion(estimator_directory, frozenset(read_digests(demo_dataset / "align")))
    with pytest.raises(IncomparableError, match="outside its training set"):
        compare_estimators(
            SETTINGS,
            champion,
            estimator_directory=estimator_directory,
            align_directory=demo_dataset / "align",
            split_directory=demo_dataset / "split",
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crop": CropSpec(48, 0.1)}, "align.margin is 0.1"),
        ({"groups": ((20, 30), (31, 40), (41, 50), (51, 120))}, "cover other ages"),
    ],
)
def test_champion_of_another_task_is_incomparable(compare_with_champion, demo_dataset, changes, message):
    champion = build_identity_generator(demo_dataset)
    with pytest.raises(IncomparableError, match=message):
        compare_with_champion(replace(champion, spec=replace(champion.spec, **changes)))


def test_models_of_other_sizes_and_groups_share_faces_and_grid(demo_dataset, estimator_directory, tmp_path):
    faces = CropDataset(demo_dataset / "acgan" / "test")
    fast = build_untrained_generator(demo_dataset, "acgan", "fast")
    larger_spec = DatasetSpec(CropSpec(64, 0.1), ((14, 40), (41, 45), (46, 50), (51, 120)))
    trained_digest = faces.labels.to_pandas().query("group in (0, 3)")["digest"].iloc[0]
    models = {
        "identity": ComparedModel(build_identity_generator(demo_dataset), frozenset([trained_digest])),
        "<b>larger": ComparedModel(replace(fast, spec=larger_spec), frozenset()),
    }
    evaluators = Evaluators.load(SETTINGS, estimator_directory, tmp_path)
    write_comparison(SETTINGS.evaluate, "title", evaluators, faces, models, tmp_path)

    differences = pd.read_csv(tmp_path / "tables" / "differences.csv").set_index(["system", "metric"])
    overall = pd.read_csv(tmp_path / "tables" / "overall.csv").set_index("system")["age_error"]
    age_error = differences.loc["<b>larger", "age_error"]
    assert age_error["difference"] == pytest.approx(overall["<b>larger"] - overall["identity"])
    assert (
        age_error["faces"]
        == faces.labels.to_pandas()
        .query("group in (0, 3)")
        .iloc[1:]
        .groupby("group")
        .size()
        .clip(upper=6)
        .sum()
    )
    page = (tmp_path / "report.html").read_text()
    assert "<b>larger" not in page and "its align.margin is 0.1" in page
    assert is_synthetic((tmp_path / "grid.png").read_bytes())
