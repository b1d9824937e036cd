"""The interfaces that the training step and inference expect of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..age_groups import AgeRange
from ..errors import FaceageError
from ..settings import GanSettings

type Batch = Sequence[Tensor]


class LossOutput(NamedTuple):
    """The loss to minimize, the scalars to log, and detached tensors for the step's next phase."""

    loss: Tensor
    metrics: dict[str, Tensor]
    carry: Sequence[Tensor] = ()


class Phase(NamedTuple):
    """One optimizer's update, which runs every `interval` steps.

    `compute_loss(batch, step, carry)` gets the step index as a device tensor, and the previous phase's
    `carry`. It is compiled and captured in a CUDA graph, so it must not read a tensor's value in Python.
    """

    optimizer: str
    compute_loss: Callable[[Batch, Tensor, Sequence[Tensor]], LossOutput]
    interval: int = 1


class TrainableModel(nn.Module, ABC):
    """A model that `TrainStep` can train for `step_count` steps."""

    step_count: int

    @abstractmethod
    def create_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the fused Adam optimizers, by the names that the phases use."""

    @abstractmethod
    def compute_learning_rate(self, step: Tensor) -> Tensor:
        """Return the learning rate of every optimizer at `step`, a float64 scalar."""

    @abstractmethod
    def get_phases(self) -> Sequence[Phase]:
        """Return the updates of a step, in order."""

    def finish_step(self, step: Tensor) -> None:
        """Update any state that has no optimizer, after the last phase."""


class GeneratorOutput(NamedTuple):
    """Generated images in [-1, 1] and, if the model has them, attention masks: 1 keeps the input."""

    images: Tensor
    masks: Tensor | None = None


class AgeGenerator(nn.Module, ABC):
    """Maps images in [-1, 1] to target ages: years if `is_age_continuous`, and otherwise group indices."""

    is_age_continuous = False

    def forward(self, images: Tensor, ages: Tensor) -> GeneratorOutput:
        return self.decode(self.encode(images), ages)

    def encode(self, images: Tensor) -> Any:
        """Return the features of `images` that do not depend on the target age."""
        return images

    @abstractmethod
    def decode(self, features: Any, ages: Tensor, source_ages: Tensor | None = None) -> GeneratorOutput:
        """Return the images at `ages`. `source_ages`, in years, replace the generator's own estimate."""

    def get_source_ages(self, features: Any) -> Tensor | None:
        """Return the estimated age of each input in years, or None if the generator uses none."""
        return None


class Gan(TrainableModel):
    """A generator and its discriminators.

    A batch is source images, their ages, real images of other age groups, and their ages.
    `faces_per_epoch` is the size of the largest group. Sources are drawn from `source_groups`.
    """

    generator: AgeGenerator
    discriminators: nn.Module
    source_groups: Sequence[int]

    def __init__(
        self, settings: GanSettings, image_size: int, groups: Sequence[AgeRange], faces_per_epoch: int = 1
    ) -> None:
        super().__init__()
        self.settings: Any = settings
        self.step_count = settings.count_steps(faces_per_epoch)
        self.source_groups = range(len(groups))
        self.generator = self.build_generator(settings, image_size, groups)

    @staticmethod
    @abstractmethod
    def build_generator(settings: Any, image_size: int, groups: Sequence[AgeRange]) -> AgeGenerator:
        """Return an untrained generator for square images of `image_size` pixels."""

    def initialize_from_data(self, images: Tensor, load_backbone: Callable[[str], nn.Module]) -> None:
        """Initialize from sample training `images`. `load_backbone(name)` gives a pretrained timm network."""

    def initialize_from_generator(self, generator: nn.Module) -> None:
        """Start from the weights of a trained `generator` of the same architecture."""
        try:
            self.generator.load_state_dict(generator.state_dict())
        except RuntimeError as error:
            raise FaceageError("start_from names a model of another recipe, width or depth.") from error

    def create_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            name: torch.optim.Adam(network.parameters(), betas=(0.5, 0.999), fused=True)
            for name, network in (("generator", self.generator), ("discriminators", self.discriminators))
        }

    def compute_learning_rate(self, step: Tensor) -> Tensor:
        return torch.full_like(step, self.settings.learning_rate)


def initialize_dcgan_weights(network: nn.Module) -> None:
    """Set every convolution of `network` to N(0, 0.02) weights and zero bias, as DCGAN does."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
