"""From image files to aligned faces, for both training and inference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from ..errors import RejectedImageError, RejectionReason
from ..imaging.crop_spec import CropSpec, Mipmap, Points, estimate_similarity_transform
from ..imaging.decoding import DecodedPhoto, ImageArray, open_photo
from .mtcnn import Detection, FaceDetector

DETECTION_SIZE = 640  # Detection runs on a downscaled copy whose shorter side is at least this many pixels.
PIXELS_PER_BATCH = 2**24


@dataclass(frozen=True)
class AlignedFace:
    """One face's crop, and its position in the photo."""

    image: ImageArray
    landmarks: Points  # In the upright photo's full-resolution pixels.
    confidence: float
    center_offset: float  # The distance from the photo's center, as a fraction of the photo's size.


AlignmentResult = list[AlignedFace] | RejectedImageError


def align_photos(
    files: Sequence[bytes], crop: CropSpec, device: str = "cpu", max_faces: int = 1
) -> list[AlignmentResult]:
    """Return, for each of `files`, up to `max_faces` faces framed as `crop`, largest first, or its error."""
    results: dict[int, AlignmentResult] = {}
    batch: dict[int, DecodedPhoto] = {}
    for index, data in enumerate(files):
        try:
            batch[index] = open_photo(data, DETECTION_SIZE)
        except RejectedImageError as error:
            results[index] = error
        is_batch_full = sum(photo.pixels.size for photo in batch.values()) > 3 * PIXELS_PER_BATCH
        if is_batch_full or index == len(files) - 1:
            mipmaps = [Mipmap(photo.pixels) for photo in batch.values()]
            batch_detections = get_detector(device).detect_faces(mipmaps)
            for key, mipmap, detections in zip(batch, mipmaps, batch_detections, strict=True):
                faces = _crop_faces(files[key], mipmap, batch[key].reduction, detections[:max_faces], crop)
                results[key] = faces or RejectedImageError(RejectionReason.NO_FACE, "MTCNN found none")
            batch = {}
    return [results[index] for index in range(len(files))]


@cache
def get_detector(device: str) -> FaceDetector:
    """Return this process's face detector on `device`."""
    return FaceDetector(torch.device(device))


def _crop_faces(
    data: bytes, photo: Mipmap, reduction: float, detections: list[Detection], crop: CropSpec
) -> list[AlignedFace]:
    size = np.array([photo.width, photo.height]) * reduction
    points = [face.landmarks * reduction for face in detections]
    scale = max(
        (math.hypot(*estimate_similarity_transform(face, crop.landmarks)[0, :2]) for face in points),
        default=0,
    )
    if reduction > 1 and scale * reduction > 1:  # The crop has a higher resolution than the downscaled copy.
        decoded = open_photo(data, math.ceil(size.min() * scale))
        photo = Mipmap(decoded.pixels)
        reduction = decoded.reduction
    return [
        AlignedFace(
            crop.extract_face(photo, landmarks / reduction),
            landmarks,
            face.confidence,
            center_offset=math.hypot(*(landmarks.mean(0) / size - 0.5)),
        )
        for face, landmarks in zip(detections, points, strict=True)
    ]
