"""The checks that run before a GAN trains, so that it is not trained for an evaluation that cannot work."""

from pathlib import Path

import numpy as np

from ..data.crop_dataset import CropDataset
from ..errors import FaceageError
from ..settings import Settings
from .age_backends import CLOUD_APIS, load_age_backend
from .api_usage import log_api_calls
from .evaluators import check_evaluators
from .promotion import check_age_separation
from .scoring import sample_faces

MAX_FACES_PER_GROUP = 100


def check_before_training(
    settings: Settings, *, shard_directory: Path, estimator_directory: Path, api_cache_directory: Path
) -> None:
    """Log the number of paid API calls, and raise `FaceageError` if an evaluator fails or is uninformative.

    `shard_directory` and `estimator_directory` are the outputs of the `shard` and `judge` stages.
    """
    validation = CropDataset(shard_directory / "validation")
    log_api_calls(settings.evaluate, [validation, CropDataset(shard_directory / "test")])
    check_evaluators(settings, api_cache_directory)
    if not settings.evaluate.min_age_separation:
        return
    has_two_groups = len(validation.labels["group"].unique()) > 1
    faces = validation if has_two_groups else CropDataset(shard_directory / "train")
    # The pipeline's own estimator selects the snapshot, even if another one scores it.
    remedies = {
        str(
            estimator_directory / "model"
        ): "Raise judge.steps, set judge.pretrained to true, or check the age labels."
    }
    if settings.evaluate.judge:
        remedies[settings.evaluate.judge] = (
            f"Set evaluate.judge to another estimator than {settings.evaluate.judge}."
        )
    for name, remedy in remedies.items():
        if failed_checks := _check_estimator(name, faces, settings, api_cache_directory):
            raise FaceageError(f"The GAN was not trained, because {failed_checks[0]}. {remedy}")


def _check_estimator(
    name: str, faces: CropDataset, settings: Settings, api_cache_directory: Path
) -> list[str]:
    faces_per_group = min(settings.evaluate.faces_per_group, MAX_FACES_PER_GROUP)
    real = sample_faces(faces, faces_per_group, skip_private=name in CLOUD_APIS)
    real = real[real["group"].isin((real["group"].min(), real["group"].max()))]
    if real.empty:
        return []
    age_backend = load_age_backend(name, settings.compute, api_cache_directory)
    batches = faces.iter_batches(real["row"].to_numpy())
    ages = np.concatenate(
        [age_backend.predict_age_quantiles(images, faces.spec.crop)[:, 1] for images in batches]
    )
    return check_age_separation(real.assign(age=ages), settings)
