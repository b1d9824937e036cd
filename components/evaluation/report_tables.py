"""The tables of an evaluation report, as data frames, and the format of each column in HTML."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ..age_groups import AgeRange, format_age_group
from .metrics import ALL, CURVE_METRICS, TRANSITION_METRICS
from .results import EvaluationResults
from .scoring import REAL, EvaluationScores
from .tables import INTERVAL_SUFFIXES
from .verifiers import FALSE_ACCEPT_RATES, get_verified_column


class ColumnFormat(NamedTuple):
    """A column's heading and, for numbers, the format `pattern` of its values after `scale` is applied."""

    heading: str
    pattern: str | None = None
    scale: float = 1

    def format_value(self, value: float) -> str:
        """Return `value` as the text of a cell."""
        return f"{value * self.scale:z{self.pattern}}"


COLUMN_FORMATS = {
    "move": ColumnFormat("Transition"),
    "system": ColumnFormat("Method"),
    "group": ColumnFormat("Age group"),
    "subgroup": ColumnFormat("Subgroup"),
    "pair": ColumnFormat("Pair"),
    "metric": ColumnFormat("Metric"),
    "requested_age": ColumnFormat("Requested age", ".0f"),
    "real_faces": ColumnFormat("Real faces", ".0f"),
    "value": ColumnFormat("Its mean", ".3f"),
    "reference_value": ColumnFormat("Mean of #1", ".3f"),
    "difference": ColumnFormat("Difference", ".3f"),
    "curve_error": ColumnFormat("Curve error, years", ".1f"),
    "own_age_drift": ColumnFormat("Own-age drift, years", ".1f"),
    "background_change": ColumnFormat("Change outside the head, of 255", ".2f"),
    "faces": ColumnFormat("Faces", ".0f"),
    "real_age": ColumnFormat("Real faces' age", ".1f"),
    "judged_age": ColumnFormat("Estimated age", ".1f"),
    "gap": ColumnFormat("Gap", ".2f"),
    "age_error": ColumnFormat("Age error, years", ".1f"),
    "shift_share": ColumnFormat("Share of real shift, %", ".0f", 100),
    "in_group": ColumnFormat("In target group, %", ".0f", 100),
    "in_order": ColumnFormat("Ages in order, %", ".0f", 100),
    "detected": ColumnFormat("Detected, %", ".0f", 100),
    "verified": ColumnFormat("Verified, %", ".1f", 100),
    "similarity": ColumnFormat("Similarity", ".3f"),
    "min_age_mean": ColumnFormat("Low end, mean", ".1f"),
    "min_age_spread": ColumnFormat("Low end, SD", ".1f"),
    "max_age_mean": ColumnFormat("High end, mean", ".1f"),
    "max_age_spread": ColumnFormat("High end, SD", ".1f"),
    "inception_score": ColumnFormat("Inception Score", ".2f"),
    "inception_spread": ColumnFormat("SD", ".2f"),
    "kid": ColumnFormat("KID x 1000", ".1f", 1000),
    "fid": ColumnFormat("FID", ".1f"),
} | {get_verified_column(rate): ColumnFormat(f"At {rate:g}", ".1f", 100) for rate in FALSE_ACCEPT_RATES}

AGE_METRICS = ("faces", "real_age", "judged_age", "gap", "age_error", "shift_share", "in_group", "detected")
AGE_RANGE_METRICS = ("min_age_mean", "min_age_spread", "max_age_mean", "max_age_spread")
QUALITY_METRICS = ("inception_score", "inception_spread", "kid", "fid")


