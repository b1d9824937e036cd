"""Fitting the hair model to a sample of the training faces."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from ..data.bucket import compute_midpoint_ages
from ..data.crop_dataset import CropDataset
from ..data.shard.pairing_attributes import PAIRING_ATTRIBUTES_COLUMN
from ..generation.hair_color import compute_luma
from ..generation.hair_model import HairModel, compute_grayness, measure_colors, pool_head_tokens
from ..imaging.crop_spec import HEAD_MARGIN, CropSpec
from ..imaging.decoding import ImageArray
from ..progress import Progress
from ..runtime.tensors import normalize_images
from ..vision.hair_parser import HairParser
from .train_hair_parser import train_hair_parser

SAMPLE_SIZE = 1024
BATCH_SIZE = 8
MIN_SKIN_REDNESS = 134  # The Lab a channel in 8 bits. A monochrome photo has 128.
MIN_HAIR_AREA = 0.03  # As a fraction of the crop.
MIN_FACES_PER_SEX = 50
RIDGE_FRACTION = 0.3  # Of the features' mean variance.
MIDPOINT_CANDIDATES = range(45, 71)  # A later midpoint measures the use of dye.
DARK_RATIO, GRAY_RATIO = 0.42, 0.95  # The luma of hair over that of skin: the medians at 20-49, and at 80.

logger = logging.getLogger(__name__)


def train_hair_model(dataset: CropDataset, seed: int, device: torch.device) -> HairModel:
    """Return a hair model on `device`, fitted to `SAMPLE_SIZE` of the whole heads in `dataset`."""
    torch.manual_seed(seed)
    model = HairModel(pretrained=True).eval().to(device)
    # With another margin, a narrow region such as the eyebrows could fall between two rows of tokens.
    crop = CropSpec(dataset.spec.crop.size, HEAD_MARGIN)
    rows = _sample_rows(dataset, seed)
    images = np.stack([dataset.spec.crop.reframe_image(image, crop) for image in dataset.load_images(rows)])
    tokens = extract_sample_tokens("hair", model.parser, images, crop)
    train_hair_parser(model.parser, tokens, images, crop)
    model.requires_grad_(False)

    masks = torch.sigmoid(2 * model.parser(model.parser.center_tokens(tokens)))
    batches = torch.from_numpy(images).split(BATCH_SIZE)
    ratios = []
    for batch, batch_masks in zip(batches, masks.split(BATCH_SIZE), strict=True):
        hair, skin = measure_colors((normalize_images(batch.to(device)) + 1) / 2, batch_masks, crop)
        ratios.append((compute_luma(hair) / compute_luma(skin).clamp(min=0.01)).flatten())
    ages = torch.from_numpy(compute_midpoint_ages(dataset.labels)[rows])
    midpoint_ages = fit_midpoint_ages(
        torch.cat(ratios).where(masks.mean((1, 2, 3)) > MIN_HAIR_AREA, torch.nan).cpu(),
        ages,
        np.array(dataset.labels["sex"].take(rows).to_pylist()),
    )
    model.midpoint_range.copy_(torch.stack(midpoint_ages.aminmax()))
    features = pool_head_tokens(tokens, crop)
    _fit_linear_layer(model.midpoint_regressor, features, midpoint_ages.to(device))
    _fit_linear_layer(model.age_regressor, features, ages.to(device))
    return model


def extract_sample_tokens(name: str, parser: HairParser, images: ImageArray, crop: CropSpec) -> Tensor:
    """Return the tokens of `images`, which are framed as `crop`. `name` labels the progress."""
    progress = Progress(name, len(images), "faces")
    token_batches = []
    for batch in torch.from_numpy(images).split(BATCH_SIZE):
        token_batches.append(
            parser.extract_tokens(normalize_images(batch.to(parser.token_mean.device)), crop)
        )
        progress.advance(len(batch))
    return torch.cat(token_batches)


def _sample_rows(dataset: CropDataset, seed: int) -> np.ndarray:
    """Return rows of color photos if there are enough, with rare combinations of age and sex oversampled."""
    labels = dataset.labels.to_pandas()
    strata = labels.groupby([labels["age_min"] // 15, "sex"], dropna=False).ngroup().to_numpy()
    has_color = np.stack(labels[PAIRING_ATTRIBUTES_COLUMN])[:, 1] > MIN_SKIN_REDNESS
    weights = np.bincount(strata)[strata] ** -0.7 * (has_color + 1e-6)
    rng = np.random.default_rng([seed, 3])
    return rng.choice(len(labels), min(SAMPLE_SIZE, len(labels)), replace=False, p=weights / weights.sum())


def fit_midpoint_ages(ratios: Tensor, ages: Tensor, sexes: np.ndarray) -> Tensor:
    """Return the midpoint age of each face's sex: the one whose curve has the least L1 error on `ratios`."""
    candidates = torch.tensor(MIDPOINT_CANDIDATES, dtype=torch.float32)
    expected = DARK_RATIO + (GRAY_RATIO - DARK_RATIO) * compute_grayness(ages[:, None], candidates)
    errors = (ratios[:, None] - expected).abs().nan_to_num()
    midpoint_ages = candidates[errors.sum(0).argmin()].repeat(len(ages))
    for sex in ("female", "male"):
        is_selected = torch.from_numpy(sexes == sex)
        if is_selected.sum() >= MIN_FACES_PER_SEX:
            midpoint_ages[is_selected] = age = candidates[errors[is_selected].sum(0).argmin()]
            logger.info(f"hair: {sex} hair is half gray at {age:.0f}")
    return midpoint_ages


def _fit_linear_layer(layer: nn.Linear, features: Tensor, targets: Tensor) -> None:
    """Fit `layer` by ridge regression, and rescale it to undo the regression to the mean of `targets`."""
    centered = features - features.mean(0)
    deviations = targets - targets.mean()
    covariance = centered.T @ centered
    covariance.diagonal().add_(RIDGE_FRACTION * covariance.diagonal().mean() + 1e-6)
    weight = torch.linalg.solve(covariance, centered.T @ deviations)
    slope = deviations @ centered @ weight / (deviations @ deviations + 1e-6)
    weight /= slope.clamp(min=0.5)
    layer.load_state_dict(
        {"weight": weight[None], "bias": (targets.mean() - features.mean(0) @ weight)[None]}
    )
