from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from faceage.evaluation.age_backends import AgeBackend
from faceage.evaluation.age_curve import score_age_curves, summarize_age_curves
from faceage.evaluation.metrics import CURVE_METRICS, compute_means
from faceage.evaluation.scoring import INPUT, MODEL
from faceage.imaging.crop_spec import CropSpec, DatasetSpec

LABEL_AGES = np.array([19, 20, 21, 59, 60, 61, 80])
ESTIMATOR_BIAS = 2


def load_images(rows):
    """Return images whose center pixel holds the labeled age."""
    images = np.full((len(rows), 32, 32, 3), 100, np.uint8)
    images[:, 16, 16, 0] = LABEL_AGES[rows]
    return images


def generate_images(rows, age):
    """Return images that are 5 years younger than `age`, and 10 levels darker elsewhere."""
    images = load_images(rows) - 10
    images[:, 16, 16, 0] = age - 5
    return images


def test_curve_error_drift_and_background_change_have_known_values():
    age_backend = AgeBackend(
        "", "", lambda images, crop: images[:, 16, 16, :1].repeat(3, 1) + float(ESTIMATOR_BIAS)
    )
    method = SimpleNamespace(
        faces=SimpleNamespace(spec=DatasetSpec(CropSpec(32, 0.3)), load_images=load_images),
        supports_age=lambda age: age >= 18,
        encode_rows=lambda rows: lambda age: generate_images(rows, age),
    )
    rows = range(len(LABEL_AGES))
    real = pd.DataFrame(
        {"row": rows, "person": rows, "age_min": LABEL_AGES, "age_max": LABEL_AGES, "detected": True}
    )
    real["age"] = LABEL_AGES + float(ESTIMATOR_BIAS)
    face_metrics = score_age_curves(age_backend, {MODEL: method}, real[:3], real)

    for name, expected in ((MODEL, [5, 5, 10]), (INPUT, [(2 / 3 + 40) / 2, 0, 0])):
        means = compute_means(face_metrics[face_metrics["system"] == name], CURVE_METRICS)
        assert [means[metric] for metric in CURVE_METRICS] == pytest.approx(expected)
    curve = summarize_age_curves(face_metrics).groupby("system").get_group(MODEL).set_index("requested_age")
    assert curve["judged_age"].to_dict() == {age: age - 3 for age in range(20, 81, 5)}
    assert curve["real_age"].dropna().to_dict() == {20: 22, 60: 62}  # One face of 80 is too few.
