"""Reading params.yaml, and resolving it for one dataset."""

import io
import json
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from ..errors import FaceageError
from ..settings import Settings
from ..settings.parsing import parse_settings

MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 100_000  # With every alias expanded.


def parse_yaml(text: str | bytes, source_name: str) -> Any:
    """Parse `text` as YAML 1.2, as DVC does: `1e-4` is a number. Errors start with `source_name`."""
    if len(text) > MAX_YAML_BYTES:
        raise FaceageError(f"{source_name} is over the limit of {MAX_YAML_BYTES // 2**20} MB.")
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        _check_expanded_size(root, source_name)
        return yaml.constructor.construct_document(root)
    except (YAMLError, RecursionError, ValueError) as error:
        raise FaceageError(f"{source_name} is not valid YAML: {error}") from error


def _check_expanded_size(root: Node, source_name: str) -> None:
    nodes = [root]
    for node in nodes:  # The list grows during the loop.
        if isinstance(node, SequenceNode):
            nodes += node.value
        elif isinstance(node, MappingNode):
            nodes += (child for pair in node.value for child in pair)
        if len(nodes) > MAX_YAML_VALUES:
            raise FaceageError(
                f"{source_name} has more than {MAX_YAML_VALUES:,} values, with aliases expanded."
            )


def dump_yaml(value: object) -> str:
    """Return the JSON-compatible `value` as YAML."""
    stream = io.StringIO()
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False  # In flow style, ruamel.yaml cannot read back a string such as ":0".
    yaml.dump(json.loads(json.dumps(value)), stream)
    return stream.getvalue()


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the dotted keys and parsed values of `KEY=VALUE` strings."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise FaceageError(f"--set takes KEY=VALUE, such as acgan.steps=2000, not {assignment!r}.")
        overrides[key.strip()] = parse_yaml(value, f"The value of {key}")
    return overrides


def format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    """Return the `--set` arguments that `parse_overrides` reads back as `overrides`."""
    return [part for key, value in overrides.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def resolve_settings(params_path: Path, dataset: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings of `dataset`: the shared ones, then its own, then the dotted keys in `overrides`.

    Every other dataset's settings are validated too, so that a typo is reported at once.
    """
    file_name = params_path.name
    sections = require_mapping(parse_yaml(params_path.read_bytes(), file_name), file_name)
    shared: dict = {name: {} if values is None else values for name, values in sections.items()}
    datasets = require_mapping(shared.pop("datasets", None), f"{file_name}: datasets")
    parse_settings(shared, f"{file_name}: ", params_path.parent)
    values = shared
    for name, changes in datasets.items():
        source_name = f"{file_name}: datasets.{name}"
        merged = _merge_mappings(shared, require_mapping(changes, source_name))
        parse_settings(merged, f"{source_name}.", params_path.parent)
        if str(name) == dataset:
            values = merged
    for key, value in (overrides or {}).items():
        nested = reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        values = _merge_mappings(values, nested)
    return parse_settings(values, "Override ", params_path.parent)


def require_mapping(value: object, source_name: str) -> dict:
    """Return `value` if it is a mapping, or an empty one for None. Errors start with `source_name`."""
    if not isinstance(value, dict | None):
        raise FaceageError(f"{source_name} should hold `name: value` lines.")
    return value or {}


def _merge_mappings(base: dict, changes: dict) -> dict:
    return base | {
        key: _merge_mappings(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }
