"""`faceage bench video`: frame rate and flicker on a still head with camera shake and sensor noise."""

import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO

import av
import cv2
import numpy as np
from PIL import Image

from ..imaging.crop_spec import Points, estimate_similarity_transform
from ..imaging.decoding import ImageArray
from ..imaging.procedural_faces import draw_face
from ..inference.clip import Clip
from ..inference.compositing import Box
from ..inference.input_image import InputImage
from ..inference.model import Model
from .inference import build_untrained_generator
from .stock_mtcnn import load_stock_mtcnn

FRAME_SIZE = (1920, 1080)
FRAME_RATE = 30
SHAKE_PIXELS = 2  # The standard deviations of the camera's offset and angle, and of the sensor's noise.
SHAKE_DEGREES = 0.2
NOISE_LEVELS = 3
BASELINE_FRAME_COUNT = 10
FLICKER_FRAME_COUNT = 40


def benchmark_video(model: str | None, photo: Path | None, frame_count: int) -> dict[str, float]:
    """Return the frame rates and the flicker of `model` on `frame_count` frames of the portrait `photo`."""
    loaded = Model.load(model) if model else Model(build_untrained_generator())
    age = loaded.generator.get_typical_age(-1)
    portrait = InputImage.open(photo).image.convert("RGB") if photo else draw_face(0, 30)
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "video.mp4")
        camera_poses = write_shaky_video(path, portrait, FRAME_SIZE, frame_count)
        clip = loaded.open_media(path)
        assert isinstance(clip, Clip)
        flicker, per_frame_flicker = measure_flicker(loaded, clip, camera_poses[:FLICKER_FRAME_COUNT], age)

        start_time = time.perf_counter()
        loaded.age(path, age).save(Path(temp_directory, "aged.mp4"))
        frame_rate = frame_count / (time.perf_counter() - start_time)
        frames = islice(clip.file.iter_frames(), BASELINE_FRAME_COUNT)
        images = [Image.fromarray(frame.read_pixels()) for frame in frames]

    stock_detector = load_stock_mtcnn(loaded.device)
    stock_detector.detect(images[0])
    start_time = time.perf_counter()
    for image in images:
        stock_detector.detect(image)
    stock_frame_rate = len(images) / (time.perf_counter() - start_time)
    metrics = {
        "frames_per_second": frame_rate,
        "stock_frames_detected_per_second": stock_frame_rate,
        "speedup": frame_rate / stock_frame_rate,
        "flicker": flicker,
        "per_frame_flicker": per_frame_flicker,
        "flicker_ratio": flicker / per_frame_flicker,
    }
    return {name: round(value, 4) for name, value in metrics.items()}


def write_shaky_video(
    path: Path, portrait: Image.Image, size: tuple[int, int], frame_count: int
) -> list[Points]:
    """Film `portrait` into an H.264 file of `size`. Return each frame's 2x3 matrix from the still scene."""
    rng = np.random.default_rng(0)
    width, height = size
    scene = Image.fromarray(rng.integers(60, 200, (9, 16, 3), np.uint8)).resize(size)
    scale = 0.8 * height / portrait.height
    portrait = portrait.resize((round(portrait.width * scale), round(portrait.height * scale)))
    scene.paste(portrait, ((width - portrait.width) // 2, height // 10))
    camera_poses: list[Points] = []
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", FRAME_RATE, options={"crf": "20", "preset": "veryfast"})
        stream.codec_context.width = width
        stream.codec_context.height = height
        for _ in range(frame_count):
            pose = np.asarray(
                cv2.getRotationMatrix2D((width / 2, height / 2), rng.normal(0, SHAKE_DEGREES), 1), float
            )
            pose[:, 2] += rng.normal(0, SHAKE_PIXELS, 2)
            pixels = cv2.warpAffine(np.asarray(scene), pose, size, borderMode=cv2.BORDER_REFLECT)
            noisy = pixels + NOISE_LEVELS * rng.standard_normal((height, width, 1), np.float32)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(noisy.clip(0, 255).astype(np.uint8))))
            camera_poses.append(pose)
        output.mux(stream.encode(None))
    return camera_poses


def measure_flicker(
    model: Model, clip: Clip, camera_poses: Sequence[Points], age: float
) -> tuple[float, float]:
    """Return the flicker of `clip` at `age`, and that of aging each of its frames on its own.

    Flicker is the mean absolute difference between the residuals of consecutive frames, in 8-bit levels and
    before rounding. The residuals are aligned by the true `camera_poses`, so tracking errors count.
    """
    crop = model.generator.spec.crop
    scene_to_crop = estimate_similarity_transform(clip.faces[0].landmarks, crop.landmarks)
    frames = [
        _RecordingFrame(
            frame.read_pixels(), scene_to_crop @ np.linalg.inv(np.vstack([pose, (0, 0, 1)])), crop.size
        )
        for pose, frame in zip(camera_poses, clip.file.iter_frames(), strict=False)
    ]

    def record_residuals(clips: Iterable[Clip]) -> list[np.ndarray]:
        for aged_clip in clips:
            list(aged_clip.iter_aged_frames(age))
        return [frame.pop_residual_sum() for frame in frames]

    def compute_flicker(residuals: list[np.ndarray]) -> float:
        return float(np.abs(np.diff(residuals, axis=0)).mean())

    single_frame_clips = (
        Clip.open(model.generator, _FrameList([frame]), model.device).select_faces("largest")
        for frame in frames
    )
    return (
        compute_flicker(record_residuals([replace(clip, file=_FrameList(frames))])),
        compute_flicker(record_residuals(single_frame_clips)),
    )


@dataclass(frozen=True)
class _RecordingFrame:
    """A frame that records each residual, warped by `to_crop`, in place of adding it."""

    pixels: ImageArray
    to_crop: Points
    crop_size: int
    residuals: list[np.ndarray] = field(default_factory=list)

    def read_pixels(self) -> ImageArray:
        return self.pixels

    def add_residual(self, box: Box, residual: np.ndarray) -> None:
        matrix = self.to_crop @ np.array([[1, 0, box[0]], [0, 1, box[1]], [0, 0, 1]])
        self.residuals.append(
            cv2.warpAffine(residual, matrix, (self.crop_size, self.crop_size), flags=cv2.INTER_CUBIC)
        )

    def pop_residual_sum(self) -> np.ndarray:
        """Return the sum of the recorded residuals, and forget them."""
        total = np.sum(self.residuals, 0)
        self.residuals.clear()
        return np.asarray(total)


@dataclass(frozen=True)
class _FrameList:
    """Frames in memory, as the file of a `Clip`."""

    frames: Sequence[_RecordingFrame]
    format: str = "MP4"
    frame_count: None = None

    def iter_frames(self) -> Iterator[_RecordingFrame]:
        return iter(self.frames)

    def write(self, stream: IO[bytes], frames: Iterable[_RecordingFrame]) -> None:
        raise NotImplementedError
