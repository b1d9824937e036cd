import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faceage.generation.hair_matte import extract_hair_layer
from faceage.models.fast.filters import resize_images

SIZE, MASK_SIZE = 256, 64
HAIR, SKIN, RED = (0.12, 0.08, 0.06), (0.8, 0.6, 0.5), (0.7, 0.1, 0.1)
colors = st.tuples(*[st.floats(0, 1, width=32)] * 3)


def extract_hairline(hair, surroundings, mask_offset):
    """Return the opacity of `hair` that thins out over 16 columns, and its layer from a shifted mask."""
    columns = torch.arange(SIZE).expand(1, 1, SIZE, SIZE)
    opacity = ((136 - columns) / 16).clamp(0, 1)
    images = torch.lerp(*(torch.tensor(color).view(1, 3, 1, 1) for color in (surroundings, hair)), opacity)
    masks = resize_images(torch.sigmoid((128 + mask_offset - columns) / 4), MASK_SIZE)
    return opacity, extract_hair_layer(images, resize_images(images, 2 * MASK_SIZE), masks)


@pytest.mark.parametrize("surroundings", [SKIN, RED])
def test_layer_of_a_thinning_hairline_holds_none_of_its_surroundings(surroundings):
    opacity, (mattes, images) = extract_hairline(HAIR, surroundings, 0)
    assert (mattes - opacity).abs().max() < 0.2
    assert (mattes * (images - torch.tensor(HAIR).view(1, 3, 1, 1))).abs().max() < 0.06


@pytest.mark.parametrize("surroundings", [SKIN, RED])
def test_mask_that_extends_past_the_hair_leaves_its_surroundings_out(surroundings):
    opacity, layer = extract_hairline(HAIR, surroundings, 8)
    assert layer.mattes[opacity == 0].max() < 0.01 and layer.mattes[opacity == 1].min() > 0.95


@given(colors, colors, st.sampled_from([-200, -8, 0, 8, 200]))
def test_layer_is_in_range_for_any_colors_and_for_empty_and_full_masks(hair, surroundings, mask_offset):
    _, layer = extract_hairline(hair, surroundings, mask_offset)
    for values in layer:
        assert values.min() >= -1e-5 and values.max() <= 1 + 1e-5
