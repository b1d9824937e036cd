"""Reading and writing animated images. A GIF is written as a GIF, and every other format as WebP."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image, ImageOps, ImageSequence

from ..generation.synthetic_image import COMPOSITE_XMP, SAVE_OPTIONS, is_profile_compatible
from ..imaging.decoding import FORMATS, ImageArray, check_image_size, convert_to_srgb
from .compositing import Box, add_residual
from .input_image import reject_decoder_errors

GIF_COLOR_COUNT = 256
GIF_DISPOSAL_CLEAR = 2
# The XMP specification's GIF extension. Its trailer lets a reader of data sub-blocks skip the packet.
GIF_XMP_EXTENSION = b"!\xff\x0bXMP DataXMP" + COMPOSITE_XMP + b"\x01" + bytes(range(255, -1, -1)) + b"\x00"


@dataclass(frozen=True)
class AnimationFrame:
    """One frame as RGBA: the `original`, the `edited` copy, and its display time."""

    original: Image.Image
    edited: Image.Image
    duration_ms: float

    def read_pixels(self) -> ImageArray:
        """Return the original frame as an sRGB array."""
        return np.asarray(convert_to_srgb(self.original))

    def add_residual(self, box: Box, residual: np.ndarray) -> None:
        """Add a float32 RGB `residual`, in 8-bit levels, to the pixels in `box`."""
        add_residual(self.edited, box, residual)


class AnimationFile:
    """The animated image file `content`. `format` is the output format: GIF or WEBP."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        with reject_decoder_errors(), self._open_image() as image:
            check_image_size(image)
            self.format = "GIF" if image.format == "GIF" else "WEBP"
            self.info = dict(image.info)
            self.frame_count: int = getattr(image, "n_frames", 1)

    def iter_frames(self) -> Iterator[AnimationFrame]:
        """Decode the frames in order."""
        with reject_decoder_errors(), self._open_image() as image:
            for frame in ImageSequence.Iterator(image):
                original = ImageOps.exif_transpose(frame).convert("RGBA")
                yield AnimationFrame(original, original.copy(), frame.info.get("duration", 0))

    def write(self, stream: IO[bytes], frames: Iterable[AnimationFrame]) -> None:
        """Encode `frames` to `stream`, one at a time, with their durations and this file's loop count."""
        if self.format == "GIF":
            _write_gif(stream, frames, self.info.get("loop"))
            return
        sequence = _FrameSequence(iter(frames), self.frame_count)
        profile = self.info.get("icc_profile")
        sequence.save(
            stream,
            "WEBP",
            save_all=True,
            loop=self.info.get("loop", 0),
            icc_profile=profile if is_profile_compatible(profile, "RGB") else None,
            xmp=COMPOSITE_XMP,
            **SAVE_OPTIONS["WEBP"],
        )

    def _open_image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.content), formats=FORMATS)


class _FrameSequence(Image.Image):
    """An iterator of frames as a multi-frame image. Pillow would load all of `append_images` at once."""

    def __init__(self, frames: Iterator[AnimationFrame], frame_count: int) -> None:
        super().__init__()
        self.frames = frames
        self.n_frames = frame_count
        self.index = -1
        self.seek(0)

    def seek(self, frame: int) -> None:
        if frame > self.index:  # Pillow seeks back to the start after the last frame.
            current = next(self.frames)
            self.index = frame
            self.im = current.edited.im
            self._mode = current.edited.mode
            self._size = current.edited.size
            self.info = {"duration": current.duration_ms}


def _write_gif(stream: IO[bytes], frames: Iterable[AnimationFrame], loop: int | None) -> None:
    """Pillow's `save_all` holds every frame in memory, and cannot write XMP to a GIF."""
    for index, frame in enumerate(frames):
        if index == 0:
            stream.write(b"GIF89a" + struct.pack("<HHBBB", *frame.edited.size, 0x70, 0, 0))
            if loop is not None:
                stream.write(b"!\xff\x0bNETSCAPE2.0" + struct.pack("<BBHB", 3, 1, loop, 0))
            stream.write(GIF_XMP_EXTENSION)
        indexed, transparent_index = _quantize_frame(frame)
        blocks = GifImagePlugin.getdata(
            indexed,
            duration=frame.duration_ms,
            transparency=transparent_index,
            disposal=GIF_DISPOSAL_CLEAR,
            include_color_table=True,
        )
        stream.writelines(blocks)
    stream.write(b";")


def _quantize_frame(frame: AnimationFrame) -> tuple[Image.Image, int | None]:
    """Return the edited frame in the original frame's palette, and the transparent index if it has one.

    A palette fitted to the edited frame would change the pixels outside the face.
    """
    is_transparent = np.asarray(frame.original.getchannel("A")) == 0
    has_transparency = bool(is_transparent.any())
    original = frame.original.convert("RGB").quantize(GIF_COLOR_COUNT - has_transparency)
    edited = frame.edited.convert("RGB").quantize(palette=original, dither=Image.Dither.NONE)
    is_changed = (np.asarray(frame.original) != np.asarray(frame.edited)).any(2)
    indices = np.where(is_changed, np.asarray(edited), np.asarray(original))
    indices[is_transparent] = GIF_COLOR_COUNT - 1
    indexed = Image.fromarray(indices)
    indexed.putpalette(bytes(original.getpalette() or ()).ljust(3 * GIF_COLOR_COUNT, b"\0"))
    return indexed, GIF_COLOR_COUNT - 1 if has_transparency else None
