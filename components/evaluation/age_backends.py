"""The age estimator of an evaluation: a faceage network, any MLflow model, or a cloud API."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import FaceageError
from ..imaging.crop_spec import CropSpec, encode_crop
from ..imaging.decoding import ImageArray
from ..runtime.devices import select_device
from ..settings import ComputeSettings
from ..storage.files import hash_files
from ..storage.model_uri import download_model, find_model_directory
from ..vision.age_estimator import AgeEstimator
from .cloud_apis import FacePlusPlus, Rekognition

CLOUD_APIS: dict[str, type[FacePlusPlus | Rekognition]] = {"facepp": FacePlusPlus, "rekognition": Rekognition}


@dataclass(frozen=True)
class AgeBackend:
    """An age estimator behind one interface."""

    description: str  # For reports.
    fingerprint: str  # The hash of its weights, or the API's name.
    # Maps N crops to an (N, 3) array of low, median and high ages. A row is NaN if no face is found.
    predict_age_quantiles: Callable[[ImageArray, CropSpec], np.ndarray]


def load_age_backend(name: str, compute: ComputeSettings, api_cache_directory: Path) -> AgeBackend:
    """Return the estimator `name`: a key of `CLOUD_APIS`, a model directory or an MLflow URI."""
    if name in CLOUD_APIS:
        api = CLOUD_APIS[name](api_cache_directory)
        return AgeBackend(f"the cloud API {name}", name, lambda images, crop: api.estimate_ages(images))
    with download_model(name) as directory:
        if model_directory := find_model_directory(directory):
            estimator = AgeEstimator.load(
                model_directory, select_device(compute), precision=compute.precision
            )
            description = f"a fine-tuned {estimator.settings.backbone}"
            return AgeBackend(description, hash_files(model_directory), partial(_run_estimator, estimator))
        import mlflow

        try:
            model = mlflow.pyfunc.load_model(str(directory))
        except (mlflow.MlflowException, OSError) as error:
            raise FaceageError(
                f"{name} is neither a faceage age estimator nor an MLflow model: {error}"
            ) from error
        return AgeBackend(f"the model {name}", hash_files(directory), partial(_run_mlflow_model, model))


def _run_estimator(estimator: AgeEstimator, images: ImageArray, crop: CropSpec) -> np.ndarray:
    return estimator.predict_age_quantiles(reframe_images(images, crop, estimator.crop))


def reframe_images(images: ImageArray, source: CropSpec, target: CropSpec) -> ImageArray:
    """Return `images`, which have the framing `source`, warped to the framing `target`."""
    if source == target:
        return images
    return np.stack([source.reframe_image(image, target) for image in images])


def _run_mlflow_model(model: Any, images: ImageArray, crop: CropSpec) -> np.ndarray:
    predictions = pd.DataFrame(model.predict(pd.DataFrame({"image": list(map(encode_crop, images))})))
    if "age" not in predictions or len(predictions) != len(images):
        raise FaceageError(
            f"evaluate.judge returned {len(predictions)} rows with the columns {list(predictions)} "
            f"for {len(images)} images. It must return the column age, with one row for each image."
        )
    return predictions[["age"] * 3].to_numpy(float)
