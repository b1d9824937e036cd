"""Per-face scores. Faces of the youngest and the oldest age group are generated at every age group."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pandas as pd

from ..data.crop_dataset import CropDataset
from ..imaging.decoding import ImageArray
from ..progress import Progress
from .evaluators import Evaluators, FaceScores
from .image_quality import compute_fid, compute_inception_score, compute_kid
from .verifiers import Verifier

# Maps dataset row indices and a target group to output images, or to None for an unsupported transition.
AgingMethod = Callable[[np.ndarray, int], ImageArray | None]

# The reserved values of the column `system`, which names the method.
MODEL = "model"
INPUT = "return the input"
REAL = "real faces"
# The columns that identify a method's transition. `start` and `target` hold group indices.
TRANSITION_COLUMNS = ["system", "start", "target"]
AGE_COLUMNS = ["low", "age", "high"]
BATCH_SIZE = 32
MIN_QUALITY_FACES = 10


@dataclass(frozen=True)
class EvaluationScores:
    """The scores of one or more methods on one dataset, before aggregation."""

    real: pd.DataFrame  # One row for each real face: its labels, `AGE_COLUMNS` and `detected`.
    false_accept_rates: list[float] = field(default_factory=list)  # Those that have a threshold.
    outputs: pd.DataFrame = field(default_factory=pd.DataFrame)  # One row per method, face and target.
    quality: pd.DataFrame = field(default_factory=pd.DataFrame)  # One row per method and transition.
    similarities: pd.DataFrame = field(default_factory=pd.DataFrame)  # Between two ages of one face.


def score_methods(
    evaluators: Evaluators,
    faces: CropDataset,
    methods: Mapping[str, AgingMethod],
    faces_per_group: int,
    reference_faces: CropDataset | None = None,
    input_rows: Collection[int] | None = None,
) -> EvaluationScores:
    """Score `methods`, and the baseline `INPUT`, on up to `faces_per_group` of `faces` from each group.

    `reference_faces` are other real faces, for the real-against-real FID and KID.
    If `input_rows` is given, only those rows of `faces` are inputs.
    """
    labels = sample_faces(faces, faces_per_group, evaluators.uploads_faces, input_rows)
    if labels.empty:
        return EvaluationScores(labels.assign(age=np.nan))
    real_scores = score_real_faces(evaluators, faces, labels)
    real = labels.assign(detected=real_scores.detected)
    real[AGE_COLUMNS] = real_scores.age_quantiles
    scores_by_group = {
        group: real_scores.select_rows((real["group"] == group).to_numpy()) for group in set(real["group"])
    }
    rates = []
    if evaluators.verifier:
        person_ids = pd.factorize(real["person"])[0]
        rates = evaluators.verifier.calibrate_thresholds(real_scores.identities, person_ids)

    is_input = real["age"].notna() & real["group"].isin((0, len(faces.spec.groups) - 1))
    is_input &= input_rows is None or real["row"].isin(input_rows)
    progress = Progress("evaluate: outputs", is_input.sum() * len(faces.spec.groups) * len(methods), "faces")
    outputs = []
    quality = []
    similarities: list[dict] = []
    for source_group, inputs in real[is_input].groupby("group"):
        input_scores = real_scores.select_rows(real.index.isin(inputs.index))
        scores_by_method = {
            name: score_outputs(evaluators, faces, method, inputs["row"].to_numpy(), progress)
            for name, method in methods.items()
        }
        scores_by_method[INPUT] = dict.fromkeys(range(len(faces.spec.groups)), input_scores)
        for name, scores_by_target in scores_by_method.items():
            keys = {"system": name, "start": source_group}
            for target, output_scores in scores_by_target.items():
                rows = build_output_rows(evaluators.verifier, inputs, input_scores, output_scores)
                outputs.append(rows.assign(**keys, target=target))
                real_features = scores_by_group[target].features if target in scores_by_group else None
                quality.append(keys | {"target": target} | _compute_quality(output_scores, real_features))
            pairs = _compare_ages(evaluators.verifier, scores_by_target | {source_group: input_scores})
            similarities += (keys | pair for pair in pairs)
    if reference_faces:
        quality += score_real_baseline(evaluators, scores_by_group, reference_faces, faces_per_group)
    output_rows = pd.concat(outputs, ignore_index=True) if outputs else pd.DataFrame()
    return EvaluationScores(real, rates, output_rows, pd.DataFrame(quality), pd.DataFrame(similarities))


def sample_faces(
    faces: CropDataset,
    faces_per_group: int,
    skip_private: bool,
    preferred_rows: Collection[int] | None = None,
) -> pd.DataFrame:
    """Return the labels and `row` index of the first `faces_per_group` faces of each age group.

    `preferred_rows` come first. `skip_private` omits the photos whose terms forbid sharing them.
    """
    labels = faces.labels.to_pandas().rename_axis("row").reset_index()
    labels["person"] = labels["person"].fillna(labels["digest"])
    labels = labels[~(labels["private"] & skip_private)]
    labels = labels.sort_values("row", key=lambda rows: ~rows.isin(preferred_rows or ()), kind="stable")
    return labels.groupby("group").head(faces_per_group).reset_index(drop=True)


def score_real_faces(evaluators: Evaluators, faces: CropDataset, labels: pd.DataFrame) -> FaceScores:
    """Return the scores of the `faces` that `labels`, a result of `sample_faces`, lists."""
    progress = Progress("evaluate: real faces", len(labels), "faces")
    batches = faces.iter_batches(labels["row"].to_numpy())
    return evaluators.score_images(_track_progress(batches, progress), faces.spec.crop)


def score_outputs(
    evaluators: Evaluators, faces: CropDataset, method: AgingMethod, rows: np.ndarray, progress: Progress
) -> dict[int, FaceScores]:
    """Return the scores of `method`'s outputs for `rows` of `faces`, by supported target group."""
    batches_by_target = defaultdict(list)
    for offset in range(0, len(rows), BATCH_SIZE):
        batch_rows = rows[offset : offset + BATCH_SIZE]
        for target in range(len(faces.spec.groups)):
            if (images := method(batch_rows, target)) is not None:
                batches_by_target[target].append(evaluators.score_images([images], faces.spec.crop))
            progress.advance(len(batch_rows))
    return {target: FaceScores.concatenate_batches(batches) for target, batches in batches_by_target.items()}


