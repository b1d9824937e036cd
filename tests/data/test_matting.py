import numpy as np
import onnx
import pytest
import torch

from faceage.data.crop_dataset import CropDataset
from faceage.data.shard.stage import shard_dataset
from faceage.errors import FaceageError
from faceage.imaging.head_mask import BACKGROUND_VALUE, compute_head_distance_map
from faceage.imaging.matting import MattingModel
from faceage.inference.model import Model
from faceage.settings import HeadsSettings
from faceage.training.train_gan import train_on_worker
from faceage.training.validation import select_snapshot
from tests.helpers import FAST, TINY, draw_jpeg, make_directory

RED_CHANNEL = """
first = Constant <value = int64[1] {0}> ()
one = Constant <value = int64[1] {1}> ()
red = Slice (image, first, one, one)
"""
# Keeps the right half of the image, which GrabCut would not.
RIGHT_HALF = """
halves = Constant <value = float[1, 1, 1, 2] {0, 1}> ()
sizes = Constant <value = int64[4] {1, 1, 32, 32}> ()
matte = Resize (halves, , , sizes)
"""


def write_model(path, body, size="32"):
    text = f"""<ir_version: 9, opset_import: ["" : 18]>
    matting (float[1, 3, {size}, {size}] image) => (float[a, b, c, d] matte) {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.mark.parametrize("size", ["32", "any"])
def test_model_input_is_rgb_from_minus_one_to_one(tmp_path, size):
    matting = MattingModel(write_model(tmp_path / "m.onnx", RED_CHANNEL + "matte = Sigmoid (red)", size))
    matte = matting(np.full((48, 48, 3), (255, 0, 0), np.uint8))
    assert matte.shape == (48, 48) and matte == pytest.approx(1 / (1 + np.exp(-1)), abs=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [("matte = Sigmoid (image)", "one-channel"), (RED_CHANNEL + "matte = Identity (red)", "from -1 to -1")],
)
def test_model_with_wrong_interface_is_rejected(tmp_path, body, message):
    with pytest.raises(FaceageError, match=message):
        MattingModel(write_model(tmp_path / "m.onnx", body))


def test_matting_applies_to_shards_and_inference_and_removes_body(
    demo_dataset, estimator_directory, tmp_path
):
    matting_path = write_model(tmp_path / "mine.onnx", RIGHT_HALF)
    shard_directory = tmp_path / "shards"
    heads = HeadsSettings(str(matting_path))
    shard_dataset(
        TINY.bucket.cyclegan,
        heads,
        align_directory=demo_dataset / "align",
        split_directory=demo_dataset / "split",
        output_directory=shard_directory,
    )
    matting_path.unlink()
    work_directory = make_directory(tmp_path / "work")
    train_on_worker(
        "cyclegan",
        FAST["cyclegan"],
        TINY.compute,
        shard_directory=shard_directory,
        estimator_directory=estimator_directory,
        work_directory=work_directory,
        device=torch.device("cpu"),
    )
    select_snapshot(work_directory, "last", tmp_path / "model")
    child = Model.load(str(tmp_path / "model")).age(draw_jpeg(age=70), 7).resize((48, 48))

    crops = CropDataset(shard_directory / "train")
    assert set(crops.labels["group"].to_pylist()) == {0, 1}
    for image in (*crops.load_images(range(len(crops))), np.asarray(child)):
        is_foreground = np.abs(image.astype(int) - BACKGROUND_VALUE).max(2) > 25
        assert is_foreground[:, 26:].mean() > 0.15
        assert (
            not is_foreground[:, :20].any()
            and not is_foreground[compute_head_distance_map(crops.spec.crop) > 1.15].any()
        )
