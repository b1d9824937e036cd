"""`faceage bench align`: the `align` stage against facenet-pytorch's detection loop, on the same photos."""

import io
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.align.stage import align_dataset
from ..data.crop_dataset import read_labels
from ..data.ingest.file_walker import File, walk_files
from ..data.ingest.stage import is_photo
from ..data.schema import FaceRecord, build_face_table, write_faces
from ..errors import FaceageError
from ..imaging.procedural_faces import draw_face
from ..runtime.devices import select_device
from ..settings import AlignSettings, ComputeSettings
from ..storage.files import hash_bytes
from .stock_mtcnn import load_stock_mtcnn

PROCEDURAL_PHOTO_COUNT = 6000
MAX_PHOTO_COUNT = 20_000
STOCK_SECONDS = 20
MIN_STOCK_CONFIDENCE = 0.95


def benchmark_alignment(paths: Sequence[Path]) -> dict[str, float]:
    """Return both throughputs and their agreement on the photos under `paths`, or on procedural faces.

    The stage's time includes starting its workers. The stock time covers only detection, after a warm-up.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        raw_directory, ingest_directory, work_directory, output_directory = directories = [
            Path(temp_directory, name) for name in ("raw", "ingested", "work", "out")
        ]
        for directory in directories:
            directory.mkdir()
        digests = []
        for data in islice(
            _iter_input_photos(paths) if paths else _iter_procedural_photos(), MAX_PHOTO_COUNT
        ):
            digest = hash_bytes(data)
            digests.append(digest)
            (raw_directory / digest).write_bytes(data)
        digests = sorted(set(digests))
        if not digests:
            raise FaceageError("There are no photos to time.")
        write_faces(
            ingest_directory, build_face_table([FaceRecord(digest, digest=digest) for digest in digests])
        )

        start_time = time.perf_counter()
        align_dataset(
            AlignSettings(),
            ComputeSettings(),
            raw_directory=raw_directory,
            ingest_directory=ingest_directory,
            work_directory=work_directory,
            output_directory=output_directory,
        )
        rate = len(digests) / (time.perf_counter() - start_time)
        landmarks_by_digest = {
            row["digest"]: row["landmarks"]
            for row in read_labels(output_directory).to_pylist()
            if row["face"] == 0
        }
        stock_rate, confident_boxes = _time_stock_detector([raw_directory / digest for digest in digests])

    matches = [
        landmarks_by_digest[digest] is not None
        and _is_same_face(np.reshape(landmarks_by_digest[digest], (5, 2)), box)
        for digest, box in confident_boxes.items()
    ]
    return {
        "photos": len(digests),
        "photos_per_second": round(rate, 2),
        "stock_photos_per_second": round(stock_rate, 2),
        "speedup": round(rate / stock_rate, 1),
        "stock_confident_photos": len(matches),
        "same_face_photos": int(sum(matches)),
    }


def _is_same_face(landmarks: np.ndarray, box: np.ndarray) -> bool:
    """Return whether `landmarks` match `box`. The stock landmarks are inaccurate at a photo's edge."""
    center = landmarks.mean(0)
    height = np.linalg.norm(landmarks[:2].mean(0) - landmarks[3:].mean(0))
    return bool(
        (box[:2] < center).all() and (center < box[2:]).all() and 0.15 < height / (box[3] - box[1]) < 0.7
    )


def _iter_input_photos(paths: Sequence[Path]) -> Iterator[bytes]:
    return (
        file.read()
        for path in paths
        for file in walk_files(path)
        if isinstance(file, File) and is_photo(file)
    )


def _iter_procedural_photos() -> Iterator[bytes]:
    for person in range(PROCEDURAL_PHOTO_COUNT):
        jpeg = io.BytesIO()
        draw_face(person, age=5 + person % 70).save(jpeg, "JPEG", quality=90)
        yield jpeg.getvalue()


def _time_stock_detector(files: Sequence[Path]) -> tuple[float, dict[str, np.ndarray]]:
    """Return the stock photos per second over `STOCK_SECONDS`, and the confident boxes by file name."""
    detector = load_stock_mtcnn(select_device(ComputeSettings()).type)
    detector.detect(draw_face(0, 30))  # Warm up.
    confident_boxes = {}
    file_count = 0
    start_time = time.perf_counter()
    while file_count < len(files) and time.perf_counter() - start_time < STOCK_SECONDS:
        # It raises on unreadable and on very small photos.
        with suppress(OSError, RuntimeError, ValueError), Image.open(files[file_count]) as photo:
            boxes, probabilities = detector.detect(photo.convert("RGB"))
            if boxes is not None and probabilities[0] >= MIN_STOCK_CONFIDENCE:
                confident_boxes[files[file_count].name] = boxes[0].astype(float)
        file_count += 1
    return file_count / (time.perf_counter() - start_time), confident_boxes
