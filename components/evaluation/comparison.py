"""`faceage compare`: stored generators under the same evaluators and on the same faces."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..age_groups import format_age_group
from ..data.crop_dataset import CropDataset
from ..errors import FaceageError
from ..generation.sample_grid import render_image_table
from ..generation.trained_generator import TrainedGenerator
from ..imaging.crop_spec import DatasetSpec
from ..runtime.devices import select_device
from ..settings import ComputeSettings, EvaluateSettings
from ..storage.model_uri import open_model_directory
from .api_usage import log_api_calls
from .evaluators import Evaluators
from .generator_method import GeneratorMethod
from .metrics import CURVE_METRICS, TRANSITION_METRICS, PairedDifference, compute_paired_difference
from .report import encode_data_url, write_report_files
from .results import EvaluationResults, evaluate_methods
from .training_faces import read_training_faces

GRID_ROWS_PER_GROUP = 3


@dataclass(frozen=True)
class ComparedModel:
    """A generator, and the digests of the photos that it was trained on, or None if they are unknown."""

    generator: TrainedGenerator
    training_digests: frozenset[str] | None


def load_compared_model(name: str, compute: ComputeSettings) -> ComparedModel:
    """Load the generator `name`, a directory or an MLflow URI."""
    with open_model_directory(name) as model_directory:
        generator = TrainedGenerator.load(
            model_directory, select_device(compute), precision=compute.precision
        )
        # In an MLflow model, the model directory is artifacts/model.
        return ComparedModel(generator, read_training_faces(model_directory.parent.parent))


def compare_models(
    settings: EvaluateSettings,
    evaluators: Evaluators,
    faces: CropDataset,
    models: Mapping[str, ComparedModel],
) -> EvaluationResults:
    """Return the results of `models` on those of `faces` that none of them is known to have trained on."""
    training_digests = set().union(*(model.training_digests or () for model in models.values()))
    digests = faces.labels["digest"].to_pylist()
    input_rows = {row for row, digest in enumerate(digests) if digest not in training_digests}
    methods = {name: GeneratorMethod(model.generator, faces) for name, model in models.items()}
    log_api_calls(settings, [faces], len(methods))
    return evaluate_methods(settings, evaluators, faces, methods, input_rows=input_rows)


def compute_ranking_difference(
    results: EvaluationResults, models: Mapping[str, ComparedModel], name: str, reference: str
) -> PairedDifference | None:
    """Return the model `name` minus the model `reference` in the error that ranks them, if it was measured.

    That is `curve_error` if both take an age in years and it was measured, and otherwise `age_error`.
    """
    are_continuous = all(models[key].generator.is_age_continuous for key in (name, reference))
    metrics = ("curve_error", "age_error") if are_continuous else ("age_error",)
    differences = (
        compute_paired_difference(results.face_metrics, metric, name, reference) for metric in metrics
    )
    return next(filter(None, differences), None)


def describe_difference(difference: PairedDifference) -> str:
    """Return a clause that states both means of an error in years, and the interval of their `difference`."""
    return (
        f"{difference.metric} is {difference.value:.2f} against {difference.reference_value:.2f} years "
        f"on the same {difference.faces:,} faces (95% interval of the difference: "
        f"{difference.difference_low:+.2f} to {difference.difference_high:+.2f})"
    )


def describe_framing_mismatch(model_spec: DatasetSpec, dataset_spec: DatasetSpec) -> str | None:
    """Return why faces of `dataset_spec` put a model of `model_spec` at a disadvantage, or None."""
    if model_spec.crop.margin != dataset_spec.crop.margin:
        return (
            f"its align.margin is {model_spec.crop.margin:g}, "
            f"and that of these faces is {dataset_spec.crop.margin:g}"
        )
    if model_spec.removes_background != dataset_spec.removes_background:
        return "either its training faces or these faces have their background removed, but not both"
    return None


def write_comparison(
    settings: EvaluateSettings,
    title: str,
    evaluators: Evaluators,
    faces: CropDataset,
    models: Mapping[str, ComparedModel],
    output_directory: Path,
) -> list[str]:
    """Compare `models` on `faces`, each with the first, and write the report `title` to `output_directory`.

    Returns one sentence for each model after the first, which says whether it is better.
    """
    results = compare_models(settings, evaluators, faces, models)
    if results.face_metrics.empty:
        raise FaceageError(
            "The test split has no face in its youngest or oldest age group that no model trained on. "
            "Choose another dataset with --dataset."
        )
    reference, *other_names = models
    differences = [
        {"system": name} | asdict(difference)
        for name in other_names
        for metric in (*TRANSITION_METRICS, *CURVE_METRICS)
        if (difference := compute_paired_difference(results.face_metrics, metric, name, reference))
    ]
    conclusions = [_describe_ranking(results, models, name, reference) for name in other_names]
    output_directory.mkdir(parents=True, exist_ok=True)
    grid = _render_shared_grid(results, models)
    if grid:
        (output_directory / "grid.png").write_bytes(grid)
    write_report_files(
        "evaluation/comparison.html",
        results,
        evaluators,
        output_directory,
        extra_tables={"differences": pd.DataFrame(differences)},
        title=title,
        conclusions=conclusions,
        caveats={name: _list_caveats(model, faces) for name, model in models.items()},
        grid=grid and encode_data_url(grid),
    )
    return conclusions


def _describe_ranking(
    results: EvaluationResults, models: Mapping[str, ComparedModel], name: str, reference: str
) -> str:
    difference = compute_ranking_difference(results, models, name, reference)
    if not difference:
        return f"{name} and {reference} have no target age group in common in this dataset."
    relation = "does not differ measurably from"
    if difference.difference_high < 0:
        relation = "is more accurate in age than"
    elif difference.difference_low > 0:
        relation = "is less accurate in age than"
    return f"{name} {relation} {reference}: {describe_difference(difference)}."


def _list_caveats(model: ComparedModel, faces: CropDataset) -> list[str]:
    caveats = []
    if model.training_digests is None:
        caveats.append("It has no record of its training photos, so some of these faces may be among them.")
    if mismatch := describe_framing_mismatch(model.generator.spec, faces.spec):
        caveats.append(f"It is at a disadvantage, because {mismatch}.")
    return caveats


def _render_shared_grid(results: EvaluationResults, models: Mapping[str, ComparedModel]) -> bytes | None:
    """Return a PNG with a column for each age group and model, or None if every input is private."""
    inputs = results.scores.outputs.query("not private").drop_duplicates("row")
    rows = inputs.groupby("group").head(GRID_ROWS_PER_GROUP)["row"].to_numpy()
    if not len(rows):
        return None
    columns: list[tuple[str, np.ndarray]] = [("input", results.faces.load_images(rows))]
    methods = [GeneratorMethod(model.generator, results.faces) for model in models.values()]
    for target, group in enumerate(results.faces.spec.groups):
        for number, method in enumerate(methods, 1):
            images = method(rows, target)
            if images is not None:
                columns.append((f"#{number}: {format_age_group(group)}", images))
    return render_image_table(columns)
