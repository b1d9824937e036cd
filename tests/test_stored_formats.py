"""What each release stored must open in every later one. Never remake a sample: add one for each new format.

The samples are of drawn faces. Their weights repeat a short run of numbers, so that they compress well.
Formats 2 and 3 hold format 1's weights, and 3 adds a face crop, a hair model and a wrinkle model.
The MLflow samples hold no weights, and use format 1's.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from faceage.data.crop_dataset import CropDataset
from faceage.generation.texture_model import HAIR_FILE, WRINKLE_FILE
from faceage.generation.trained_generator import TrainedGenerator
from faceage.models import get_gan_class
from faceage.runtime.tensors import normalize_images
from faceage.storage.mlflow_store import upgrade_bundled_code
from faceage.training.checkpoints import restore_checkpoint
from faceage.training.step import TrainStep
from faceage.vision.age_estimator import AgeEstimator
from tests.helpers import RECIPES, compute_mean_difference, draw_jpeg, is_synthetic

pytestmark = pytest.mark.xdist_group("stored formats")

FORMAT_VERSIONS = [1, 2]
PREDICT_SCRIPT = """
import mlflow, pandas, pathlib
row = {"image": [pathlib.Path("photo.jpg").read_bytes()]}
output = mlflow.pyfunc.load_model("generator").predict(pandas.DataFrame(row | {"age": [70]}))
pathlib.Path("aged.jpg").write_bytes(output["image"][0])
assert 0 < mlflow.pyfunc.load_model("estimator").predict(pandas.DataFrame(row))["age"][0] < 100
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    for version in FORMAT_VERSIONS:
        shutil.unpack_archive(Path(__file__).with_name(f"format_{version}.tar.xz"), root / str(version))
    return root


@pytest.fixture(scope="module")
def expected(samples):
    return dict(np.load(samples / "1" / "expected.npz"))


def test_format_1_shard_gives_the_same_labels_and_images(samples, expected):
    dataset = CropDataset(samples / "1" / "shard")
    assert dataset.labels["age_min"].to_pylist() == expected["ages"].tolist()
    assert compute_mean_difference(dataset.load_images(range(len(dataset))), expected["faces"]) < 0.5


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_stored_estimator_gives_the_same_ages(samples, expected, version):
    estimator = AgeEstimator.load(samples / str(version) / "judge")
    np.testing.assert_allclose(estimator.estimate_ages(expected["faces"]), expected["judged"], atol=1)


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
@pytest.mark.parametrize(("model_name", "recipe"), RECIPES)
def test_stored_model_gives_the_same_images_and_its_checkpoint_resumes(
    samples, expected, version, model_name, recipe
):
    directory = samples / str(version) / f"{model_name}-{recipe}"
    generator = TrainedGenerator.load(directory)
    error = compute_mean_difference(generator.age_crops(expected["faces"], 70)[0], expected[directory.name])
    assert error < 0.2 * compute_mean_difference(expected["faces"], expected[directory.name])

    gan = get_gan_class(generator.settings)(
        generator.settings, generator.spec.crop.size, generator.spec.groups
    )
    train_step = TrainStep(gan, torch.device("cpu"))
    assert restore_checkpoint(train_step, directory) == 1
    torch.testing.assert_close(gan.generator.state_dict(), generator.network.state_dict(), atol=0, rtol=0)
    for optimizer in train_step.optimizers.values():
        assert optimizer.state
        assert all(state["exp_avg"].shape == parameter.shape for parameter, state in optimizer.state.items())
    images = torch.from_numpy(expected["faces"][:2])
    labels = torch.tensor([65.0, 20.0] if generator.is_age_continuous else [1, 0])
    assert all(value.isfinite() for value in train_step([images, labels, images, labels.flip(0)], 2).values())


def test_format_3_model_recolors_the_hair(expected, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_3.tar.xz"), tmp_path)
    generator = TrainedGenerator.load(tmp_path / "acgan-fast", precision="float32")
    error, error_without_hair = (
        compute_mean_difference(item.age_crops(expected["faces"], 70)[0], np.load(tmp_path / "expected.npy"))
        for item in (generator, generator.remove_texture_model())
    )
    assert error < 0.4 * error_without_hair  # The sample's mask is all edge, and the matting is not stored.


def test_format_3_networks_load_whole_and_give_the_same_outputs(expected, tmp_path):
    for name in ("format_3", "format_3_wrinkles"):
        shutil.unpack_archive(Path(__file__).with_name(f"{name}.tar.xz"), tmp_path)
    generator = TrainedGenerator.load(tmp_path / "acgan-fast", precision="float32")
    hair, wrinkles, crop = generator.texture.hair, generator.texture.wrinkles, generator.spec.crop
    for network, name in ((hair, HAIR_FILE), (wrinkles, WRINKLE_FILE)):
        loaded = network.state_dict()
        assert all(
            loaded[key].equal(value) for key, value in load_file(tmp_path / "acgan-fast" / name).items()
        )

    images = normalize_images(torch.from_numpy(expected["faces"]))
    with torch.no_grad():
        heads = hair.parse_heads((images + 1) / 2, hair.parser.extract_tokens(images, crop), crop)
        features = hair.extract_features((images + 1) / 2, heads, crop)
        registration = wrinkles.atlas.register_faces((images + 1) / 2, heads.tokens, crop)
    outputs = {
        "hair_masks": heads.scalp_hair,
        "source_ages": features.source_ages,
        "midpoint_ages": features.midpoint_ages,
        "coordinates": registration.coordinates[..., ::8, ::8],
    }
    stored = np.load(tmp_path / "outputs.npz")
    for name, output in outputs.items():
        assert np.abs(output.numpy() - stored[name]).mean() < 1e-3, name
    faces = generator.remove_texture_model().age_crops(expected["faces"], 70)[0]
    assert compute_mean_difference(faces, stored["faces"]) < 0.1


@pytest.mark.parametrize("code", ["imported package", "upgraded bundle"])
def test_format_1_mlflow_models_predict(samples, tmp_path, code):
    shutil.unpack_archive(Path(__file__).with_name("format_1_mlflow.tar.xz"), tmp_path)
    for name, source in (("generator", "acgan-fast"), ("estimator", "judge")):
        shutil.copy(samples / "1" / source / "weights.safetensors", tmp_path / name / "artifacts" / "model")
        if code == "upgraded bundle":
            upgrade_bundled_code(tmp_path / name)
    (tmp_path / "photo.jpg").write_bytes(draw_jpeg())
    script = ("import faceage" if code == "imported package" else "") + PREDICT_SCRIPT
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert is_synthetic((tmp_path / "aged.jpg").read_bytes())
