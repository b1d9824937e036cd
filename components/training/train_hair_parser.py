"""Training the hair parser without masks, from two kinds of evidence whose errors are independent.

Each label combines a head's tokens with its pixels, and the parser learns what the labels have in common.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..generation.face_geometry import get_face_coordinates
from ..imaging.crop_spec import CropSpec
from ..imaging.decoding import ImageArray
from ..models.fast.filters import resize_images
from ..vision.hair_parser import HairParser
from .hair_labels import compare_textures, compute_hair_labels, measure_textures, quantize_colors
from .token_evidence import collect_token_evidence

STEP_COUNT = 600
SEED_STEP_COUNT = 60  # Until then, the seeds stand in for the parser's own masks.
BATCH_SIZE = 16
LEARNING_RATE = 3e-3
BANGS_OVERSAMPLING = 4.0


def train_hair_parser(parser: HairParser, tokens: Tensor, images: ImageArray, crop: CropSpec) -> None:
    """Train the head of `parser` on `images`, which are framed as `crop`, and on their `tokens`."""
    parser.token_mean.copy_(tokens.mean((0, 2, 3))[:, None, None])
    centered = parser.center_tokens(tokens)
    x, y = get_face_coordinates(centered, crop)[0]
    evidence = collect_token_evidence(centered, x.abs(), y)
    probe_weights, probe_biases = map(torch.stack, zip(*evidence.facial_probes, strict=True))
    parser.facial_probes.load_state_dict({"weight": probe_weights[..., None, None], "bias": probe_biases})

    mask_size = 4 * tokens.shape[-1]
    bins = quantize_colors(images, mask_size).to(tokens.device)
    textures = measure_textures(images, mask_size).to(tokens.device)
    x, y = get_face_coordinates(textures, crop)[0]
    sample_weights = torch.where(evidence.has_bangs, BANGS_OVERSAMPLING, 1)
    optimizer = torch.optim.AdamW(parser.head.parameters(), LEARNING_RATE, weight_decay=0.1)
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / STEP_COUNT))
        rows = torch.multinomial(sample_weights, BATCH_SIZE, replacement=True)
        logits = parser(functional.normalize(functional.dropout(centered[rows], 0.2)))
        seeds, negatives, priors = (
            resize_images(maps[rows], mask_size)
            for maps in (evidence.seeds, evidence.negatives, evidence.priors)
        )
        masks = seeds if step < SEED_STEP_COUNT else torch.sigmoid(2 * logits.detach())
        priors += compare_textures(textures[rows], seeds)
        labels, weights = compute_hair_labels(bins[rows], seeds, masks, priors, x.abs(), y)

        # A bald or covered head gives only negative examples, above its eyes.
        has_hair = evidence.has_hair[rows, None, None, None]
        weights = torch.where(has_hair, weights, negatives * (y < -0.3))
        functional.binary_cross_entropy_with_logits(logits, labels * has_hair, weights).backward()
        optimizer.step()
        optimizer.zero_grad()
