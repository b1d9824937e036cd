"""The number of workers does not change the model. The workers are gloo processes, without Ray."""

import subprocess
import sys

import pytest
import torch

from faceage.errors import FaceageError
from faceage.training.worker_plan import plan_workers

pytestmark = pytest.mark.xdist_group("worker count")

SCRIPT = """
import itertools, os, sys, torch
from dataclasses import replace
from faceage.models import get_gan_class
from faceage.runtime.distributed import all_reduce_mean, get_rank_slice
from faceage.settings import RECIPES, BucketSettings
from faceage.training.step import TrainStep

def train(model_name, recipe):
    settings = replace(RECIPES[model_name][recipe], generator_width=4, discriminator_width=4, blocks=1)
    settings = replace(settings, pool_size=6) if hasattr(settings, "pool_size") else settings
    torch.manual_seed(0)
    gan = get_gan_class(settings)(settings, 32, getattr(BucketSettings(), model_name))
    train_step = TrainStep(gan, torch.device("cpu"), "float32")
    history = []
    for step in range(4):
        sources, reals = torch.rand(2, 4, 3, 32, 32) * 2 - 1
        labels = torch.tensor([0, 1, 2, 3]) if recipe == "paper" else torch.tensor([20.0, 35, 50, 70])
        batch = [part[get_rank_slice(4)] for part in (sources, labels, reals, labels.flip(0))]
        history += train_step(batch, step).values()
        if step == 0:
            optimizers = train_step.optimizers.values()
            states = [state for optimizer in optimizers for state in optimizer.state.values()]
            gradients = torch.cat([state["exp_avg"].flatten() for state in states])
    all_reduce_mean([history := torch.stack(history)])
    return history, gradients

torch.set_num_threads(1)
torch.optim.Adam([torch.zeros(1)])  # Imports the rest of torch once, before the forks.
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
for world_size in (1, 2, 4):
    for rank in range(world_size):
        if not os.fork():
            path = f"{sys.argv[1]}/{world_size}"
            store = f"file://{path}.store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world_size)
            results = {key: train(*key) for key in itertools.product(RECIPES, ("paper", "fast"))}
            torch.save(results, f"{path}-{rank}.pt")
            torch.distributed.barrier()
            os._exit(0)
    assert not any(os.wait()[1] for _ in range(world_size))
"""


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workers")
    subprocess.run([sys.executable, "-c", SCRIPT, directory], check=True, timeout=400)
    return directory


@pytest.mark.parametrize("world_size", [2, 4])
def test_losses_and_gradients_equal_one_workers(results_directory, world_size):
    expected = torch.load(results_directory / "1-0.pt")
    actual = torch.load(results_directory / f"{world_size}-{world_size - 1}.pt")
    assert len(expected) == 4
    for key, (losses, gradients) in expected.items():
        torch.testing.assert_close(actual[key][0], losses, rtol=5e-3, atol=1e-4)
        assert (actual[key][1] - gradients).norm() < 5e-3 * gradients.norm(), key


@pytest.mark.parametrize(
    ("requested_count", "batch_size", "gpu_count", "nodes", "expected"),
    [
        (None, 8, 0, [{"CPU": 16}], (1, 16, False)),
        (None, 8, 0, [{"CPU": 8}, {"CPU": 4}], (1, 8, False)),
        (4, 8, 0, [{"CPU": 6}, {"CPU": 6}], (4, 3, False)),
        (None, 8, 8, [{"CPU": 64, "GPU": 8}], (1, 64, True)),
        (8, 8, 8, [{"CPU": 64, "GPU": 8}], (8, 8, True)),
        (None, 256, 4, [{"CPU": 64}, {"CPU": 16, "GPU": 4}], (4, 4, True)),
        (None, 256, 3, [{"CPU": 12, "GPU": 3}], (2, 6, True)),
    ],
)
def test_plan_fits_the_nodes_and_the_batch(requested_count, batch_size, gpu_count, nodes, expected):
    assert plan_workers(requested_count, batch_size, 256, gpu_count, nodes) == expected


@pytest.mark.parametrize(
    ("requested_count", "message"),
    [(16, "set batch_size to 16 and multiply learning_rate by 1.41"), (64, "there are 32 cores")],
)
def test_impossible_plan_is_refused(requested_count, message):
    with pytest.raises(FaceageError, match=message):
        plan_workers(requested_count, 8, 256, 0, [{"CPU": 32}])
