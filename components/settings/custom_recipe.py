"""Recipes that are a class in the user's own Python file, and the consent that running such code needs."""

import hashlib
import linecache
import os
import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ..errors import FaceageError
from .models import GanSettings

# `1`, or the hashes of trusted sources. It is a variable so that child processes inherit the consent.
TRUST_VARIABLE = "FACEAGE_TRUST_CODE"


@dataclass(frozen=True)
class CustomGanSettings(GanSettings):
    """`recipe` is `FILE.py:CLASS`. The file's text travels with the settings, to workers and into models."""

    source: str = ""
    options: dict[str, Any] = field(default_factory=dict)  # The fields that the user's dataclass adds.


def is_custom_recipe(recipe: object) -> bool:
    """Return whether the value of the setting `recipe` names a class in a file."""
    return isinstance(recipe, str) and ".py:" in recipe


def trust_source(source: str) -> None:
    """Allow this process and its children to run `source`."""
    if not _is_trusted(source):
        os.environ[TRUST_VARIABLE] = f"{os.environ.get(TRUST_VARIABLE, '')} {_hash_source(source)}"


def trust_settings(*sections: object) -> None:
    """Allow the code of each custom recipe among `sections`, which the user's own workspace supplied."""
    for section in sections:
        if isinstance(section, CustomGanSettings):
            trust_source(section.source)


def load_recipe_class(recipe: str, source: str) -> Any:
    """Run `source`, if it is trusted, and return the class that `recipe` names."""
    file_name, _, class_name = recipe.rpartition(":")
    if not _is_trusted(source):
        raise FaceageError(
            f"This model contains Python code ({recipe!r}), which is `settings.source` in its model.json. "
            f"If you trust it, pass --trust-code or trust_code=True, or set {TRUST_VARIABLE}=1."
        )
    module_name = f"faceage_recipe_{_hash_source(source)}"
    if module_name not in sys.modules:
        module = sys.modules[module_name] = ModuleType(module_name)
        label = f"<{file_name}>"
        linecache.cache[label] = len(source), None, source.splitlines(keepends=True), label  # For tracebacks.
        try:
            exec(compile(source, label, "exec"), vars(module))
        except Exception as error:
            del sys.modules[module_name]
            raise FaceageError(f"{file_name} cannot be imported: {error!r}") from error
    recipe_class = getattr(sys.modules[module_name], class_name, None)
    settings_class = getattr(recipe_class, "settings_class", None)
    if not (isinstance(settings_class, type) and issubclass(settings_class, GanSettings)):
        raise FaceageError(
            f"{file_name} must define {class_name}, with a GanSettings subclass as settings_class."
        )
    return recipe_class


def _is_trusted(source: str) -> bool:
    return bool({"1", _hash_source(source)} & set(os.environ.get(TRUST_VARIABLE, "").split()))


def _hash_source(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()
