"""Tracking faces through the frames of a video.

MTCNN's landmarks jitter from frame to frame, and smoothing them over time would lag behind real motion.
So optical flow moves the previous landmarks, and the new detection corrects only a fraction of their error.
"""

from collections import UserDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import cv2
import numpy as np

from ..imaging.crop_spec import CropSpec, Mipmap, Points, estimate_similarity_transform, invert_transform
from ..imaging.decoding import ImageArray
from ..vision.mtcnn import FaceDetector
from .compositing import measure_face_size
from .temporal import smooth_for_flow

DETECTION_INTERVAL = 24  # Frames between searches of the whole frame for new faces.
CORRECTION_INTERVAL = 4  # Frames between detections of a tracked face, while flow alone explains it.
MIN_FLOW_ONLY_CORRELATION = 0.99
MIN_FRAME_SIZE = 480  # Frames are reduced by an integer factor, but their shorter side not below this.
MIN_NEW_FACE_CONFIDENCE = 0.95
MIN_TRACKED_FACE_CONFIDENCE = 0.8

SEARCH_PATCH = CropSpec(128, 0.5)  # Where a tracked face is searched for in the next frame.
FACE_SQUARE = CropSpec(64, 0)  # The face at the center of that patch. Distances are fractions of its side.
MAX_SAME_FACE_DISTANCE = 0.5
FLOW_POINTS = np.mgrid[40:89:8, 36:93:8].reshape(2, -1).T.astype(np.float32)
MIN_DETECTION_GAIN = 0.05  # The fraction of a small error that each detection corrects.
FULL_GAIN_DISTANCE = 0.2  # From this error, the detection replaces the prediction.

APPEARANCE_PATCH = CropSpec(16, 0.15)
MIN_APPEARANCE_CORRELATION = 0.7  # About 2 % of pairs of different people reach it.
MAX_APPEARANCE_COUNT = 16


class LandmarkSeries(UserDict[int, Any]):
    """Landmarks by frame index, stored as bytes: long-lived small arrays fragment the heap of the frames."""

    def __setitem__(self, index: int, landmarks: Points) -> None:
        self.data[index] = landmarks.astype(np.float32).tobytes()

    def __getitem__(self, index: int) -> Points:
        return np.frombuffer(self.data[index], np.float32).reshape(-1, 2)


@dataclass(eq=False)
class Track:
    """One person: `landmarks` by frame index in full-size pixels, and thumbnails to recognize them by."""

    landmarks: LandmarkSeries = field(default_factory=LandmarkSeries)
    appearances: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=MAX_APPEARANCE_COUNT))

    def compute_area(self) -> float:
        """Return the face's area in pixels, summed over all frames."""
        return sum(measure_face_size(points, FACE_SQUARE) ** 2 for points in self.landmarks.values())


