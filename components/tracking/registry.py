"""The `register` stage: add a generator and its age estimator to MLflow's registry, without duplicates.

Whatever needs torch is imported where it is used, because a repeated registration needs none of it.
"""

import html
import logging
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mlflow
from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion

from ..errors import FaceageError
from ..settings import Settings
from ..storage.files import hash_files, read_json
from .champion import Decision, Verdict, format_model_uri, get_champion, update_champion_alias
from .run_logger import PROVENANCE_FILE, WEIGHTS_HASH_TAG, RunLogger

DATA_HASH_TAG = "data_hash"
# In evaluation/report.html. DVC caches that file before a version exists, so only MLflow's copy names one.
REPORT_PLACEHOLDER = "<!-- registration -->"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Registration:
    """A registered generator version, and the MLflow run that trained it."""

    uri: str
    experiment_id: str
    run_id: str
    is_champion: bool


@dataclass(frozen=True)
class ComparisonInputs:
    """The settings, the stage outputs and the API cache with which a version and the champion are scored."""

    settings: Settings
    align_directory: Path
    split_directory: Path
    shard_directory: Path
    api_cache_directory: Path


def register_models(
    tracking_uri: str,
    dataset: str,
    model: str,
    *,
    report_directory: Path,
    estimator_directory: Path,
    generator_directory: Path,
    evaluation_directory: Path,
    comparison_inputs: ComparisonInputs,
) -> Registration:
    """Register `<model>-<dataset>` and `age-judge-<dataset>` at `tracking_uri`, and update their aliases.

    The directories are the outputs of the `report`, `judge`, `train` and `evaluate` stages.
    """
    estimator_metrics = read_json(estimator_directory / "metrics.json")
    estimator_verdict = Verdict(
        read_json(estimator_directory / PROVENANCE_FILE)["data_hash"],
        estimator_metrics["validation"]["mean_absolute_error"],
        [],
    )
    metrics = read_json(evaluation_directory / "metrics.json") | read_json(
        generator_directory / "metrics.json"
    )
    stored_verdict = read_json(evaluation_directory / "verdict.json")
    verdict = Verdict(stored_verdict["contest"], stored_verdict["age_error"], stored_verdict["objections"])
    register_version = partial(_register_version, tracking_uri, comparison_inputs.split_directory)
    try:
        run, version = register_version(f"age-judge-{dataset}", estimator_directory, estimator_metrics)
        challenge = partial(_challenge_champion, run, comparison_inputs, estimator_directory)
        update_champion_alias(run.client, version, estimator_verdict, partial(challenge, None))

        run, version = register_version(f"{model}-{dataset}", generator_directory, metrics)
        _log_reports(run, version, evaluation_directory, report_directory)
        challenge = partial(_challenge_champion, run, comparison_inputs, estimator_directory)
        update_champion_alias(run.client, version, verdict, partial(challenge, generator_directory))
        champion = get_champion(run.client, version.name)
    except MlflowException as error:
        raise FaceageError(
            f"MLflow failed; run again to register without retraining. {error.message}"
        ) from error
    uri = format_model_uri(version)
    if champion:
        logger.info(
            f"register: this run is version {version.version}, and the champion is version {champion}"
        )
    else:
        logger.info(f"register: no version is champion. Use {uri}")
    return Registration(uri, run.experiment_id, run.id, champion == str(version.version))


