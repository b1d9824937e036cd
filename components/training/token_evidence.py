"""What the DINOv2 tokens of aligned heads show about their hair, without any masks.

Most tokens on the crowns are hair, so their dominant direction is a hair prototype. It finds some of each
head's hair, from which linear probes learn the rest, and the hats, beards and background that it is not.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .token_probes import Probe, ProbeFitter

MAX_OTHER_SIMILARITY = 0.1  # A token under it is certainly not hair.
NEUTRAL_SIMILARITY = 0.25  # A token above it is more likely hair than not.
MIN_HAT_SCORE, MIN_LONG_HAIR_SCORE = 0.4, 0.4
MIN_SEED_COUNT = 6  # A head with fewer has no reliable hair color.
BANGS_SHARE = 0.08  # The heads whose foreheads are the most like hair.


class TokenEvidence(NamedTuple):
    """Maps of one channel with a value for each token, flags for each head, and the parser's probes."""

    seeds: Tensor  # 1 where a token is certainly scalp hair.
    negatives: Tensor  # 1 where it is unlike hair, or is a hat.
    priors: Tensor  # The logit of it being scalp hair.
    has_hair: Tensor
    has_bangs: Tensor
    facial_probes: tuple[Probe, Probe, Probe]


def collect_token_evidence(tokens: Tensor, x: Tensor, y: Tensor) -> TokenEvidence:
    """Return the evidence in the centered `tokens`, whose positions are as `ProbeFitter` takes them."""
    is_crown = ((torch.hypot(x / 1.1, y / 1.4) - 1).abs() < 0.13) & (y < -0.4)
    is_forehead = (x < 0.4) & (y > -0.65) & (y < -0.3)
    similarities = _compute_hair_similarities(tokens, is_crown, is_forehead)
    is_outside_face = torch.hypot(x / 0.75, (y - 0.4) / 1.05) > 1
    is_seed = (similarities > similarities[..., is_crown].median()) & is_outside_face

    fitter = ProbeFitter(tokens, x, y)
    scalp = fitter.fit_scalp_probe(is_seed, similarities < MAX_OTHER_SIMILARITY).score_tokens(tokens)
    hats = fitter.fit_headwear_probe(scalp).score_tokens(tokens)
    beard_probe, *_ = facial_probes = fitter.fit_facial_probes(scalp)
    priors = (
        2.5 * (similarities - NEUTRAL_SIMILARITY)
        + (8 * (scalp - 0.05)).clamp(-1.5, 0.7)
        - 10 * (hats - 0.35).relu()
        - 6 * (fitter.fit_surroundings_probe(scalp).score_tokens(tokens) - 0.65).relu()
        - 8 * (beard_probe.score_tokens(tokens) - 0.3).relu() * (y > 0.5)
    )

    is_hat = hats > MIN_HAT_SCORE
    is_seed &= ~is_hat
    # The prototype misses the ends of long hair, which often have another color than the crown.
    is_long_hair = (scalp > MIN_LONG_HAIR_SCORE) & (priors > 0) & (x > 1) & (y > 0)
    forehead_priors = priors[:, 0, is_forehead].mean(1)
    return TokenEvidence(
        seeds=(is_seed | is_long_hair).float(),
        negatives=((similarities < NEUTRAL_SIMILARITY) | is_hat).float(),
        priors=priors,
        has_hair=is_seed.sum((1, 2, 3)) >= MIN_SEED_COUNT,
        has_bangs=forehead_priors > forehead_priors.quantile(1 - BANGS_SHARE),
        facial_probes=facial_probes,
    )


def _compute_hair_similarities(tokens: Tensor, is_crown: Tensor, is_forehead: Tensor) -> Tensor:
    """Return each token's similarity to the hair prototype, less part of its similarity to foreheads."""
    crown_tokens = tokens[:, :, is_crown].transpose(1, 2).flatten(0, 1)
    hair = crown_tokens.mean(0)
    for _ in range(5):  # Mean shift, away from hats and bald heads.
        scores = crown_tokens @ hair
        hair = crown_tokens[scores >= scores.median()].mean(0)
    prototypes = functional.normalize(torch.stack([hair, tokens[:, :, is_forehead].mean((0, 2))]))
    to_hair, to_forehead = functional.conv2d(tokens, prototypes[..., None, None]).split(1, 1)
    return to_hair - 0.6 * to_forehead.relu()
