"""Running a trained generator on a dataset's faces, whose framing and age groups may differ from its own."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..age_groups import ADULT_AGE
from ..data.bucket import compute_midpoint_ages
from ..data.crop_dataset import CropDataset
from ..generation.trained_generator import EncodedBatch, TrainedGenerator
from ..imaging.decoding import ImageArray
from .age_backends import reframe_images


class GeneratorMethod:
    """The `AgingMethod` that runs `generator` on `faces`. Its outputs have the framing of `faces`."""

    def __init__(self, generator: TrainedGenerator, faces: CropDataset) -> None:
        self.generator = generator
        self.faces = faces
        self._encode_cached = lru_cache(maxsize=1)(lambda *rows: self.encode_rows(np.array(rows)))

    def __call__(self, rows: np.ndarray, target: int) -> ImageArray | None:
        """Return the outputs for `rows` at the age group `target`, or None if that group is unsupported.

        Consecutive calls with the same `rows` encode them once.
        """
        age = self._get_target_age(target)
        return self._encode_cached(*rows)(age) if self.supports_age(age) else None

    def supports_age(self, age: float) -> bool:
        """Return whether the generator accepts `age`, in years, and its outputs are framed as the faces."""
        if age < ADULT_AGE and not self.faces.spec.removes_background:  # The output would be a head crop.
            return False
        return any(age_min <= age < age_max + 1 for age_min, age_max in self.generator.ranges)

    def encode_rows(self, rows: np.ndarray) -> Callable[[float], ImageArray]:
        """Encode `rows` of the faces once, and return the function from an age in years to their outputs."""
        dataset_crop = self.faces.spec.crop
        generator_crop = self.generator.spec.crop
        images = reframe_images(self.faces.load_images(rows), dataset_crop, generator_crop)
        if not self.faces.spec.removes_background:
            images = np.stack([self.generator.preprocess_crop(image) for image in images])
        batch = EncodedBatch(self.generator, images)
        return lambda age: reframe_images(batch.generate(age)[0], generator_crop, dataset_crop)

    def _get_target_age(self, target: int) -> float:
        """Return the age to request for the dataset's group `target`. It is NaN if the group has no faces."""
        spec = self.faces.spec
        if spec.groups == self.generator.spec.groups:
            return self.generator.get_typical_age(target)
        ages = compute_midpoint_ages(self.faces.labels)[self.faces.labels["group"].to_numpy() == target]
        return max(round(ages.mean()), 0 if spec.removes_background else ADULT_AGE) if len(ages) else np.nan