def build_report_tables(results: EvaluationResults) -> dict[str, pd.DataFrame]:
    """Return the tables of `results` by name, without those that hold no value."""
    groups = results.faces.spec.groups
    tables = {"real_faces": _build_real_table(results.scores, groups)}
    if not results.transitions.empty:
        transitions = select_transitions(results.transitions, groups)
        keys = ("move", "system")
        overall = results.overall[results.overall["subgroup"] == ALL]
        subgroups = results.overall[results.overall["subgroup"] != ALL].sort_values("subgroup", kind="stable")
        verified_columns = list(map(get_verified_column, results.scores.false_accept_rates))
        tables |= {
            "overall": select_columns(overall, ["system"], (*TRANSITION_METRICS, "kid")),
            "age_curve_overall": select_columns(overall, ["system"], CURVE_METRICS).dropna(thresh=2),
            "age_curve": results.age_curve,
            "ages": select_columns(transitions, keys, AGE_METRICS),
            "age_ranges": select_columns(transitions, keys, AGE_RANGE_METRICS),
            "verification": select_columns(transitions, keys, verified_columns),
            "similarity": _build_similarity_table(results.scores, groups),
            "image_quality": select_columns(transitions, keys, QUALITY_METRICS),
            "subgroups": select_columns(subgroups, ("subgroup", "system"), ("faces", *TRANSITION_METRICS)),
        }
    return {name: table for name, table in tables.items() if not table.empty}


def build_results_table(results: EvaluationResults) -> pd.DataFrame:
    """Return `results.csv`: the rows of the transitions, overall means, similarities and real faces."""
    groups = results.faces.spec.groups
    group_names = dict(enumerate(map(format_age_group, groups)))
    similarities = _build_similarity_table(results.scores, groups).rename(
        columns={"group": "start", "pair": "target"}
    )
    real = _build_real_table(results.scores, groups).rename(columns={"group": "start"})
    parts = [
        results.transitions.replace({"start": group_names, "target": group_names}),
        results.overall.assign(start=ALL, target=ALL),
        similarities.assign(subgroup=ALL),
        real.assign(system=REAL, target=real.get("start"), subgroup=ALL),
    ]
    table = pd.concat(parts, ignore_index=True)
    return table.astype({"faces": "Int64"}) if "faces" in table else table


def select_transitions(metrics: pd.DataFrame, groups: Sequence[AgeRange]) -> pd.DataFrame:
    """Return the rows of `metrics` for all faces and a change of group, named in the column `move`."""
    rows = (
        metrics[metrics["subgroup"] == ALL]
        .query("start != target")
        .sort_values(["start", "target"], kind="stable")
    )
    transitions = zip(rows["start"], rows["target"], strict=True)
    return rows.assign(
        move=[format_transition(groups[source], groups[target]) for source, target in transitions]
    )


def format_transition(source: AgeRange, target: AgeRange) -> str:
    """Return a name such as `14-30 to 51+`."""
    return f"{format_age_group(source)} to {format_age_group(target)}"


def select_columns(table: pd.DataFrame, keys: Sequence[str], metric_names: Sequence[str]) -> pd.DataFrame:
    """Return the columns `keys` of `table`, and each measured metric with its interval.

    The result is empty if none of `metric_names` was measured.
    """
    names = [f"{name}{suffix}" for name in metric_names for suffix in ("", *INTERVAL_SUFFIXES)]
    values = table.filter(names).dropna(axis="columns", how="all")
    return values if values.empty else pd.concat([table[list(keys)], values], axis="columns")


def _build_similarity_table(scores: EvaluationScores, groups: Sequence[AgeRange]) -> pd.DataFrame:
    rows = []
    for pair in scores.similarities.itertuples():
        names = (
            format_age_group(groups[group]) + "*" * (group == pair.start)
            for group in (pair.first, pair.second)
        )
        source_name = format_age_group(groups[pair.start])
        rows.append(
            {
                "group": source_name,
                "pair": " vs ".join(names),
                "system": pair.system,
                "similarity": pair.similarity,
            }
        )
    return pd.DataFrame(rows)


def _build_real_table(scores: EvaluationScores, groups: Sequence[AgeRange]) -> pd.DataFrame:
    quality = {row["target"]: row for row in scores.quality.to_dict("records") if row["system"] == REAL}
    rows = []
    for group, real in scores.real.groupby("group"):
        age_min, age_max = groups[group]
        metrics = {
            "group": format_age_group(groups[group]),
            "faces": len(real),
            "judged_age": real["age"].mean(),
            "in_group": real["age"].between(age_min, age_max + 1, inclusive="left").mean(),
            "detected": real["detected"].mean(),
        }
        rows.append(quality.get(group, {}) | metrics)
    metric_names = ("faces", "judged_age", "in_group", "detected", *QUALITY_METRICS)
    return select_columns(pd.DataFrame(rows), ["group"], metric_names)
