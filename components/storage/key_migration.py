"""The state_dict keys of format 1, in both model directories and checkpoints."""

from torch import Tensor

# Each dot-separated part of a key is looked up here.
FORMAT_1_NAMES = {
    "age": "age_regressor",
    "deviation": "std",
    "entries": "input_projections",
    "finest": "output_conv",
    "first": "conv1",
    "levels": "decoder_levels",
    "line": "calibration",
    "local": "local_heads",
    "mask": "mask_head",
    "paints": "appearance_weights",
    "pixels": "pixel_projection",
    "places": "position_embedding",
    "planner": "edit_predictor",
    "rest": "body",
    "scores": "logit_head",
    "second": "conv2",
    "warps": "flow_weights",
    "whole": "global_heads",
}
TIMM_PREFIX = "backbone.network."


def migrate_state_dict(state_dict: dict[str, Tensor], format_version: int) -> dict[str, Tensor]:
    """Return `state_dict`, which was stored in `format_version`, with today's keys."""
    if format_version > 1:
        return state_dict
    return {
        key if key.startswith(TIMM_PREFIX) else _rename_key(key): value for key, value in state_dict.items()
    }


def _rename_key(key: str) -> str:
    return ".".join(FORMAT_1_NAMES.get(part, part) for part in key.split("."))
