"""The labels that the hair parser trains on, for heads whose tokens and pixels are known."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from faceage.imaging.crop_spec import HEAD_MARGIN, CropSpec
from faceage.training.hair_labels import compute_hair_labels, quantize_colors
from faceage.training.token_evidence import collect_token_evidence

SKIN, BROWN, BLUE = (200, 150, 125), (70, 45, 25), (90, 140, 220)


def get_coordinates(size):
    x, y = torch.from_numpy(CropSpec(size, HEAD_MARGIN).face_coordinates)
    return x.abs(), y


@pytest.mark.parametrize("hairline", [-0.9, -0.5, -0.15])
def test_labels_follow_bangs_to_their_end_and_leave_out_the_eyebrows_and_eyes(hairline):
    x, y = get_coordinates(64)
    is_head = torch.hypot(x / 1.2, y / 1.7) < 1
    is_hair = is_head & (y < hairline)
    is_eyebrow_or_eye = ((x - 0.5).abs() < 0.25) & (((y + 0.28).abs() < 0.06) | (y.abs() < 0.07))
    image = np.full((64, 64, 3), BLUE, np.uint8)
    image[is_head], image[is_hair | is_eyebrow_or_eye] = SKIN, BROWN
    seeds = (is_hair & (y < -0.5)).float()[None, None]
    priors = torch.where(y < -0.7, 1.0, -3.0)  # Tokens near the eyes are unlike hair.
    labels, _ = compute_hair_labels(quantize_colors(image[None], 64), seeds, seeds, priors, x, y)
    assert torch.equal((labels[0, 0] > 0.5)[x < 0.8], is_hair[x < 0.8])


def build_tokens(hat_count):
    """Return tokens and their regions. The first heads have hats, and 5 of those are dark caps like hair."""
    torch.manual_seed(0)
    x, y = get_coordinates(16)
    index = torch.arange(100)[:, None, None]
    is_top = (x < 1.3) & (y < -0.65)
    is_hat = (index < hat_count) & is_top
    is_long_hair = (index >= 70) & (x > 1) & (x < 1.6) & (y > 0)
    is_face = (x < 0.9) & ~is_top
    hair = (is_top & ~is_hat) + 0.7 * (is_hat & (index < 5)) + 0.7 * is_long_hair
    is_background = ~(is_top | is_face | is_long_hair)
    tokens = 0.02 * torch.randn(100, 96, 16, 16)
    for channel, amount in enumerate((hair, is_hat, 0.7 * is_long_hair, is_face, is_background)):
        tokens[:, channel] += amount
    return functional.normalize(tokens - tokens.mean((0, 2, 3), keepdim=True)), is_top, is_hat, is_long_hair


@pytest.mark.parametrize("hat_count", [15, 0])
def test_tokens_of_hats_are_negative_and_those_of_long_hair_are_seeds(hat_count):
    tokens, is_top, is_hat, is_long_hair = build_tokens(hat_count)
    evidence = collect_token_evidence(tokens, *get_coordinates(16))
    assert evidence.has_hair.tolist() == [index >= hat_count for index in range(100)]
    assert evidence.negatives[:, 0][is_hat].all() and (evidence.priors[:, 0][is_hat] < 0).all()
    assert not evidence.negatives[:, 0][is_top & ~is_hat].any()
    assert evidence.seeds[:, 0][is_long_hair].mean() > 0.9
    assert not evidence.seeds[:, 0][is_hat | ~(is_top | is_long_hair)].any()
