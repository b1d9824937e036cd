"""Checkpoints: the weights, buffers and optimizer state, as tensors and plain values only."""

import io
import logging
import zipfile
from pathlib import Path

import torch

from ..errors import FaceageError
from ..storage.files import check_format_version, write_atomically
from ..storage.key_migration import migrate_state_dict
from .step import TrainStep

FORMAT_VERSION = 2
RETAINED_CHECKPOINT_COUNT = 2

logger = logging.getLogger(__name__)


def save_checkpoint(train_step: TrainStep, step: int, directory: Path) -> None:
    """Write the state after `step` steps to `directory`, and delete the older checkpoints but one."""
    state = {
        "format": FORMAT_VERSION,
        "step": step,
        "model": train_step.model.state_dict(),
        "optimizers": {name: optimizer.state_dict() for name, optimizer in train_step.optimizers.items()},
    }
    buffer = io.BytesIO()
    torch.save(state, buffer)  # Given a file, torch reports a full disk as an unrelated error.
    try:
        with write_atomically(directory / f"{step:09}.pt") as temp_path:
            temp_path.write_bytes(buffer.getbuffer())
    except OSError as error:
        raise FaceageError(
            f"No checkpoint can be written in {directory}: {error.strerror}. Fix that and run again."
        ) from error
    # A checkpoint of a later step exists only if it is damaged.
    paths = [path for path in sorted(directory.glob("*.pt")) if int(path.stem) <= step]
    for path in paths[:-RETAINED_CHECKPOINT_COUNT]:
        path.unlink()


def restore_checkpoint(train_step: TrainStep, directory: Path) -> int:
    """Load the newest intact checkpoint in `directory`. Return its step count, or 0 if there is none."""
    for path in sorted(directory.glob("*.pt"), reverse=True):
        if not _has_valid_checksums(path):
            logger.warning(f"{path} is damaged, so an earlier checkpoint is used.")
            continue
        state = torch.load(path, map_location="cpu", weights_only=True)
        check_format_version(path, state["format"], FORMAT_VERSION)
        train_step.model.load_state_dict(migrate_state_dict(state["model"], state["format"]))
        for name, optimizer in train_step.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        return state["step"]
    return 0


def _has_valid_checksums(path: Path) -> bool:
    """torch writes CRCs, but does not verify them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        return False
