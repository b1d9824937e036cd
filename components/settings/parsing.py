"""Validating plain values, from YAML or JSON, into `Settings`."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import FaceageError
from . import RECIPES, FastGanSettings, GanSettings, PaperAcganSettings, PaperCycleganSettings, Settings
from .custom_recipe import CustomGanSettings, is_custom_recipe, load_recipe_class, trust_source

RECIPE_DIRECTORY = "recipes"
# Format 1 stored every recipe's keys in every model. At these values, a key had no effect.
FORMAT_1_INERT_VALUES: dict[type, dict[str, Any]] = {
    FastGanSettings: {"shortcut": True, "discriminator_age": True, "discriminator_every": 1, "pool_size": 0},
    PaperAcganSettings: {"pretrained": False, "likeness_weight": 120}
    | dict.fromkeys(("age_weight", "cycle_weight", "tone_weight"), 0),
    PaperCycleganSettings: {"attention": "none", "mask": False, "pretrained": False, "adversarial_weight": 1}
    | dict.fromkeys(("local_weight", "age_weight", "likeness_weight", "tone_weight"), 0)
    | dict.fromkeys(("attention_weight", "smoothness_weight"), 0),
}

_get_adapter: Any = cache(TypeAdapter)


def parse_settings(values: object, message_prefix: str = "", recipe_root: Path | None = None) -> Settings:
    """Return the `Settings` for the mapping `values`. Each error line starts with `message_prefix`.

    A custom recipe's file is read from the workspace `recipe_root`. Without one, no code runs.
    """
    if not isinstance(values, dict):
        raise FaceageError(f"{message_prefix}The settings must be a mapping, not {values!r}.")
    try:
        settings = _validate_values(Settings, {key: values[key] for key in values if key not in RECIPES})
        models: dict[str, Any] = {
            name: _parse_recipe(name, values[name], recipe_root) for name in RECIPES if name in values
        }
    except (TypeError, ValueError) as error:
        raise FaceageError("\n".join(message_prefix + line for line in str(error).splitlines())) from None
    return replace(settings, **models)


def _parse_recipe(model_name: str, section: object, recipe_root: Path | None) -> GanSettings:
    """Return the recipe that `section` names, with its non-null values applied."""
    if not isinstance(section, dict):
        raise ValueError(f"{model_name} must be a mapping, not {section!r}.")
    if is_custom_recipe(section.get("recipe")):
        if recipe_root:
            section = _resolve_custom_recipe(model_name, section, recipe_root)
        return _validate_values(CustomGanSettings, section, model_name)
    recipes = RECIPES[model_name]
    recipe_name = section.get("recipe") or "fast"
    if str(recipe_name) not in recipes:
        choices = ", ".join(map(repr, recipes))
        raise ValueError(
            f"{model_name}.recipe: must be one of {choices}, or FILE.py:CLASS, not {recipe_name!r}."
        )
    recipe = recipes[recipe_name]
    inert_values = FORMAT_1_INERT_VALUES[type(recipe)]
    values = asdict(recipe)
    for key, value in section.items():
        if key not in values and any(key in vars(other) for other in recipes.values()):
            if value not in (None, inert_values.get(key)):
                raise ValueError(f"{model_name}.{key} has no effect in the recipe {recipe_name}.")
        elif model_name == "cyclegan" and key in ("steps", "blocks") and value == 0:  # Format 1's "auto".
            values[key] = "auto" if key == "steps" else values[key]
        elif value is not None or key not in values:
            values[key] = value
    return _validate_values(type(recipe), values, model_name)


def _resolve_custom_recipe(model_name: str, section: dict, recipe_root: Path) -> dict:
    """Validate `section` with the user's own dataclass, and return the fields of `CustomGanSettings`."""
    path = recipe_root / section["recipe"].rpartition(":")[0]
    if not path.resolve().is_relative_to((recipe_root / RECIPE_DIRECTORY).resolve()) or not path.is_file():
        raise ValueError(
            f"{model_name}.recipe: {path} must be a file in {RECIPE_DIRECTORY}/, which DVC watches."
        )
    source = path.read_text("utf-8-sig")
    trust_source(source)
    settings_class = load_recipe_class(section["recipe"], source).settings_class
    given = {key: value for key, value in section.items() if value is not None}
    options = json.loads(json.dumps(asdict(_validate_values(settings_class, given, model_name))))
    common = {key: options.pop(key) for key in vars(GanSettings())}
    return common | {"source": source, "options": options}


def build_recipe_settings(settings: CustomGanSettings, settings_class: type[GanSettings]) -> GanSettings:
    """Return the values of `settings` as an instance of the user's `settings_class`."""
    common = {key: getattr(settings, key) for key in vars(GanSettings())}
    return _validate_values(settings_class, common | settings.options)


def _validate_values[Section](settings_class: type[Section], values: dict, *location: str) -> Section:
    try:
        # In strict JSON, `true` and "8" are not numbers, and lists are accepted for tuples.
        return _get_adapter(settings_class).validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        lines = dict.fromkeys(_format_error(detail, location) for detail in error.errors())
        raise ValueError("\n".join(lines)) from None


def _format_error(detail: Mapping[str, Any], location: tuple[str, ...]) -> str:
    key = ".".join(map(str, (*location, *detail["loc"])[:2]))
    if detail["type"] == "unexpected_keyword_argument":
        suggestions = difflib.get_close_matches(key, list_setting_names(), n=1)
        return f"{key} is not a setting." + (f" Did you mean {suggestions[0]}?" if suggestions else "")
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}."
    return f"{key}: {detail['msg']}, not {detail['input']!r}."


def list_setting_names() -> list[str]:
    """Return every section name, and every `section.key` of any recipe."""
    sections = list(vars(Settings()).items())
    sections += [(name, recipe) for name, recipes in RECIPES.items() for recipe in recipes.values()]
    names = (key for name, section in sections for key in (name, *(f"{name}.{key}" for key in vars(section))))
    return list(dict.fromkeys(names))
