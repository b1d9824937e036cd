"""Detected faces, and the `face` option that selects which of them are aged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from ..errors import FaceageError
from ..generation.trained_generator import TrainedGenerator
from ..imaging.crop_spec import Mipmap, Points
from ..vision.face_aligner import DETECTION_SIZE, get_detector
from .input_image import InputImage

FaceSelector = Literal["largest", "all"] | int


@dataclass(frozen=True)
class Face:
    """A face in one image. The generator estimates `source_age`, in years, if it is None."""

    number: int  # From 1, counted from the left.
    landmarks: Points
    area: float  # The `largest` selector compares this.
    source_age: float | None = None
    track_age: float | None = None  # In a video, the one estimate for all of this face's frames.

    def get_source_age(self, generator: TrainedGenerator, age: float) -> float | None:
        """Return the source age for the target `age`, or None if it must be estimated from the image."""
        if self.source_age is None and self.track_age is not None:
            return generator.adjust_source_age(self.track_age, age)
        return self.source_age


def parse_face(text: str) -> FaceSelector:
    """Return the selector that `text` names: `largest`, `all` or a positive integer."""
    if text in ("largest", "all"):
        return cast(FaceSelector, text)
    if not re.fullmatch("[1-9][0-9]{0,3}", text):
        raise FaceageError(f"face must be largest, all, or a number from 1, not {text[:40]!r}.")
    return int(text)


def find_faces(original: InputImage, face: FaceSelector, device: str) -> list[Face]:
    """Return the faces in `original`. If `face` is `largest`, the search for small faces is skipped."""
    factor = max(1, min(original.image.size) // DETECTION_SIZE)
    mipmap = Mipmap(original.convert_to_srgb(original.image.reduce(factor)))
    detector = get_detector(device)
    detections = (
        detector.detect_faces([mipmap])[0] if face == "largest" else detector.detect_all_faces(mipmap)
    )
    detections.sort(key=lambda detection: detection.landmarks[:, 0].mean())
    return [
        Face(number, detection.landmarks * factor, detection.area)
        for number, detection in enumerate(detections, 1)
    ]


def select_faces(faces: Sequence[Face], face: FaceSelector, source_age: float | None) -> list[Face]:
    """Return those of `faces` that `face` selects, if any. A `source_age` replaces their own."""
    if face == "largest":
        selected = sorted(faces, key=lambda candidate: -candidate.area)[:1]
    else:
        selected = [candidate for candidate in faces if face in ("all", candidate.number)]
    return selected if source_age is None else [replace(item, source_age=source_age) for item in selected]


def check_face_exists(face: FaceSelector, face_count: int, media_name: str) -> None:
    """Raise `FaceageError` unless `face` selects one of `face_count` faces. `media_name` is for messages."""
    if not face_count:
        raise FaceageError(
            f"no face was found. Use a {media_name} in which a face looks toward the camera "
            "and is at least 40 pixels wide."
        )
    if isinstance(face, int) and face > face_count:
        raise FaceageError(f"There is no face {face}: the {media_name} has {face_count}.")
