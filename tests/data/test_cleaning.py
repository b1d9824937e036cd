import csv
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from faceage.benchmarks.cleaning import benchmark_label_noise
from faceage.data.clean import neighbors, probes
from faceage.data.clean.duplicates import cluster_near_duplicates
from faceage.data.clean.identity_checks import choose_faces, compute_birth_year_gaps, compute_identity_scores
from faceage.data.clean.identity_matching import cluster_embeddings, match_unlabeled_people
from faceage.data.clean.pose import estimate_eye_distance_and_yaw
from faceage.data.crop_dataset import CropDataset
from faceage.data.measure import image_features
from faceage.data.schema import read_faces
from faceage.errors import FaceageError
from faceage.imaging.procedural_faces import draw_face
from faceage.settings import AlignSettings, CleanSettings
from faceage.storage.files import read_json
from tests.helpers import TINY, draw_jpeg, encode_image, run_data_stages, write_files


def read_dropped_reasons(root):
    rows = csv.DictReader((root / "clean" / "dropped.csv").read_text().splitlines())
    return {row["path"].removeprefix("CACD2000/"): row["reason"] for row in rows}


def test_demo_defects_are_dropped_and_counts_add_up(demo_dataset):
    assert read_dropped_reasons(demo_dataset) == {
        "250_Drawn_3_0105.jpg": "impossible age",
        "25_Drawn_0_0101.jpg": "exact duplicate",
        "30_Drawn_1_0103.jpg": "unreadable",
        "35_Drawn_0_0035.jpg": "duplicates disagree on age",
        "40_Drawn_2_0104.jpg": "no face",
        "70_Drawn_0_0102.jpg": "duplicates disagree on age",
        "holiday.jpg": "no label",
    }
    counts = read_json(demo_dataset / "clean" / "counts.json")
    assert counts["ingested"] == len(list(demo_dataset.glob("raw/*/*"))) == counts["kept"] + 7
    assert counts["kept"] == read_faces(demo_dataset / "split").num_rows


def draw_textured_jpeg(person, size=250, blur=0, quality=92, mirror=False):
    """Random lighting makes the similar procedural faces as distinct as photos."""
    light = cv2.resize(np.random.default_rng(person).normal(1, 0.1, (20, 20)), (250, 250))
    pixels = (np.asarray(draw_face(person, 20)) * light[..., None]).clip(0, 255).astype(np.uint8)
    pixels = np.fliplr(pixels) if mirror else pixels
    return encode_image(
        Image.fromarray(pixels).resize((size, size)).filter(ImageFilter.GaussianBlur(blur)), quality=quality
    )


def test_duplicates_and_low_quality_photos_are_dropped(tmp_path):
    defects = {
        "20_P0_0002.jpg": (draw_textured_jpeg(0, size=200, quality=70), "near duplicate"),
        "20_P3_0002.jpg": (draw_textured_jpeg(3, size=200, mirror=True), "near duplicate"),
        "60_P1_0002.jpg": (draw_textured_jpeg(1, size=200), "duplicates disagree on age"),
        "20_P1_0001.jpg": (draw_textured_jpeg(1), "duplicates disagree on age"),
        "20_Blur_0001.jpg": (draw_textured_jpeg(200, blur=3), "blurred"),
        "20_Tiny_0001.jpg": (draw_textured_jpeg(201, size=55), "tiny face"),
    }
    files = {f"20_P{person}_0001.jpg": draw_textured_jpeg(person) for person in range(110)}
    write_files(tmp_path / "raw", files | {name: data for name, (data, _) in defects.items()})
    run_data_stages(tmp_path / "raw", tmp_path, align=AlignSettings(size=128), clean=CleanSettings())
    actual = read_dropped_reasons(tmp_path)
    assert {name: actual.pop(name, None) for name in defects} == {
        name: reason for name, (_, reason) in defects.items()
    }
    assert len(actual) <= 3 and not any("duplicate" in reason for reason in actual.values())


