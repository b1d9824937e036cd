import pytest
import torch

from faceage.data.crop_dataset import CropDataset
from faceage.storage.files import write_json
from faceage.training.validation import VALIDATION_FILE, Validator, select_snapshot
from faceage.vision.age_estimator import AgeEstimator
from tests.helpers import build_identity_generator, build_untrained_generator


def run_validator(generator, demo_dataset, estimator_directory, work_directory):
    return Validator(
        generator,
        AgeEstimator.load(estimator_directory / "model"),
        CropDataset(demo_dataset / "acgan" / "test"),
        work_directory,
    )(step=250)


def test_warns_when_the_output_equals_the_input(demo_dataset, estimator_directory, tmp_path, capsys):
    metrics = run_validator(
        build_identity_generator(demo_dataset), demo_dataset, estimator_directory, tmp_path
    )
    assert (metrics["validation_age_shift"], metrics["validation_mask_mean"]) == (0, 1)
    assert capsys.readouterr().err.endswith("Warning: acgan: step 250: the output equals the input\n")


def test_warns_when_the_outputs_collapse(demo_dataset, estimator_directory, tmp_path, capsys):
    generator = build_untrained_generator(demo_dataset, "acgan")
    torch.nn.init.constant_(generator.network.output.bias, -1e4)  # Black, with a mask of 0.
    run_validator(generator, demo_dataset, estimator_directory, tmp_path)
    assert capsys.readouterr().err.endswith(
        "Warning: acgan: step 250: the outputs have collapsed to nearly one image\n"
    )


def test_warns_when_the_outputs_are_noise(demo_dataset, estimator_directory, tmp_path, capsys):
    run_validator(
        build_untrained_generator(demo_dataset, "acgan"), demo_dataset, estimator_directory, tmp_path
    )
    assert capsys.readouterr().err.endswith("Warning: acgan: step 250: the outputs are covered with noise\n")


@pytest.mark.parametrize(("keep", "step"), [("best", 20), ("last", 40)])
def test_select_snapshot_skips_collapsed_snapshots(tmp_path, keep, step):
    for snapshot_step, error, diversity_ratio in ((10, 9, 1), (20, 5, 1), (30, 1, 0.1), (40, 7, 1)):
        snapshot = tmp_path / "snapshots" / f"{snapshot_step:09}"
        write_json(
            snapshot / VALIDATION_FILE,
            {"age_error": error, "mean_pixel_change": 9, "diversity_ratio": diversity_ratio},
        )
        (snapshot / "weights").write_text(str(snapshot_step))
    assert select_snapshot(tmp_path, keep, tmp_path / "model") == step
    assert [path.read_text() for path in (tmp_path / "model").iterdir()] == [str(step)]
