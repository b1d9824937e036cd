"""The criteria that a generator must meet on the validation split to become champion."""

import pandas as pd

from ..age_groups import ADULT_AGE
from ..settings import Settings
from .metrics import compute_age_separation
from .results import EvaluationResults
from .scoring import INPUT, MIN_QUALITY_FACES, MODEL

MORE_FACES_REMEDY = "add faces or raise split.validation"


def check_promotion_criteria(
    results: EvaluationResults, settings: Settings, method: str = MODEL
) -> list[str]:
    """Return a message for each criterion that `method` fails in `results`. An unmeasured criterion fails."""
    return [
        *check_aging(results, settings, method),
        *_check_verification(results, settings, method),
        *_check_kid(results, settings, method),
    ]


def check_aging(results: EvaluationResults, settings: Settings, method: str = MODEL) -> list[str]:
    """Return a message for each reason why `results` do not show that `method` changes the age."""
    metrics = results.get_overall_metrics(method)
    if "age_error" not in metrics:
        return [f"age_error was not measured, because the split has too few faces: {MORE_FACES_REMEDY}"]
    if failed_checks := check_age_separation(results.scores.real, settings):
        return failed_checks
    if "shift_share" not in metrics:
        return [
            "shift_share was not measured, because the age estimator gives all groups the same age: "
            "raise judge.steps"
        ]
    if metrics["shift_share_low"] <= settings.evaluate.min_shift_share:
        failed_checks.append(
            f"{describe_age_shift(metrics)}, and the whole interval must exceed "
            f"evaluate.min_shift_share, {settings.evaluate.min_shift_share:.0%}"
        )
    baseline_error = results.summarize_method(INPUT)["age_error"]
    if results.summarize_method(method)["age_error"] >= baseline_error:
        failed_checks.append(
            f"its age error of {metrics['age_error']:.1f} years "
            f"does not beat the input's {baseline_error:.1f}"
        )
    return failed_checks


def check_age_separation(real: pd.DataFrame, settings: Settings) -> list[str]:
    """Return a message if the estimates for the `real` faces separate their age groups too little."""
    separation = compute_age_separation(real)
    minimum = settings.evaluate.min_age_separation
    if not (minimum and separation < minimum):
        return []
    means = real.groupby("group")["age"].mean().dropna()
    return [
        f"the age estimator does not separate the real age groups: it gives the youngest {means.iloc[0]:.1f} "
        f"years and the oldest {means.iloc[-1]:.1f}, which is {separation:z.0%} of the labeled gap, "
        f"under evaluate.min_age_separation, {minimum:.0%}"
    ]


def describe_age_shift(metrics: dict[str, float]) -> str:
    """Return a clause that states `shift_share` and its interval, from a method's overall `metrics`."""
    return (
        f"it makes {metrics['shift_share']:z.0%} of the real age shift "
        f"(95% interval: {metrics['shift_share_low']:z.0%} to {metrics['shift_share_high']:z.0%})"
    )


def _check_verification(results: EvaluationResults, settings: Settings, method: str) -> list[str]:
    verified = results.get_overall_metrics(method).get("verified")
    if settings.identity.network == "none" and settings.evaluate.verifier == "identity":
        return ["verified was not measured, because identity.network is none: set it to vggface2 or dlib"]
    if verified is None:
        return [
            f"verified was not measured, because a threshold needs 300 impostor pairs: {MORE_FACES_REMEDY}"
        ]
    has_children = results.faces.spec.groups[0][1] < ADULT_AGE
    key = "min_verified_across_childhood" if has_children else "min_verified"
    minimum = getattr(settings.evaluate, key)
    if verified < minimum:
        return [f"{verified:.1%} are verified as the same person, under evaluate.{key}, {minimum:.1%}"]
    return []


def _check_kid(results: EvaluationResults, settings: Settings, method: str) -> list[str]:
    kid = results.get_overall_metrics(method).get("kid")
    if settings.evaluate.inception == "none":
        return ["kid was not measured, because evaluate.inception is none: set it to a timm classifier"]
    if kid is None:
        return [
            f"kid was not measured, because it needs {MIN_QUALITY_FACES} faces in both a source "
            f"and a target group: {MORE_FACES_REMEDY}"
        ]
    maximum = settings.evaluate.max_kid_ratio * results.get_overall_metrics(INPUT)["kid"]
    if kid > maximum:
        return [f"its KID of {kid:.3f} is over {maximum:.3f}, evaluate.max_kid_ratio times the input's"]
    return []