def test_dropping_every_photo_raises_with_reason_counts(tmp_path):
    write_files(tmp_path / "raw", {"30_P_0001.jpg": draw_jpeg(), "30_P_0002.jpg": None})
    with pytest.raises(FaceageError, match="1 no face, 1 tiny face"):
        run_data_stages(tmp_path / "raw", tmp_path, clean=replace(TINY.clean, min_eye_distance=500))


@pytest.mark.parametrize("yaw", [0, 30, -60])
def test_eye_distance_and_yaw_are_invariant_to_roll(yaw):
    head = np.array([[-20, 0, 0], [20, 0, 0], [0, 23.5, 20], [-18, 40.5, 0], [18, 40.5, 0]])
    projected_x = head[:, 0] * np.cos(np.radians(yaw)) + head[:, 2] * np.sin(np.radians(yaw))
    points = (projected_x + 1j * head[:, 1]) * np.exp(0.4j)
    size, estimated_yaw = estimate_eye_distance_and_yaw(np.stack([points.real, points.imag], 1))
    assert (size[0], estimated_yaw[0]) == pytest.approx((40, abs(yaw)), abs=0.01)


def test_birth_year_gap_uses_median_birth_year():
    faces = pd.DataFrame(
        {
            "age_min": [30, 32, 45, 20],
            "birth_year": [1975, 1975, 1962, None],
            "photo_year": [2005, 2007, 2007, None],
        }
    ).assign(age_max=lambda faces: faces["age_min"], source="s", person="p", path="")
    assert compute_birth_year_gaps(faces).fillna(-1).tolist() == [0, 0, 13, -1]


class FakeFeatureStore:
    """A `FeatureStore` whose embeddings are noisy copies of one vector for each of `true_people`."""

    def __init__(self, true_people, noise=0.6):
        rng = np.random.default_rng(0)
        self.embeddings = rng.normal(size=(100, 64))[true_people] + rng.normal(
            0, noise, (len(true_people), 64)
        )

    def read_vectors(self, column, faces, dtype):
        return faces, self.embeddings[faces["row"]].astype(dtype)


def build_labeled_faces(people):
    ages = np.random.default_rng(1).integers(20, 60, len(people))
    return pd.DataFrame({"person": people.astype(str), "source": "s", "age": ages, "row": range(len(people))})


def test_impostors_score_low_unless_embeddings_are_uninformative():
    names = np.repeat(np.arange(30), 10)
    true_people = np.where(np.arange(300) % 10 == 3, names + 50, names)
    scores = compute_identity_scores(
        build_labeled_faces(names), FakeFeatureStore(true_people), min_score=0.35
    )
    assert (scores[true_people != names] < 0.35).mean() > 0.9
    assert (scores[true_people == names] > 0.35).all()
    assert (
        compute_identity_scores(
            build_labeled_faces(names), FakeFeatureStore(true_people, noise=30), min_score=0.35
        )
        .isna()
        .all()
    )


def test_choose_faces_prefers_labeled_person_then_largest_or_central():
    names = np.append(np.repeat(np.arange(10), 5), [0, 0, 98, 98, 99, 99])
    true_people = np.append(names[:50], [70, 0, 71, 72, 73, 74])
    candidates = build_labeled_faces(names).assign(
        photo=[*range(50), 50, 50, 51, 51, 52, 52],
        face=[0] * 50 + [0, 1] * 3,
        center_offset=[0] * 50 + [0.3, 0.1] * 3,
        labels_central_face=[False] * 54 + [True] * 2,
    )
    assert choose_faces(candidates, FakeFeatureStore(true_people)).loc[50:, "face"].tolist() == [1, 0, 1]


