"""The entry points of the `judge` and `train` stages."""

import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..storage.files import write_json
from ..tracking.run_logger import PROVENANCE_FILE, RunLogger, stream_to_mlflow
from .abandoned_runs import mark_run_active
from .addresses import MLFLOW_RUN_PREFIX, get_mlflow_run_url
from .params import resolve_settings
from .stage_context import StageContext
from .work_directory import (
    Provenance,
    prepare_estimator_training,
    prepare_gan_training,
)
from .workspace import Workspace

logger = logging.getLogger(__name__)


def run_judge(context: StageContext) -> Path:
    """Train the age estimator, and return its work directory."""
    _set_kernel_cache(context.workspace)
    from ..evaluation.evaluators import check_evaluators
    from ..training.train_age_estimator import train_age_estimator

    check_evaluators(context.settings, context.workspace.api_cache_directory)
    align_directory = context.get_dataset_output("align")
    split_directory = context.get_dataset_output("split")
    work_directory, provenance = prepare_estimator_training(
        context, align_directory=align_directory, split_directory=split_directory
    )
    train_age_estimator(
        context.settings.judge,
        context.settings.compute,
        align_directory=align_directory,
        split_directory=split_directory,
        work_directory=work_directory,
        output_directory=context.output_directory,
    )
    write_json(context.output_directory / PROVENANCE_FILE, asdict(provenance))
    return work_directory


def run_train(context: StageContext) -> Path:
    """Train the GAN, and return its work directory."""
    work_directory, provenance = _prepare_training(context)
    _train_with_tracking(context, work_directory, provenance, context.output_directory)
    write_json(context.output_directory / PROVENANCE_FILE, asdict(provenance))
    write_json(_get_published_marker(context, provenance), provenance.name)
    return work_directory


def train_trial(workspace: Workspace, dataset: str, model: str, overrides: Mapping[str, Any] | None) -> None:
    """Bring a trial's work directory to its last step, unless its output is already in DVC's cache."""
    settings = resolve_settings(workspace.params_path, dataset, overrides)
    context = StageContext(workspace, "train", dataset, model, settings)
    work_directory, provenance = _prepare_training(context)
    if not _get_published_marker(context, provenance).exists():
        with tempfile.TemporaryDirectory() as temp_directory:
            _train_with_tracking(context, work_directory, provenance, Path(temp_directory))


def _get_published_marker(context: StageContext, provenance: Provenance) -> Path:
    return context.workspace.state_directory / "published" / f"{provenance.key}.json"


def _prepare_training(context: StageContext) -> tuple[Path, Provenance]:
    _set_kernel_cache(context.workspace)
    from ..evaluation.preflight import check_before_training

    directories = _get_training_inputs(context)
    check_before_training(
        context.settings, **directories, api_cache_directory=context.workspace.api_cache_directory
    )
    return prepare_gan_training(context, **directories)


def _get_training_inputs(context: StageContext) -> dict[str, Path]:
    return {
        "shard_directory": context.get_model_output("shard"),
        "estimator_directory": context.get_dataset_output("judge"),
    }


def _train_with_tracking(
    context: StageContext, work_directory: Path, provenance: Provenance, output_directory: Path
) -> None:
    from ..training.train_gan import train_gan

    workspace = context.workspace

    def log_run_url(run: RunLogger) -> None:
        logger.info("%s%s", MLFLOW_RUN_PREFIX, get_mlflow_run_url(workspace, run.experiment_id, run.id))

    with (
        mark_run_active(workspace, "mlflow", provenance.key),
        stream_to_mlflow(
            workspace.tracking_uri, context.pipeline_name, asdict(provenance), work_directory, log_run_url
        ),
    ):
        train_gan(
            context.model,
            getattr(context.settings, context.model),
            context.settings.compute,
            **_get_training_inputs(context),
            work_directory=work_directory,
            output_directory=output_directory,
        )


def _set_kernel_cache(workspace: Workspace) -> None:
    """Keep compiled kernels in the workspace. Call this before torch is imported, which sets a default."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(workspace.state_directory / "kernels"))
