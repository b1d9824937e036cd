"""Aging one tracked face in consecutive frames. The networks run only on key frames."""

from collections.abc import Iterator, Mapping
from functools import partial

import cv2
import numpy as np

from ..generation.trained_generator import EncodedBatch, TrainedGenerator
from ..imaging.crop_spec import CropSpec, Mipmap, Points
from ..imaging.decoding import ImageArray
from .compositing import Box, FaceCrop, select_crop
from .face_selection import Face
from .temporal import THUMBNAIL_SIZE, FrameMotion, MotionEstimator, ResidualPropagator
from .texture_layer import (
    EncodedTexture,
    TextureEdit,
    add_texture_residual,
    apply_flow,
    apply_texture_edit,
    select_hair_crop,
)
from .tracking import Track

MAX_CROP_SIZE = 384
FACE_KEY_FRAME_INTERVALS = (1, 8)
TEXTURE_KEY_FRAME_INTERVALS = (8, 48)  # Parsing is slow, and optical flow moves hair and wrinkles well.

type CropsByFrame = Mapping[int, FaceCrop]


class TrackAger:
    """Ages `face` to `age`. `tracks` has every face of the video, by its number."""

    def __init__(
        self, generator: TrainedGenerator, face: Face, tracks: Mapping[int, Track], age: float
    ) -> None:
        self.generator = generator
        self.face = face
        self.tracks = tracks
        self.age = age
        self.source_age = face.get_source_age(generator, age)
        self.face_motion = MotionEstimator(FACE_KEY_FRAME_INTERVALS)
        self.texture_motion = MotionEstimator(TEXTURE_KEY_FRAME_INTERVALS)
        self.face_propagator = ResidualPropagator()
        self.texture_propagator = ResidualPropagator()
        self.flow_propagator = ResidualPropagator()
        self.has_flow = False

    def iter_residuals(self, images: Mapping[int, ImageArray]) -> Iterator[tuple[int, Box, np.ndarray]]:
        """Yield the frame index, box and residual of each change to `images`, which are keyed by index."""
        edits = {}
        if self.generator.texture:
            crops = self._extract_crops(images, select_hair_crop(self.face.landmarks, MAX_CROP_SIZE))
            for index, crop in crops.items():
                edits[index] = residual, flow = self._propagate_texture_edit(index, crop)
                if flow is not None:
                    yield index, *crop.compute_flow_residual(partial(_read_box, images[index]), flow)
                yield index, *crop.warp_residual(residual, feather=False)

        crops = self._extract_crops(images, select_crop(self.generator, self.face.landmarks, MAX_CROP_SIZE))
        motions = {index: _measure_motion(self.face_motion, index, crop) for index, crop in crops.items()}
        key_crops = {index: crop for index, crop in crops.items() if motions[index].flow is None}
        key_residuals = self._compute_face_residuals(key_crops, edits) if key_crops else {}
        for index, crop in crops.items():
            residual = self.face_propagator.propagate_residual(motions[index], key_residuals.get(index))
            yield index, *crop.warp_residual(residual)

    def _extract_crops(self, images: Mapping[int, ImageArray], spec: CropSpec) -> CropsByFrame:
        landmarks = self.tracks[self.face.number].landmarks
        return {
            index: extract_crop(self.generator, spec, landmarks[index], images[index]) for index in images
        }

    def _propagate_texture_edit(self, index: int, crop: FaceCrop) -> TextureEdit:
        """Return the edit of the hair `crop` of the frame `index`, which is parsed if it is a key frame."""
        motion = _measure_motion(self.texture_motion, index, crop)
        key_residual = key_flow = None
        if motion.flow is None:
            key_residual, key_flow = self._compute_texture_edit(index, crop)
            self.has_flow = key_flow is not None
        return TextureEdit(
            self.texture_propagator.propagate_residual(motion, key_residual),
            self.flow_propagator.propagate_residual(motion, key_flow) if self.has_flow else None,
        )

    def _compute_texture_edit(self, index: int, crop: FaceCrop) -> TextureEdit:
        assert self.source_age is not None
        others = [track.landmarks for number, track in self.tracks.items() if number != self.face.number]
        texture = EncodedTexture(crop, [landmarks[index] for landmarks in others if index in landmarks])
        residual, flow = texture.compute_edit(self.age, self.source_age)
        before = apply_flow(crop.pixels, crop.spec, flow)
        return TextureEdit(
            _subtract_crops(crop, add_texture_residual(before, crop.spec, residual), before), flow
        )

    def _compute_face_residuals(
        self, crops: CropsByFrame, edits: Mapping[int, TextureEdit]
    ) -> dict[int, np.ndarray]:
        inputs = [
            apply_texture_edit(crop, edits[index]) if edits else crop.pixels for index, crop in crops.items()
        ]
        batch = EncodedBatch(self.generator, np.stack(inputs), has_aged_texture=True)
        outputs = batch.generate(self.age, self.source_age)[0]
        return dict(zip(crops, map(_subtract_crops, crops.values(), outputs, inputs), strict=True))


def _measure_motion(estimator: MotionEstimator, index: int, crop: FaceCrop) -> FrameMotion:
    return estimator.measure_motion(index, crop.extract_thumbnail(THUMBNAIL_SIZE))


def _read_box(pixels: ImageArray, box: Box) -> ImageArray:
    left, top, right, bottom = box
    return np.ascontiguousarray(pixels[top:bottom, left:right])


def _subtract_crops(crop: FaceCrop, after: ImageArray, before: ImageArray) -> np.ndarray:
    return cv2.subtract(crop.match_tone(after), crop.match_tone(before), dtype=cv2.CV_32F)


def extract_crop(
    generator: TrainedGenerator, spec: CropSpec, landmarks: Points, pixels: ImageArray
) -> FaceCrop:
    """Return the face at `landmarks` in the frame `pixels`, framed as `spec`."""
    size = pixels.shape[1], pixels.shape[0]
    return FaceCrop.from_landmarks(
        generator, spec, landmarks, size, lambda box: Mipmap(_read_box(pixels, box))
    )
