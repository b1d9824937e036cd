"""The age estimator of the `judge` stage. It scores the generators, and is in none of their losses."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..errors import FaceageError
from ..imaging.crop_spec import CropSpec
from ..imaging.decoding import ImageArray
from ..models.base import Batch, LossOutput, Phase, TrainableModel
from ..runtime.tensors import create_autocast, move_to_device, normalize_images
from ..settings import JudgeSettings
from ..storage.model_directory import (
    WEIGHTS_FILE,
    load_weights,
    open_model_metadata,
    save_network,
    validate_settings,
)
from .age_distribution import build_soft_labels, compute_age_quantiles
from .backbone import Backbone

MODEL_NAME = "age-judge"
MAX_AGE_CLASS = 100
WARMUP_FRACTION = 0.05


class AgeEstimator(TrainableModel):
    """A timm classifier with one class for each year, for faces that are aligned to `crop`."""

    years: Tensor

    def __init__(
        self, settings: JudgeSettings, crop: CropSpec, pretrained: bool, precision: str = "auto"
    ) -> None:
        super().__init__()
        self.settings = settings
        self.crop = crop
        self.precision = precision
        self.step_count = settings.steps
        self.backbone = Backbone(settings.backbone, pretrained, num_classes=MAX_AGE_CLASS + 1)
        self.register_buffer("years", torch.arange(MAX_AGE_CLASS + 1.0), persistent=False)

    @classmethod
    def load(cls, directory: Path, device: torch.device | str = "cpu", precision: str = "auto") -> Self:
        """Load the model `directory` onto `device`. `precision` is a value of `compute.precision`."""
        with open_model_metadata(directory) as metadata:
            if metadata["model"] != MODEL_NAME:
                raise FaceageError(f"{directory} holds the model {metadata['model']}, not an age estimator.")
            settings = validate_settings(judge=metadata["settings"], align=metadata["crop"]).judge
            estimator = cls(settings, CropSpec(**metadata["crop"]), pretrained=False, precision=precision)
        load_weights(estimator, directory / WEIGHTS_FILE, metadata["format"])
        return move_to_device(estimator, device)

    def save(self, directory: Path) -> None:
        """Write the model directory."""
        metadata = {"model": MODEL_NAME, "settings": asdict(self.settings), "crop": asdict(self.crop)}
        save_network(self, metadata, directory)

    def forward(self, images: Tensor) -> Tensor:
        size = min(self.settings.size, images.shape[-1] if self.training else self.crop.size)
        return self.backbone(functional.interpolate(images, size, mode="bilinear", antialias=True)).float()

    def estimate_ages(self, crops: ImageArray) -> np.ndarray:
        """Return the median age in years of each of the aligned `crops`."""
        return self.predict_age_quantiles(crops)[:, 1]

    @torch.inference_mode()
    def predict_age_quantiles(self, crops: ImageArray) -> np.ndarray:
        """Return the 10, 50 and 90 % quantiles for each of `crops`, averaged with its mirror image."""
        self.eval()
        device = self.years.device
        probabilities = []
        for batch in torch.from_numpy(crops).split(32):
            images = normalize_images(batch.to(device))
            with create_autocast(device, self.precision):
                logits = self(images), self(images.flip(3))
            probabilities.append(torch.stack(logits).softmax(2).mean(0))
        return compute_age_quantiles(torch.cat(probabilities), self.years, (0.1, 0.5, 0.9))

    def create_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"judge": torch.optim.AdamW(self.parameters(), weight_decay=0.05, fused=True)}

    def compute_learning_rate(self, step: Tensor) -> Tensor:
        """Return a cosine schedule with linear warm-up."""
        progress = (step + 0.5) / self.step_count
        cosine = (1 + torch.cos(math.pi * progress)) / 2
        return self.settings.learning_rate * torch.minimum(progress / WARMUP_FRACTION, cosine)

    def get_phases(self) -> Sequence[Phase]:
        return (Phase("judge", self.compute_loss),)

    def compute_loss(self, batch: Batch, step: Tensor, carry: Sequence[Tensor]) -> LossOutput:
        """Return the cross-entropy against soft labels, plus the mean age's distance from the label."""
        images, age_min, age_max = batch
        logits = self(images)
        ages = (logits.softmax(1) * self.years).sum(1)
        error = (ages - ages.detach().clamp(age_min, age_max)).abs().mean()
        cross_entropy = functional.cross_entropy(logits, build_soft_labels(self.years, age_min, age_max))
        return LossOutput(cross_entropy + error / 10, {"cross_entropy": cross_entropy, "error_years": error})
