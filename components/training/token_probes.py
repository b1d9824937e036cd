"""Linear probes on DINOv2 tokens, whose examples come from where things are on aligned heads.

Tokens are centered NCHW tensors. `x` is each token's absolute x and `y` its y, in eye distances from the
eyes' midpoint. A probe's mean score is 1 on its positive examples and 0 on its negative ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

RIDGE_FACTOR = 2  # A multiple of the tokens' mean variance.
COVARIANCE_IMAGE_COUNT = 200
BEARDED_SHARE = 0.08  # The faces whose chins are the most like hair are the examples of a beard.
MIN_BEARD_HAIR_SCORE = 0.06  # Their mean scalp score is 0.17 in WIKI, and 0.02 among its women alone.
MAX_COVERED_SCALP_SCORE = 0.15  # A bald head scores higher.


class Probe(NamedTuple):
    """A linear function of a token."""

    weight: Tensor
    bias: Tensor

    def score_tokens(self, tokens: Tensor) -> Tensor:
        """Return the scores of `tokens`, as an NCHW tensor of one channel."""
        return torch.einsum("nchw,c->nhw", tokens, self.weight)[:, None] + self.bias


class ProbeFitter:
    """Linear discriminant analysis of `tokens`."""

    def __init__(self, tokens: Tensor, x: Tensor, y: Tensor) -> None:
        self.tokens = tokens
        self.x, self.y = x, y
        self.covariance = tokens[:COVARIANCE_IMAGE_COUNT].transpose(0, 1).flatten(1).cov()
        self.covariance.diagonal().add_(RIDGE_FACTOR * self.covariance.diagonal().mean())

    def fit_scalp_probe(self, is_seed: Tensor, is_other: Tensor) -> Probe:
        """Return a probe for scalp hair, starting from the tokens of `is_seed` and those of `is_other`."""
        probe = self._fit_probe(self._average_tokens(is_seed), self._average_tokens(is_other))
        for _ in range(2):  # Self-training spreads it from the crown to long hair.
            scores = probe.score_tokens(self.tokens)
            is_hair = (scores > 0.55) & ((self.x > 0.9) | (self.y < -0.8))
            probe = self._fit_probe(self._average_tokens(is_hair), self._average_tokens(scores < 0.15))
        return probe

    def fit_surroundings_probe(self, scalp_scores: Tensor) -> Probe:
        """Return a probe that tells the background and clothes at the crop's sides from hair."""
        is_side = self.x > 1.7
        is_other = is_side & (scalp_scores <= scalp_scores[..., is_side].quantile(0.8))
        # With crowns alone as its negatives, it would learn the position, and reject the ends of long hair.
        long_hair = self._average_tokens((scalp_scores > 0.25) & (self.x > 1.2) & (self.y > 0.5))
        return self._fit_probe(
            self._average_tokens(is_other), (self._average_tokens(scalp_scores > 0.4) + long_hair) / 2
        )

    def fit_headwear_probe(self, scalp_scores: Tensor) -> Probe:
        """Return a probe for hats and helmets. It scores 0 everywhere if no head is covered."""
        is_top = (self.x < 0.7) & (self.y < -0.7) & (self.y > -1.2)
        is_covered = scalp_scores[..., is_top].mean(2) < MAX_COVERED_SCALP_SCORE
        is_hat = is_covered[..., None, None] & is_top
        for _ in range(3):  # Self-training spreads it to dark caps, which are like hair.
            probe = self._fit_probe(self._average_tokens(is_hat), self._average_tokens(is_top & ~is_hat))
            is_hat = (probe.score_tokens(self.tokens) > 0.6) & (self.x < 1.1) & (self.y < -0.5)
        return Probe(*(parameter * is_covered.any() for parameter in probe))

    def fit_facial_probes(self, scalp_scores: Tensor) -> tuple[Probe, Probe, Probe]:
        """Return probes for the beard, the mouth and the eyebrows."""
        x, y = self.x, self.y
        is_goatee = (x < 0.5) & (((y > 0.7) & (y < 0.9)) | ((y > 1.35) & (y < 1.7)))
        is_beard = is_goatee | ((x > 0.55) & (x < 0.8) & (y > 0.7) & (y < 1.5))
        is_mouth = (x < 0.3) & (y > 0.9) & (y < 1.15)
        is_eyebrow = (x > 0.25) & (x < 0.75) & (y > -0.4) & (y < -0.15)
        is_upper_face = (x < 0.7) & (y > -0.7) & (y < 0.5) & ~is_eyebrow
        chins, mouths, eyebrows, upper_faces = (
            self.tokens[..., region].mean(2) for region in (is_beard, is_mouth, is_eyebrow, is_upper_face)
        )
        scores = hair_scores = scalp_scores[:, 0, is_goatee].mean(1)
        differences = chins - upper_faces  # What the two regions share, such as sex, is not the beard.
        for _ in range(3):
            is_bearded = scores >= scores.quantile(1 - BEARDED_SHARE)
            direction = self._fit_probe(differences[is_bearded].mean(0), differences.mean(0)).weight
            scores = chins @ direction
        beard = chins[is_bearded].mean(0)
        has_beards = hair_scores[is_bearded].mean() > MIN_BEARD_HAIR_SCORE
        return (
            _scale_probe(direction * has_beards, beard, chins[scores <= scores.median()].mean(0)),
            self._fit_probe(mouths.mean(0), (chins.mean(0) + beard) / 2),
            self._fit_probe(eyebrows.mean(0), upper_faces.mean(0)),
        )

    def _average_tokens(self, is_selected: Tensor) -> Tensor:
        weights = is_selected.flatten(1)[..., None].float()
        return (self.tokens.flatten(2) @ weights).sum((0, 2)) / weights.sum().clamp(min=1)

    def _fit_probe(self, positive: Tensor, negative: Tensor) -> Probe:
        return _scale_probe(torch.linalg.solve(self.covariance, positive - negative), positive, negative)


def _scale_probe(direction: Tensor, positive: Tensor, negative: Tensor) -> Probe:
    weight = direction / ((positive - negative) @ direction + 1e-9)
    return Probe(weight, -negative @ weight)
