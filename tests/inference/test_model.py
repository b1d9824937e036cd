import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

import faceage
from faceage.errors import FaceageError
from faceage.generation.synthetic_image import SAVE_OPTIONS
from faceage.imaging.crop_spec import estimate_similarity_transform
from faceage.imaging.head_mask import BACKGROUND_VALUE
from faceage.imaging.procedural_faces import draw_face
from faceage.inference.model import Model
from faceage.models.base import GeneratorOutput
from faceage.vision.face_aligner import align_photos
from tests.helpers import (
    RECIPES,
    build_identity_generator,
    build_untrained_generator,
    compute_mean_difference,
    draw_jpeg,
    encode_image,
    is_synthetic,
)

FACE_POSITIONS = ((20, 200), (330, 420), (820, 130))  # The left edge and size of result face.


@pytest.fixture(scope="module")
def group_photo():
    photo = Image.new("RGB", (1000, 700), "steelblue")
    for person, (left, size) in enumerate(FACE_POSITIONS):
        photo.paste(draw_face(person, 30).resize((size, size)), (left, 100))
    return photo


def find_changed_pixels(before, after):
    return (np.asarray(before) != np.asarray(after)).reshape(before.height, before.width, -1).any(2)


@pytest.mark.parametrize(
    ("face", "expected"), [("largest", [0, 1, 0]), ("all", [1, 1, 1]), (1, [1, 0, 0]), (3, [0, 0, 1])]
)
def test_only_selected_faces_change(model, group_photo, face, expected):
    is_changed = find_changed_pixels(group_photo, model.age(group_photo, to=80, face=face))
    assert [is_changed[:, left : left + size].any() for left, size in FACE_POSITIONS] == expected
    assert not is_changed[:40].any() and not is_changed[600:].any()


