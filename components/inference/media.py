"""Opening any input by its content: a photo, a TIFF with pages, an animated image or a video."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import FaceageError
from ..generation.trained_generator import TrainedGenerator
from ..imaging.decoding import FORMATS
from ..storage.files import write_atomically
from .animation_file import AnimationFile
from .clip import Clip, FrameFile, ProgressCallback
from .face_selection import FaceSelector, find_faces
from .input_image import ImageInput, InputImage, read_content, reject_decoder_errors
from .paged_portrait import PagedPortrait, list_page_indices
from .portrait import Portrait

Media = Portrait | PagedPortrait | Clip

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm")
# The default comes first. Any other format has one suffix, its name. Pillow's table imports all its plugins.
FORMAT_SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "HEIF": (".heic", ".heif", ".hif"),
    "TIFF": (".tiff", ".tif"),
    "MP4": (".mp4", ".m4v"),
}
# The further images in a JPEG or a HEIF file are previews and depth maps, not frames.
ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
HEADER_BYTES = 64
IMAGE_BRANDS = (b"mif1", b"msf1", b"heic", b"heix", b"avif", b"avis")  # HEIF and AVIF use MP4's container.
QUICKTIME_ATOMS = (b"moov", b"mdat", b"wide", b"free")  # Old MOV files start with one, and not with ftyp.


@dataclass(frozen=True)
class AgedFile:
    """The result for an input with several frames or pages. They are generated when it is saved."""

    media: Media
    age: float
    crop: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to `path`, whose suffix must be that of the input's format."""
        path = Path(path)
        suffix = get_output_suffix(self.media.format, path.suffix)
        if suffix != path.suffix:
            raise FaceageError(f"This result is a {self.media.format} file, so {path} must end in {suffix}.")
        with write_atomically(path) as temp_path, temp_path.open("w+b") as stream:
            self.media.write(stream, self.age, self.crop)


def open_media(
    generator: TrainedGenerator,
    source: ImageInput,
    face: FaceSelector,
    device: str,
    on_progress: ProgressCallback | None = None,
) -> Media:
    """Return `source` with the faces that were found; call `select` on it next.

    If `face` is `largest`, small faces may be missing. `on_progress` is called for each frame of a video.
    """
    if not isinstance(source, Image.Image | np.ndarray):
        video = _open_video(source)
        if video:
            return Clip.open(generator, video, device, on_progress)
        source = read_content(source)
        if not source:
            raise FaceageError("unreadable: the file is empty.")
        format = _get_multi_frame_format(source)
        if format == "TIFF":
            return PagedPortrait.open(generator, source, face, device)
        if format:
            return Clip.open(generator, AnimationFile(source), device, on_progress)
    original = InputImage.open(source)
    return Portrait(generator, original, find_faces(original, face, device))


def get_output_suffix(format: str, suffix: str) -> str:
    """Return `suffix` if it is valid for `format`, or else the usual suffix of `format`."""
    suffixes = FORMAT_SUFFIXES.get(format, (f".{format.lower()}",))
    return suffix if suffix.lower() in suffixes else suffixes[0]


def _open_video(source: object) -> FrameFile | None:
    header = b""
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        with suppress(OSError), source.open("rb") as stream:  # `read_content` reports the error.
            header = stream.read(HEADER_BYTES)
    elif isinstance(source, bytes):
        header = source[:HEADER_BYTES]
    else:
        return None
    format = _get_video_format(header)
    if not format:
        return None
    from .video_file import VideoFile  # Deferred: photos do not need FFmpeg.

    return VideoFile(source, format)


def _get_video_format(header: bytes) -> str | None:
    if header.startswith(b"\x1a\x45\xdf\xa3"):
        return "WEBM"
    if header[4:8] in QUICKTIME_ATOMS or header[4:12] == b"ftypqt  ":
        return "MOV"
    is_mp4 = header[4:8] == b"ftyp" and not any(brand in header for brand in IMAGE_BRANDS)
    return "MP4" if is_mp4 else None


def _get_multi_frame_format(content: bytes) -> str | None:
    """Return the format of the image file `content` if it has several frames or pages."""
    try:
        with reject_decoder_errors():
            image = Image.open(io.BytesIO(content), formats=FORMATS)
    except FaceageError:
        return None  # `InputImage.open` reports the error.
    with reject_decoder_errors(), image:
        if image.format == "TIFF":
            return "TIFF" if len(list_page_indices(image)) > 1 else None
        is_animated = image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)
        return image.format if is_animated else None
