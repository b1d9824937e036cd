"""An input photo at full size and in its own color space, so that pixels outside a face stay unchanged."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from ..data.ingest.file_walker import MAX_FILE_BYTES
from ..errors import FaceageError, RejectedImageError, RejectionReason
from ..generation.synthetic_image import COMPOSITE_XMP, SAVE_OPTIONS, SyntheticImage, is_profile_compatible
from ..imaging.decoding import (
    ImageArray,
    check_image_size,
    convert_to_8_bit,
    convert_to_srgb,
    decode_image,
    get_srgb_transform,
)
from .high_bit_depth import HighBitDepthImage, read_remainder

ImageInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_DPI = 65535  # The limit of JPEG's field.
EXIF_CENTIMETER_UNIT = 3


@dataclass(frozen=True)
class InputImage:
    """A decoded photo, with what is needed to write it back in the same form."""

    image: Image.Image  # Upright, with 8 bits a channel: L, RGB or RGBA.
    profile: bytes | None = None  # The ICC profile.
    dpi: tuple[float, float] | None = None
    format: str = "PNG"  # The output format: that of the input, if it can hold the synthetic mark.
    save_options: dict[str, Any] = field(default_factory=dict)
    remainder: np.ndarray | None = None  # What `image` lacks of a 16-bit file.

    @classmethod
    def open(cls, source: ImageInput) -> InputImage:
        """Decode `source`: a path, a file's bytes, a PIL image or a uint8 array."""
        if isinstance(source, np.ndarray):
            if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,)) or source.ndim < 2:
                raise FaceageError(
                    "An array must be uint8 with shape (height, width, 3), "
                    f"not {source.dtype} with shape {source.shape}."
                )
            source = Image.fromarray(source)
        if isinstance(source, Image.Image):
            check_image_size(source)
            with reject_decoder_errors():
                upright = ImageOps.exif_transpose(source)
            return cls.from_decoded(upright)
        content = read_content(source)
        return cls.from_decoded(decode_image(content)[0], content)

    @classmethod
    def from_decoded(cls, decoded: Image.Image, content: bytes | None = None) -> InputImage:
        """Convert the upright image `decoded`. `content` is its file, if it has one."""
        image = convert_to_8_bit(decoded)
        if image.has_transparency_data or image.mode not in ("L", "RGB"):
            image = convert_to_srgb(image) if image.mode == "CMYK" else image
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        profile = decoded.info.get("icc_profile")
        original = cls(
            image,
            profile if is_profile_compatible(profile, image.mode) else None,
            _read_dpi(decoded),
            remainder=read_remainder(content, decoded, image) if content else None,
        )
        if isinstance(decoded, JpegImageFile) and decoded.mode == image.mode:
            # The input's quantization tables reproduce the unchanged blocks without further loss.
            save_options = {"qtables": decoded.quantization, "subsampling": get_sampling(decoded)}
            return replace(original, format="JPEG", save_options=save_options)
        return replace(original, format=decoded.format) if decoded.format in SAVE_OPTIONS else original

    def downscale_to(self, max_size: int) -> InputImage:
        """Return an 8-bit copy whose longer side is at most `max_size` pixels."""
        image = self.image.copy()
        image.thumbnail((max_size, max_size))
        return InputImage(image, self.profile, format=self.format)

    def convert_to_srgb(self, part: Image.Image) -> ImageArray:
        """Return `part`, a cropped or downscaled copy of the image, as an sRGB array."""
        part.info = {"icc_profile": self.profile}
        return np.asarray(convert_to_srgb(part))

    def convert_from_srgb(self, pixels: ImageArray) -> ImageArray:
        """Return the sRGB array `pixels` in the color space of the image."""
        if not (self.profile and self.image.mode != "L" and get_srgb_transform(self.profile, "RGB")):
            return pixels
        profiles = ImageCms.createProfile("sRGB"), io.BytesIO(self.profile)
        return np.asarray(ImageCms.profileToProfile(Image.fromarray(pixels), *profiles))

    def mark_composite(self, edited: Image.Image) -> SyntheticImage:
        """Return `edited`, an altered copy of the image, marked and with this profile, dpi and bit depth."""
        if self.remainder is None:
            return SyntheticImage.from_image(edited, self.profile, self.dpi, COMPOSITE_XMP)
        marked = HighBitDepthImage.from_image(edited, self.profile, self.dpi, COMPOSITE_XMP)
        marked.remainder = self.remainder
        return marked

    def encode(self, output: SyntheticImage) -> bytes:
        """Return the file of `output`, in the format of this input. Registered models call this name."""
        is_full_image = output.size == self.image.size and output.mode == self.image.mode
        return output.encode(self.format, **(self.save_options if is_full_image else {}))


def read_content(source: object) -> bytes:
    """Return the bytes of `source`, which is a path or already a file's bytes."""
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise FaceageError(
            "image must be a path, a file's bytes, a PIL image or a uint8 NumPy array, "
            f"not {type(source).__name__}."
        )
    try:
        if Path(source).stat().st_size > MAX_FILE_BYTES:
            raise RejectedImageError(RejectionReason.TOO_LARGE, f"over {MAX_FILE_BYTES // 2**20} MB")
        return Path(source).read_bytes()
    except OSError as error:
        raise RejectedImageError(RejectionReason.UNREADABLE, str(error)) from error


@contextmanager
def reject_decoder_errors() -> Iterator[None]:
    """Raise any error of the block as `RejectedImageError`. Pillow raises many types for a corrupt file."""
    try:
        yield
    except FaceageError:
        raise
    except Exception as error:
        raise RejectedImageError(RejectionReason.UNREADABLE, str(error)) from error


def _read_dpi(decoded: Image.Image) -> tuple[float, float] | None:
    values: Any = decoded.info.get("dpi")
    scale = 1.0
    if not values:  # WebP, HEIF and AVIF store the resolution only in EXIF.
        exif = decoded.getexif()
        values = exif.get(ExifTags.Base.XResolution), exif.get(ExifTags.Base.YResolution)
        scale = 2.54 if exif.get(ExifTags.Base.ResolutionUnit) == EXIF_CENTIMETER_UNIT else 1.0
    try:
        x, y = (float(value) * scale for value in values)
    except (TypeError, ValueError):
        return None
    return (x, y) if 1 < x <= MAX_DPI and 1 < y <= MAX_DPI else None  # Pillow reports no resolution as 1.
