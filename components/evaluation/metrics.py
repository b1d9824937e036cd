"""Per-face metrics, and their means and paired differences with bootstrap intervals.

A table of per-face metrics has one row for each method (`system`), input (`row`), `subgroup` and
`condition`. A condition is a transition or a requested age. Every condition has the same weight in a mean.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..age_groups import AgeRange
from .scoring import TRANSITION_COLUMNS, EvaluationScores
from .verifiers import HEADLINE_RATE, get_verified_column

ALL = "all"  # The `subgroup` of the rows that cover every face.
SUBGROUP_COLUMNS = ("sex", "ethnicity", "source")
BOOTSTRAP_RESAMPLES = 1000
MIN_SUBGROUP_FACES = 10
TRANSITION_METRICS = ("age_error", "shift_share", "in_group", "in_order", "detected", "verified")
CURVE_METRICS = ("curve_error", "own_age_drift", "background_change")
HEADLINE_METRICS = (*TRANSITION_METRICS, "kid", "fid", *CURVE_METRICS)


@dataclass(frozen=True)
class PairedDifference:
    """Two methods' means of `metric` on the same `faces`, and their difference with its 95 % interval."""

    metric: str
    faces: int
    value: float
    reference_value: float
    difference: float
    difference_low: float
    difference_high: float


def get_headline_rate(scores: EvaluationScores) -> float | None:
    """Return the false-accept rate of `verified`: the lowest in `scores` that is at least `HEADLINE_RATE`."""
    return min((rate for rate in scores.false_accept_rates if rate >= HEADLINE_RATE), default=None)


def compute_face_metrics(scores: EvaluationScores, groups: Sequence[AgeRange]) -> pd.DataFrame:
    """Return the per-face metrics of each transition in `scores`, whose age groups are `groups`."""
    if scores.outputs.empty:
        return pd.DataFrame()
    outputs = scores.outputs.join(_compute_in_order(scores.outputs), on=["system", "row"])
    if rate := get_headline_rate(scores):
        outputs["verified"] = outputs[get_verified_column(rate)]
    tables = []
    for (_, source, target), transition_outputs in outputs.groupby(TRANSITION_COLUMNS, sort=False):
        real = scores.real[scores.real["group"] == target].dropna(subset="age")
        age_min, age_max = groups[target]
        for subgroup, rows, subgroup_real in _iter_subgroups(transition_outputs, real):
            real_age = subgroup_real["age"].mean()
            real_shift = real_age - rows["input_age"].mean()
            # A share is undefined if the estimator gives the two real groups the same age.
            has_shift = source != target and abs(real_shift) >= 1
            table = rows.assign(
                subgroup=subgroup,
                condition=f"group {source} to {target}",
                real_age=real_age,
                judged_age=rows["age"],
                age_error=(rows["age"] - real_age).abs(),
                shift_share=(rows["age"] - rows["input_age"]) / real_shift if has_shift else np.nan,
                in_group=rows["age"].between(age_min, age_max + 1, inclusive="left") & rows["detected"],
            )
            tables.append(table)
    return pd.concat(tables, ignore_index=True)


