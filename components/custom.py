"""The public names for writing your own model. docs/models.md has a complete example."""

from .models.base import AgeGenerator, Gan, GeneratorOutput, LossOutput, Phase
from .settings import GanSettings

__all__ = ["AgeGenerator", "Gan", "GanSettings", "GeneratorOutput", "LossOutput", "Phase"]
