from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance

from faceage.evaluation.evaluators import FaceScores
from faceage.evaluation.image_quality import compute_fid, compute_inception_score, compute_kid
from faceage.evaluation.metrics import compute_bootstrap_interval, compute_paired_difference
from faceage.evaluation.promotion import check_aging, check_promotion_criteria
from faceage.evaluation.results import aggregate_scores
from faceage.evaluation.scoring import INPUT, MODEL, TRANSITION_COLUMNS, EvaluationScores, build_output_rows
from faceage.evaluation.verifiers import compute_far_thresholds, compute_similarities
from faceage.settings import Settings

GROUPS = ((14, 30), (51, 120))
LABEL_AGES = (25, 55)


class IdentityExtractor(torch.nn.Identity):
    num_features = 16


def test_fid_kid_and_inception_score_agree_with_torchmetrics():
    rng = np.random.default_rng(0)
    real = rng.normal(size=(60, 16))
    fake = rng.normal(0.3, 1.4, (60, 16))
    fid_metric = FrechetInceptionDistance(IdentityExtractor())
    kid_metric = KernelInceptionDistance(IdentityExtractor(), subsets=1, subset_size=60)
    for metric in (fid_metric, kid_metric):
        metric.update(torch.from_numpy(real), real=True)
        metric.update(torch.from_numpy(fake), real=False)
    score = InceptionScore(IdentityExtractor(), splits=1)
    logits = torch.from_numpy(fake)
    score.update(logits)

    assert compute_fid(fake, real) == pytest.approx(fid_metric.compute().item(), rel=1e-5)
    assert compute_kid(fake, real) == pytest.approx(kid_metric.compute()[0].item(), rel=1e-5)
    assert compute_inception_score(logits.softmax(1).numpy())[0] == pytest.approx(
        score.compute()[0].item(), rel=1e-5
    )


def test_far_thresholds_generalize_and_require_enough_impostor_pairs():
    calibration_set, test_set = np.random.default_rng(0).normal(size=(2, 300, 32))
    thresholds = compute_far_thresholds(calibration_set, np.arange(300))
    assert list(thresholds) == [1e-1, 1e-2, 1e-3]  # 44,850 pairs.
    assert (
        compute_similarities(test_set, test_set)[np.triu_indices(300, 1)] > thresholds[1e-2]
    ).mean() == pytest.approx(1e-2, rel=0.5)
    assert compute_far_thresholds(calibration_set, np.zeros(300)) == {}


def test_bootstrap_resamples_people_not_photos():
    values = np.random.default_rng(0).normal(size=20).repeat(25)
    by_person, by_photo = (
        np.ptp(compute_bootstrap_interval(values, pd.Series(ids)))
        for ids in (np.arange(500) // 25, np.arange(500))
    )
    assert by_person == pytest.approx(2 * 1.96 * values.std() / np.sqrt(20), rel=0.15)
    assert by_person > 4 * by_photo


def build_labels(ages, group, sex):
    indices = range(len(ages))
    labels = pd.DataFrame({"row": indices, "person": indices, "sex": sex, "ethnicity": None, "source": "s"})
    return labels.assign(
        age=np.array(ages, float), group=group, age_min=LABEL_AGES[group], age_max=LABEL_AGES[group]
    )


def build_face_scores(ages, detected):
    empty = np.empty((len(ages), 0))
    age_quantiles = np.array([ages] * 3, float).T
    return FaceScores(age_quantiles, np.broadcast_to(detected, len(ages)), empty, empty, empty)


def compute_results(input_ages, output_ages, real_ages, detected=True, sex=None):
    """Return the results of a transition from the young to the old group, given the estimated ages."""
    inputs = build_labels(input_ages, 0, sex)
    input_scores = build_face_scores(input_ages, detected)
    outputs = pd.concat(
        (
            build_output_rows(None, inputs, input_scores, build_face_scores(ages, detected)).assign(
                system=method, start=0, target=target
            )
            for method, target, ages in (
                (MODEL, 0, input_ages),
                (MODEL, 1, output_ages),
                (INPUT, 1, input_ages),
            )
        ),
        ignore_index=True,
    )
    real = pd.concat([inputs, build_labels(real_ages, 1, sex)], ignore_index=True)
    scores = EvaluationScores(real, outputs=outputs, quality=outputs[TRANSITION_COLUMNS].drop_duplicates())
    return aggregate_scores(SimpleNamespace(spec=SimpleNamespace(groups=GROUPS)), scores, pd.DataFrame())


def test_errors_cancel_in_gap_but_not_in_age_error():
    results = compute_results(input_ages=[20, 30], output_ages=[18, 92], real_ages=[50, 60])
    assert results.transitions["gap"].iloc[1] == 0
    assert results.summarize_method(MODEL) == {
        "age_error": 37,
        "shift_share": 1,
        "in_group": 0.5,
        "in_order": 0.5,
        "detected": 1,
    }


def test_undetected_output_counts_as_failure():
    results = compute_results(
        input_ages=[25, 25], output_ages=[55, 55], real_ages=[55, 55], detected=[True, False]
    )
    assert results.summarize_method(MODEL) == {
        "age_error": 15,
        "shift_share": 0.5,
        "in_group": 0.5,
        "in_order": 0.5,
        "detected": 0.5,
    }


def test_shift_share_is_undefined_without_real_shift():
    assert "shift_share" not in compute_results([30, 30], [31, 31], [30.1, 30.1]).summarize_method(MODEL)


def test_subgroup_is_compared_with_its_own_real_faces():
    overall = compute_results([20] * 20, [50] * 20, [50, 80] * 10, sex=["female", "male"] * 10).overall
    shares = overall[overall["system"] == MODEL].set_index("subgroup")["shift_share"]
    assert shares.round(2).to_dict() == {"all": 0.67, "sex: female": 1, "sex: male": 0.5}


@pytest.mark.parametrize(
    ("output_ages", "real_age", "message"),
    [
        ([50, 56] * 5, 55, ""),
        ([25.03] * 10, 55, "makes 0% of the real age shift"),
        ([25] * 7 + [55] * 3, 55, "makes 30% of the real age shift (95% interval: 0% to 60%)"),
        ([99] * 10, 55, "does not beat the input"),
        ([27] * 10, 27, "does not separate the real age groups"),
    ],
)
def test_aging_criteria(output_ages, real_age, message):
    failed_checks = check_aging(compute_results([25] * 10, output_ages, [real_age] * 10), Settings())
    assert len(failed_checks) == bool(message) and message in "".join(failed_checks)


def test_unmeasured_criteria_give_cause_and_remedy():
    verified, kid = check_promotion_criteria(compute_results([25], [55], [55]), Settings())
    assert "300 impostor pairs" in verified and "needs 10 faces" in kid and "split.validation" in kid


def test_paired_interval_detects_small_consistent_difference():
    ages = np.random.default_rng(0).uniform(15, 40, 30)
    results = compute_results(ages, ages + 0.5, [55] * 30)
    difference = compute_paired_difference(results.face_metrics, "age_error", MODEL, INPUT)
    assert (difference.difference_low, difference.difference_high) == pytest.approx((-0.5, -0.5))
    assert results.get_overall_metrics(MODEL)["age_error_high"] > difference.reference_value
