import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from faceage.errors import RejectedImageError
from faceage.imaging import decoding
from faceage.imaging.decoding import convert_to_srgb, decode_image, open_photo
from faceage.imaging.procedural_faces import draw_face
from tests.helpers import compute_mean_difference, encode_image

FACE = draw_face(0, 30).crop((0, 0, 200, 250))
GRAY = FACE.convert("L")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000"])
def test_decodes_every_format(format):
    assert compute_mean_difference(open_photo(encode_image(FACE, format)).pixels, FACE) < 3


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (FACE.convert("CMYK"), "JPEG", FACE),
        (FACE.convert("RGBA"), "PNG", FACE),
        (GRAY, "JPEG", GRAY),
        (GRAY.convert("LA"), "PNG", GRAY),
        (Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), "PNG", GRAY),
        (Image.fromarray(np.asarray(GRAY).astype(np.float32) / 255), "TIFF", GRAY),
        (Image.new("RGBA", FACE.size, (255, 0, 0, 0)), "PNG", Image.new("RGB", FACE.size, "white")),
    ],
)
def test_decodes_every_color_mode(image, format, expected):
    assert (
        compute_mean_difference(open_photo(encode_image(image, format)).pixels, expected.convert("RGB")) < 3
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (
        compute_mean_difference(
            open_photo(encode_image(FACE.rotate(90, expand=True), format, exif=exif)).pixels, FACE
        )
        < 3
    )


def test_icc_profile_is_applied_and_invalid_profile_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    assert (
        compute_mean_difference(
            open_photo(encode_image(FACE, "PNG", icc_profile=swapped)).pixels, np.asarray(FACE)[..., ::-1]
        )
        < 2
    )
    assert (
        compute_mean_difference(open_photo(encode_image(FACE, "PNG", icc_profile=b"broken")).pixels, FACE)
        == 0
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_large_photo_is_downscaled_to_at_least_min_size(format):
    photo = open_photo(encode_image(FACE.resize((2000, 2500)), format), min_size=300)
    assert 300 <= photo.pixels.shape[1] < 600
    assert photo.pixels.shape[1] * photo.reduction == pytest.approx(2000, abs=photo.reduction)


def build_png_with_declared_size(size):
    png = encode_image(FACE, "PNG")
    header = b"IHDR" + struct.pack(">II", size, size) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "unreadable"),
        (encode_image(FACE)[:2500], "unreadable"),
        (encode_image(Image.new("RGB", (500, 5))), "too small"),
        (build_png_with_declared_size(16_000), "too large"),
        (build_png_with_declared_size(60_000), "too large"),
    ],
    ids=range(5),
)
def test_invalid_file_has_rejection_reason(data, reason):
    with pytest.raises(RejectedImageError) as error:
        open_photo(data)
    assert error.value.reason == reason


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "WEBP"]), st.integers(0, 300), st.binary(min_size=1, max_size=4)
)
def test_corrupt_file_decodes_to_rgb_or_is_rejected(format, offset, noise):
    data = encode_image(FACE.resize((32, 32)), format)
    with suppress(RejectedImageError):
        pixels = open_photo(data[:offset] + noise + data[offset + len(noise) :]).pixels
        assert pixels.dtype == np.uint8 and pixels.shape[2] == 3


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_downscaling_in_strips_equals_downscaling_whole_image(monkeypatch, mode):
    monkeypatch.setattr(decoding, "PIXELS_PER_STRIP", 2000)
    # The first rows are dark enough to be mistaken for 8-bit values.
    gradient = Image.fromarray((np.arange(250 * 200).reshape(250, 200) // 20).astype(np.uint16))
    options = {"transparency": 3} if mode == "P" else {}
    data = encode_image(gradient if mode == "I;16" else FACE.convert(mode), "PNG", **options)
    expected = convert_to_srgb(decode_image(data)[0]).reduce(3)
    np.testing.assert_array_equal(open_photo(data, min_size=60).pixels, expected)
