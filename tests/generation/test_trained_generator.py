import numpy as np
import pytest

from faceage.data.crop_dataset import CropDataset
from faceage.errors import FaceageError
from faceage.generation.trained_generator import TrainedGenerator
from faceage.imaging.head_mask import BACKGROUND_VALUE
from faceage.storage.files import read_json, write_json
from tests.helpers import RECIPES, build_untrained_generator


@pytest.fixture
def faces(demo_dataset):
    return CropDataset(demo_dataset / "acgan" / "test").load_images(range(3))


@pytest.mark.parametrize(("model", "recipe"), RECIPES)
def test_saved_and_loaded_generator_gives_the_same_images(demo_dataset, faces, tmp_path, model, recipe):
    generator = build_untrained_generator(demo_dataset, model, recipe)
    generator.save(tmp_path)
    loaded = TrainedGenerator.load(tmp_path)
    assert (loaded.settings, loaded.spec) == (generator.settings, generator.spec)
    np.testing.assert_allclose(loaded.age_crops(faces, 70)[0], generator.age_crops(faces, 70)[0], atol=2)


@pytest.mark.parametrize(
    ("model", "age", "has_plain_background"),
    [("cyclegan", 7, True), ("acgan", 17, True), ("acgan", 18, False)],
)
def test_targets_under_18_have_no_background(demo_dataset, faces, model, age, has_plain_background):
    images, _ = build_untrained_generator(demo_dataset, model).age_crops(faces, age)
    assert (
        bool((images[:, -1, :6] == BACKGROUND_VALUE).all() and (images[:, :, 0] == BACKGROUND_VALUE).all())
        == has_plain_background
    )


def test_unsupported_target_age_is_refused(demo_dataset, faces):
    with pytest.raises(FaceageError, match=r"cannot make the age 30. It makes 4-10, 60\+"):
        build_untrained_generator(demo_dataset, "cyclegan").age_crops(faces, 30)
    for age in (17, 81, float("nan")):
        with pytest.raises(FaceageError, match="It makes 18-80"):
            build_untrained_generator(demo_dataset, "acgan", "fast").age_crops(faces, age)


def test_damaged_or_newer_model_is_refused(demo_dataset, tmp_path):
    with pytest.raises(FaceageError, match="not a faceage model"):
        TrainedGenerator.load(tmp_path)
    build_untrained_generator(demo_dataset, "acgan").save(tmp_path)
    (tmp_path / "weights.safetensors").write_bytes(b"cut off")
    with pytest.raises(FaceageError, match="damaged"):
        TrainedGenerator.load(tmp_path)
    write_json(tmp_path / "model.json", read_json(tmp_path / "model.json") | {"format": 99})
    with pytest.raises(FaceageError, match="Upgrade faceage"):
        TrainedGenerator.load(tmp_path)
