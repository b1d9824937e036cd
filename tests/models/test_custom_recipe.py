from dataclasses import asdict

import pytest
import torch

import faceage
from faceage.errors import FaceageError
from faceage.flows.params import dump_yaml, parse_yaml, resolve_settings
from faceage.settings.custom_recipe import TRUST_VARIABLE
from faceage.settings.parsing import parse_settings
from faceage.storage.history import read_history
from faceage.training.train_gan import train_on_worker
from faceage.training.validation import select_snapshot
from tests.helpers import MANUAL_RECIPE, TINY, draw_jpeg, make_directory, write_files

RECIPE = "recipes/residual.py:ResidualGan"


@pytest.fixture
def params_path(tmp_path, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, "")
    params = f"acgan: {{recipe: '{RECIPE}', steps: 10, width: 4, blocks: null}}"
    files = {"params.yaml": params, "recipes/residual.py": MANUAL_RECIPE, "recipes/broken.py": "1 / 0"}
    return write_files(tmp_path, files | {"outside.py": MANUAL_RECIPE}) / "params.yaml"


def test_manual_example_trains_and_its_stored_code_runs_only_with_consent(
    params_path, demo_dataset, estimator_directory, tmp_path, monkeypatch
):
    assert len(MANUAL_RECIPE.splitlines()) < 60
    settings = resolve_settings(params_path, "mine")
    assert settings.acgan.options == {"width": 4, "change_weight": 5}
    assert parse_settings(parse_yaml(dump_yaml(asdict(settings)), "")) == settings
    train_on_worker(
        "acgan",
        settings.acgan,
        TINY.compute,
        shard_directory=demo_dataset / "acgan",
        estimator_directory=estimator_directory,
        work_directory=make_directory(tmp_path / "work"),
        device=torch.device("cpu"),
    )
    assert {"adversarial", "discriminator"} <= read_history(tmp_path / "work")[-1].keys()
    select_snapshot(tmp_path / "work", "last", tmp_path / "model")

    monkeypatch.setenv(TRUST_VARIABLE, "")
    with pytest.raises(FaceageError, match=r"contains Python code.*--trust-code"):
        faceage.load(tmp_path / "model")
    assert faceage.load(tmp_path / "model", trust_code=True).age(draw_jpeg(), to=60).size == (250, 250)

    metadata_path = tmp_path / "model" / "model.json"
    metadata_path.write_text(metadata_path.read_text().replace("import torch", "raise SystemExit"))
    with pytest.raises(FaceageError, match="contains Python code"):
        faceage.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"acgan.widht": 8}, "acgan.widht is not a setting"),
        ({"acgan.width": "wide"}, "acgan.width: .*integer"),
        ({"acgan.recipe": "outside.py:ResidualGan"}, "must be a file in recipes/"),
        ({"acgan.recipe": "recipes/residual.py:Other"}, "must define Other"),
        ({"acgan.recipe": "recipes/broken.py:Gan"}, "broken.py cannot be imported: ZeroDivisionError"),
    ],
)
def test_invalid_custom_recipe_is_named(params_path, overrides, message):
    with pytest.raises(FaceageError, match=message):
        resolve_settings(params_path, "mine", overrides)