def _register_version(
    tracking_uri: str, split_directory: Path, name: str, stage_directory: Path, metrics: dict
) -> tuple[RunLogger, ModelVersion]:
    """Complete the run of the training in `stage_directory`, and find or create its version of `name`."""
    weights_hash = hash_files(stage_directory / "model")
    run = RunLogger(tracking_uri, name, read_json(stage_directory / PROVENANCE_FILE), weights_hash)
    run.copy_training(stage_directory)
    run.log_results(metrics)
    versions = run.client.search_model_versions(
        f"name = '{name}' AND tags.{WEIGHTS_HASH_TAG} = '{weights_hash}'"
    )
    if versions:
        version = versions[0]
    else:
        from ..evaluation.training_faces import write_training_faces
        from ..inference.mlflow_packaging import log_model

        model_info = log_model(stage_directory / "model", name, run.id, metrics)
        with tempfile.TemporaryDirectory() as temp_directory:
            path = write_training_faces(split_directory, Path(temp_directory))
            run.client.log_model_artifact(model_info.model_id, str(path))
        if not run.client.search_registered_models(f"name = '{name}'"):
            run.client.create_registered_model(name)
        tags = {WEIGHTS_HASH_TAG: weights_hash}
        version = run.client.create_model_version(
            name, model_info.model_uri, run.id, tags, model_id=model_info.model_id
        )
    run.client.set_terminated(run.id)
    return run, version


def _log_reports(
    run: RunLogger, version: ModelVersion, evaluation_directory: Path, report_directory: Path
) -> None:
    """Copy both reports to `run`, and name the run and `version` in the evaluation report."""
    run.log_directory(evaluation_directory, "evaluation")
    run.log_directory(report_directory, "data")
    run_name = run.client.get_run(run.id).info.run_name
    sentence = html.escape(f'Version {version.version} of {version.name}, from the run "{run_name}".')
    page = (evaluation_directory / "report.html").read_text("utf-8")
    run.client.log_text(run.id, page.replace(REPORT_PLACEHOLDER, sentence), "evaluation/report.html")


def _challenge_champion(
    run: RunLogger,
    inputs: ComparisonInputs,
    estimator_directory: Path,
    generator_directory: Path | None,
    champion: ModelVersion,
) -> Decision:
    """Compare `champion` with `run`'s generator or, if `generator_directory` is None, with its estimator."""
    from ..evaluation.champion_comparison import (
        IncomparableError,
        StoredChampion,
        compare_estimators,
        compare_generators,
    )
    from ..evaluation.comparison import describe_difference
    from ..evaluation.training_faces import read_training_faces

    logger.info(f"register: comparing with the champion, {format_model_uri(champion)}")
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            try:
                directory = Path(
                    mlflow.artifacts.download_artifacts(format_model_uri(champion), dst_path=temp_directory)
                )
            except (MlflowException, OSError) as error:
                raise IncomparableError(f"its files cannot be downloaded ({error})") from error
            training_digests = read_training_faces(directory)
            # With the same data, its validation faces are this run's.
            if training_digests is None and not _has_same_data(run.client, run.id, champion.run_id):
                raise IncomparableError(
                    "it was trained on other data, and has no record of its training photos"
                )
            stored_champion = StoredChampion(directory, training_digests or frozenset())
            if generator_directory:
                difference = compare_generators(
                    inputs.settings,
                    stored_champion,
                    generator_directory=generator_directory,
                    shard_directory=inputs.shard_directory,
                    estimator_directory=estimator_directory,
                    api_cache_directory=inputs.api_cache_directory,
                )
            else:
                difference = compare_estimators(
                    inputs.settings,
                    stored_champion,
                    estimator_directory=estimator_directory,
                    align_directory=inputs.align_directory,
                    split_directory=inputs.split_directory,
                )
    except IncomparableError as error:
        return Decision(
            False, f"it cannot be compared with the champion, version {champion.version}: {error}"
        )
    is_better = difference.difference_high < 0
    relation = "beats" if is_better else "does not beat"
    return Decision(is_better, f"it {relation} version {champion.version}: {describe_difference(difference)}")


def _has_same_data(client: MlflowClient, run_id: str, other_run_id: str | None) -> bool:
    if not other_run_id:
        return False
    try:
        first, second = (client.get_run(key).data.tags.get(DATA_HASH_TAG) for key in (run_id, other_run_id))
    except MlflowException:  # `mlflow gc` has removed the other run.
        return False
    return first == second
