"""The `evaluate` stage: champion criteria on the validation split, and a report on the test split."""

import logging
from pathlib import Path

import pandas as pd

from ..data.crop_dataset import CropDataset
from ..generation.trained_generator import TrainedGenerator
from ..runtime.devices import select_device
from ..settings import Settings
from ..storage.files import hash_bytes, hash_files, read_json, write_json
from ..storage.history import read_history
from .api_usage import log_api_calls
from .evaluators import Evaluators
from .generator_method import GeneratorMethod
from .metrics import compute_estimator_error
from .promotion import check_promotion_criteria
from .report import write_report
from .report_tables import select_transitions
from .results import EvaluationResults, evaluate_methods
from .scoring import INPUT, MODEL

LOGGED_METRICS = [
    "judged_age",
    "real_age",
    "gap",
    "age_error",
    "shift_share",
    "in_group",
    "verified",
    "kid",
    "fid",
]
# Few enough for `dvc metrics show` to fit a terminal.
SUMMARY_METRICS = ("age_error", "curve_error", "shift_share", "verified", "kid")

logger = logging.getLogger(__name__)


def evaluate_generator(
    settings: Settings,
    name: str,
    *,
    shard_directory: Path,
    generator_directory: Path,
    estimator_directory: Path,
    api_cache_directory: Path,
    output_directory: Path,
) -> None:
    """Score the generator of the pipeline `name`, and write its report, metrics and verdict.

    `shard_directory`, `generator_directory` and `estimator_directory` are the outputs of the `shard`,
    `train` and `judge` stages. `api_cache_directory` holds the responses of cloud APIs.
    """
    evaluators = Evaluators.load(settings, estimator_directory, api_cache_directory)
    device = select_device(settings.compute)
    generator = TrainedGenerator.load(
        generator_directory / "model", device, precision=settings.compute.precision
    )
    validation_faces = CropDataset(shard_directory / "validation")
    test_faces = CropDataset(shard_directory / "test")
    log_api_calls(settings.evaluate, [validation_faces, test_faces])

    # The validation split: the champion criteria.
    methods = {MODEL: GeneratorMethod(generator, validation_faces)}
    validation = evaluate_methods(settings.evaluate, evaluators, validation_faces, methods)
    failed_checks = check_promotion_criteria(validation, settings)
    # Two errors are comparable only if their estimator and their faces, and so this key, are equal.
    faces_hash = hash_files(shard_directory / "validation")
    comparison_key = f"{evaluators.age_backend.fingerprint} {faces_hash} {settings.evaluate.faces_per_group}"
    verdict = {
        "contest": hash_bytes(comparison_key.encode()),
        "age_error": validation.summarize_method(MODEL).get("age_error"),
        "objections": failed_checks,
    }
    write_json(output_directory / "verdict.json", verdict)

    # The test split: the report.
    methods = {MODEL: GeneratorMethod(generator, test_faces)}
    test = evaluate_methods(
        settings.evaluate, evaluators, test_faces, methods, CropDataset(shard_directory / "train")
    )
    if settings.evaluate.judge:
        estimator_metrics = compute_estimator_error(test.scores)
    else:
        estimator_metrics = read_json(estimator_directory / "metrics.json")["test"]
    write_report(
        settings,
        f"{name} on its test split",
        evaluators,
        test,
        generator,
        generator_directory=generator_directory,
        estimator_metrics=estimator_metrics,
        failed_checks=failed_checks,
        output_directory=output_directory,
    )

    # The metrics and plots of DVC and MLflow.
    transitions = _summarize_transitions(test)
    metrics: dict[str, dict] = {"judge": estimator_metrics} | {
        split: {"model": results.summarize_method(MODEL), "input": results.summarize_method(INPUT)}
        for split, results in (("validation", validation), ("test", test))
    }
    # MLflow's metric names cannot hold a plus sign.
    metrics["test"]["moves"] = {
        transition.replace("+", "-up"): row.dropna().to_dict() for transition, row in transitions.iterrows()
    }
    write_json(output_directory / "metrics.json", metrics)
    summary = {key: value for key, value in metrics["test"]["model"].items() if key in SUMMARY_METRICS}
    write_json(output_directory / "summary.json", summary)
    transitions.to_csv(output_directory / "ages.csv", index_label="move")
    history = pd.DataFrame(read_history(generator_directory)).reindex(
        columns=["step", "validation_age_error"]
    )
    history.dropna().to_csv(output_directory / "training.csv", index=False)
    for transition, row in transitions.iterrows():
        logger.info(
            f"evaluate: {transition}: estimated age {row['judged_age']:.1f}, "
            f"against {row['real_age']:.1f} for real faces"
        )


def _summarize_transitions(results: EvaluationResults) -> pd.DataFrame:
    """Return the `LOGGED_METRICS` of `MODEL`, indexed by the transition's name."""
    metrics = results.transitions.reindex(columns=["system", "subgroup", "start", "target", *LOGGED_METRICS])
    transitions = select_transitions(metrics[metrics["system"] == MODEL], results.faces.spec.groups)
    return transitions.set_index("move")[LOGGED_METRICS].astype(float).round(4)
