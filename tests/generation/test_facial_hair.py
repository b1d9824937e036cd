import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faceage.generation.facial_hair import compute_facial_hair_residuals, locate_facial_hair
from faceage.generation.hair_color import compute_luma
from faceage.imaging.crop_spec import HEAD_MARGIN, CropSpec
from faceage.training.token_probes import ProbeFitter

CROP = CropSpec(128, HEAD_MARGIN)
SKIN, LIPS, BROWN, WHITE = (0.75, 0.55, 0.45), (0.6, 0.25, 0.25), (0.2, 0.13, 0.08), (0.72, 0.7, 0.68)


def get_regions(size):
    x, y = torch.from_numpy(CROP.resize_to(size).face_coordinates)
    is_mouth = (x.abs() < 0.4) & ((y - 1.03).abs() < 0.13)
    is_beard = (x.abs() < 0.8) & (y > 0.7) & (y < 1.75) & ~is_mouth
    return is_beard, is_mouth, ((x.abs() - 0.5).abs() < 0.25) & ((y + 0.3).abs() < 0.13)


def recolor_face(hair, skin=SKIN, strand_contrast=0.5, has_beard_tokens=True):
    """Return a face with a beard and eyebrows of the color `hair`, then it grayed, and then pigmented."""
    is_beard, is_mouth, is_eyebrow = get_regions(CROP.size)
    hair, skin, lips = (
        torch.tensor(color, dtype=torch.float32).view(1, 3, 1, 1) for color in (hair, skin, LIPS)
    )
    noise = torch.rand(is_beard.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    strands = (hair * (1 + strand_contrast * noise)).clamp(max=1)
    images = torch.where(is_beard | is_eyebrow, strands, torch.where(is_mouth, lips, skin))
    scores = torch.stack(get_regions(32))[None].float()
    scores[:, 0] *= has_beard_tokens
    residuals = compute_facial_hair_residuals(images, locate_facial_hair(images, scores, CROP), skin, CROP)
    return images[0], *((images + residual)[0] for residual in residuals)


def test_beard_and_eyebrows_turn_gray_with_their_strands_and_the_lips_and_skin_stay():
    is_beard, is_mouth, is_eyebrow = get_regions(CROP.size)
    images, gray, _ = recolor_face(BROWN)
    red, _, blue = gray[:, is_beard].median(1).values
    assert blue > 0.4 and red - blue < 0.1
    before, after = (compute_luma(item[None])[0, 0] for item in (images, gray))
    assert (after - before)[is_eyebrow].mean() > 0.1
    assert after[102:110, 54:74].std() > before[102:110, 54:74].std()
    assert (gray - images)[:, is_mouth].abs().median() < 0.01
    assert (gray - images)[:, ~(is_beard | is_mouth | is_eyebrow)].abs().max() < 0.02


def test_white_beard_darkens_when_made_young_and_a_brown_one_does_not():
    is_beard = get_regions(CROP.size)[0]
    changes = [(images - young)[:, is_beard].mean() for images, _, young in map(recolor_face, (WHITE, BROWN))]
    assert changes[0] > 0.25 and changes[1] < 0.02


@pytest.mark.parametrize("options", [{"strand_contrast": 0}, {"has_beard_tokens": False}])
def test_dark_chin_without_texture_or_beard_tokens_is_a_shadow(options):
    images, gray, _ = recolor_face(BROWN, **options)
    assert (gray - images)[:, 102:110, 54:74].abs().max() < 0.01


colors = st.tuples(*[st.floats(0, 1, width=32)] * 3)


@given(colors, colors)
def test_any_colors_give_a_finite_result(hair, skin):
    assert all(images.isfinite().all() for images in recolor_face(hair, skin))


@pytest.mark.parametrize("bearded_count", [10, 0])
def test_probes_find_beards_only_if_the_sample_has_some(bearded_count):
    torch.manual_seed(0)
    x, y = torch.from_numpy(CROP.resize_to(16).face_coordinates)
    is_beard, is_mouth, is_eyebrow = get_regions(16)
    has_beard = (torch.arange(100) < bearded_count)[:, None, None] & is_beard
    tokens = 0.05 * torch.randn(100, 8, 16, 16)
    for channel, region in enumerate((has_beard, is_mouth, is_eyebrow)):
        tokens[:, channel] += region
    probes = ProbeFitter(tokens, x.abs(), y).fit_facial_probes(scalp_scores=0.2 * has_beard[:, None])
    for probe, region in zip(probes, (has_beard, is_mouth, is_eyebrow), strict=True):
        assert ((probe.score_tokens(tokens)[:, 0] > 0.5) != region).float().mean() < 0.003
