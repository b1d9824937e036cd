import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from faceage.data.crop_dataset import CropDataset
from faceage.errors import FaceageError
from faceage.models import get_gan_class
from faceage.storage.history import read_history
from faceage.training.loop import train_model
from faceage.training.samplers import MatchedPairSampler, RandomPairSampler
from faceage.training.step import TrainStep
from tests.helpers import RECIPES, TINY, get_tiny_settings, make_directory

CPU = torch.device("cpu")


def run_training(
    demo_dataset, model, work_directory, transform_batch=lambda step, batch: batch, recipe="paper"
):
    settings, dataset = (
        replace(get_tiny_settings(model, recipe), steps=30),
        CropDataset(demo_dataset / model / "train"),
    )
    torch.manual_seed(0)
    gan = get_gan_class(settings)(settings, 48, dataset.spec.groups)
    size = settings.batch_size
    sampler = (
        MatchedPairSampler(dataset, size, 0)
        if gan.generator.is_age_continuous
        else RandomPairSampler(dataset, gan.source_groups, size, 0)
    )
    train_model(
        model,
        TrainStep(gan, CPU),
        lambda step: transform_batch(step, sampler(step)),
        make_directory(work_directory),
        checkpoint_seconds=0,
    )
    return gan.state_dict()


def interrupt_at_step_25(step, batch):
    if step == 25:
        raise InterruptedError
    return batch


@pytest.mark.parametrize(("model", "recipe"), RECIPES)
def test_resumed_run_equals_an_uninterrupted_one_bit_for_bit(demo_dataset, tmp_path, model, recipe):
    uninterrupted, is_damaged = (
        run_training(demo_dataset, model, tmp_path / "uninterrupted", recipe=recipe),
        model == "acgan",
    )
    with pytest.raises(InterruptedError):
        run_training(demo_dataset, model, tmp_path, interrupt_at_step_25, recipe)
    if is_damaged:
        newest = tmp_path / "checkpoints" / "000000020.pt"
        data = newest.read_bytes()
        middle = data.index(torch.load(newest)["model"].popitem()[1].numpy().tobytes())
        newest.write_bytes(data[:5000] if recipe == "paper" else data[:middle] + b"rot" + data[middle + 3 :])

    loaded_steps = []
    resumed = run_training(
        demo_dataset, model, tmp_path, lambda step, batch: loaded_steps.append(step) or batch, recipe
    )
    assert min(loaded_steps) == (10 if is_damaged else 20)
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)
    assert read_history(tmp_path) == read_history(tmp_path / "uninterrupted")
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


def test_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(demo_dataset, tmp_path):
    def inject_nan(step, batch):
        return [torch.full((4, 3, 48, 48), torch.nan), *batch[1:]] if step == 15 else batch

    with pytest.raises(FaceageError, match=r"diverged by step 20: .*identity"):
        run_training(demo_dataset, "acgan", tmp_path, inject_nan)
    assert [path.stem for path in tmp_path.glob("checkpoints/*")] == ["000000010"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's full disk")
def test_full_disk_stops_the_run_which_then_resumes(demo_dataset, tmp_path):
    (make_directory(tmp_path / "checkpoints") / ".000000020.pt.draft").symlink_to("/dev/full")
    with pytest.raises(FaceageError, match="No space left"):
        run_training(demo_dataset, "acgan", tmp_path)
    loaded_steps = []
    run_training(demo_dataset, "acgan", tmp_path, lambda step, batch: loaded_steps.append(step) or batch)
    assert loaded_steps[0] == 10


def test_checkpoint_of_a_newer_format_is_refused(demo_dataset, tmp_path):
    torch.save({"format": 3}, make_directory(tmp_path / "checkpoints") / "000000010.pt")
    with pytest.raises(FaceageError, match="Upgrade faceage"):
        run_training(demo_dataset, "acgan", tmp_path)


def test_phase_updates_only_its_own_networks_at_its_interval():
    gan = get_gan_class(TINY.acgan)(TINY.acgan, 32, TINY.bucket.acgan)
    before = {name: tensor.clone() for name, tensor in gan.state_dict().items()}
    images, groups = torch.rand(2, 3, 32, 32), torch.tensor([0, 1])
    TrainStep(gan, CPU)([images, groups, images, groups + 1], step=1)
    changed = {
        name.split(".")[0] for name, tensor in gan.state_dict().items() if not tensor.equal(before[name])
    }
    assert changed == {"generator"}
    assert all(parameter.grad is None for parameter in gan.parameters())
    updates = [TrainStep(gan, CPU)([images, groups, images, groups + 1], step) for step in range(4)]
    assert ["discriminator_global" in metrics for metrics in updates] == [True, False, True, False]


def test_models_step_and_benchmark_import_only_torch_and_the_standard_library():
    script = """
import sys, torch
before = set(sys.modules)
import components.models, components.training.loop, components.benchmarks.training
packages = {name.split(".")[0] for name in set(sys.modules) - before}
print(*packages - sys.stdlib_module_names - {"torch"})
"""
    checkout = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=checkout, text=True).split() == [
        "components"
    ]
