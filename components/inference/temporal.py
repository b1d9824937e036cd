"""Turning the generator's residuals on a few key frames into a steady residual for every frame.

All of it works on the aligned crops of one face, in which the head barely moves.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from ..imaging.decoding import ImageArray

THUMBNAIL_SIZE = 96
FACE_REGION = np.s_[30:84, 24:72]  # Of a thumbnail: from the eyebrows to the chin.
MAX_FLOW_ERROR = 10  # In 8-bit levels, over any 5x5 pixels of that region.

MAX_HISTORY_WEIGHT = 0.85
STILL_LEVELS = 3  # A pixel that changes by at most this between frames gets the full history weight.
MOVING_LEVELS = 12  # One that changes by at least this gets none.


@dataclass(frozen=True)
class FrameMotion:
    """How a crop relates to earlier ones. Each map has the size of a thumbnail."""

    flow: np.ndarray | None  # The optical flow to the last key frame. None makes this a key frame.
    history_weights: np.ndarray | None  # Of the previous frame's residual. None if the face was absent.


class MotionEstimator:
    """Selects the key frames of one face. Call `measure_motion` for each frame, in order.

    `key_frame_intervals` are the least and the greatest number of frames from one key frame to the next.
    """

    def __init__(self, key_frame_intervals: tuple[int, int]) -> None:
        self._min_interval, self._max_interval = key_frame_intervals
        self._flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow_estimator.setFinestScale(1)
        self._key_index = self._previous_index = -2
        self._key_thumbnail: np.ndarray = np.empty(0)
        self._previous_thumbnail: np.ndarray = np.empty(0)

    def measure_motion(self, index: int, crop: ImageArray) -> FrameMotion:
        """Return the motion in the frame `index`, whose RGB `crop` has `THUMBNAIL_SIZE` pixels a side."""
        thumbnail = smooth_for_flow(crop)
        flow = weights = None
        if index == self._previous_index + 1:
            # The moving average is weakened where the input changes, so that a blink leaves no ghost image.
            change = cv2.dilate(cv2.absdiff(thumbnail, self._previous_thumbnail), np.ones((3, 3), np.uint8))
            stillness = (MOVING_LEVELS - change.astype(np.float32)) / (MOVING_LEVELS - STILL_LEVELS)
            weights = MAX_HISTORY_WEIGHT * stillness.clip(0, 1)
            interval = index - self._key_index
            if interval < self._max_interval:
                flow = self._flow_estimator.calc(thumbnail, self._key_thumbnail, None)  # type: ignore[call-overload]
                if interval >= self._min_interval and not self._explains_face(flow, thumbnail):
                    flow = None
        if flow is None:
            self._key_index = index
            self._key_thumbnail = thumbnail
        self._previous_index = index
        self._previous_thumbnail = thumbnail
        return FrameMotion(flow, weights)

    def _explains_face(self, flow: np.ndarray, thumbnail: np.ndarray) -> bool:
        """Return whether `flow` maps the key frame to `thumbnail`. It cannot if the eyes or mouth open."""
        error = cv2.blur(cv2.absdiff(_warp_by_flow(self._key_thumbnail, flow), thumbnail), (5, 5))
        return bool(error[FACE_REGION].max() <= MAX_FLOW_ERROR)


class ResidualPropagator:
    """Carries one map of a face between key frames. Call `propagate_residual` for each frame, in order."""

    def __init__(self) -> None:
        self._key_residual: np.ndarray = np.empty(0)
        self._previous_residual: np.ndarray = np.empty(0)

    def propagate_residual(self, motion: FrameMotion, key_residual: np.ndarray | None) -> np.ndarray:
        """Return the float32 residual of the frame with `motion`. A key frame needs its `key_residual`."""
        if key_residual is not None:
            self._key_residual = key_residual
        residual = (
            self._key_residual if motion.flow is None else _warp_by_flow(self._key_residual, motion.flow)
        )
        if motion.history_weights is not None:
            weights = cv2.resize(motion.history_weights, residual.shape[:2])
            residual = cv2.blendLinear(self._previous_residual, residual, weights, 1 - weights)
        self._previous_residual = residual
        return residual


def smooth_for_flow(image: ImageArray) -> np.ndarray:
    """Return the RGB `image` in gray and blurred. Aliasing and noise would otherwise register as motion."""
    return cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (0, 0), 1)


def _warp_by_flow(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return the square `image` sampled along `flow`, which is first scaled to its size."""
    offsets = cv2.resize(flow * (len(image) / len(flow)), image.shape[:2])
    flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(image, offsets, None, flags, borderMode=cv2.BORDER_REPLICATE)