@settings(max_examples=8)
@given(st.integers(-25, 25), st.integers(120, 900), st.integers(0, 40))
def test_residual_is_warped_back_to_the_crop_position(demo_dataset, angle, size, top_crop):
    generator = build_untrained_generator(demo_dataset, "acgan")
    photo = draw_face(1, 30).resize((size, size)).rotate(angle).crop((0, top_crop * size // 400, size, size))
    # A generator that darkens a dot on the tip of the nose.
    x, y = generator.spec.crop.landmarks[2].astype(int)
    dot = torch.zeros(48, 48)
    dot[y - 1 : y + 2, x - 1 : x + 2] = 0.4
    generator.network.decode = lambda features, *ages: GeneratorOutput(features[0] - dot)
    portrait = Model(generator).open(photo)
    darkened = (np.asarray(photo, float) - np.asarray(portrait.render_age(60))).sum(2)
    center = (np.indices(darkened.shape)[::-1] * darkened).sum((1, 2)) / darkened.sum() + 0.5
    crop_to_photo = estimate_similarity_transform(generator.spec.crop.landmarks, portrait.faces[0].landmarks)
    assert np.linalg.norm(center - crop_to_photo @ (x + 0.5, y + 0.5, 1)) < 0.4 + size / 1000


def test_identity_generator_preserves_every_pixel(demo_dataset):
    noise = np.random.default_rng(0).integers(-9, 9, (900, 900, 3))
    noisy = (np.asarray(draw_face(0, 30).resize((900, 900))) + noise).clip(0, 255).astype(np.uint8)
    np.testing.assert_array_equal(Model(build_identity_generator(demo_dataset)).age(noisy, to=60), noisy)


def test_residual_is_feathered_without_a_seam(demo_dataset):
    generator = build_untrained_generator(demo_dataset, "acgan")
    photo = draw_face(0, 30).resize((800, 800)).point(lambda value: 60 + value // 2)
    generator.network.decode = lambda features, *ages: GeneratorOutput(features[0] + 0.3)
    residual = np.asarray(Model(generator).age(photo, to=60), int) - np.asarray(photo)
    assert residual.max() >= 38 and max(np.abs(np.diff(residual, axis=axis)).max() for axis in (0, 1)) <= 2


def test_alignment_matches_training(demo_dataset):
    generator = build_untrained_generator(demo_dataset, "acgan")
    ((trained,),) = align_photos([draw_jpeg()], generator.spec.crop)
    crop = Model(generator).open(draw_jpeg()).strip([])
    assert compute_mean_difference(crop, trained.image) < 1.5


def test_all_input_types_give_the_same_result(model, tmp_path):
    face = draw_face(0, 30)
    path = tmp_path / "visage é.png"
    face.save(path)
    results = model.age([path, str(path), path.read_bytes(), face, np.asarray(face)], to=70)
    results += model.age(np.stack([face, face]), to=70)
    assert len(results) == 7 and len({result.tobytes() for result in results}) == 1
    assert results[0].tobytes() != face.tobytes() == draw_face(0, 30).tobytes()


@pytest.mark.parametrize("format", SAVE_OPTIONS)
def test_format_keeps_profile_drops_exif_and_is_marked(model, format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[0x010F] = "Acme camera"
    exif[0x8825] = {1: "N"}  # GPS
    portrait = model.open(encode_image(draw_face(0, 30), format, icc_profile=profile, exif=exif.tobytes()))
    data = portrait.original.encode(portrait.render_age(70))
    written = Image.open(io.BytesIO(data))
    assert (written.format, written.info["icc_profile"]) == (format, profile)
    assert is_synthetic(data) and b"Acme" not in data and 0x8825 not in written.getexif()


@pytest.mark.parametrize(
    ("mode", "expected_mode"), [("L", "L"), ("RGBA", "RGBA"), ("P", "RGB"), ("CMYK", "RGB")]
)
def test_color_modes(model, mode, expected_mode):
    photo = draw_face(0, 30).convert(mode)
    if mode == "RGBA":
        photo.putalpha(240)
    aged = model.age(encode_image(photo, "TIFF"), to=80)
    assert (
        aged.mode == expected_mode
        and 0 < find_changed_pixels(photo.convert(expected_mode), aged).mean() < 0.7
    )
    assert mode != "RGBA" or aged.getextrema()[3] == (240, 240)


def test_exif_orientation_is_applied(model):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = draw_face(0, 30).crop((20, 0, 230, 250))
    aged = model.age(encode_image(upright.rotate(90, expand=True), exif=exif, quality=95), to=70)
    assert compute_mean_difference(aged, model.age(upright, to=70)) < 3


def test_save_marks_the_image_or_raises(model, tmp_path):
    aged = model.age(draw_jpeg(), to=60)
    aged.save(tmp_path / "aged.JPG")
    assert is_synthetic((tmp_path / "aged.JPG").read_bytes())
    with pytest.raises(FaceageError, match="marked as synthetic"):
        aged.save(tmp_path / "aged.bmp")


def test_targets_under_18_give_head_crops_only(models_directory, group_photo):
    portrait = faceage.load(models_directory / "cyclegan").open(group_photo)
    sweep = Image.open(io.BytesIO(portrait.encode_sweep(4, 80)))
    for output in (portrait.render_age(7), portrait.strip([7, 70]), sweep.convert("RGB")):
        assert (
            output.height < 500
            and compute_mean_difference(np.asarray(output)[-4:, :12], BACKGROUND_VALUE) < 3
        )
    assert portrait.render_age(70).size == group_photo.size and sweep.n_frames > 1


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (Image.new("RGB", (99, 99)), {}, "no face"),
        (Image.new("RGB", (9, 99)), {}, "too small"),
        (torch.zeros(3, 99, 99), {}, "not Tensor"),
        (b"", {}, "the file is empty"),
        (draw_jpeg(), {"to": "60"}, "to must be an age"),
        (draw_jpeg(), {"to": [30, None]}, "to must be an age"),
        (draw_jpeg(), {"source_age": 300}, "source age must be from 0 to 120"),
        (draw_jpeg(), {"source_age": "40"}, "source age must be"),
        (b"text", {}, "unreadable"),
        ("absent.jpg", {}, "No such file"),
        (np.zeros((99, 99, 3)), {}, "uint8"),
        (draw_jpeg(), {"face": 2}, "There is no face 2: the photo has 1"),
        (draw_jpeg(), {"face": 0}, "face must be"),
        (draw_jpeg(), {"to": 12}, "18-80"),
    ],
    ids=range(14),
)
def test_invalid_input_raises_faceage_error(model, image, options, message):
    with pytest.raises(FaceageError, match=message):
        model.age(image, **{"to": 60} | options)


@pytest.mark.parametrize(("model_name", "recipe"), RECIPES)
def test_source_age_equal_to_target_leaves_the_photo_unchanged(demo_dataset, model_name, recipe):
    model = Model(build_untrained_generator(demo_dataset, model_name, recipe))
    photo = draw_face(0, 30)
    np.testing.assert_array_equal(model.age(photo, to=70, source_age=70), photo)
    assert find_changed_pixels(photo, model.age(photo, to=70, source_age=8)).any()


def test_failed_list_item_is_named_by_index_or_returned(model):
    inputs = [draw_jpeg(0), Image.new("RGB", (99, 99)), draw_jpeg(1)]
    with pytest.raises(FaceageError, match=r"image\[1\]: no face.*return_errors=True"):
        model.age(inputs, to=60)
    first, error, last = model.age(inputs, to=[30, 60], return_errors=True)
    assert isinstance(error, FaceageError) and len(last) == 2
    assert [image.tobytes() for image in first] == [model.age(inputs[0], age).tobytes() for age in (30, 60)]


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "cuda"), ("gpu", "device must be")])
def test_unusable_device_raises_faceage_error(models_directory, device, message):
    with pytest.raises(FaceageError, match=message):
        faceage.load(models_directory / "acgan", device)