def score_real_baseline(
    evaluators: Evaluators,
    scores_by_group: Mapping[int, FaceScores],
    reference_faces: CropDataset,
    faces_per_group: int,
) -> Iterator[dict]:
    """Yield each group's image-quality metrics for real faces, with FID and KID to `reference_faces`."""
    if not evaluators.inception:
        return
    for group, labels in sample_faces(reference_faces, faces_per_group, evaluators.uploads_faces).groupby(
        "group"
    ):
        if group in scores_by_group:
            batches = reference_faces.iter_batches(labels["row"].to_numpy())
            features = np.concatenate([evaluators.inception(images)[0] for images in batches])
            keys = {"system": REAL, "start": group, "target": group}
            yield keys | _compute_quality(scores_by_group[group], features)


def build_output_rows(
    verifier: Verifier | None, inputs: pd.DataFrame, input_scores: FaceScores, output_scores: FaceScores
) -> pd.DataFrame:
    """Return the rows `inputs` with their outputs' ages and verification results.

    An output with no detected face is a failure: it keeps its input's age, and is not verified.
    """
    detected = output_scores.detected
    rows = inputs.assign(input_age=inputs["age"], detected=detected).reset_index(drop=True)
    rows[AGE_COLUMNS] = np.where(detected[:, None], output_scores.age_quantiles, input_scores.age_quantiles)
    if not verifier:
        return rows
    decisions = verifier.compare_faces(input_scores.identities, output_scores.identities)
    decisions.loc[~detected, decisions.columns != "similarity"] = False
    return rows.join(decisions)


def _track_progress(batches: Iterator[ImageArray], progress: Progress) -> Iterator[ImageArray]:
    for batch in batches:
        yield batch
        progress.advance(len(batch))


def _compute_quality(scores: FaceScores, real_features: np.ndarray | None) -> dict[str, float]:
    """Return the Inception Score, FID and KID, each if there are enough faces for it."""
    if not scores.features.size or len(scores.features) < MIN_QUALITY_FACES:
        return {}
    score_mean, score_std = compute_inception_score(scores.class_probabilities)
    metrics = {"inception_score": score_mean, "inception_spread": score_std}
    if real_features is not None and len(real_features) >= MIN_QUALITY_FACES:
        metrics["fid"] = compute_fid(scores.features, real_features)
        metrics["kid"] = compute_kid(scores.features, real_features)
    return metrics


def _compare_ages(verifier: Verifier | None, scores_by_group: Mapping[int, FaceScores]) -> Iterator[dict]:
    """Yield the mean similarity between the same faces at each pair of age groups."""
    if not verifier:
        return
    for first, second in combinations(sorted(scores_by_group), 2):
        results = verifier.compare_faces(
            scores_by_group[first].identities, scores_by_group[second].identities
        )
        yield {"first": first, "second": second, "similarity": results["similarity"].mean()}
