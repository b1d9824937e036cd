"""The models that score images. One that cannot be loaded is an error, and is never substituted."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from ..imaging.crop_spec import HEAD_MARGIN, CropSpec, Mipmap
from ..imaging.decoding import ImageArray
from ..imaging.procedural_faces import draw_face
from ..runtime.devices import select_device
from ..settings import Settings
from ..vision.mtcnn import FaceDetector
from .age_backends import CLOUD_APIS, AgeBackend, load_age_backend
from .image_quality import Inception
from .verifiers import FacePlusPlusVerifier, NetworkVerifier, Verifier


@dataclass(frozen=True)
class FaceScores:
    """The evaluators' outputs, with one row for each image. An absent evaluator's arrays have no columns."""

    age_quantiles: np.ndarray  # The low, median and high age in years, or NaN.
    detected: np.ndarray  # Whether both MTCNN and the age estimator found a face.
    identities: np.ndarray  # The verifier's encoding.
    features: np.ndarray  # Inception's pooled features.
    class_probabilities: np.ndarray  # Inception's softmax.

    @classmethod
    def concatenate_batches(cls, batches: Sequence[FaceScores]) -> FaceScores:
        """Return the rows of all `batches`, in order."""
        return cls(
            *(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls))
        )

    def select_rows(self, mask: np.ndarray) -> FaceScores:
        """Return the rows where the boolean `mask` is true."""
        return FaceScores(*(getattr(self, field.name)[mask] for field in fields(self)))


@dataclass(frozen=True)
class Evaluators:
    """The age estimator, face verifier, Inception network and face detector of one evaluation."""

    age_backend: AgeBackend
    verifier: Verifier | None
    inception: Inception | None
    detector: FaceDetector
    uploads_faces: bool = False

    @classmethod
    def load(cls, settings: Settings, estimator_directory: Path, api_cache_directory: Path) -> Evaluators:
        """Load what `settings` name. `estimator_directory` is the `judge` stage's output."""
        estimator_name = settings.evaluate.judge or str(estimator_directory / "model")
        return cls(
            load_age_backend(estimator_name, settings.compute, api_cache_directory),
            _load_verifier(settings, api_cache_directory),
            _load_inception(settings),
            FaceDetector(select_device(settings.compute)),
            uploads_faces=estimator_name in CLOUD_APIS or settings.evaluate.verifier == "facepp",
        )

    def score_images(self, batches: Iterable[ImageArray], crop: CropSpec) -> FaceScores:
        """Run every evaluator on `batches` of images with the framing `crop`."""
        return FaceScores.concatenate_batches([self._score_batch(images, crop) for images in batches])

    def _score_batch(self, images: ImageArray, crop: CropSpec) -> FaceScores:
        age_quantiles = self.age_backend.predict_age_quantiles(images, crop)
        detections = self.detector.detect_faces([Mipmap(image) for image in images])
        detected = np.array(list(map(bool, detections))) & ~np.isnan(age_quantiles[:, 1])
        empty = np.empty((len(images), 0))
        identities = self.verifier.encode_faces(images, crop) if self.verifier else empty
        features, class_probabilities = self.inception(images) if self.inception else (empty, empty)
        return FaceScores(age_quantiles, detected, identities, features, class_probabilities)


def check_evaluators(settings: Settings, api_cache_directory: Path) -> None:
    """Load each evaluator that the pipeline does not train, and try it on a procedural face.

    Raises `FaceageError` if one fails, so that a run stops before it trains. A cloud API's response goes
    to a temporary directory in `api_cache_directory`.
    """
    images = np.array(draw_face(0, 30))[np.newaxis]
    crop = CropSpec(images.shape[1], HEAD_MARGIN)
    api_cache_directory.mkdir(parents=True, exist_ok=True)
    # The cache is empty, because a cached response would hide expired credentials.
    with tempfile.TemporaryDirectory(dir=api_cache_directory) as temp_directory:
        if settings.evaluate.judge:
            age_backend = load_age_backend(settings.evaluate.judge, settings.compute, Path(temp_directory))
            age_backend.predict_age_quantiles(images, crop)
        if verifier := _load_verifier(settings, Path(temp_directory)):
            identities = verifier.encode_faces(images, crop)
            verifier.calibrate_thresholds(identities, np.zeros(1))
            verifier.compare_faces(identities, identities)
    _load_inception(settings)


def _load_verifier(settings: Settings, api_cache_directory: Path) -> Verifier | None:
    if settings.evaluate.verifier == "facepp":
        return FacePlusPlusVerifier(api_cache_directory)
    if settings.identity.network == "none":
        return None
    return NetworkVerifier(settings.identity, select_device(settings.compute).type)


def _load_inception(settings: Settings) -> Inception | None:
    name = settings.evaluate.inception
    return None if name == "none" else Inception(name, settings.compute)
