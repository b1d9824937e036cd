"""Sagging and dulling, on a face that has the atlas's own proportions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faceage.generation.face_atlas import ATLAS_CROP
from faceage.generation.face_geometry import compute_ellipse_distances
from faceage.generation.face_structure import compute_dulling_residuals, compute_sag_flows, warp_images

COORDINATES = torch.from_numpy(ATLAS_CROP.face_coordinates)[None]
X, Y = COORDINATES[0]
FLOWS = compute_sag_flows(COORDINATES)


@pytest.mark.parametrize(
    ("ellipse", "min_ratio", "max_ratio"),
    [
        pytest.param((0.5, -0.02, 0.2, 0.08), 0.7, 0.9, id="eyes"),
        pytest.param((0, 1.04, 0.4, 0.15), 0.7, 0.9, id="lips"),
        pytest.param((1.15, 0.35, 0.12, 0.38), 1.05, 1.25, id="ears"),
        pytest.param((0, 0.45, 1, 1.3), 1.01, 1.05, id="face"),
    ],
)
def test_eyes_and_lips_shrink_and_ears_and_jaw_grow(ellipse, min_ratio, max_ratio):
    mask = (compute_ellipse_distances(COORDINATES, *ellipse) < 1).float()
    assert min_ratio < warp_images(mask, FLOWS, ATLAS_CROP).sum() / mask.sum() < max_ratio


def test_sagging_is_symmetric_never_folds_and_spares_the_scalp_and_background():
    torch.testing.assert_close(FLOWS.flip(-1) * torch.tensor([-1, 1])[:, None, None], FLOWS)
    x, y = (COORDINATES - FLOWS)[0] * ATLAS_CROP.eye_distance
    assert x.diff(dim=1).min() > 0.5 and y.diff(dim=0).min() > 0.5
    assert not FLOWS[..., (Y < -0.4) | (X.abs() > 1.6)].any()


@given(st.floats(0.1, 0.8))
def test_teeth_get_darker_and_yellower_beside_any_skin_and_nothing_else_changes(skin_red):
    is_tooth, is_collar = (X.abs() < 0.3) & ((Y - 1.03).abs() < 0.05), Y > 1.8
    skin = skin_red * torch.tensor([1, 0.75, 0.6])[:, None, None]
    residuals = compute_dulling_residuals(torch.where(is_tooth | is_collar, 0.9, skin)[None], ATLAS_CROP)[0]
    red, _, blue = residuals[:, is_tooth].mean(1)
    assert -0.2 < blue <= red < -0.03
    assert residuals[:, ~is_tooth].abs().max() < 1e-3
