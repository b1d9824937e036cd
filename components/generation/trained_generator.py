"""A trained generator, with the crop and the age groups that it was trained on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..age_groups import ADULT_AGE, AgeRange, format_age_group, merge_adjacent_ranges
from ..errors import FaceageError
from ..imaging.crop_spec import CropSpec, DatasetSpec
from ..imaging.decoding import ImageArray
from ..imaging.head_mask import remove_background
from ..imaging.matting import MattingModel
from ..models import resolve_algorithm
from ..models.base import AgeGenerator
from ..models.fast.generator import EditGenerator
from ..models.optimized_layers import optimize_layers
from ..runtime.tensors import create_autocast, denormalize_images, normalize_images, select_batch_size
from ..settings import RECIPES, GanSettings
from ..settings.custom_recipe import trust_settings
from ..storage.model_directory import (
    WEIGHTS_FILE,
    load_weights,
    open_model_metadata,
    save_network,
    validate_settings,
)
from .head_generator import HeadGenerator, shrink_age_gaps
from .texture_model import TextureModel

MAX_TARGET_AGE = 80  # For continuous ages. Datasets hold few older faces.


@dataclass(frozen=True)
class TrainedGenerator:
    """The generator `network` of the model `model_name`, and what is needed to use it."""

    model_name: str
    settings: GanSettings
    spec: DatasetSpec
    network: AgeGenerator
    mean_ages: tuple[int, ...]  # Of each group's training faces.
    trained_on: dict[str, int]  # The number of training faces from each source.
    matting: MattingModel | None = None
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # Each source's name and terms.
    precision: str = "auto"
    face_crop: CropSpec | None = None  # What `network` was trained on, if that is not `spec.crop`.
    texture: TextureModel | None = None

    @classmethod
    def load(
        cls,
        directory: Path,
        device: torch.device | str = "cpu",
        precision: str = "auto",
        optimize: bool = True,
        trust_code: bool = False,
    ) -> Self:
        """Load the model `directory` onto `device`. Without `optimize`, it keeps its stock layers.

        `trust_code` is the consent to run a custom recipe's code.
        """
        with open_model_metadata(directory) as metadata:
            model_name = metadata["model"]
            if model_name not in RECIPES:
                raise FaceageError(f"{directory} holds the model {model_name}, which does not age faces.")
            sections = {
                model_name: metadata["settings"],
                "align": metadata["crop"],
                "bucket": {model_name: metadata["groups"]},
            }
            settings = getattr(validate_settings(**sections), model_name)
            spec = DatasetSpec.from_json(metadata)
            if trust_code:
                trust_settings(settings)
            gan_class, gan_settings = resolve_algorithm(settings)
            face_crop = None
            if stored_crop := metadata.get("face_crop"):
                validate_settings(align=stored_crop)
                face_crop = CropSpec(**stored_crop)
            network = gan_class.build_generator(
                gan_settings, (face_crop or spec.crop).size, spec.groups
            ).eval()
            mean_ages = tuple(int(age) for age, _ in zip(metadata["mean_ages"], spec.groups, strict=True))
            trained_on = dict(metadata["trained_on"])
            sources = dict(metadata.get("sources", {}))
        load_weights(network, directory / WEIGHTS_FILE, metadata["format"])
        network = optimize_layers(network, device) if optimize else network.to(device)
        matting = MattingModel.load_if_present(directory)
        texture = TextureModel.load_if_present(directory, device)
        return cls(
            model_name,
            settings,
            spec,
            network,
            mean_ages,
            trained_on,
            matting,
            sources,
            precision,
            face_crop,
            texture,
        )

    def save(self, directory: Path) -> None:
        """Write the model directory."""
        metadata = {
            "model": self.model_name,
            "settings": asdict(self.settings),
            **asdict(self.spec),
            "mean_ages": self.mean_ages,
            "trained_on": self.trained_on,
            "sources": self.sources,
            "face_crop": self.face_crop and asdict(self.face_crop),
        }
        save_network(self.network, metadata, directory)
        if self.matting:
            self.matting.save(directory)
        if self.texture:
            self.texture.save(directory)

    def assemble_network(self, has_aged_texture: bool = False) -> AgeGenerator:
        """Return the network for images that are framed as `spec.crop`, with the texture model if any.

        With `has_aged_texture`, that model's residuals and flows are already applied to its inputs.
        """
        if not (self.face_crop and isinstance(self.network, EditGenerator)):
            return self.network
        return HeadGenerator(
            self.network, self.spec.crop, self.face_crop.margin, self.texture, has_aged_texture
        )

    def remove_texture_model(self) -> Self:
        """Return a copy that applies only the face generator."""
        return replace(self, texture=None)

    @property
    def is_age_continuous(self) -> bool:
        """Whether it takes ages in years. Such a generator also takes crops larger than it was trained on."""
        return self.network.is_age_continuous

    @property
    def ranges(self) -> list[AgeRange]:
        """The target ages that it accepts."""
        ranges = merge_adjacent_ranges(self.spec.groups)
        if not self.is_age_continuous or len(ranges) > 1:
            return ranges
        age_min, age_max = ranges[0]
        if not self.spec.removes_background:
            age_min = max(age_min, ADULT_AGE)
        return [(age_min, min(age_max, max(MAX_TARGET_AGE, self.mean_ages[-1])))]

    def get_typical_age(self, group: int) -> int:
        """Return the target age that stands for the age group with the index `group`."""
        return max(self.mean_ages[group], self.ranges[0][0] if self.spec.removes_background else ADULT_AGE)

    def check_age(self, age: float) -> None:
        """Raise `FaceageError` unless `age` is in `ranges`."""
        if not any(age_min <= age < age_max + 1 for age_min, age_max in self.ranges):
            supported = ", ".join(map(format_age_group, self.ranges))
            raise FaceageError(f"This model cannot make the age {age:g}. It makes {supported}.")

    def get_group_index(self, age: float) -> int:
        """Return the index of the age group that holds the target `age`."""
        self.check_age(age)
        return int(self._assign_groups(torch.tensor([age])))

    def adjust_source_age(self, estimate: float, age: float) -> float:
        """Return the source age that the assembled network uses for its `estimate` and the target `age`."""
        return (
            float(shrink_age_gaps(torch.tensor(estimate), torch.tensor(age))) if self.face_crop else estimate
        )

    def encode_ages(self, ages: Tensor) -> Tensor:
        """Convert `ages` in years to the network's input: years, or group indices."""
        return ages if self.is_age_continuous else self._assign_groups(ages)

    def _assign_groups(self, ages: Tensor) -> Tensor:
        return torch.stack([ages >= age_min for age_min, _ in self.spec.groups[1:]]).long().sum(0)

    def preprocess_crop(self, pixels: ImageArray) -> ImageArray:
        """Return the aligned crop `pixels`, without its background if the training faces had none."""
        if not self.spec.removes_background:
            return pixels
        return remove_background(pixels, self.spec.crop.resize_to(len(pixels)), self.matting)

    def age_crops(self, crops: ImageArray, age: float) -> tuple[ImageArray, ImageArray | None]:
        """Return preprocessed `crops` at one `age`, as `EncodedBatch.generate` does."""
        return EncodedBatch(self, crops).generate(age)


