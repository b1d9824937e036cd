"""Saving generated images with the synthetic mark: an IPTC digital source type in their XMP metadata."""

from __future__ import annotations

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import IO, Any, Self

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from ..errors import FaceageError

GENERATED_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
COMPOSITE_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
XMP_TEMPLATE = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/">'
    "<Iptc4xmpExt:DigitalSourceType>{}</Iptc4xmpExt:DigitalSourceType>"
    "</rdf:Description></rdf:RDF></x:xmpmeta>"
)
SYNTHETIC_XMP = XMP_TEMPLATE.format(GENERATED_SOURCE_TYPE).encode()  # For a generated crop.
COMPOSITE_XMP = XMP_TEMPLATE.format(COMPOSITE_SOURCE_TYPE).encode()  # For a real image with an altered face.
TIFF_XMP_TAG = 700
MILLISECONDS_PER_FRAME = 120

# The formats that can hold the mark, with their default save options.
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "PNG": {"compress_level": 1},
    "WEBP": {"quality": 95, "method": 1},
    "TIFF": {},
    "HEIF": {"quality": 80, "enc_params": {"preset": "ultrafast"}},
    "AVIF": {"quality": 90, "speed": 10},
}
ICC_COLOR_SPACES = {"L": b"GRAY", "RGB": b"RGB "}  # By the base mode of an image.


class SyntheticImage(Image.Image):
    """A PIL image that is marked whenever it is saved. So are the images that its methods return."""

    @classmethod
    def from_image(
        cls,
        image: Image.Image,
        profile: bytes | None = None,
        dpi: tuple[float, float] | None = None,
        xmp: bytes = SYNTHETIC_XMP,
    ) -> Self:
        """Wrap `image` without copying its pixels. Its metadata becomes `xmp`, `dpi` and an ICC `profile`."""
        metadata = {"xmp": xmp, "icc_profile": profile, "dpi": dpi}
        return cls._wrap_image(image, {key: value for key, value in metadata.items() if value})

    @classmethod
    def _wrap_image(cls, image: Image.Image, info: dict) -> Self:
        marked = cls()
        vars(marked).update(vars(image))
        marked.info = info
        return marked

    def _new(self, im: Any) -> SyntheticImage:
        """Pillow creates the result of every method here, except that of `transform`."""
        image = super()._new(im)
        return SyntheticImage._wrap_image(image, image.info)

    def transform(self, *args: Any, **kwargs: Any) -> SyntheticImage:
        """`Image.transform`, which `rotate` also calls, with a marked result."""
        image = super().transform(*args, **kwargs)
        return SyntheticImage._wrap_image(image, image.info)

    def save(self, fp: Any | IO[bytes], format: str | None = None, **params: Any) -> None:
        """`Image.save` with the mark. A `format` that cannot hold it raises `FaceageError`."""
        format = get_output_format(fp, format)
        options = {} if "qtables" in params else dict(SAVE_OPTIONS[format])
        profile = self.info.get("icc_profile")
        options["icc_profile"] = profile if is_profile_compatible(profile, self.mode) else None
        if "dpi" in self.info:
            options |= _build_resolution_options(format, self.info["dpi"])
        xmp = COMPOSITE_XMP if self.info.get("xmp") == COMPOSITE_XMP else SYNTHETIC_XMP
        super().save(fp, format, **options | params | _build_xmp_options(format, xmp))

    def encode(self, format: str, **params: Any) -> bytes:
        """Return the bytes that `save` writes for `format` and `params`."""
        stream = io.BytesIO()
        self.save(stream, format, **params)
        return stream.getvalue()


def get_output_format(destination: Any, format: str | None) -> str:
    """Return `format`, or else that of the path or file `destination`. It must be able to hold the mark."""
    name = destination if isinstance(destination, str | PathLike) else str(getattr(destination, "name", ""))
    format = format.upper() if format else Image.registered_extensions().get(Path(name).suffix.lower())
    if format is None or format not in SAVE_OPTIONS:
        raise FaceageError(f"Only these formats can be marked as synthetic: {', '.join(SAVE_OPTIONS)}.")
    return format


def is_profile_compatible(profile: bytes | None, mode: str) -> bool:
    """Return whether the ICC `profile` describes an image of the Pillow `mode`."""
    if not profile or mode == "CMYK":
        return False
    return profile[16:20] == ICC_COLOR_SPACES.get(Image.getmodebase(mode))


def _build_xmp_options(format: str, xmp: bytes) -> dict[str, Any]:
    if format == "PNG":
        text = PngInfo()
        text.add_itxt("XML:com.adobe.xmp", xmp.decode())
        return {"pnginfo": text}
    return {"tiffinfo": {TIFF_XMP_TAG: xmp}} if format == "TIFF" else {"xmp": xmp}


def _build_resolution_options(format: str, dpi: tuple[float, float]) -> dict[str, Any]:
    if format in ("JPEG", "PNG", "TIFF"):
        return {"dpi": dpi}
    exif = Image.Exif()  # The other formats have no field of their own. EXIF's default unit is the inch.
    exif[ExifTags.Base.XResolution], exif[ExifTags.Base.YResolution] = dpi
    return {"exif": exif.tobytes()}


def encode_synthetic_png(image: Image.Image) -> bytes:
    """Return `image` as a PNG file with the synthetic mark."""
    return SyntheticImage.from_image(image).encode("PNG")


def encode_animation(frames: Sequence[SyntheticImage]) -> bytes:
    """Return an animated WebP that plays `frames` forward and backward in a loop."""
    other_frames = [*frames[1:], *frames[-2:0:-1]]
    return frames[0].encode(
        "WEBP", save_all=True, append_images=other_frames, duration=MILLISECONDS_PER_FRAME, loop=0, quality=85
    )
