"""A user-supplied portrait-matting ONNX model, used instead of GrabCut.

It is stored with the shards and the trained model, so that inference masks heads as training did.
"""

from __future__ import annotations

import os
from pathlib import Path

import cv2
import numpy as np

from ..errors import FaceageError
from .decoding import ImageArray

MATTING_FILE = "matting.onnx"
DEFAULT_INPUT_SIZE = 512  # MODNet's input size. Used for a model with dynamic dimensions.
INTERFACE_DESCRIPTION = (
    "It must take RGB from -1 to 1 as (1, 3, height, width), and give a one-channel matte from 0 to 1."
)


class MattingModel:
    """The ONNX model at `path`. Its interface is validated on load."""

    def __init__(self, path: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and is read on import.
        try:
            import onnxruntime
        except ImportError as error:
            raise FaceageError("A matting model needs ONNX Runtime: pip install onnxruntime") from error
        try:
            self._model_bytes = path.read_bytes()
            self._session = onnxruntime.InferenceSession(
                self._model_bytes, providers=["CPUExecutionProvider"]
            )
            (self._input,) = self._session.get_inputs()
            low, high = np.quantile(self(np.zeros((8, 8, 3), np.uint8)), [0, 1])
        except Exception as error:  # ONNX Runtime's errors have no more specific base class.
            raise FaceageError(
                f"{path} is not a usable matting model. {INTERFACE_DESCRIPTION}\n{error}"
            ) from error
        if not -0.01 <= low <= high <= 1.01:
            raise FaceageError(f"{path} gives values from {low:.2g} to {high:.2g}. {INTERFACE_DESCRIPTION}")

    @classmethod
    def load_if_present(cls, directory: Path) -> MattingModel | None:
        """Return the matting model stored in `directory`, or None if there is none."""
        return cls(directory / MATTING_FILE) if (directory / MATTING_FILE).exists() else None

    def save(self, directory: Path) -> None:
        """Write the model to `MATTING_FILE` in `directory`."""
        (directory / MATTING_FILE).write_bytes(self._model_bytes)

    def __call__(self, image: ImageArray) -> np.ndarray:
        """Return the foreground opacity, from 0 to 1, of each pixel of the RGB `image`."""
        height, width = (
            size if isinstance(size, int) else DEFAULT_INPUT_SIZE for size in self._input.shape[2:]
        )
        inputs = cv2.dnn.blobFromImage(image, 1 / 127.5, (width, height), (127.5,) * 3)
        matte = self._session.run(None, {self._input.name: inputs})[0].reshape(height, width)
        return cv2.resize(matte, image.shape[1::-1], interpolation=cv2.INTER_AREA)
