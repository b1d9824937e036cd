"""Methods that pass the papers' protocol without aging a face, and an oracle that ages it."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from faceage.data.crop_dataset import CropDataset
from faceage.evaluation.evaluators import Evaluators
from faceage.evaluation.promotion import check_promotion_criteria
from faceage.evaluation.results import evaluate_methods
from faceage.settings import EvaluateSettings, IdentitySettings
from faceage.vision.face_aligner import align_photos
from tests.helpers import TINY, draw_jpeg

pytestmark = pytest.mark.download
SETTINGS = replace(
    TINY,
    identity=IdentitySettings("timm/resnet18.tv_in1k"),
    evaluate=EvaluateSettings(inception="resnet18.tv_in1k", faces_per_group=16),
)
TARGET_AGES = (22, 35, 45, 65)


@pytest.fixture(scope="module")
def results(demo_dataset, estimator_directory):
    """Each method's summary metrics, and the champion criteria that it fails."""
    faces = CropDataset(demo_dataset / "acgan" / "train")
    people = [int(person.split("_")[1]) for person in faces.labels["person"].to_pylist()]

    def draw_aligned_faces(person_ids, age):
        alignments = align_photos([draw_jpeg(person, age, 99) for person in person_ids], faces.spec.crop)
        return np.stack(
            [
                aligned[0].image if isinstance(aligned, list) else np.zeros((48, 48, 3), np.uint8)
                for aligned in alignments
            ]
        )

    def add_noise(rows, target):
        images = faces.load_images(rows)
        return (
            (images + np.random.default_rng(0).normal(0, 12 + 6 * target, images.shape))
            .clip(0, 255)
            .astype(np.uint8)
        )

    def draw_lines(rows, target):
        images = faces.load_images(rows)
        for image in images:
            for y in (11, 14, 17, 27, 30)[: target + 2]:
                cv2.line(image, (13, y), (35, y), (40, 25, 20))
        return images

    methods = {
        "oracle": lambda rows, target: draw_aligned_faces([people[row] for row in rows], TARGET_AGES[target]),
        "input": lambda rows, target: faces.load_images(rows),
        "noise": add_noise,
        "lines": draw_lines,
        "fixed": lambda rows, target: draw_aligned_faces([500], TARGET_AGES[target]).repeat(len(rows), 0),
    }
    evaluators = Evaluators.load(SETTINGS, estimator_directory, demo_dataset)
    results = evaluate_methods(SETTINGS.evaluate, evaluators, faces, methods)
    return {
        name: (results.summarize_method(name), "; ".join(check_promotion_criteria(results, SETTINGS, name)))
        for name in methods
    }


def test_oracle_beats_input_on_age_and_kid(results):
    oracle, failed_checks = results["oracle"]
    unchanged, _ = results["input"]
    assert oracle["shift_share"] > 0.7 and oracle["in_order"] > 0.7 and oracle["kid"] < unchanged["kid"]
    assert "age " not in failed_checks and "KID" not in failed_checks


def test_identity_method_is_verified_but_fails_age_criteria(results):
    metrics, failed_checks = results["input"]
    assert metrics["verified"] > 0.95 and metrics["shift_share"] == metrics["in_order"] == 0
    assert "does not beat the input" in failed_checks and "makes 0% of the real age shift" in failed_checks


@pytest.mark.parametrize("method", ["noise", "lines"])
def test_artifacts_fail_kid_criterion(results, method):
    assert "KID" in results[method][1]


def test_constant_output_has_target_age_but_fails_verification(results):
    metrics, failed_checks = results["fixed"]
    assert metrics["shift_share"] > 0.7 and metrics["verified"] < 0.1
    assert "verified as the same person" in failed_checks and "KID" in failed_checks
