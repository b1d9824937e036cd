"""Decoding image files of any supported format to upright 8-bit sRGB."""

import io
import math
import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps

from ..errors import RejectedImageError, RejectionReason

ImageArray = NDArray[np.uint8]

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Of red, green and blue, in BT.601.

MAX_PIXELS = 250_000_000
TOO_MANY_PIXELS = f"over {MAX_PIXELS:,} pixels"
MIN_IMAGE_SIZE = 20
THUMBNAIL_SIZE = 112
PIXELS_PER_STRIP = 2**22
FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
# Many of these are TIFF containers, of which Pillow would decode only the thumbnail.
CAMERA_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".jp2", ".jxl", ".ppm", ".pgm"),
    *CAMERA_RAW_SUFFIXES,
)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit refuses 200-megapixel phone photos.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class DecodedPhoto:
    """RGB pixels, possibly downscaled from the file's resolution."""

    pixels: ImageArray
    reduction: float  # The file's width divided by the width of `pixels`.


def open_photo(data: bytes, min_size: int | None = None) -> DecodedPhoto:
    """Decode the file `data` to upright sRGB, or raise `RejectedImageError`.

    With `min_size`, the result may be downscaled, but its shorter side keeps at least that many pixels.
    """
    image, reduction = decode_image(data, min_size)
    factor = max(1, min(image.size) // min_size) if min_size else 1
    image = convert_to_srgb(image) if factor == 1 else _reduce_to_srgb(image, factor)
    return DecodedPhoto(np.asarray(image), reduction * factor)


def _reduce_to_srgb(image: Image.Image, factor: int) -> Image.Image:
    """Return `convert_to_srgb(image).reduce(factor)`, computed in strips to avoid full-size copies."""
    result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    white_level = _get_white_level(image) if _is_high_bit_depth(image) else None
    strip_height = factor * max(1, PIXELS_PER_STRIP // (factor * image.width))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        result.paste(convert_to_srgb(strip, white_level).reduce(factor), (0, top // factor))
    return result


def decode_image(data: bytes, min_size: int | None = None) -> tuple[Image.Image, float]:
    """Return the upright image in the file `data`, in its own color space, and its downscaling factor.

    With `min_size`, a JPEG is decoded at the lowest resolution that keeps that many pixels on each side.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        check_image_size(image)
        width = image.width
        reduction = 1.0
        if (
            min_size
            and image.format in ("JPEG", "MPO")
            and (draft := image.draft(None, (min_size, min_size)))
        ):
            reduction = width / draft[1][2]
        ImageOps.exif_transpose(image, in_place=True)
    except RejectedImageError:
        raise
    except Image.DecompressionBombError as error:
        raise RejectedImageError(RejectionReason.TOO_LARGE, TOO_MANY_PIXELS) from error
    except Image.UnidentifiedImageError as error:
        raise RejectedImageError(RejectionReason.UNREADABLE, "not an image in a supported format") from error
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        raise RejectedImageError(RejectionReason.UNREADABLE, str(error)) from error
    return image, reduction


def check_image_size(image: Image.Image) -> None:
    """Raise `RejectedImageError` if `image` exceeds `MAX_PIXELS` or has a side under `MIN_IMAGE_SIZE`."""
    if image.width * image.height > MAX_PIXELS:  # Pillow itself refuses only from twice its limit.
        raise RejectedImageError(RejectionReason.TOO_LARGE, TOO_MANY_PIXELS)
    if min(image.size) < MIN_IMAGE_SIZE:
        raise RejectedImageError(RejectionReason.TOO_SMALL, f"{image.width}x{image.height} pixels")


def make_thumbnail(data: bytes) -> bytes:
    """Return a JPEG of the image file `data`, at most `THUMBNAIL_SIZE` pixels on each side."""
    image = Image.fromarray(open_photo(data, THUMBNAIL_SIZE).pixels)
    jpeg = io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(jpeg, "JPEG")
    return jpeg.getvalue()


def convert_to_8_bit(image: Image.Image, white_level: int | None = None) -> Image.Image:
    """Return an integer or float `image` scaled to 8 bits. `white_level` is inferred from it by default."""
    if not _is_high_bit_depth(image):
        return image
    scale = 255 / (white_level or _get_white_level(image))
    return Image.fromarray((np.asarray(image, np.float32) * scale).round().clip(0, 255).astype(np.uint8))


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _get_white_level(image: Image.Image) -> int:
    max_value = np.asarray(image).max()
    return next((level for level in (1, 255) if max_value <= level), 65535)


def convert_to_srgb(image: Image.Image, white_level: int | None = None) -> Image.Image:
    """Return `image` as 8-bit sRGB, with its ICC profile applied and transparency composited on white.

    `white_level` is passed to `convert_to_8_bit`.
    """
    profile = image.info.get("icc_profile")
    image = convert_to_8_bit(image, white_level)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := get_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def get_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the ICC `profile` in `mode` to sRGB, or None if none applies."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # Image viewers also ignore an invalid or mismatched profile.
        return None
