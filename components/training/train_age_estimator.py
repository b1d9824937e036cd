"""The `judge` stage: train the age estimator on the training split, and measure it on the other two."""

import logging
from pathlib import Path

import cv2
import numpy as np
import pyarrow.compute as pc
import torch

from ..age_groups import ADULT_AGE
from ..data.crop_dataset import CropDataset
from ..data.schema import read_faces
from ..imaging.decoding import ImageArray
from ..runtime.devices import select_device
from ..settings import ComputeSettings, JudgeSettings
from ..storage.files import link_or_copy, write_json
from ..storage.history import HISTORY_FILE
from ..vision.age_estimator import AgeEstimator
from .accelerated_step import create_train_step
from .augmentation import augment_image
from .loop import train_model
from .samplers import EpochShuffler

MAX_HELD_OUT_FACES = 5000
SENSITIVITY_FACE_COUNT = 256
COARSE_IMAGE_SIZE = 64

logger = logging.getLogger(__name__)


def train_age_estimator(
    settings: JudgeSettings,
    compute: ComputeSettings,
    *,
    align_directory: Path,
    split_directory: Path,
    work_directory: Path,
    output_directory: Path,
) -> None:
    """Write the model, history and metrics to `output_directory`. It resumes from `work_directory`."""
    dataset = CropDataset(align_directory)
    faces = read_faces(split_directory).sort_by("digest")
    rows = np.array(dataset.find_row_indices(faces))
    age_min = faces["age_min"].to_numpy().astype(np.float32)
    age_max = faces["age_max"].to_numpy().astype(np.float32)
    shuffler = EpochShuffler(np.flatnonzero(pc.equal(faces["split"], "train")), settings.seed)
    full_size = min(settings.size, dataset.spec.crop.size)

    def sample_batch(step: int) -> list[torch.Tensor]:
        size = (
            min(full_size, COARSE_IMAGE_SIZE) if step < settings.coarse_share * settings.steps else full_size
        )
        indices = shuffler.get_batch(step, settings.batch_size)
        rng = np.random.default_rng([settings.seed, 1, step])
        images = np.stack([augment_image(image, size, rng) for image in dataset.load_images(rows[indices])])
        return [torch.from_numpy(array) for array in (images, age_min[indices], age_max[indices])]

    torch.manual_seed(settings.seed)
    estimator = AgeEstimator(settings, dataset.spec.crop, settings.pretrained, compute.precision)
    train_step = create_train_step(estimator, select_device(compute), compute.precision)
    train_model("judge", train_step, sample_batch, work_directory, compute.checkpoint_seconds)
    estimator.save(output_directory / "model")
    link_or_copy(work_directory / HISTORY_FILE, output_directory / HISTORY_FILE)

    metrics = {}
    for split in ("validation", "test"):
        indices = np.flatnonzero(pc.equal(faces["split"], split))[:MAX_HELD_OUT_FACES]
        ages = np.concatenate(
            [estimator.estimate_ages(batch) for batch in dataset.iter_batches(rows[indices])]
        )
        errors = np.abs(ages - ages.clip(age_min[indices], age_max[indices]))
        metrics[split] = {"faces": len(errors), "mean_absolute_error": round(float(errors.mean()), 2)}
        is_minor = age_max[indices] < ADULT_AGE
        if is_minor.any():
            metrics[split]["mean_absolute_error_under_18"] = round(float(errors[is_minor].mean()), 2)
    test_images = dataset.load_images(rows[indices][:SENSITIVITY_FACE_COUNT])
    metrics["years_added_by"] = _measure_sensitivity(estimator, test_images)
    write_json(output_directory / "metrics.json", metrics)
    logger.info(f"judge: mean absolute error {errors.mean():.2f} years, on {len(errors):,} real test faces")


def _measure_sensitivity(estimator: AgeEstimator, images: ImageArray) -> dict[str, float]:
    """Return the years that each distortion of `images` adds to the mean estimate."""
    distortions = {
        "blur": np.stack([cv2.GaussianBlur(image, (0, 0), len(image) / 100) for image in images]),
        "noise": images + np.random.default_rng(0).normal(0, 10, images.shape),
        "colour_cast": images * (1.1, 1, 0.85),
    }
    mean_age = estimator.estimate_ages(images).mean()
    return {
        name: round(float(estimator.estimate_ages(values.clip(0, 255).astype(np.uint8)).mean() - mean_age), 2)
        for name, values in distortions.items()
    }
