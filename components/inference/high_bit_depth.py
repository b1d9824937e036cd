"""PNG and TIFF with 16 bits a channel, which Pillow reduces to 8.

The models work on the 8-bit image. What that image lacks, the *remainder*, is added back on saving.
"""

import io
import logging
from os import PathLike
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from ..generation.synthetic_image import TIFF_XMP_TAG, SyntheticImage, get_output_format

SCALE_8_TO_16 = 257
PNG_BIT_DEPTH_OFFSET = 24
PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.

logger = logging.getLogger(__name__)


class HighBitDepthImage(SyntheticImage):
    """An 8-bit image that is saved to PNG or TIFF with 16 bits a channel, by adding `remainder`."""

    remainder: np.ndarray | None = None

    def save(self, fp: Any | IO[bytes], format: str | None = None, **params: Any) -> None:
        """`SyntheticImage.save`, with 16 bits a channel if `format` can hold them."""
        format = get_output_format(fp, format)
        remainder = self.remainder
        if format not in ("PNG", "TIFF") or remainder is None or remainder.shape[1::-1] != self.size:
            super().save(fp, format, **params)
            return
        pixels = (np.asarray(self, np.int32) * SCALE_8_TO_16 + remainder).clip(0, 65535).astype(np.uint16)
        content = self._encode_png(pixels) if format == "PNG" else self._encode_tiff(pixels)
        if isinstance(fp, str | PathLike):
            Path(fp).write_bytes(content)
        else:
            fp.write(content)

    def _encode_png(self, pixels: np.ndarray) -> bytes:
        """OpenCV encodes the pixels, and Pillow the metadata chunks."""
        content = cv2.imencode(".png", _swap_red_and_blue(pixels))[1].tobytes()
        template = SyntheticImage.from_image(self.crop((0, 0, 1, 1)))
        template.info = self.info
        chunks = template.encode("PNG")
        metadata = chunks[PNG_HEADER_BYTES : chunks.rindex(b"IDAT") - 4]
        return content[:PNG_HEADER_BYTES] + metadata + content[PNG_HEADER_BYTES:]

    def _encode_tiff(self, pixels: np.ndarray) -> bytes:
        import tifffile

        stream = io.BytesIO()
        xmp = self.info["xmp"]
        tifffile.imwrite(
            stream,
            pixels,
            byteorder="<",
            photometric="minisblack" if self.mode == "L" else "rgb",
            resolution=self.info.get("dpi"),
            iccprofile=self.info.get("icc_profile"),
            extratags=[(TIFF_XMP_TAG, "B", len(xmp), xmp, True)],
            metadata=None,
            software=False,
        )
        return stream.getvalue()


def read_remainder(content: bytes, decoded: Image.Image, image: Image.Image) -> np.ndarray | None:
    """Return the 16-bit pixels of the file `content` minus the 8-bit `image`, or None if it has only 8 bits.

    `decoded` is Pillow's image of the file, at the page that `image` was converted from.
    """
    if isinstance(decoded, TiffImageFile):
        bit_depth = int(np.max(decoded.tag_v2.get(ExifTags.Base.BitsPerSample, 1)))
    else:
        bit_depth = content[PNG_BIT_DEPTH_OFFSET] if decoded.format == "PNG" else 8
    if bit_depth != 16:
        return None
    # Only IMREAD_UNCHANGED keeps alpha, but it ignores a PNG's EXIF orientation.
    flags = cv2.IMREAD_UNCHANGED if image.mode == "RGBA" else cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
    page_range = (decoded.tell(), decoded.tell() + 1)
    _, pages = cv2.imdecodemulti(np.frombuffer(content, np.uint8), flags, None, page_range)
    expected = np.asarray(image, np.int32) * SCALE_8_TO_16
    if pages and pages[0].dtype == np.uint16 and pages[0].shape == expected.shape:
        remainder = _swap_red_and_blue(pages[0]) - expected
        if np.abs(remainder).max() <= SCALE_8_TO_16:  # OpenCV and Pillow interpret the samples alike.
            return remainder.astype(np.int16)
    logger.warning(f"This kind of 16-bit {decoded.format} ({decoded.mode}) is written with 8 bits a channel.")
    return None


def _swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
