"""What a photo keeps when it is aged: tone, resolution, bit depth, pages and the synthetic mark."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, ImageSequence

from faceage.errors import FaceageError
from faceage.generation.synthetic_image import COMPOSITE_XMP, SAVE_OPTIONS, SYNTHETIC_XMP
from faceage.imaging.procedural_faces import draw_face
from faceage.inference.input_image import InputImage
from faceage.inference.monochrome import fit_tone_curve
from tests.helpers import compute_mean_difference, draw_jpeg, encode_image


def age_file(model, content, age=80, **options):
    stream = io.BytesIO()
    model.open_media(content, **options).write(stream, age)
    return stream.getvalue()


def open_image(path):
    return Image.open(io.BytesIO(path.read_bytes()))


def apply_sepia(gray):
    return ImageOps.colorize(gray, "#201008", "#fff4e0", "#9a7850")


@pytest.mark.parametrize("apply_tone", [lambda gray: gray.convert("RGB"), apply_sepia])
@pytest.mark.parametrize("crop", [False, True])
def test_monochrome_photo_keeps_its_tone(model, apply_tone, crop):
    photo = apply_tone(draw_face(0, 30).convert("L"))
    aged = model.age(photo, to=80, crop=crop)
    ramp = apply_tone(Image.fromarray(np.arange(256, dtype=np.uint8)[np.newaxis]))
    luma = np.asarray(aged.convert("L"))
    expected = np.asarray(ramp)[0][np.searchsorted(np.asarray(ramp.convert("L"))[0], luma).clip(0, 255)]
    assert compute_mean_difference(aged, expected) < 2
    assert compute_mean_difference(aged, model.age(photo, to=80, crop=crop, source_age=80)) > 0.3


def test_color_faces_have_no_tone_curve():
    assert not any(fit_tone_curve(np.asarray(draw_face(person, 30))) for person in range(8))


@pytest.mark.parametrize("format", SAVE_OPTIONS)
def test_resolution_is_kept(model, format):
    exif = Image.Exif()
    exif[282] = exif[283] = 300
    content = encode_image(draw_face(0, 30), format, dpi=(300, 300), exif=exif.tobytes())
    assert InputImage.open(age_file(model, content)).dpi == pytest.approx((300, 300), abs=0.01)
    assert InputImage.open(age_file(model, encode_image(draw_face(0, 30), format))).dpi is None


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_16_bit_photo_keeps_its_bit_depth(model, tmp_path, suffix, mode):
    coarse = np.asarray(draw_face(0, 30).convert(mode), np.uint16)
    pixels = coarse * 256 + np.random.default_rng(0).integers(0, 256, coarse.shape, np.uint16)
    if mode != "L":
        pixels[..., :3] = pixels[..., 2::-1]  # OpenCV's channel order.
    content = cv2.imencode(suffix, pixels)[1].tobytes()
    path = tmp_path / f"aged{suffix}"
    model.age(content, to=80, source_age=80).save(path)
    np.testing.assert_array_equal(cv2.imread(path, cv2.IMREAD_UNCHANGED), pixels)

    aged = model.age(content, to=80)
    aged.save(path)
    assert open_image(path).info["xmp"] == COMPOSITE_XMP
    assert compute_mean_difference(InputImage.open(path).image, aged) < 0.5
    assert compute_mean_difference(cv2.imread(path, cv2.IMREAD_UNCHANGED), pixels) > 100


def test_16_bit_pages_keep_orientation_resolution_and_profile(model):
    pixels = np.asarray(draw_face(0, 30), np.uint16)[:, 20:230] * 256 + 77
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = {"photometric": "rgb", "resolution": (300, 300), "iccprofile": profile}
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(pixels, **options)
        writer.write(np.rot90(pixels + 1), extratags=[(274, "H", 1, 6, True)], **options)
    with tifffile.TiffFile(io.BytesIO(age_file(model, stream.getvalue(), source_age=80))) as aged:
        np.testing.assert_array_equal([page.asarray() for page in aged.pages], [pixels, pixels + 1])
        assert all(page.resolution == (300, 300) and page.iccprofile == profile for page in aged.pages)


def test_every_tiff_page_is_aged_and_a_faceless_page_is_kept(model, tmp_path):
    pages = [Image.new("RGB", (90, 60), "teal"), draw_face(0, 30), draw_face(1, 30).resize((300, 300))]
    content = encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    expected = [pages[0], *model.age(pages[1:], to=80)]
    model.age(content, to=80).save(tmp_path / "aged.tif")
    for page, expected_page in zip(
        ImageSequence.Iterator(open_image(tmp_path / "aged.tif")), expected, strict=True
    ):
        np.testing.assert_array_equal(page, expected_page)
        assert page.info["xmp"] == COMPOSITE_XMP
    model.age(content, to=80, crop=True).save(tmp_path / "crops.tif")
    assert open_image(tmp_path / "crops.tif").n_frames == 2
    with pytest.raises(FaceageError, match=r"must end in \.tiff"):
        model.age(content, to=80).save(tmp_path / "aged.png")
    with pytest.raises(FaceageError, match="several frames or pages"):
        model.open(content)


@pytest.mark.parametrize(
    ("crop", "expected_xmp"), [(False, COMPOSITE_XMP), (True, SYNTHETIC_XMP)], ids=range(2)
)
def test_derived_images_keep_the_mark(model, crop, expected_xmp):
    aged = model.age(draw_jpeg(), to=60, crop=crop)
    derived_images = [
        aged.copy(),
        aged.crop((0, 0, 30, 30)),
        aged.resize((40, 40)).convert("L"),
        aged.convert("P").convert("RGB"),
        aged.rotate(10, expand=True),
    ]
    for image in derived_images:
        for format in ("JPEG", "PNG"):
            assert Image.open(io.BytesIO(encode_image(image, format))).info["xmp"] == expected_xmp
