import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faceage.generation.hair_color import HairColors, compute_luma, render_gray_hair, render_pigmented_hair
from faceage.generation.hair_model import compute_grayness
from faceage.training.train_hair_model import DARK_RATIO, GRAY_RATIO, fit_midpoint_ages
from faceage.vision.guided_filter import apply_guided_filter

SKIN = (0.75, 0.55, 0.45)
colors = st.tuples(*[st.floats(0, 1, width=32)] * 3)


def draw_strands(color, skin=SKIN):
    """Return hair of the mean `color` whose columns get brighter, and its `HairColors`."""
    hair, skin = (torch.tensor(item, dtype=torch.float32).view(1, 3, 1, 1) for item in (color, skin))
    return (hair * torch.linspace(0.6, 1.4, 16).expand(16, 16)).clamp(max=1), HairColors(hair, skin)


@given(colors, colors)
def test_recolored_hair_is_finite_and_keeps_the_order_of_its_strands(color, skin):
    images, hair_colors = draw_strands(color, skin)
    gray = render_gray_hair(images, hair_colors)
    for output in (gray, render_pigmented_hair(images, hair_colors)):
        assert output.isfinite().all() and compute_luma(output).diff().min() > -1e-4


@pytest.mark.parametrize("color", [(0.06, 0.05, 0.05), (0.3, 0.2, 0.12), (0.55, 0.15, 0.05)])
def test_gray_hair_is_light_and_neutral_and_has_visible_strands(color):
    images, hair_colors = draw_strands(color)
    gray = render_gray_hair(images, hair_colors)
    assert gray.mean() > 0.5 and (gray - compute_luma(gray)).abs().max() < 0.06
    assert compute_luma(gray).std() > 0.04


@pytest.mark.parametrize(
    ("color", "is_darkened"), [((0.7, 0.7, 0.68), True), ((0.75, 0.6, 0.35), False), ((0.1, 0.1, 0.1), False)]
)
def test_only_gray_hair_gets_pigment(color, is_darkened):
    images, hair_colors = draw_strands(color)
    change = (images - render_pigmented_hair(images, hair_colors)).mean()
    assert change > 0.3 if is_darkened else change < 0.02


def test_midpoint_age_of_each_sex_is_recovered_despite_noise_and_missing_hair():
    torch.manual_seed(0)
    ages = torch.rand(600) * 70 + 20
    sexes = np.array(["female", "male"] * 300)
    expected = torch.tensor([72.0, 58.0] * 300)
    ratios = DARK_RATIO + (GRAY_RATIO - DARK_RATIO) * compute_grayness(ages, expected) + torch.randn(600) / 10
    ratios[:50] = torch.nan
    torch.testing.assert_close(fit_midpoint_ages(ratios, ages, sexes), expected, atol=2, rtol=0)
    unlabeled = fit_midpoint_ages(ratios, ages, np.full(600, None)).unique()
    assert len(unlabeled) == 1 and 58 < unlabeled < 72


def test_guided_filter_moves_a_coarse_edge_to_an_edge_of_equal_brightness():
    guide = torch.zeros(1, 3, 64, 64)
    guide[:, 0, :, :30] = guide[:, 2, :, 30:] = 0.5
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., :7], mask[..., 7] = 1, 0.5
    steps = -apply_guided_filter(guide, mask, 2, 1e-4)[0, 0, 32].diff()
    assert steps.argmax() == 29 and steps.max() > 0.9
