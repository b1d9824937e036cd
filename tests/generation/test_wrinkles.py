"""Registration and wrinkles on synthetic faces, whose tokens encode their true atlas position."""

import copy
from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from faceage.generation.face_atlas import ATLAS_CROP, FaceAtlas, sample_atlas
from faceage.generation.face_contrast import GAIN_RANGE, compute_contrast_gains, measure_sharpness
from faceage.generation.face_geometry import get_face_coordinates
from faceage.generation.wrinkle_model import WrinkleModel, compute_wrinkle_amounts
from faceage.inference.texture_layer import HAIR_MARGIN, HairCropSpec
from faceage.models.fast.filters import resize_images
from faceage.training.train_wrinkle_model import fit_atlas, invert_coordinates, select_rows
from faceage.training.wrinkle_map import MEAN_GAIN, blend_wrinkles, extract_wrinkles
from faceage.vision.guided_filter import apply_triangle_filter
from faceage.vision.hair_parser import TOKEN_CHANNELS

SKIN = (0.75, 0.55, 0.45)
X, Y = torch.from_numpy(ATLAS_CROP.face_coordinates)
IS_FOREHEAD = (X.abs() < 0.4) & (Y > -0.75) & (Y < -0.45)
IS_CHEEK = ((X.abs() - 0.65).abs() < 0.1) & (Y > 0.3) & (Y < 0.7)


def draw_faces(shifts, crop=ATLAS_CROP, grid_size=16, skin=SKIN):
    """Return images and tokens of one shaded face, moved by each (x, y) of `shifts` in eye distances."""
    shifts = torch.tensor(shifts, dtype=torch.float32)[..., None, None]
    x, y = (get_face_coordinates(torch.empty(crop.size), crop) - shifts).split(1, 1)
    images = torch.tensor(skin)[:, None, None] * (1 + 0.15 * torch.sin(9 * x) * torch.sin(9 * y))
    generator = torch.Generator().manual_seed(0)
    frequencies = 4 * torch.randn(TOKEN_CHANNELS, 2, 1, 1, generator=generator)
    positions = get_face_coordinates(torch.empty(grid_size), crop) - shifts
    tokens = functional.conv2d(positions, frequencies, 7 * torch.rand(TOKEN_CHANNELS, generator=generator))
    return images.float(), functional.normalize(tokens.cos())


@pytest.fixture(scope="module")
def model():
    """A model whose map darkens all skin."""
    model = WrinkleModel()
    fit_atlas(model.atlas, *draw_faces([(0, 0)]))
    model.wrinkles.fill_(-0.1)
    return model


@pytest.mark.parametrize(("crop", "grid_size"), [(ATLAS_CROP, 16), (HairCropSpec(320, HAIR_MARGIN), 20)])
def test_registration_recovers_a_shift_in_any_framing(model, crop, grid_size):
    coordinates = model.atlas.register_faces(*draw_faces([(0.17, -0.1)], crop, grid_size), crop).coordinates
    positions = get_face_coordinates(coordinates, crop)
    is_face = (positions[0, 0].abs() < 0.7) & ((positions[0, 1] - 0.4).abs() < 0.8)
    errors = (positions - coordinates)[0, :, is_face] - torch.tensor([[0.17], [-0.1]])
    assert errors.abs().mean() < 0.015


def test_atlas_of_misaligned_faces_is_as_sharp_as_one_face(model):
    atlas = FaceAtlas()
    fit_atlas(atlas, *draw_faces([(0.13, 0), (-0.13, 0), (0, 0.13), (0, -0.13)]))
    face = (..., slice(50, 90), slice(45, 85))
    assert atlas.edges[face].std() > 0.85 * model.atlas.edges[face].std()


def test_inverted_coordinates_undo_a_smooth_warp():
    identity = torch.stack([X, Y])[None]
    coordinates = identity + 0.15 * torch.sin(2 * identity.flip(1))
    errors = sample_atlas(coordinates, invert_coordinates(coordinates)) - identity
    assert errors[..., 30:-30, 30:-30].abs().max() < 0.005


@pytest.mark.parametrize("cover", ["hair", "other color", "other tokens"])
def test_covered_forehead_and_the_eyes_and_background_get_no_wrinkles(model, cover):
    images, tokens = draw_faces([(0, 0)])
    hair = torch.zeros(1, 1, 64, 64)
    assert model(images, tokens, hair, ATLAS_CROP).wrinkle_residuals[..., IS_FOREHEAD].max() < -0.03
    if cover == "hair":
        hair[..., :26, :] = 1
    elif cover == "other color":
        images[..., :104, :] = images[..., :104, :].flip(1)
    else:
        tokens[..., :7, :] = tokens[..., :7, :].flip(1)
    residuals = model(images, tokens, hair, ATLAS_CROP).wrinkle_residuals
    is_eye = ((X.abs() - 0.5).abs() < 0.12) & (Y.abs() < 0.04)
    assert residuals[..., IS_FOREHEAD | is_eye | (X.abs() > 1.3)].abs().max() < 0.005
    assert residuals[..., IS_CHEEK].mean() < -0.03