class EncodedBatch:
    """Preprocessed `crops`, encoded once by `generator`, to be decoded at any number of ages."""

    def __init__(
        self, generator: TrainedGenerator, crops: ImageArray, has_aged_texture: bool = False
    ) -> None:
        self.generator = generator
        self.network = generator.assemble_network(has_aged_texture)
        self.crops = crops
        self.crop = generator.spec.crop.resize_to(crops.shape[1])
        self.device = next(generator.network.parameters()).device
        batches = torch.from_numpy(crops).split(select_batch_size(self.device, self.crop.size))
        self.batch_sizes = [len(batch) for batch in batches]
        with self._enter_inference_mode():
            self.features = [
                self.network.encode(normalize_images(batch.to(self.device))) for batch in batches
            ]

    def generate(self, age: float, source_age: float | None = None) -> tuple[ImageArray, ImageArray | None]:
        """Return the crops at `age`, and their attention masks if the model has any, both as uint8.

        `source_age` replaces the estimate of the inputs' age. Under 18, only the head is returned.
        """
        self.generator.check_age(age)
        outputs = []
        with self._enter_inference_mode():
            for size, features in zip(self.batch_sizes, self.features, strict=True):
                ages = self.generator.encode_ages(torch.full((size,), float(age), device=self.device))
                source_ages = (
                    None if source_age is None else torch.full((size,), float(source_age), device=self.device)
                )
                outputs.append(self.network.decode(features, ages, source_ages))
        images = denormalize_images(torch.cat([output.images for output in outputs])).cpu().numpy()
        if source_age == age:
            images = self.crops.copy()
        if age < ADULT_AGE:
            images = np.stack(
                [remove_background(image, self.crop, self.generator.matting) for image in images]
            )
        masks = [output.masks for output in outputs if output.masks is not None]
        return images, denormalize_images(torch.cat(masks) * 2 - 1).cpu().numpy() if masks else None

    def estimate_source_ages(self) -> np.ndarray | None:
        """Return the generator's estimate of each crop's age in years, or None if it uses none."""
        estimates = map(self.network.get_source_ages, self.features)
        ages = [batch_ages for batch_ages in estimates if batch_ages is not None]
        return torch.cat(ages).cpu().numpy() if ages else None

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        with torch.inference_mode(), create_autocast(self.device, self.generator.precision):
            yield
