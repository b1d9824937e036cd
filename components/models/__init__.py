"""The networks and their losses. This package imports only torch and the standard library."""

from ..settings import FastGanSettings, GanSettings, PaperAcganSettings, PaperCycleganSettings
from ..settings.custom_recipe import CustomGanSettings, load_recipe_class
from .acgan import Acgan
from .base import Gan
from .cyclegan import Cyclegan
from .fast.gan import FastGan

GAN_CLASSES: dict[type[GanSettings], type[Gan]] = {
    PaperAcganSettings: Acgan,
    PaperCycleganSettings: Cyclegan,
    FastGanSettings: FastGan,
}


def get_gan_class(settings: GanSettings) -> type[Gan]:
    """Return the built-in algorithm that `settings` configure."""
    return GAN_CLASSES[type(settings)]


def resolve_algorithm(settings: GanSettings) -> tuple[type[Gan], GanSettings]:
    """Return the class for a built-in or a custom recipe, and the settings that its constructor takes."""
    if not isinstance(settings, CustomGanSettings):
        return get_gan_class(settings), settings
    from ..settings.parsing import build_recipe_settings  # It needs pydantic.

    gan_class = load_recipe_class(settings.recipe, settings.source)
    return gan_class, build_recipe_settings(settings, gan_class.settings_class)
