from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faceage.data.crop_dataset import CropDataset
from faceage.generation.head_generator import shrink_age_gaps
from faceage.generation.trained_generator import TrainedGenerator
from faceage.imaging.crop_spec import FACE_MARGIN, CropSpec, DatasetSpec
from faceage.settings import BucketSettings, FastGanSettings, PaperAcganSettings
from faceage.training.face_dataset import FaceDataset, select_face_crop
from tests.helpers import build_untrained_generator, compute_mean_difference

ADULTS, CHILDREN = BucketSettings().acgan, BucketSettings().cyclegan


@pytest.mark.parametrize(
    ("settings", "crop", "groups", "expected"),
    [
        (FastGanSettings(), CropSpec(256, 0.3), ADULTS, CropSpec(128, FACE_MARGIN)),
        (FastGanSettings(), CropSpec(96, 0), ADULTS, CropSpec(96, 0)),
        (FastGanSettings(), CropSpec(256, 0.3), CHILDREN, None),
        (PaperAcganSettings(), CropSpec(256, 0.3), ADULTS, None),
    ],
)
def test_only_fast_adult_models_get_a_face_crop(settings, crop, groups, expected):
    assert select_face_crop(settings, DatasetSpec(crop, groups)) == expected


@given(st.integers(32, 1024), st.floats(0, 1), st.floats(0, 1))
def test_window_lies_inside_the_crop_and_has_its_landmarks(size, first_margin, second_margin):
    inner_margin, margin = sorted([first_margin, second_margin])
    crop = CropSpec(size, margin)
    rows, columns = crop.locate_window(inner_margin)
    assert min(rows.start, columns.start) >= 0 and max(rows.stop, columns.stop) <= size
    landmarks = CropSpec(rows.stop - rows.start, inner_margin).landmarks + np.array(
        [columns.start, rows.start]
    )
    np.testing.assert_allclose(landmarks, crop.landmarks, atol=1)


def test_faces_are_reframed_and_small_photos_are_dropped_up_to_half_of_a_group(demo_dataset):
    heads = CropDataset(demo_dataset / "acgan" / "train")
    assert 40 < np.median(heads.labels["eye_distance"]) < 58  # The drawings have 44 to 54 px.
    crop = CropSpec(36, FACE_MARGIN)
    faces = FaceDataset(heads, crop)
    expected = heads.spec.crop.reframe_image(heads.load_images([3])[0], crop)
    assert (
        len(faces.labels) == len(heads) and compute_mean_difference(faces.load_images([3])[0], expected) < 1
    )

    groups = heads.labels["group"].to_numpy()
    distances = np.where(groups == 0, np.linspace(1, 5, len(heads)), 50)
    distances[np.flatnonzero(groups == 1)[0]] = 5
    heads.labels = heads.labels.drop_columns("eye_distance").append_column(
        "eye_distance", pa.array(distances)
    )
    kept_counts = np.bincount(FaceDataset(heads, crop).labels["group"])
    counts = np.bincount(groups)
    assert kept_counts.tolist() == [(counts[0] + 1) // 2, counts[1] - 1, *counts[2:]]


def test_stored_face_generator_changes_only_its_window(demo_dataset, tmp_path):
    generator = build_untrained_generator(demo_dataset, "acgan", "fast")
    replace(generator, face_crop=CropSpec(48, FACE_MARGIN)).save(tmp_path)
    heads = CropDataset(demo_dataset / "acgan" / "test").load_images(range(2))
    outputs, masks = TrainedGenerator.load(tmp_path).age_crops(heads, 75)
    is_inside = np.zeros((48, 48), bool)
    is_inside[generator.spec.crop.locate_window(FACE_MARGIN)] = True
    assert (outputs == heads)[:, ~is_inside].all() and (masks[:, ~is_inside] == 255).all()
    assert compute_mean_difference(outputs[:, is_inside], heads[:, is_inside]) > 1


@given(st.floats(0, 100))
def test_small_age_gaps_shrink_and_the_change_still_grows_with_the_target(estimate):
    targets = estimate + torch.linspace(-60, 60, 121, dtype=torch.float64)
    gaps = targets - shrink_age_gaps(torch.full_like(targets, estimate), targets)
    assert (gaps.diff() > 0).all() and gaps[57:64].abs().max() < 0.3
    assert (gaps - (targets - estimate))[:40].abs().max() < 0.3
