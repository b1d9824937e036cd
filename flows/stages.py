"""The entry point of each stage in dvc.yaml, and the publication of its output.

Each function imports its stage's code when it runs, since most stages need no torch, Ray or MLflow.
"""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import FaceageError
from ..storage.files import flatten_mapping, sync_files, write_json
from ..tracking.run_logger import set_run_tags
from .ingest_checks import check_any_model_fits, protect_private_crops
from .params import resolve_settings
from .pretrained_networks import check_pretrained_networks
from .stage_context import StageContext
from .training_stages import run_judge, run_train, train_trial
from .work_directory import (
    prepare_cache_directory,
    release_work_directory,
)
from .workspace import Workspace

logger = logging.getLogger(__name__)


def run_stage(
    workspace: Workspace, stage: str, dataset: str, model: str, overrides: Mapping[str, Any] | None = None
) -> None:
    """Run `stage` on `dataset`. `model` is empty for a shared stage.

    `overrides` apply to `settings`, and to `train-trial`, which is `train` outside DVC, for a sweep.
    """
    context = StageContext(workspace, stage, dataset, model)
    if stage == "links":
        _run_links(workspace)
    elif stage == "settings":
        _run_settings(context, overrides)
    elif stage == "networks":
        check_pretrained_networks(context.settings, model)
    elif stage == "train-trial":
        train_trial(workspace, dataset, model, overrides)
    elif stage == "register":
        _run_register(context)
    elif stage in STAGE_FUNCTIONS:
        _run_and_publish(context)
    else:
        raise FaceageError(f"There is no stage {stage!r}.")


def _run_and_publish(context: StageContext) -> None:
    settings = context.settings
    shutil.rmtree(context.output_directory, ignore_errors=True)
    context.output_directory.mkdir(parents=True)
    training_directory = STAGE_FUNCTIONS[context.stage](context)
    # DVC reads the settings again when a stage ends, and would record the new ones for this output.
    if context.workspace.read_settings(context.dataset) != settings:
        raise FaceageError(f"The settings of {context.dataset} changed while {context.stage} ran. Run again.")
    destination = context.get_model_output(context.stage)
    shutil.rmtree(destination, ignore_errors=True)
    destination.parent.mkdir(exist_ok=True)
    shutil.move(context.output_directory, destination)
    sync_files(destination)
    if training_directory:
        release_work_directory(training_directory)


def _run_links(workspace: Workspace) -> None:
    from .datasets import refresh_links

    for dataset in workspace.read_pipelines().added:
        refresh_links(workspace, dataset)


def _run_settings(context: StageContext, overrides: Mapping[str, Any] | None) -> None:
    params_path = context.workspace.params_path
    original_params = params_path.read_bytes()
    settings = resolve_settings(params_path, context.dataset, overrides)
    context.workspace.write_settings(context.dataset, settings)
    if params_path.read_bytes() != original_params:
        raise FaceageError("params.yaml changed while it was read. Run again.")


def _run_ingest(context: StageContext) -> None:
    from ..data.ingest.stage import ingest_dataset
    from .datasets import find_directory_symlinks, require_dataset

    require_dataset(context.workspace, context.dataset)
    raw_directory = context.workspace.get_raw_directory(context.dataset)
    if links := find_directory_symlinks(raw_directory):
        raise FaceageError(
            f"{links[0]} is a link to a directory, in which DVC would not detect changes. "
            f"Link it with: faceage add {context.dataset} {links[0].resolve()}"
        )
    ingest_dataset(
        context.settings.ingest, raw_directory=raw_directory, output_directory=context.output_directory
    )
    protect_private_crops(context, context.output_directory)


def _run_align(context: StageContext) -> None:
    from ..data.align.stage import align_dataset

    if not context.workspace.is_locked(f"dataset-{context.dataset}"):  # A flow checks its own model.
        check_any_model_fits(context)
    align_dataset(
        context.settings.align,
        context.settings.compute,
        raw_directory=context.workspace.get_raw_directory(context.dataset),
        ingest_directory=context.get_dataset_output("ingest"),
        work_directory=prepare_cache_directory(context, context.settings.align),
        output_directory=context.output_directory,
    )


