import os
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from faceage.data.crop_dataset import CropDataset
from faceage.settings import ComputeSettings
from faceage.storage.history import read_history
from faceage.training.train_gan import train_on_worker
from tests.helpers import FAST, make_directory

SETTINGS, COMPUTE = replace(FAST["acgan"], keep="last"), ComputeSettings(workers=2, precision="float32")
SCRIPT = f"""
import dataclasses, subprocess, sys, threading, time
from pathlib import Path
from faceage.data.align import stage as align_stage
from faceage.runtime.environment import configure_logging
from faceage.settings import *
from faceage.training import train_gan

demo_dataset, root = map(Path, sys.argv[1:])

def train_and_hang_at_step_10(model_name, settings, compute, **options):
    from faceage.training.train_gan import train_on_worker
    if not (options["work_directory"] / "checkpoints").exists():
        train_on_worker(model_name, dataclasses.replace(settings, steps=10), compute, **options)
        time.sleep(600)
    train_on_worker(model_name, settings, compute, **options)

def replace_worker_node():
    while not (root / "work" / "checkpoints" / "000000010.pt").exists():
        time.sleep(0.2)
    subprocess.run('kill -9 $(ip netns pids worker); sh -c "$START_WORKER_NODE"', shell=True)

configure_logging()
threading.Thread(target=replace_worker_node, daemon=True).start()
train_gan.train_on_worker = train_and_hang_at_step_10
align_stage.PHOTOS_PER_PART = 32
align_stage.align_dataset(
    AlignSettings(48), {COMPUTE}, raw_directory=demo_dataset / "raw",
    ingest_directory=demo_dataset / "ingest", work_directory=root / "parts", output_directory=root / "align",
)
train_gan.train_gan(
    "acgan", {SETTINGS}, {COMPUTE}, shard_directory=demo_dataset / "acgan",
    estimator_directory=demo_dataset / "judge", work_directory=root / "work", output_directory=root / "out",
)
"""


@pytest.mark.slow
@pytest.mark.traced
def test_node_without_the_workspace_aligns_and_trains_like_one_worker_despite_a_kill(
    demo_dataset, estimator_directory, tmp_path
):
    def train_locally(steps):
        gan = train_on_worker(
            "acgan",
            replace(SETTINGS, steps=steps),
            COMPUTE,
            shard_directory=demo_dataset / "acgan",
            estimator_directory=estimator_directory,
            work_directory=make_directory(tmp_path / f"local-{steps}"),
            device=torch.device("cpu"),
        )
        return gan.generator.edit_predictor.appearance_weights

    halfway = train_locally(10)
    expected = train_locally(20)
    make_directory(tmp_path / "align"), make_directory(tmp_path / "work")
    command = [
        *("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
        *("sh", Path(__file__).with_name("two_nodes.sh"), demo_dataset.parent, "0", "2"),
        *(sys.executable, "-c", SCRIPT, demo_dataset, tmp_path),
    ]
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    output = subprocess.check_output(
        command, env=environment, stderr=subprocess.STDOUT, text=True, timeout=400
    )

    assert "steps 10 to 20 on 2 x cpu" in output and read_history(tmp_path / "out")[-1]["step"] == 20
    assert sorted(CropDataset(tmp_path / "align").labels["digest"].to_pylist()) == sorted(
        CropDataset(demo_dataset / "align").labels["digest"].to_pylist()
    )
    actual = load_file(tmp_path / "out" / "model" / "weights.safetensors")[
        "edit_predictor.appearance_weights"
    ]
    assert (actual - expected).norm() < 0.02 * (actual - halfway).norm()
