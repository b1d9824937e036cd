"""Scoring a new model and the champion on validation faces that neither was trained on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..age_groups import merge_adjacent_ranges
from ..data.crop_dataset import CropDataset
from ..data.schema import read_faces
from ..errors import FaceageError
from ..imaging.crop_spec import DatasetSpec
from ..runtime.devices import select_device
from ..settings import IdentitySettings, Settings
from ..storage.model_uri import open_model_directory
from ..vision.age_estimator import AgeEstimator
from .age_backends import reframe_images
from .comparison import (
    compare_models,
    compute_ranking_difference,
    describe_framing_mismatch,
    load_compared_model,
)
from .evaluators import Evaluators
from .metrics import ALL, PairedDifference, compute_label_errors, compute_paired_difference

MIN_FACES = 10
MAX_ESTIMATOR_FACES = 5000


class IncomparableError(FaceageError):
    """No fair comparison with the champion is possible. The message is a clause about the champion."""


@dataclass(frozen=True)
class StoredChampion:
    """The champion's downloaded MLflow model, and the digests of the photos that it must not be scored on."""

    directory: Path
    training_digests: frozenset[str]


def compare_generators(
    settings: Settings,
    champion: StoredChampion,
    *,
    generator_directory: Path,
    shard_directory: Path,
    estimator_directory: Path,
    api_cache_directory: Path,
) -> PairedDifference:
    """Return the ranking error of the generator in `generator_directory` minus that of `champion`.

    The directories are the outputs of the `train`, `shard` and `judge` stages. Raises `IncomparableError`.
    """
    faces = CropDataset(shard_directory / "validation")
    try:
        champion_model = load_compared_model(str(champion.directory), settings.compute)
    except FaceageError as error:
        raise IncomparableError(f"it cannot be loaded ({error})") from error
    champion_spec = champion_model.generator.spec
    if mismatch := describe_framing_mismatch(champion_spec, faces.spec):
        raise IncomparableError(mismatch)
    if merge_adjacent_ranges(champion_spec.groups) != merge_adjacent_ranges(faces.spec.groups):
        raise IncomparableError("its age groups cover other ages")
    models = {
        "champion": replace(champion_model, training_digests=champion.training_digests),
        "challenger": load_compared_model(str(generator_directory), settings.compute),
    }
    # Ranking needs neither a verifier nor Inception.
    age_settings = replace(
        settings,
        identity=IdentitySettings("none"),
        evaluate=replace(settings.evaluate, verifier="identity", inception="none"),
    )
    evaluators = Evaluators.load(age_settings, estimator_directory, api_cache_directory)
    results = compare_models(age_settings.evaluate, evaluators, faces, models)
    return _require_enough_faces(compute_ranking_difference(results, models, "challenger", "champion"))


def compare_estimators(
    settings: Settings,
    champion: StoredChampion,
    *,
    estimator_directory: Path,
    align_directory: Path,
    split_directory: Path,
) -> PairedDifference:
    """Return the mean absolute error of the estimator in `estimator_directory` minus that of `champion`.

    The directories are the outputs of the `judge`, `align` and `split` stages. Raises `IncomparableError`.
    """
    crops = CropDataset(align_directory)
    try:
        champion_estimator = _load_estimator(champion.directory, settings)
    except FaceageError as error:
        raise IncomparableError(f"it cannot be loaded ({error})") from error
    if mismatch := describe_framing_mismatch(DatasetSpec(champion_estimator.crop), crops.spec):
        raise IncomparableError(mismatch)
    faces = read_faces(split_directory).filter(pc.field("split") == "validation").sort_by("digest")
    labels = faces.to_pandas().assign(row=crops.find_row_indices(faces), subgroup=ALL, condition="real faces")
    labels["person"] = labels["person"].fillna(labels["digest"])
    labels = labels[~labels["digest"].isin(champion.training_digests)][:MAX_ESTIMATOR_FACES]
    if labels.empty:
        return _require_enough_faces(None)
    estimators = {
        "champion": champion_estimator,
        "challenger": _load_estimator(estimator_directory, settings),
    }
    tables = []
    for name, estimator in estimators.items():
        batches = crops.iter_batches(labels["row"].to_numpy())
        ages = [
            estimator.estimate_ages(reframe_images(images, crops.spec.crop, estimator.crop))
            for images in batches
        ]
        errors = compute_label_errors(labels.assign(age=np.concatenate(ages)))
        tables.append(labels.assign(system=name, mean_absolute_error=errors))
    return _require_enough_faces(
        compute_paired_difference(pd.concat(tables), "mean_absolute_error", "challenger", "champion")
    )


def _load_estimator(directory: Path, settings: Settings) -> AgeEstimator:
    with open_model_directory(str(directory)) as model_directory:
        return AgeEstimator.load(
            model_directory, select_device(settings.compute), precision=settings.compute.precision
        )


def _require_enough_faces(difference: PairedDifference | None) -> PairedDifference:
    if not difference or difference.faces < MIN_FACES:
        raise IncomparableError(
            f"fewer than {MIN_FACES} usable validation faces are outside its training set"
        )
    return difference
