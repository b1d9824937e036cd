"""Evaluating methods on one dataset. Every report, and champion selection, starts here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pandas as pd

from ..data.crop_dataset import CropDataset
from ..settings import EvaluateSettings
from .age_curve import score_age_curves, summarize_age_curves
from .evaluators import Evaluators
from .generator_method import GeneratorMethod
from .metrics import ALL, HEADLINE_METRICS, aggregate_overall, aggregate_transitions, compute_face_metrics
from .scoring import AgingMethod, EvaluationScores, score_methods


@dataclass(frozen=True)
class EvaluationResults:
    """The scores and metrics of some methods on `faces`. `<metric>_low` and `_high` bound a 95 % interval."""

    faces: CropDataset
    scores: EvaluationScores
    face_metrics: pd.DataFrame  # Per face, for the transitions to other groups and for the age curve.
    transitions: pd.DataFrame  # One row for each method, transition and subgroup.
    age_curve: pd.DataFrame  # One row for each method and requested age.
    overall: pd.DataFrame  # One row for each method and subgroup.

    def get_overall_metrics(self, method: str) -> dict[str, float]:
        """Return the measured metrics of `method` on all faces, with their intervals."""
        rows = self.overall[(self.overall["system"] == method) & (self.overall["subgroup"] == ALL)]
        return rows.drop(columns=["system", "subgroup"]).mean().dropna().to_dict()

    def summarize_method(self, method: str) -> dict[str, float]:
        """Return the measured `HEADLINE_METRICS` of `method`, rounded to four decimals."""
        metrics = self.get_overall_metrics(method)
        return {name: round(metrics[name], 4) for name in HEADLINE_METRICS if name in metrics}


def evaluate_methods(
    settings: EvaluateSettings,
    evaluators: Evaluators,
    faces: CropDataset,
    methods: Mapping[str, AgingMethod],
    reference_faces: CropDataset | None = None,
    input_rows: Collection[int] | None = None,
) -> EvaluationResults:
    """Return the results of `methods` on `faces`. Only a `GeneratorMethod` gets an age curve.

    `reference_faces` and `input_rows` are passed to `score_methods`.
    """
    scores = score_methods(evaluators, faces, methods, settings.faces_per_group, reference_faces, input_rows)
    inputs = scores.real.dropna(subset="age")
    if input_rows is not None:
        inputs = inputs[inputs["row"].isin(input_rows)]
    inputs = inputs.groupby("group").head(settings.curve_faces_per_group)
    generators = {name: method for name, method in methods.items() if isinstance(method, GeneratorMethod)}
    return aggregate_scores(
        faces, scores, score_age_curves(evaluators.age_backend, generators, inputs, scores.real)
    )


def aggregate_scores(
    faces: CropDataset, scores: EvaluationScores, curve_metrics: pd.DataFrame
) -> EvaluationResults:
    """Return the results of `scores` on `faces`, and of `curve_metrics` from `score_age_curves`."""
    face_metrics = compute_face_metrics(scores, faces.spec.groups)
    transitions = aggregate_transitions(face_metrics, scores.quality)
    if not face_metrics.empty:
        face_metrics = pd.concat([face_metrics.query("start != target"), curve_metrics], ignore_index=True)
    overall = aggregate_overall(face_metrics, scores.quality)
    return EvaluationResults(
        faces, scores, face_metrics, transitions, summarize_age_curves(curve_metrics), overall
    )
