"""The quick validation during training, and the selection of the snapshot to keep."""

import logging
import shutil
from pathlib import Path

import numpy as np

from ..data.crop_dataset import CropDataset
from ..generation.sample_grid import save_sample_grid, select_public_rows
from ..generation.trained_generator import EncodedBatch, TrainedGenerator
from ..storage.files import read_json, write_json
from ..vision.age_estimator import AgeEstimator

FACES_PER_GROUP = 32
GRID_ROWS_PER_GROUP = 2
MIN_PIXEL_CHANGE = 1  # In 8-bit levels.
MIN_DIVERSITY_RATIO = 0.4
MAX_NOISE_RATIO = 1.4  # Wrinkles and gray hair give up to 1.15, and a checkerboard 1.6 to 4.
VALIDATION_FILE = "validation.json"

logger = logging.getLogger(__name__)


class Validator:
    """Scores `generator` with `estimator` on a few faces of `dataset`, and writes to `work_directory`."""

    def __init__(
        self, generator: TrainedGenerator, estimator: AgeEstimator, dataset: CropDataset, work_directory: Path
    ) -> None:
        self.generator = generator
        self.estimator = estimator
        self.dataset = dataset
        self.work_directory = work_directory
        groups = dataset.labels["group"].to_numpy()
        self.images = {
            group: dataset.load_images(np.flatnonzero(groups == group)[:FACES_PER_GROUP])
            for group in sorted(set(groups.tolist()))
        }
        self.real_ages = {
            group: estimator.estimate_ages(images).mean() for group, images in self.images.items()
        }
        oldest_group = len(generator.spec.groups) - 1
        transitions = (*((0, target) for target in range(1, oldest_group + 1)), (oldest_group, 0))
        self.transitions = [pair for pair in transitions if self.images.keys() >= set(pair)]
        self.encoded: dict[int, EncodedBatch] = {}

    def __call__(self, step: int) -> dict[str, float]:
        """Save a sample grid and a snapshot for `step`, and return metrics for the history."""
        rows = [
            row
            for group in self.images
            for row in select_public_rows(self.dataset, group, GRID_ROWS_PER_GROUP)
        ]
        save_sample_grid(
            self.generator, self.dataset, rows, self.work_directory / "samples" / f"{step:09}.png"
        )
        metrics = self.compute_metrics()
        snapshot_directory = self.work_directory / "snapshots" / f"{step:09}"
        self.generator.remove_texture_model().save(snapshot_directory)  # It is large, and never changes.
        write_json(snapshot_directory / VALIDATION_FILE, metrics)
        if metrics:
            label = f"{self.generator.model_name}: step {step:,}"
            shift = f"{metrics['age_shift']:.1f} of {metrics['expected_age_shift']:.1f} years"
            logger.info(f"{label} shifts the age by {shift}")
            for failed_check in detect_collapse(metrics):
                logger.warning(f"{label}: {failed_check}")
        return {f"validation_{name}": value for name, value in metrics.items()}

    def compute_metrics(self) -> dict[str, float]:
        """Return means over the transitions from the youngest group, and from the oldest to it."""
        if not (self.encoded and self.generator.texture):  # Its encoding uses only frozen weights.
            sources = {source for source, _ in self.transitions}
            self.encoded = {source: EncodedBatch(self.generator, self.images[source]) for source in sources}
        rows = [self._score_transition(source, target) for source, target in self.transitions]
        return {name: float(np.mean([row[name] for row in rows])) for name in (rows[0] if rows else ())}

    def _score_transition(self, source: int, target: int) -> dict[str, float]:
        inputs = self.images[source]
        outputs, masks = self.encoded[source].generate(self.generator.get_typical_age(target))
        output_ages = self.estimator.estimate_ages(outputs)
        direction = np.sign(target - source)
        metrics = {
            "age_error": np.abs(output_ages - self.real_ages[target]).mean(),
            "age_shift": (output_ages.mean() - self.real_ages[source]) * direction,
            "expected_age_shift": (self.real_ages[target] - self.real_ages[source]) * direction,
            "mean_pixel_change": np.abs(outputs.astype(np.int16) - inputs).mean(),
            "diversity_ratio": (outputs.std(0, np.float32).mean() + 1)
            / (inputs.std(0, np.float32).mean() + 1),
            "noise_ratio": (_measure_noise(outputs) + 1) / (_measure_noise(inputs) + 1),
        }
        return metrics | ({} if masks is None else {"mask_mean": masks.mean() / 255})


def _measure_noise(images: np.ndarray) -> float:
    """Return the mean response of the NHWC `images` to a 2x2 checkerboard, in 8-bit levels."""
    return float(np.abs(np.diff(np.diff(images.astype(np.int16), axis=1), axis=2)).mean())


def detect_collapse(metrics: dict[str, float]) -> list[str]:
    """Return a description of each failure mode that the validation `metrics` show."""
    checks = {
        "the output equals the input": metrics["mean_pixel_change"] < MIN_PIXEL_CHANGE,
        "the outputs have collapsed to nearly one image": metrics["diversity_ratio"] < MIN_DIVERSITY_RATIO,
        # The age estimator takes noise for age. Snapshots of format 1 do not have this metric.
        "the outputs are covered with noise": metrics.get("noise_ratio", 1) > MAX_NOISE_RATIO,
    }
    return [description for description, has_failed in checks.items() if has_failed]


def select_snapshot(work_directory: Path, keep: str, output_directory: Path) -> int:
    """Copy one snapshot to `output_directory`, and return its step.

    If `keep` is `best`, it is the one with the least age error among those that have not collapsed.
    Otherwise, or if all have collapsed, it is the last.
    """
    paths = sorted(work_directory.glob(f"snapshots/*/{VALIDATION_FILE}"), reverse=True)
    snapshots = {path.parent: read_json(path) for path in paths}
    age_errors = {
        directory: metrics["age_error"]
        for directory, metrics in snapshots.items()
        if metrics and not detect_collapse(metrics)
    }
    selected = (
        min(age_errors, key=age_errors.__getitem__) if keep == "best" and age_errors else max(snapshots)
    )
    shutil.copytree(selected, output_directory, ignore=shutil.ignore_patterns(VALIDATION_FILE))
    return int(selected.name)
