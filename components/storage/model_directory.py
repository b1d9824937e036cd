"""A model directory: the weights as safetensors, and the JSON metadata that rebuilds the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from ..errors import FaceageError
from ..settings import Settings
from ..settings.parsing import parse_settings
from .files import check_format_version, read_json, write_atomically, write_json
from .key_migration import migrate_state_dict

FORMAT_VERSION = 3
WEIGHTS_FILE = "weights.safetensors"
METADATA_FILE = "model.json"
METRICS_FILE = "metrics.json"


def save_network(network: nn.Module, metadata: dict[str, Any], directory: Path) -> None:
    """Write the weights of `network` and its `metadata` to `directory`."""
    write_json(directory / METADATA_FILE, {"format": FORMAT_VERSION, **metadata})
    save_weights(network, directory / WEIGHTS_FILE)


def save_weights(network: nn.Module, path: Path) -> None:
    """Write the weights of `network` to the safetensors file `path`."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    with write_atomically(path) as temp_path:
        save_file(tensors, temp_path)


def read_model_metadata(directory: Path) -> dict[str, Any]:
    """Return the contents of `model.json` in `directory`, after checking its format version."""
    try:
        metadata = read_json(directory / METADATA_FILE)
        check_format_version(directory, metadata["format"], FORMAT_VERSION)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FaceageError(
            f"{directory} is not a faceage model: {METADATA_FILE} is missing or damaged."
        ) from error
    return metadata


@contextmanager
def open_model_metadata(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the metadata. A lookup or conversion error in the block is reported as damaged metadata."""
    metadata = read_model_metadata(directory)
    try:
        yield metadata
    except (KeyError, TypeError, ValueError) as error:
        raise FaceageError(f"{directory / METADATA_FILE} is damaged: {error!r}") from error


def validate_settings(**sections: object) -> Settings:
    """Return `Settings` with the stored `sections`, checked against the bounds that `params.yaml` has."""
    return parse_settings(sections, f"{METADATA_FILE} is damaged: ")


def load_weights(network: nn.Module, path: Path, format_version: int = FORMAT_VERSION) -> None:
    """Load the safetensors file `path`, which was stored in `format_version`, into `network`."""
    try:
        network.load_state_dict(migrate_state_dict(load_file(path), format_version))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise FaceageError(f"{path} is missing, damaged or from another model.") from error
