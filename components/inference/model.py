"""The Python API: the model that `faceage.load` returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..age_groups import MAX_AGE, AgeRange
from ..errors import FaceageError
from ..generation.synthetic_image import SyntheticImage
from ..generation.trained_generator import TrainedGenerator
from ..runtime.devices import select_device
from ..settings import ComputeSettings
from ..storage.model_uri import open_model_directory
from .clip import Clip, check_video_target
from .face_selection import FaceSelector, parse_face
from .input_image import ImageInput
from .media import AgedFile, Media, open_media
from .portrait import Portrait


@dataclass(frozen=True)
class Model:
    """A `generator` on a torch `device`. Stored names, which registered models call: `load` and `open`."""

    generator: TrainedGenerator
    device: str = "cpu"

    @classmethod
    def load(cls, model: str, device: str | None = None, trust_code: bool = False) -> Model:
        """Load `model`, a directory or an MLflow URI, on `device` (default: a usable GPU, or the CPU).

        `trust_code` allows a model with a custom recipe to run the Python code that it contains.
        """
        device = _resolve_device(device)
        with open_model_directory(model) as directory:
            return cls(TrainedGenerator.load(directory, device, trust_code=trust_code), device)

    @property
    def ranges(self) -> list[AgeRange]:
        """The supported target ages, as inclusive (age_min, age_max) ranges in years."""
        return self.generator.ranges

    def open(
        self, image: ImageInput, face: FaceSelector = "largest", source_age: float | None = None
    ) -> Portrait:
        """Detect the faces that `face` selects in one photo, and return a portrait to render at any age."""
        media = self.open_media(image, face, source_age)
        if not isinstance(media, Portrait):
            raise FaceageError("open takes one photo. For a file with several frames or pages, call age.")
        return media

    def open_media(
        self, source: ImageInput, face: FaceSelector = "largest", source_age: float | None = None
    ) -> Media:
        """`open` for any input, including a video, an animated image and a TIFF with pages."""
        face = parse_face(str(face))
        check_source_age(source_age)
        return open_media(self.generator, source, face, self.device).select_faces(face, source_age)

    def age(
        self,
        image: ImageInput | Sequence[ImageInput],
        to: float | Sequence[float],
        face: FaceSelector = "largest",
        crop: bool = False,
        *,
        source_age: float | None = None,
        return_errors: bool = False,
    ) -> Any:
        """Return `image` with the faces that `face` selects aged to `to` years; with `crop`, only them.

        `image` is a path, a file's bytes, a PIL image or an RGB array. The result is a `SyntheticImage`, or
        an `AgedFile` for a file with several frames or pages. `source_age` replaces the estimated age.
        A sequence for `to` gives a list of results. A list or a 4-D array for `image` gives a list with one
        item for each input; with `return_errors`, a failed input's item is its `FaceageError`.
        """
        has_several_ages = isinstance(to, list | tuple | range) or (
            isinstance(to, np.ndarray) and to.ndim == 1
        )
        ages = [self._parse_target(age) for age in (to if has_several_ages else [to])]  # type: ignore[union-attr]
        face = parse_face(str(face))
        check_source_age(source_age)

        def age_input(source: Any) -> Any:
            media = self.open_media(source, face, source_age)
            results = [_render_media(media, age, crop) for age in ages]
            return results if has_several_ages else results[0]

        if not (isinstance(image, list | tuple) or (isinstance(image, np.ndarray) and image.ndim == 4)):
            return age_input(image)
        results = []
        for index, source in enumerate(image):
            try:
                results.append(age_input(source))
            except FaceageError as error:
                if not return_errors:
                    raise FaceageError(
                        f"image[{index}]: {error} (With return_errors=True, the other inputs are still aged.)"
                    ) from error
                results.append(error)
        return results

    def _parse_target(self, age: object) -> float:
        if not isinstance(age, Real):
            raise FaceageError(f"to must be an age in years or a list of ages, not {type(age).__name__}.")
        self.generator.check_age(float(age))
        return float(age)


def check_source_age(source_age: object) -> None:
    """Raise `FaceageError` unless `source_age` is None or a possible age in years."""
    if source_age is not None and not (isinstance(source_age, Real) and 0 <= float(source_age) <= MAX_AGE):
        raise FaceageError(f"The source age must be from 0 to {MAX_AGE} years, not {source_age!r:.40}.")


def _render_media(media: Media, age: float, crop: bool) -> SyntheticImage | AgedFile:
    if isinstance(media, Portrait):
        return media.render_age(age, crop)
    if isinstance(media, Clip):
        check_video_target(age, crop)
    return AgedFile(media, age, crop)


def _resolve_device(name: str | None) -> str:
    """Return the torch device for `name`. A CUDA device that is named but unusable raises an error."""
    if name is None:
        return select_device(ComputeSettings()).type
    import torch

    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise FaceageError(f"device must be a torch device such as cpu or cuda, not {name!r}.") from error
    if device.type == "cuda":
        select_device(ComputeSettings(device="cuda"))
        if (device.index or 0) >= torch.cuda.device_count():
            raise FaceageError(f"There is no device {name}: the GPU count is {torch.cuda.device_count()}.")
    return str(device)
