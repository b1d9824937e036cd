"""Expanding a sweep's `KEY=VALUE,VALUE` assignments into its trials."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from ..errors import FaceageError
from ..settings.ablations import ABLATIONS, Trial, get_ablation_overrides
from .params import parse_yaml

MAX_TRIALS = 1000


def list_grid_trials(assignments: Iterable[str]) -> list[Trial]:
    """Return a trial for each combination of the values in `assignments`. The last key varies fastest."""
    grid = dict(map(_parse_assignment, assignments))
    if not grid:
        raise FaceageError("A sweep needs at least one --set KEY=VALUE,VALUE.")
    trial_count = math.prod(map(len, grid.values()))
    if trial_count > MAX_TRIALS:
        raise FaceageError(f"The sweep has {trial_count:,} trials. The limit is {MAX_TRIALS:,}.")
    trials = []
    for values in product(*grid.values()):
        overrides = dict(zip(grid, values, strict=True))
        swept = {key: value for key, value in overrides.items() if len(grid[key]) > 1}
        unseeded = {key: value for key, value in swept.items() if not key.endswith(".seed")}
        trials.append(Trial(_format_name(swept), _format_name(unseeded), overrides))
    return trials


def list_ablation_trials(overrides: Mapping[str, Any], rows: Iterable[str] | None) -> list[Trial]:
    """Return a trial for each of the ablation `rows`, by default all of them, with the shared `overrides`."""
    names = dict.fromkeys(rows or ABLATIONS)
    return [Trial(row, row, {**overrides, **get_ablation_overrides(row)}) for row in names]


def _parse_assignment(assignment: str) -> tuple[str, list]:
    key, _, text = assignment.partition("=")
    values = parse_yaml(f"[{text}]", f"The values of {key}")
    if not isinstance(values, list) or not values:
        raise FaceageError(f"--set takes KEY=VALUE,VALUE, such as acgan.seed=0,1,2, not {assignment!r}.")
    if any(value in values[:index] for index, value in enumerate(values)):
        raise FaceageError(f"{assignment} repeats a value.")
    return key.strip(), values


def _format_name(overrides: Mapping[str, Any]) -> str:
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in overrides.items()}
    return " ".join(f"{key}={value}" for key, value in values.items()) or "all trials"
