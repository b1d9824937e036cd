import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faceage.data.bucket import assign_groups, check_age_groups
from faceage.data.crop_dataset import CropDataset, write_crops
from faceage.data.schema import SPLITS, FaceRecord, build_face_table, read_faces, write_faces
from faceage.data.shard.stage import shard_dataset
from faceage.data.split import assign_splits, normalize_person, split_dataset
from faceage.errors import FaceageError
from faceage.imaging.crop_spec import CropSpec, DatasetSpec
from faceage.imaging.head_mask import BACKGROUND_VALUE
from faceage.settings import BucketSettings, SplitSettings
from faceage.training.samplers import EpochShuffler, RandomPairSampler
from tests.helpers import TINY, make_directory


def test_pyarrow_reads_shards_and_splits_are_disjoint_by_person(demo_dataset):
    tables = [pq.read_table(demo_dataset / "acgan" / name).to_pandas() for name in SPLITS]
    people = [set(table["person"]) for table in tables]
    assert [len(split_people) for split_people in people] == [16, 1, 3]
    assert len(set.union(*people)) == 20
    train = tables[0]
    assert train["image"].map(lambda image: image.startswith(b"\xff\xd8")).all()
    assert (train["group"] == np.digitize(train["age_min"], [31, 41, 51])).all() and train[
        "age_min"
    ].min() >= 14


def test_background_is_removed_only_with_child_group(demo_dataset):
    def compute_corner_deviation(model):
        crops = CropDataset(demo_dataset / model / "train")
        return np.abs(
            crops.load_images(range(len(crops)))[:, [0, -1], [0, -1]].astype(int) - BACKGROUND_VALUE
        ).max()

    assert compute_corner_deviation("cyclegan") < 20 < compute_corner_deviation("acgan")


def test_age_range_must_lie_inside_one_group():
    faces = pa.table({"age_min": [13, 14, 30, 25, 31, 48, 60], "age_max": [13, 14, 30, 32, 40, 53, 100]})
    assert assign_groups(faces, BucketSettings().acgan).tolist() == [-1, 0, 0, -1, 1, -1, 3]


def test_empty_group_is_named_in_error(demo_dataset, tmp_path):
    with pytest.raises(FaceageError, match=r"No training faces are aged 100\+"):
        shard_dataset(
            [(14, 30), (100, 120)],
            TINY.heads,
            align_directory=demo_dataset / "align",
            split_directory=demo_dataset / "split",
            output_directory=tmp_path,
        )


@given(st.lists(st.integers(0, 60).map(str), min_size=1), st.integers(0, 5))
def test_splits_keep_people_whole_and_ignore_order(people, seed):
    people += ["a", "b"]
    splits = assign_splits(people, SplitSettings(seed=seed))
    assert set(splits) == set(SPLITS)
    assert len(set(zip(people, splits, strict=True))) == len(set(people))
    assert assign_splits(people[::-1], SplitSettings(seed=seed)) == splits[::-1]


@pytest.mark.parametrize("joined", [True, False])
def test_test_source_alone_tests_its_groups_and_is_excluded_from_train(demo_dataset, tmp_path, joined):
    faces = read_faces(demo_dataset / "clean").to_pandas()
    is_test_source = faces["person"].isin(faces["person"].unique()[:6]) & (faces["age_min"] >= 60)
    faces["source"] = np.where(is_test_source | (not joined), "cacd", "utkface")
    write_faces(tmp_path, pa.Table.from_pandas(faces))
    split_dataset(
        SplitSettings(test_source="cacd"),
        clean_directory=tmp_path,
        output_directory=make_directory(tmp_path / "split"),
    )
    shard_dataset(
        TINY.bucket.cyclegan,
        TINY.heads,
        align_directory=demo_dataset / "align",
        split_directory=tmp_path / "split",
        output_directory=tmp_path,
    )

    train, test = (pq.read_table(tmp_path / name).to_pandas() for name in ("train", "test"))
    assert set(test.loc[test["group"] == 1, "source"]) == {"cacd"} and 0 in set(test["group"])
    assert set(train["person"]).isdisjoint(faces.loc[is_test_source, "person"]) == joined


def test_adding_photos_moves_few_others():
    before, after = (assign_splits(list(map(str, range(count))), SplitSettings()) for count in (2000, 2020))
    assert sum(old != new for old, new in zip(before, after, strict=False)) <= 6


def test_normalize_person_ignores_case_accents_and_punctuation():
    assert normalize_person("Dessinée_O'Drawn") == normalize_person("dessineeODrawn ")


@given(st.lists(st.none() | st.binary(min_size=20, max_size=40).map(lambda data: data * 3000), max_size=30))
def test_random_access_reads_every_image_across_pages(tmp_path_factory, images):
    directory = tmp_path_factory.mktemp("crops")
    table = pa.table({"row": pa.array(range(len(images)), pa.int8()), "image": pa.array(images, pa.binary())})
    write_crops(directory / "0.parquet", table, DatasetSpec(CropSpec(32, 0)))
    crops = CropDataset(directory)
    assert [crops.read_jpeg(row) or None for row in range(len(crops))] == images


def test_newer_shard_format_is_rejected(demo_dataset, tmp_path):
    file = shutil.copy(demo_dataset / "acgan" / "test" / "00000.parquet", tmp_path)
    pq.write_table(pq.read_table(file).replace_schema_metadata({"faceage": json.dumps({"format": 2})}), file)
    with pytest.raises(FaceageError, match="has format 2"):
        CropDataset(tmp_path)


@given(st.integers(1, 40), st.integers(1, 9))
def test_epoch_shuffler_visits_every_row_once_per_epoch(rows, batch):
    indices = np.concatenate(
        [EpochShuffler(np.arange(rows), 0).get_batch(step, batch) for step in range(2 * rows // batch + 1)]
    )
    assert sorted(indices[:rows]) == sorted(indices[rows : 2 * rows]) == list(range(rows))


def test_pair_sampler_is_deterministic_and_sharded_by_rank(demo_dataset, monkeypatch):
    crops = CropDataset(demo_dataset / "acgan" / "train")
    pairs = RandomPairSampler(crops, range(4), 8, seed=0)
    batches = [pairs(step) for step in range(40)]
    transitions = {
        transition
        for _, source, _, target in batches
        for transition in zip(source.tolist(), target.tolist(), strict=True)
    }
    assert transitions == {(source, target) for source in range(4) for target in range(4) if source != target}

    monkeypatch.setattr("faceage.runtime.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("faceage.runtime.distributed.get_rank", lambda: 1)
    second_half = RandomPairSampler(crops, range(4), 8, seed=0)(17)
    assert all(part.equal(whole[4:]) for part, whole in zip(second_half, batches[17], strict=True))


def test_age_groups_are_checked_against_ingested_ranges(tmp_path, capsys):
    ranges = [(20, 29), (30, 39), (40, 49), (50, 120)]
    write_faces(tmp_path, build_face_table([FaceRecord("a.jpg", "table", *ages) for ages in ranges]))
    with pytest.raises(
        FaceageError, match=r"31-40 or 41-50 or 51\+ of bucket.acgan.*20-29, 30-39, 40-49, 50\+"
    ):
        check_age_groups(tmp_path, "acgan", BucketSettings().acgan)
    check_age_groups(tmp_path, "acgan", ranges)
    assert not capsys.readouterr().err
    check_age_groups(tmp_path, "acgan", [(20, 35), (50, 120)])
    assert "1 photos of table are not used, because their ages (30-39)" in capsys.readouterr().err


def test_shards_store_dataset_name_and_terms(demo_dataset):
    crops = CropDataset(demo_dataset / "acgan" / "train")
    assert crops.describe_sources() == {"cacd": {"name": "CACD", "terms": "Academic research only"}}
    crops.labels = crops.labels.drop_columns(["dataset_name", "terms"])
    assert crops.describe_sources() == {}