def aggregate_transitions(face_metrics: pd.DataFrame, quality: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each method, transition and subgroup, with `EvaluationScores.quality` joined."""
    if face_metrics.empty:
        return pd.DataFrame()
    keys = [*TRANSITION_COLUMNS, "subgroup"]
    names = ["judged_age", *TRANSITION_METRICS, *face_metrics.filter(regex="^(similarity|verified_at)")]
    summaries = []
    for key_values, rows in face_metrics.groupby(keys, sort=False):
        real_age = rows["real_age"].iloc[0]
        summary = dict(zip(keys, key_values, strict=True))
        summary |= {"faces": len(rows), "input_age": rows["input_age"].mean(), "real_age": real_age}
        summary |= {"gap": abs(rows["age"].mean() - real_age)} | compute_means(rows, names)
        for column, prefix in (("low", "min"), ("high", "max")):
            summary |= {f"{prefix}_age_mean": rows[column].mean(), f"{prefix}_age_spread": rows[column].std()}
        summaries.append(summary)
    return pd.DataFrame(summaries).merge(quality.assign(subgroup=ALL), "left", on=keys)


def aggregate_overall(face_metrics: pd.DataFrame, quality: pd.DataFrame) -> pd.DataFrame:
    """Return one row of `HEADLINE_METRICS` for each method and subgroup, over all of its conditions."""
    if face_metrics.empty:
        return pd.DataFrame(columns=["system", "subgroup"])
    summaries = []
    for (method, subgroup), rows in face_metrics.groupby(["system", "subgroup"], sort=False):
        summary = {
            "system": method,
            "subgroup": subgroup,
            "faces": rows.dropna(subset="detected")["row"].nunique(),
        }
        summary |= compute_means(rows, HEADLINE_METRICS)
        if subgroup == ALL:
            method_quality = quality[quality["system"] == method].query("start != target")
            summary |= method_quality.filter(["kid", "fid"]).mean().to_dict()
        summaries.append(summary)
    return pd.DataFrame(summaries)


def compute_means(face_metrics: pd.DataFrame, names: Sequence[str]) -> dict[str, float]:
    """Return the mean of each measured metric in `names`, and its interval `<name>_low` to `<name>_high`."""
    means: dict[str, float] = {}
    for name in (name for name in names if name in face_metrics):
        is_measured = face_metrics[name].notna().to_numpy()
        if is_measured.any():
            values = face_metrics[name].to_numpy()[is_measured].astype(float)
            condition_ids = pd.factorize(face_metrics["condition"][is_measured])[0]
            counts = np.bincount(condition_ids)
            mean = (np.bincount(condition_ids, values) / counts).mean()
            people = face_metrics["person"][is_measured]
            low, high = compute_bootstrap_interval(values, people, 1 / counts[condition_ids])
            means |= {name: float(mean), f"{name}_low": low, f"{name}_high": high}
    return means


def compute_paired_difference(
    face_metrics: pd.DataFrame, metric: str, method: str, reference: str
) -> PairedDifference | None:
    """Return `method` minus `reference` in `metric`, over the rows that both have. None if there are none."""
    if metric not in face_metrics:
        return None
    rows = face_metrics[face_metrics["subgroup"] == ALL].dropna(subset=metric)
    values = rows.pivot(index=["row", "person", "condition"], columns="system", values=metric)
    pairs = (
        values.reindex(columns=[method, reference])
        .dropna()
        .astype(float)
        .set_axis(["value", "reference_value"], axis="columns")
    )
    if pairs.empty:
        return None
    pairs = pairs.assign(difference=pairs["value"] - pairs["reference_value"]).reset_index()
    means = compute_means(pairs, ("value", "reference_value", "difference"))
    interval = (means["difference_low"], means["difference_high"])
    return PairedDifference(
        metric,
        pairs["row"].nunique(),
        means["value"],
        means["reference_value"],
        means["difference"],
        *interval,
    )


def compute_bootstrap_interval(
    values: np.ndarray, people: pd.Series, weights: np.ndarray | float = 1
) -> list[float]:
    """Return 95 % bounds on the weighted mean of `values`. It resamples `people`, not their photos."""
    person_ids = pd.factorize(people)[0]
    sums = np.bincount(person_ids, values * weights)
    total_weights = np.bincount(person_ids, np.broadcast_to(weights, len(values)))
    samples = np.random.default_rng(0).integers(len(sums), size=(BOOTSTRAP_RESAMPLES, len(sums)))
    return np.quantile(sums[samples].sum(1) / total_weights[samples].sum(1), [0.025, 0.975]).tolist()


def compute_estimator_error(scores: EvaluationScores) -> dict[str, float]:
    """Return the number of real faces in `scores`, and the age estimator's mean absolute error on them."""
    real = scores.real.dropna(subset="age")
    return {"faces": len(real), "mean_absolute_error": round(float(compute_label_errors(real).mean()), 2)}


def compute_label_errors(real: pd.DataFrame) -> pd.Series:
    """Return each face's distance in years from its estimated `age` to its label, `age_min` to `age_max`."""
    return (real["age"] - real["age"].clip(real["age_min"], real["age_max"])).abs()


def compute_age_separation(real: pd.DataFrame) -> float:
    """Return the estimated age gap between the oldest and youngest group in `real`, over the labeled gap.

    It is near 1 for a good estimator, 0 for a constant one, and NaN if `real` has fewer than two groups.
    """
    real = real.dropna(subset="age")
    if real["group"].nunique() < 2:
        return np.nan
    means = real.groupby("group")[["age", "age_min", "age_max"]].mean()
    gaps = means.iloc[-1] - means.iloc[0]
    return float(gaps["age"] / gaps[["age_min", "age_max"]].mean())


def _compute_in_order(outputs: pd.DataFrame) -> pd.Series:
    """Return, by method and face, whether the estimated age increases with the target group."""
    ordered = outputs.sort_values("target")
    face_keys = [ordered["system"], ordered["row"]]
    increases = ordered["age"].groupby(face_keys).diff().fillna(1).gt(0) & ordered["detected"]
    by_face = increases.groupby(face_keys)
    return by_face.all().where(by_face.size() > 1).astype(float).rename("in_order")


def _iter_subgroups(
    outputs: pd.DataFrame, real: pd.DataFrame
) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Yield each subgroup's name, its `outputs`, and its `real` faces."""
    yield ALL, outputs, real
    for column in SUBGROUP_COLUMNS:
        for value, subgroup_outputs in outputs.groupby(column) if outputs[column].nunique() > 1 else ():
            subgroup_real = real[real[column] == value]
            if min(len(subgroup_outputs), len(subgroup_real)) >= MIN_SUBGROUP_FACES:
                yield f"{column}: {value}", subgroup_outputs, subgroup_real