def _run_measure(context: StageContext) -> None:
    from ..data.measure.stage import measure_faces

    measure_faces(
        context.settings.measure,
        context.settings.identity,
        context.settings.compute,
        ingest_directory=context.get_dataset_output("ingest"),
        align_directory=context.get_dataset_output("align"),
        work_directory=prepare_cache_directory(context, context.settings.measure, context.settings.identity),
        output_directory=context.output_directory,
    )


def _run_clean(context: StageContext) -> None:
    from ..data.clean.stage import clean_dataset

    clean_dataset(
        context.settings.clean,
        ingest_directory=context.get_dataset_output("ingest"),
        align_directory=context.get_dataset_output("align"),
        measure_directory=context.get_dataset_output("measure"),
        output_directory=context.output_directory,
    )


def _run_split(context: StageContext) -> None:
    from ..data.split import split_dataset

    split_dataset(
        context.settings.split,
        clean_directory=context.get_dataset_output("clean"),
        output_directory=context.output_directory,
    )


def _run_report(context: StageContext) -> None:
    from ..data.report import write_data_report

    write_data_report(
        context.settings.bucket,
        context.dataset,
        align_directory=context.get_dataset_output("align"),
        clean_directory=context.get_dataset_output("clean"),
        split_directory=context.get_dataset_output("split"),
        output_directory=context.output_directory,
    )


def _run_shard(context: StageContext) -> None:
    from ..data.shard.stage import shard_dataset

    shard_dataset(
        getattr(context.settings.bucket, context.model),
        context.settings.heads,
        align_directory=context.get_dataset_output("align"),
        split_directory=context.get_dataset_output("split"),
        output_directory=context.output_directory,
    )


def _run_evaluate(context: StageContext) -> None:
    from ..evaluation.stage import evaluate_generator

    evaluate_generator(
        context.settings,
        context.pipeline_name,
        shard_directory=context.get_model_output("shard"),
        generator_directory=context.get_model_output("train"),
        estimator_directory=context.get_dataset_output("judge"),
        api_cache_directory=context.workspace.api_cache_directory,
        output_directory=context.output_directory,
    )


def _run_register(context: StageContext) -> None:
    from ..tracking.registry import ComparisonInputs, register_models

    workspace = context.workspace
    # `ingest` does this too, but not when DVC restores it from the run cache.
    protect_private_crops(context, context.get_dataset_output("ingest"))
    evaluation_directory = context.get_model_output("evaluate")
    with workspace.get_lock("registry"):
        registration = register_models(
            workspace.tracking_uri,
            context.dataset,
            context.model,
            report_directory=context.get_dataset_output("report"),
            estimator_directory=context.get_dataset_output("judge"),
            generator_directory=context.get_model_output("train"),
            evaluation_directory=evaluation_directory,
            comparison_inputs=ComparisonInputs(
                context.settings,
                align_directory=context.get_dataset_output("align"),
                split_directory=context.get_dataset_output("split"),
                shard_directory=context.get_model_output("shard"),
                api_cache_directory=workspace.api_cache_directory,
            ),
        )
    # A run's parameters are immutable, and the same run can be evaluated again with other settings.
    evaluate_settings = flatten_mapping({"evaluate": asdict(context.settings.evaluate)})
    set_run_tags(workspace.tracking_uri, registration.run_id, evaluate_settings)
    write_json(workspace.get_registration_path(context.dataset, context.model), asdict(registration))
    logger.info("register: the report of %s is %s", registration.uri, evaluation_directory / "report.html")


# The stages with an output directory. A training stage returns its work directory, to be released
# once the output is published.
STAGE_FUNCTIONS: dict[str, Callable[[StageContext], Path | None]] = {
    "ingest": _run_ingest,
    "align": _run_align,
    "measure": _run_measure,
    "clean": _run_clean,
    "split": _run_split,
    "report": _run_report,
    "shard": _run_shard,
    "judge": run_judge,
    "train": run_train,
    "evaluate": _run_evaluate,
}
