from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import faceage
from faceage.data.crop_dataset import CropDataset
from faceage.data.ingest.sources import SOURCES
from faceage.errors import FaceageError
from faceage.imaging.head_mask import BACKGROUND_VALUE
from faceage.inference.export import export_model
from faceage.runtime.tensors import normalize_images
from tests.helpers import RECIPES, build_untrained_generator, draw_jpeg


@pytest.mark.parametrize(("model", "recipe"), RECIPES)
def test_export_loads_standalone_and_onnx_matches_torch(demo_dataset, tmp_path, model, recipe):
    generator = build_untrained_generator(demo_dataset, model, recipe)
    generator.save(tmp_path / "model")
    output_directory = tmp_path / "out"
    export_model(str(tmp_path / "model"), output_directory)
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "README.md",
        "generator.onnx",
        "model.json",
        "weights.safetensors",
    ]
    assert SOURCES["cacd"].terms in (output_directory / "README.md").read_text()
    assert faceage.load(output_directory).age(draw_jpeg(), to=70).size == (250, 250)
    assert b"faceage" not in (output_directory / "generator.onnx").read_bytes()

    images = normalize_images(
        torch.from_numpy(CropDataset(demo_dataset / model / "test").load_images(range(3)))
    )
    ages = torch.tensor([61.0, 77.0, 5.0])
    session = onnxruntime.InferenceSession(output_directory / "generator.onnx")
    (aged,) = session.run(None, {"images": images.numpy(), "ages": ages.numpy()})
    with torch.no_grad():
        expected = generator.network(
            images, generator.encode_ages(ages.clamp(min=generator.ranges[0][0]))
        ).images.numpy()
    np.testing.assert_allclose(aged[:2], expected[:2], atol=1e-3)
    np.testing.assert_allclose(aged[2, :, 16:32, 16:32], expected[2, :, 16:32, 16:32], atol=1e-3)
    assert np.allclose(aged[2, :, -1, :6], BACKGROUND_VALUE / 127.5 - 1) == (generator.ranges[0][0] < 18)


def test_export_rejects_nonempty_directory(models_directory):
    with pytest.raises(FaceageError, match="not empty"):
        export_model(str(models_directory / "acgan"), models_directory / "cyclegan")


def test_model_card_states_the_terms_of_each_dataset_as_text(model, tmp_path, monkeypatch):
    monkeypatch.setattr("faceage.inference.export.write_onnx", lambda *arguments: None)
    sources = {"table": {"name": "<b>A|B", "terms": "research\nonly"}}
    replace(model.generator, trained_on={"table": 3, "other": 4}, sources=sources).save(tmp_path / "model")
    export_model(str(tmp_path / "model"), tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert r"| \<b\>A\|B | 3 | research only |" in card and "| other | 4 | not stated |" in card
