"""The directories from which long stages resume, named by a hash of their code, settings and inputs."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..settings import RECIPES, GanSettings, JudgeSettings, Settings
from ..storage.files import flatten_mapping, hash_bytes, hash_files
from ..storage.history import read_history
from .stage_context import StageContext

DATA_SECTIONS = ("ingest", "align", "identity", "measure", "clean", "split", "heads")
SOURCE_KEYS = {"source", *(f"{model}.source" for model in RECIPES)}  # A custom recipe's code, not a value.
EXTENDABLE_SUFFIX = ".any-length"  # Of a training directory that runs of any step count share.
FINISHED_MARKER = ".finished"
MAX_RUN_NAME_LENGTH = 250  # The width of MLflow's column.


@dataclass(frozen=True)
class Provenance:
    """What a training was made from. The field names are the keys of `provenance.json`."""

    key: str  # The hash of the code, the settings and every input. It identifies the MLflow run.
    data_hash: str
    code_hash: str
    name: str  # The MLflow run's name.
    settings: dict[str, Any]  # The MLflow run's parameters.


def prepare_cache_directory(context: StageContext, *sections: object) -> Path:
    """Return the directory of finished parts for the settings `sections`. Older ones are deleted."""
    directory = context.work_root / _compute_key(context, *sections)
    for stale_directory in set(context.work_root.iterdir()) - {directory, context.output_directory}:
        shutil.rmtree(stale_directory)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def prepare_estimator_training(
    context: StageContext, *, align_directory: Path, split_directory: Path
) -> tuple[Path, Provenance]:
    """Return the work directory and the provenance of an age estimator trained on these directories."""
    settings = context.settings
    data_hash = hash_files(align_directory, split_directory)
    provenance = Provenance(
        key=_compute_key(context, settings.judge, data_hash),
        data_hash=data_hash,
        code_hash=context.code_hash,
        name=_format_run_name("judge", settings.judge, JudgeSettings(), settings, DATA_SECTIONS),
        settings=_select_settings(settings, [*DATA_SECTIONS, "judge"]),
    )
    directory = context.work_root / provenance.key
    directory.mkdir(parents=True, exist_ok=True)
    return directory, provenance


def prepare_gan_training(
    context: StageContext, *, shard_directory: Path, estimator_directory: Path
) -> tuple[Path, Provenance]:
    """Return the work directory and the provenance of a GAN trained on these directories.

    Runs that differ only in `steps` share a directory, unless it is already past this run's last step.
    """
    gan_settings = getattr(context.settings, context.model)
    recipe = RECIPES[context.model].get(gan_settings.recipe, GanSettings(recipe=gan_settings.recipe))
    data_prefixes = [*DATA_SECTIONS, f"bucket.{context.model}"]
    data_hash = hash_files(shard_directory)
    input_hashes = [data_hash, hash_files(estimator_directory)]
    provenance = Provenance(
        key=_compute_key(context, gan_settings, *input_hashes),
        data_hash=data_hash,
        code_hash=context.code_hash,
        name=_format_run_name(gan_settings.recipe, gan_settings, recipe, context.settings, data_prefixes),
        settings=_select_settings(context.settings, [*data_prefixes, context.model]),
    )
    directory = context.work_root / provenance.key
    # Concurrent trials must not share a directory.
    if gan_settings.is_extendable and not directory.exists() and not context.trial_settings:
        shared_key = _compute_key(context, replace(gan_settings, steps=1), *input_hashes)
        shared_directory = context.work_root / (shared_key + EXTENDABLE_SUFFIX)
        if all(row["step"] <= gan_settings.steps for row in read_history(shared_directory)):
            directory = shared_directory
    directory.mkdir(parents=True, exist_ok=True)
    (directory / FINISHED_MARKER).unlink(missing_ok=True)
    return directory, provenance


def release_work_directory(directory: Path) -> None:
    """Delete the finished training `directory`, or keep it as the only one that a longer run can extend."""
    if directory.suffix != EXTENDABLE_SUFFIX:
        shutil.rmtree(directory)
        return
    for marker in list(directory.parent.glob(f"*/{FINISHED_MARKER}")):
        shutil.rmtree(marker.parent)
    (directory / FINISHED_MARKER).touch()


def _compute_key(context: StageContext, *inputs: object) -> str:
    return hash_bytes(repr([context.code_hash, *inputs]).encode())


def _select_settings(settings: Settings, prefixes: Sequence[str]) -> dict[str, Any]:
    """Return the values of `settings` by dotted name, for the sections and keys in `prefixes`."""
    values = flatten_mapping(asdict(settings))
    return {
        name: value
        for name, value in values.items()
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes) and name not in SOURCE_KEYS
    }


def _format_run_name(
    label: str, section: Any, default_section: Any, settings: Settings, data_prefixes: Sequence[str]
) -> str:
    """Return `label` and the settings that differ from the defaults: `paper steps=20 align.size=96`."""
    values = flatten_mapping(vars(section)) | _select_settings(settings, data_prefixes)
    defaults = vars(default_section) | _select_settings(Settings(), data_prefixes)
    changes = [
        f"{name}={value}"
        for name, value in values.items()
        if value != defaults.get(name) and name not in SOURCE_KEYS
    ]
    return textwrap.shorten(" ".join([label, *changes]), MAX_RUN_NAME_LENGTH)