def test_age_surprise_separates_wrong_from_correct_labels():
    rng = np.random.default_rng(0)
    ages = rng.integers(5, 85, 1500)
    features = (128 + np.outer(ages - 45, rng.normal(size=40)) + rng.normal(0, 25, (1500, 40))).clip(0, 255)
    is_wrong = rng.random(1500) < 0.1
    labels = np.where(is_wrong, np.where(ages > 45, ages - 30, ages + 30), ages)
    faces = pd.DataFrame(
        {"age": labels, "age_min": labels, "age_max": labels, "person": None, "digest": range(1500)}
    )
    is_outlier = (
        probes.compute_age_surprise(faces, features.astype(np.uint8))[1] > CleanSettings().max_age_surprise
    )
    assert is_outlier[is_wrong].mean() > 0.95
    assert is_outlier[~is_wrong].mean() < 0.01


@pytest.mark.download
def test_occlusion_probe_detects_sunglasses(demo_dataset):
    crops = CropDataset(demo_dataset / "acgan" / "train")
    rng = np.random.default_rng(0)
    faces = np.stack(
        [
            crops.spec.crop.reframe_image(face, image_features.INNER_FACE)
            for face in crops.load_images(range(90))
        ]
    )
    occluded_faces = np.stack([image_features.draw_synthetic_occlusion(face, rng) for face in faces[:60]])
    for face in faces[80:]:
        for left in (18, 68):
            face[26:52, left : left + 42] = 15
    features = (
        image_features.extract_backbone_features(images, "resnet18.tv_in1k", "cpu")
        for images in (faces, occluded_faces)
    )
    probabilities = probes.predict_occlusion_probabilities(*features)
    assert probabilities[80:].mean() > 3 * probabilities[:80].mean()


def test_label_noise_benchmark_catches_nothing_without_networks(demo_dataset):
    counts = benchmark_label_noise(
        TINY.clean, demo_dataset / "ingest", demo_dataset / "align", demo_dataset / "measure", seed=0
    )
    for kind in ("people", "ages"):
        assert 13 <= counts[f"wrong_{kind}_planted"] <= 17
        assert counts[f"wrong_{kind}_caught"] == counts[f"right_{kind}_dropped"] == 0


@pytest.mark.parametrize("max_exact_size", [10_000, 1000], ids=["exact", "approximate"])
def test_near_duplicate_search_finds_copies_mirrors_and_video_frames(monkeypatch, max_exact_size):
    monkeypatch.setattr(neighbors, "MAX_EXACT_SEARCH_SIZE", max_exact_size)
    rng = np.random.default_rng(0)
    descriptors = rng.normal(size=(4000, 168))
    descriptors[100:200] = descriptors[:100] + rng.normal(0, 0.4, (100, 168))
    descriptors[200:300] = image_features.mirror_dct_descriptors(descriptors[:100])
    # Ten scenes of 20 frames: each frame's nearest neighbors are all in its own scene.
    scenes = descriptors[300] + rng.normal(0, 0.2, (10, 1, 168))
    descriptors[300:500] = (scenes + rng.normal(0, 0.01, (10, 20, 168))).reshape(200, 168)
    clusters = cluster_near_duplicates(descriptors.astype(np.float16), 0.85)
    assert clusters[:100].tolist() == clusters[100:200].tolist() == clusters[200:300].tolist()
    assert len(set(clusters[300:500])) == 1
    assert len(set(clusters)) == 100 + 1 + 3500


def test_unlabeled_photos_of_one_person_are_matched_but_similar_strangers_are_not():
    store = FakeFeatureStore(np.array([*range(100), 0, 0, 1, *[99] * 40]), noise=0.2)
    store.embeddings[103:] += 1  # A dense group, as infants are for most networks.
    faces = pd.DataFrame({"person": None, "row": range(143), "digest": [f"{row:03}" for row in range(143)]})
    assert match_unlabeled_people(faces, store).to_dict() == {
        **dict.fromkeys([0, 100, 101], "match-000"),
        **dict.fromkeys([1, 102], "match-001"),
    }


def test_nearest_strangers_in_small_dataset_are_not_matched():
    embeddings = np.random.default_rng(0).normal(size=(70, 64)).astype(np.float32)
    embeddings[1] = embeddings[0] + 0.75 * np.sign(embeddings[1])  # 0.53 of the typical distance.
    assert len(set(cluster_embeddings(embeddings))) == 70
