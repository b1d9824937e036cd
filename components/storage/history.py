"""The metric history of a training run: one line of JSON for each logged step."""

import json
from pathlib import Path

from .files import write_atomically

HISTORY_FILE = "history.jsonl"


def read_history(directory: Path) -> list[dict[str, float]]:
    """Return the rows of the history in `directory`, each with `step` and that step's metrics."""
    path = directory / HISTORY_FILE
    # The text after the last line break is empty, or a row that is still being written.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def append_history(directory: Path, step: int, metrics: dict[str, float]) -> None:
    """Append the `metrics` of `step` to the history in `directory`."""
    with (directory / HISTORY_FILE).open("a") as stream:
        stream.write(json.dumps({"step": step, **metrics}) + "\n")


def truncate_history(directory: Path, step: int) -> None:
    """Delete the rows after `step` from the history in `directory`."""
    rows = [row for row in read_history(directory) if row["step"] <= step]
    with write_atomically(directory / HISTORY_FILE) as temp_path:
        temp_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