class FaceTracker:
    """Builds `tracks` from frames that are passed to `track_frame` in order. It holds only the last few."""

    def __init__(self, detector: FaceDetector) -> None:
        self.detector = detector
        self.tracks: list[Track] = []
        self.frame_count = 0
        self._visible: list[Track] = []
        self._recent_frames: deque[Mipmap] = deque(maxlen=DETECTION_INTERVAL)
        self._factor = 1

    def track_frame(self, pixels: ImageArray, is_last: bool = False) -> list[Track]:
        """Add the next RGB frame. If the whole frame was searched, return the tracks that are in it."""
        index = self.frame_count
        self.frame_count += 1
        self._factor = max(1, min(pixels.shape[:2]) // MIN_FRAME_SIZE)
        scale = 1 / self._factor
        frame = Mipmap(np.asarray(cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)))
        self._recent_frames.append(frame)

        previous_count = len(self._visible)
        self._visible = self._follow_tracks(self._visible, index - 1, index)
        if index % DETECTION_INTERVAL and len(self._visible) == previous_count and not is_last:
            return []
        self._detect_new_faces(frame, index)
        for track in self._visible:
            track.appearances.append(_compute_appearance(frame, track.landmarks[index] * scale))
        return self._visible

    def _detect_new_faces(self, frame: Mipmap, index: int) -> None:
        """Assign each untracked face to the lost track that it resembles most, or to a new track."""
        detections = self.detector.detect_all_faces(frame)
        untracked = [
            detection.landmarks
            for detection in detections
            if detection.confidence >= MIN_NEW_FACE_CONFIDENCE
            and not self._is_tracked(detection.landmarks * self._factor, index)
        ]
        appearances = [_compute_appearance(frame, landmarks) for landmarks in untracked]
        candidates = [
            (float((np.array(track.appearances) @ appearance).max()), face_index, track)
            for track in self.tracks
            if index not in track.landmarks
            for face_index, appearance in enumerate(appearances)
        ]
        matches: dict[int, Track] = {}
        for correlation, face_index, track in sorted(candidates, key=lambda candidate: -candidate[0]):
            if correlation >= MIN_APPEARANCE_CORRELATION and track not in matches.values():
                matches.setdefault(face_index, track)

        found = [matches.get(face_index) or Track() for face_index in range(len(untracked))]
        for track, landmarks in zip(found, untracked, strict=True):
            track.landmarks[index] = landmarks * self._factor
        self.tracks += [track for track in found if track not in matches.values()]
        self._visible += found
        # These faces may have entered since the last search, so follow them backward too.
        for earlier in range(index - 1, index - len(self._recent_frames), -1):
            found = self._follow_tracks(
                [track for track in found if earlier not in track.landmarks], earlier + 1, earlier
            )

    def _is_tracked(self, landmarks: Points, index: int) -> bool:
        return any(
            _measure_distance(track.landmarks[index], landmarks) < MAX_SAME_FACE_DISTANCE
            for track in self.tracks
            if index in track.landmarks
        )

    def _follow_tracks(self, tracks: Sequence[Track], source_index: int, target_index: int) -> list[Track]:
        """Extend `tracks` from one recent frame to an adjacent one, and return those that were not lost."""
        if not tracks:
            return []
        source = self._recent_frames[source_index - self.frame_count]
        target = self._recent_frames[target_index - self.frame_count]
        followed = []
        for track in tracks:
            start = track.landmarks[source_index] / self._factor
            landmarks = self._locate_face(start, source, target, target_index % CORRECTION_INTERVAL == 0)
            if landmarks is not None and not self._is_tracked(landmarks * self._factor, target_index):
                track.landmarks[target_index] = landmarks * self._factor
                followed.append(track)
        return followed

    def _locate_face(self, start: Points, source: Mipmap, target: Mipmap, must_detect: bool) -> Points | None:
        """Return the landmarks in `target` of the face at `start` in `source`, or None if it is lost."""
        to_patch = estimate_similarity_transform(start, SEARCH_PATCH.landmarks)
        from_patch = invert_transform(to_patch)
        size = SEARCH_PATCH.size
        patch = target.warp_affine(to_patch, size, size)
        motion = _estimate_motion(source.warp_affine(to_patch, size, size), patch)
        landmarks = _transform_points(
            from_patch, _transform_points(motion, _transform_points(to_patch, start))
        )
        appearance = _compute_appearance(source, start)
        if must_detect or appearance @ _compute_appearance(target, landmarks) < MIN_FLOW_ONLY_CORRELATION:
            detections = [
                _transform_points(from_patch, detection.landmarks)
                for detection in self.detector.detect_faces([Mipmap(patch)])[0]
                if detection.confidence >= MIN_TRACKED_FACE_CONFIDENCE
            ]
            corrected = _correct_prediction(landmarks, detections)
            if corrected is None:
                return None
            landmarks = corrected
        x, y = landmarks.mean(0)
        # After a cut, another person can be at the same position.
        is_same_person = appearance @ _compute_appearance(target, landmarks) >= MIN_APPEARANCE_CORRELATION
        return landmarks if is_same_person and 0 <= x < target.width and 0 <= y < target.height else None


def _estimate_motion(before: ImageArray, after: ImageArray) -> Points:
    """Return the similarity transform of the face between two search patches, by Lucas-Kanade flow."""
    first, second = map(smooth_for_flow, (before, after))
    moved, status, _ = cv2.calcOpticalFlowPyrLK(first, second, FLOW_POINTS, FLOW_POINTS.copy(), maxLevel=2)
    is_valid = status[:, 0] == 1
    if is_valid.sum() < 4:
        return np.eye(2, 3)
    motion, _ = cv2.estimateAffinePartial2D(FLOW_POINTS[is_valid], moved[is_valid], ransacReprojThreshold=1)
    return np.eye(2, 3) if motion is None else cast(Points, motion)


def _correct_prediction(predicted: Points, detections: Sequence[Points]) -> Points | None:
    """Return `predicted` moved toward the nearest of `detections`, or None if none is near."""
    distances = [_measure_distance(predicted, landmarks) for landmarks in detections]
    if min(distances, default=np.inf) > MAX_SAME_FACE_DISTANCE:
        return None
    gain = min(1, MIN_DETECTION_GAIN + (min(distances) / FULL_GAIN_DISTANCE) ** 2)
    return predicted + gain * (detections[distances.index(min(distances))] - predicted)


def _measure_distance(reference: Points, landmarks: Points) -> float:
    """Return the mean distance between two sets of landmarks, as a fraction of the face's size."""
    distance = np.linalg.norm(reference - landmarks, axis=1).mean()
    return float(distance / measure_face_size(reference, FACE_SQUARE))


def _compute_appearance(frame: Mipmap, landmarks: Points) -> np.ndarray:
    """Return an aligned thumbnail as a centered unit vector, so that a dot product is a correlation."""
    values = APPEARANCE_PATCH.extract_face(frame, landmarks).astype(np.float32).ravel()
    values -= values.mean()
    return values / max(float(np.linalg.norm(values)), 1e-6)


def _transform_points(matrix: np.ndarray, points: Points) -> Points:
    return points @ matrix[:, :2].T + matrix[:, 2]