@given(st.tuples(*[st.floats(0, 1, width=32)] * 3))
def test_any_skin_color_gets_finite_and_visible_wrinkles(model, skin):
    residuals = model(
        *draw_faces([(0, 0)], ATLAS_CROP.resize_to(128), skin=skin), torch.zeros(1, 1, 64, 64), ATLAS_CROP
    ).wrinkle_residuals
    assert residuals.isfinite().all() and residuals.min() < -0.015


def test_wrinkles_are_as_sharp_and_as_deep_as_the_photo(model):
    striped = copy.deepcopy(model)
    striped.wrinkles[:] = 0.1 * torch.sin(torch.arange(256.0))[:, None]
    images, tokens = draw_faces([(0, 0)])
    torch.manual_seed(0)
    grain = resize_images(torch.randn(1, 1, 128, 128), 256) / 15
    sharp, faint, blurred = (
        striped(images * (1 + detail), tokens, torch.zeros(1, 1, 64, 64), ATLAS_CROP)
        .wrinkle_residuals[..., IS_FOREHEAD]
        .std()
        for detail in (2 * grain, grain, 8 * apply_triangle_filter(grain, 4))
    )
    assert 0.6 * sharp < faint < 0.85 * sharp and blurred < 0.5 * faint


@pytest.mark.parametrize("crop", [ATLAS_CROP.resize_to(512), HairCropSpec(640, HAIR_MARGIN)])
def test_contrast_and_sharpness_do_not_depend_on_the_framing_or_resolution(crop):
    measurements = []
    for spec in (ATLAS_CROP, crop):
        x, y = get_face_coordinates(torch.empty(spec.size), spec).split(1, 1)
        images = (0.6 + 0.13 * torch.sin(25 * x) + 0.04 * torch.sin(40 * y)).expand(-1, 3, -1, -1)
        measurements.append(
            torch.cat([compute_contrast_gains(images, spec), measure_sharpness(images, spec)])
        )
    assert GAIN_RANGE[0] < measurements[0][0] < GAIN_RANGE[1]
    torch.testing.assert_close(*measurements, atol=0.1, rtol=0)


@given(st.floats(18, 100), st.floats(18, 80), st.floats(18, 80))
def test_wrinkles_never_lessen_with_the_target_age(source_age, first_age, second_age):
    target_ages = torch.tensor([source_age, *sorted([first_age, second_age])])
    same, younger, older = compute_wrinkle_amounts(torch.tensor([source_age]), target_ages).flatten()
    assert same == 0 <= younger <= older <= 1


def test_extraction_keeps_a_line_and_ignores_shading_and_the_edge_of_the_skin():
    is_line, is_skin = (Y + 0.6).abs() < 0.01, X < 0.5
    luma = torch.where(is_skin, 0.1 * Y - 0.1 * is_line, -2)[None, None]
    wrinkles = extract_wrinkles(luma, is_skin.float()[None, None])[0, 0]
    assert wrinkles[is_line & is_skin].max() < -0.07
    assert wrinkles[(Y > -0.3) & (Y < 1.8)].abs().max() < 0.005


def test_blend_keeps_lines_that_cancel_in_the_mean_and_drops_what_young_faces_share():
    torch.manual_seed(0)
    shared = -0.1 * IS_CHEEK
    depths, phases = torch.rand(2, 32, 1, 1, 1)
    lines = 0.05 * depths * torch.sin(60 * Y + 2 * torch.pi * phases) * (Y < -0.3)
    old = shared + lines + 0.001 * torch.randn_like(lines)
    blend = blend_wrinkles(old, shared.expand_as(old))[0, 0]
    assert blend[IS_FOREHEAD].std() > 2 * MEAN_GAIN * old.mean(0)[0, IS_FOREHEAD].std()
    assert blend[IS_CHEEK].mean().abs() < 0.01


def test_examples_are_the_oldest_detailed_photo_of_each_person():
    ages = [70, 80, 75, 90, 60, 60, 45, 25, 30]
    labels = {
        "age_min": ages,
        "age_max": ages,
        "person": ["a", "a", "b", "b", None, None, "c", "a", "a"],
        "eye_distance": [70.0, 70, 70, 30, 70, 70, 70, 70, 70],
        "look": [[150.0, 140, 140, 0, 0.2, 0]] * len(ages),
    }
    old_rows, young_rows = select_rows(
        SimpleNamespace(labels=pa.table(labels), spec=SimpleNamespace(crop=ATLAS_CROP))
    )
    assert (old_rows.tolist(), young_rows.tolist()) == ([1, 2, 4, 5], [7])
