"""Aging a video or an animated image in two passes: the first tracks the faces, and the second ages them."""

from __future__ import annotations

import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, islice, pairwise
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image

from ..age_groups import ADULT_AGE
from ..errors import FaceageError
from ..generation.trained_generator import EncodedBatch, TrainedGenerator
from ..imaging.decoding import ImageArray
from ..progress import Progress
from ..vision.face_aligner import get_detector
from .compositing import Box, measure_face_size
from .face_selection import Face, FaceSelector, check_face_exists, select_faces
from .input_image import InputImage
from .portrait import Portrait
from .track_ager import TrackAger, extract_crop
from .tracking import FaceTracker, Track

BATCH_SIZES = {"cpu": 1}  # Frames in a batch, by device.
GPU_BATCH_SIZE = 32
MAX_AGE_SAMPLES = 3

ProgressCallback = Callable[[Progress], object]

logger = logging.getLogger(__name__)


class Frame(Protocol):
    """A frame of a `VideoFile` or an `AnimationFile`."""

    def read_pixels(self) -> ImageArray: ...
    def add_residual(self, box: Box, residual: np.ndarray) -> None: ...


class FrameFile(Protocol):
    """A `VideoFile` or an `AnimationFile`. `frame_count` is None if the file does not state it."""

    @property
    def format(self) -> str: ...
    @property
    def frame_count(self) -> int | None: ...
    def iter_frames(self) -> Iterator[Frame]: ...
    def write(self, stream: IO[bytes], frames: Iterable[Any]) -> None: ...


def check_video_target(age: float, crop: bool = False) -> None:
    """Raise `FaceageError` unless a video may be written with the target `age` and the option `crop`."""
    if age < ADULT_AGE:
        raise FaceageError(f"A video or an animation cannot be aged to under {ADULT_AGE}, such as {age:g}.")
    if crop:
        raise FaceageError("crop applies only to photos, not to a video or an animation.")


@dataclass(frozen=True)
class Clip:
    """A video `file` with the `faces` to age. `tracks` holds the landmarks of each face, by its number."""

    generator: TrainedGenerator
    device: str
    file: FrameFile
    frame_count: int
    tracks: dict[int, Track]
    faces: Sequence[Face]  # Their landmarks are those of the frame in which the face is largest.
    on_progress: ProgressCallback | None = None

    @classmethod
    def open(
        cls,
        generator: TrainedGenerator,
        file: FrameFile,
        device: str,
        on_progress: ProgressCallback | None = None,
    ) -> Clip:
        """Track the faces in `file`, and estimate each one's age. `on_progress` is called for each frame."""
        tracker = FaceTracker(get_detector(device))
        age_samples: dict[Track, list[float]] = defaultdict(list)
        frames = _report_progress(file.iter_frames(), "track", file.frame_count, on_progress)
        for index, (frame, next_frame) in enumerate(pairwise(chain(frames, [None]))):
            assert frame
            pixels = frame.read_pixels()
            for track in tracker.track_frame(pixels, is_last=next_frame is None):
                if len(age_samples[track]) < MAX_AGE_SAMPLES:
                    crop = extract_crop(generator, generator.spec.crop, track.landmarks[index], pixels)
                    ages = EncodedBatch(generator, crop.pixels[np.newaxis]).estimate_source_ages()
                    age_samples[track] += [] if ages is None else ages.tolist()

        def get_entry(track: Track) -> tuple[int, float]:
            first_index = min(track.landmarks)
            return first_index, float(track.landmarks[first_index][:, 0].mean())

        tracks = dict(enumerate(sorted(tracker.tracks, key=get_entry), 1))
        faces = [
            Face(
                number,
                max(
                    track.landmarks.values(),
                    key=lambda points: measure_face_size(points, generator.spec.crop),
                ),
                track.compute_area(),
                track_age=statistics.median(age_samples[track]) if age_samples[track] else None,
            )
            for number, track in tracks.items()
        ]
        return cls(generator, device, file, tracker.frame_count, tracks, faces, on_progress)

    @property
    def format(self) -> str:
        """The format that `write` produces."""
        return self.file.format

    def select_faces(self, face: FaceSelector, source_age: float | None = None) -> Clip:
        """Return the clip of the faces that `face` selects, aged from `source_age` if it is given."""
        check_face_exists(face, len(self.faces), "video")
        return replace(self, faces=select_faces(self.faces, face, source_age))

    def get_preview(self, face: FaceSelector) -> Portrait:
        """Return the first frame that shows the most faces that `face` selects, with all of its faces."""
        selected = self.select_faces(face).faces
        counts = Counter(index for item in selected for index in self.tracks[item.number].landmarks)
        index = min(counts, key=lambda index: (-counts[index], index))
        pixels = next(islice(self.file.iter_frames(), index, None)).read_pixels()
        faces = [
            replace(item, landmarks=self.tracks[item.number].landmarks[index])
            for item in self.faces
            if index in self.tracks[item.number].landmarks
        ]
        return Portrait(self.generator, InputImage(Image.fromarray(pixels)), faces)

    def write(self, stream: IO[bytes], age: float, crop: bool = False) -> None:
        """Write the video to the seekable `stream` with its faces at `age`. `crop` must be False."""
        for face in self.faces:
            visible_count = len(self.tracks[face.number].landmarks)
            logger.info(
                f"Face {face.number} of {len(self.tracks)} is in {visible_count:,} of "
                f"{self.frame_count:,} frames."
            )
        check_video_target(age, crop)
        frames = _report_progress(self.iter_aged_frames(age), "age", self.frame_count, self.on_progress)
        self.file.write(stream, frames)

    def iter_aged_frames(self, age: float) -> Iterator[Frame]:
        """Yield every frame, with the faces at `age`."""
        check_video_target(age)
        agers: dict[int, TrackAger] = {}
        batch_size = BATCH_SIZES.get(self.device, GPU_BATCH_SIZE)
        for batch in batched(enumerate(self.file.iter_frames()), batch_size):
            frames = dict(batch)
            pixels: dict[int, ImageArray] = {}  # Read before any face is changed.
            for face in self.faces:
                indices = [index for index in frames if index in self.tracks[face.number].landmarks]
                if not indices:
                    agers.pop(face.number, None)
                    continue
                pixels |= {index: frames[index].read_pixels() for index in indices if index not in pixels}
                images = {index: pixels[index] for index in indices}
                if face.number not in agers:
                    agers[face.number] = TrackAger(self.generator, face, self.tracks, age)
                for index, box, residual in agers[face.number].iter_residuals(images):
                    frames[index].add_residual(box, residual)
            yield from frames.values()


def _report_progress(
    frames: Iterable[Frame], task: str, total: int | None, on_progress: ProgressCallback | None
) -> Iterator[Frame]:
    progress = Progress(task, total, "frames")
    for frame in frames:
        yield frame
        progress.advance()
        if on_progress:
            on_progress(progress)
