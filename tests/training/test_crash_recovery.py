"""Whole training runs on Ray, process in its own process."""

import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from faceage.flows.processes import start_process_group
from faceage.settings import ComputeSettings
from faceage.storage.history import read_history
from tests.helpers import FAST, have_all_exited, make_directory, wait_until

SETTINGS = replace(FAST["acgan"], steps=30, keep="last")
SCRIPT = f"""
import sys
from pathlib import Path
from faceage.runtime.environment import configure_logging
from faceage.settings import *
from faceage.training.train_gan import train_gan

demo_dataset, root = map(Path, sys.argv[1:])
configure_logging()
compute = {ComputeSettings(checkpoint_seconds=0)}
train_gan(
    "acgan", {SETTINGS}, compute, shard_directory=demo_dataset / "acgan",
    estimator_directory=demo_dataset / "judge", work_directory=root / "work", output_directory=root / "out",
)
"""


@pytest.mark.usefixtures("estimator_directory")
def test_driver_killed_during_a_checkpoint_leaves_no_process_and_resumes_exactly(
    demo_dataset, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')
    killed, uninterrupted = (
        make_directory(tmp_path / name / "work").parent for name in ("killed", "uninterrupted")
    )
    os.mkfifo(
        temp_path := make_directory(killed / "work" / "checkpoints") / ".000000020.pt.draft"
    )  # Blocks the writer.

    def start_training(root):
        return start_process_group(
            [sys.executable, "-c", SCRIPT, demo_dataset, root],
            root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    with start_training(uninterrupted) as other_driver:
        with os.fdopen(os.open(temp_path, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as stream:
            with start_training(killed) as driver:
                wait_until(lambda: stream.read(1))
                descendants = psutil.Process(driver.pid).children(recursive=True)
                assert "raylet" in {process.name() for process in descendants}
                driver.kill()
                driver.wait()
            wait_until(lambda: have_all_exited(descendants), 20)
            written = stream.read(5000)
        temp_path.unlink()
        temp_path.write_bytes(written)

        with start_training(killed) as driver:
            assert "steps 10 to 30" in driver.communicate(timeout=300)[0]
        assert other_driver.wait(300) == 0

    weights = (load_file(root / "out" / "model" / "weights.safetensors") for root in (killed, uninterrupted))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert read_history(killed / "out") == read_history(uninterrupted / "out")
