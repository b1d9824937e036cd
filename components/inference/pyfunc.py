"""The MLflow pyfunc model. Registered models import `FaceModel` from this module: both are stored names."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow import MlflowException
from mlflow.pyfunc import PythonModel, PythonModelContext

from ..errors import FaceageError
from ..storage.model_directory import read_model_metadata
from ..vision.face_aligner import align_photos
from .model import Model

NETWORK_ARTIFACT = "network"  # Stored name.


class FaceModel(PythonModel):
    """Takes image files in the column `image`. A generator returns `image`, and an age estimator `age`."""

    _skip_type_hint_validation = True  # `log_model` gives an explicit signature.

    def load_context(self, context: PythonModelContext) -> None:
        """Load the generator or the age estimator from the artifacts of `context`."""
        directory = Path(context.artifacts[NETWORK_ARTIFACT])
        self.predict_row: Callable[[dict, dict], object]
        if "groups" in read_model_metadata(directory):
            self.output_column = "image"
            self.predict_row = partial(_age_row, Model.load(str(directory)))
        else:
            from ..vision.age_estimator import AgeEstimator  # Deferred: generators do not need timm.

            self.output_column = "age"
            self.predict_row = partial(_estimate_row, AgeEstimator.load(directory))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Return one row for each row of `model_input`. An invalid row raises an error with status 400."""
        predictions = []
        for index, row in enumerate(model_input.to_dict("records")):
            try:
                if not isinstance(row["image"], bytes | bytearray):  # A string would be opened as a path.
                    raise FaceageError("image must be the bytes of a file, in base64 over HTTP.")
                predictions.append(self.predict_row(row | {"image": bytes(row["image"])}, params or {}))
            except FaceageError as error:
                raise MlflowException.invalid_parameter_value(f"Row {index}: {error}") from error
        return pd.DataFrame({self.output_column: predictions})


def _age_row(model: Model, row: dict, params: dict) -> bytes:
    source_age = None if pd.isna(row.get("source_age")) else row["source_age"]
    model.generator.check_age(row["age"])
    media = model.open_media(row["image"], params.get("face", "largest"), source_age)
    stream = io.BytesIO()
    media.write(stream, row["age"], params.get("crop", False))
    return stream.getvalue()


def _estimate_row(estimator: Any, row: dict, params: dict) -> float:
    (faces,) = align_photos([row["image"]], estimator.crop)
    if not isinstance(faces, list):
        raise faces
    return float(estimator.estimate_ages(faces[0].image[np.newaxis])[0])
