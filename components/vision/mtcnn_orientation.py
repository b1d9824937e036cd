"""Correcting upside-down detections. MTCNN can fit upright landmarks to an inverted face."""

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from ..imaging.crop_spec import Mipmap, Points

RNET_SIZE = 24
ONET_SIZE = 48
PATCH_CENTER = 0.5 + 0.54j  # The landmarks' centroid in a typical network input, as a fraction of its size.
BOX_SCALE = 1.1
TRIAL_DEGREES = (0, 90, 135, 180, 225, 270)
MIN_UNCHECKED_CONFIDENCE = 0.999  # Fits to inverted faces stay below it.
MIN_UPRIGHT_LOGIT_MARGIN = 2  # O-Net is skipped if R-Net prefers the detected orientation by this much.
MIN_CORRECTION_DEGREES = 60
MIN_CORRECTION_LOGIT_MARGIN = 3
FACES_PER_BATCH = 32

# Runs R-Net or O-Net, whichever takes the size of the RGB patches. The last output is the softmax.
PatchClassifier = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class Detection:
    """One face: its landmarks and box area in the photo's pixels, and O-Net's probability."""

    landmarks: Points  # Eyes, nose tip and mouth corners, each pair from the image's left.
    area: float
    confidence: float

    @property
    def roll(self) -> float:
        """The clockwise angle in radians between the face's vertical axis and the photo's."""
        x, y = (self.landmarks[3:].sum(0) - self.landmarks[:2].sum(0)).tolist()
        return math.atan2(-x, y)


@dataclass(frozen=True)
class _Patch:
    """A unit square around `face`, in which the photo's complex coordinate z is `linear * z + shift`."""

    photo: Mipmap
    face: Detection
    linear: complex
    shift: complex

    def extract_pixels(self, size: int) -> np.ndarray:
        linear = self.linear
        shift = self.shift
        matrix = np.array([[linear.real, -linear.imag, shift.real], [linear.imag, linear.real, shift.imag]])
        return self.photo.warp_affine(size * matrix, size, size)


def correct_orientations(
    classify: PatchClassifier, photos: Sequence[Mipmap], detections: list[list[Detection]]
) -> None:
    """Replace each uncertain face of `detections`, in `photos`, that scores higher when rotated."""
    candidates = [
        (faces, index, _build_patches(photo, face, TRIAL_DEGREES))
        for photo, faces in zip(photos, detections, strict=True)
        for index, face in enumerate(faces)
        if face.confidence < MIN_UNCHECKED_CONFIDENCE
    ]
    for batch in batched(candidates, FACES_PER_BATCH):
        batch_patches = [patch for _, _, patches in batch for patch in patches]
        batch_logits = _compute_rnet_logits(classify, batch_patches).reshape(len(batch), -1)
        for (faces, index, patches), logits in zip(batch, batch_logits, strict=True):
            if logits[0] - logits[1:].max() < MIN_UPRIGHT_LOGIT_MARGIN:
                faces[index] = _select_orientation(classify, patches)


def _select_orientation(classify: PatchClassifier, patches: list[_Patch]) -> Detection:
    """Return the face of the unrotated `patches[0]`, or a better fit that starts from one of the others."""
    photo = patches[0].photo
    face = patches[0].face
    fits, scores = _fit_faces(classify, patches)
    best_fit = fits[1 + int(scores[1:].argmax())]
    for _ in range(2):  # Each fit is more upright than the last, which makes its score comparable.
        (best_fit,), (best_score,) = _fit_faces(classify, _build_patches(photo, best_fit, [0]))
    is_rotated = math.cos(best_fit.roll - face.roll) < math.cos(math.radians(MIN_CORRECTION_DEGREES))
    return best_fit if is_rotated and best_score > scores[0] + MIN_CORRECTION_LOGIT_MARGIN else face


def _build_patches(photo: Mipmap, face: Detection, angles: Sequence[int]) -> list[_Patch]:
    """Return a patch around `face` for each of `angles`, in degrees from the face's own axis."""
    center = complex(*face.landmarks.mean(0).tolist())
    upright = cmath.rect(1 / (BOX_SCALE * max(face.area, 1) ** 0.5), -face.roll)
    linears = (upright * cmath.rect(1, -math.radians(degrees)) for degrees in angles)
    return [_Patch(photo, face, linear, PATCH_CENTER - linear * center) for linear in linears]


def _fit_faces(classify: PatchClassifier, patches: list[_Patch]) -> tuple[list[Detection], np.ndarray]:
    """Return O-Net's face in each of `patches`, and the sum of the R-Net and O-Net logits."""
    _, coordinates, probabilities = classify([patch.extract_pixels(ONET_SIZE) for patch in patches])
    fits = []
    for patch, row, confidence in zip(patches, coordinates, probabilities[:, 1].tolist(), strict=True):
        points = (row[:5] + 1j * row[5:] - patch.shift) / patch.linear
        fits.append(Detection(np.stack([points.real, points.imag], 1), patch.face.area, confidence))
    return fits, _compute_logits(probabilities) + _compute_rnet_logits(classify, patches)


def _compute_rnet_logits(classify: PatchClassifier, patches: list[_Patch]) -> np.ndarray:
    return _compute_logits(classify([patch.extract_pixels(RNET_SIZE) for patch in patches])[-1])


def _compute_logits(probabilities: np.ndarray) -> np.ndarray:
    return np.diff(np.log(probabilities.clip(1e-6)))[:, 0]
