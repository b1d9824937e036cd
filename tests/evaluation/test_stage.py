import csv
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from faceage.data.crop_dataset import CropDataset
from faceage.errors import FaceageError
from faceage.evaluation.evaluators import Evaluators, check_evaluators
from faceage.evaluation.external_dataset import evaluate_on_dataset
from faceage.evaluation.stage import evaluate_generator
from faceage.imaging.procedural_faces import draw_face
from faceage.settings import EvaluateSettings, IdentitySettings
from faceage.storage.files import read_json, write_json
from faceage.tracking.registry import REPORT_PLACEHOLDER
from tests.helpers import (
    TINY,
    build_identity_generator,
    build_untrained_generator,
    encode_image,
    is_synthetic,
    make_directory,
    write_files,
)


def read_results(output_directory):
    rows = csv.DictReader((output_directory / "results.csv").read_text().splitlines())
    return {(row["system"], row["start"], row["target"]): row for row in rows}


def save_generator(generator, directory):
    generator.save(directory / "model")
    write_json(directory / "metrics.json", {"kept_step": 1500})


def run_stage(settings, generator, shard_directory, estimator_directory, tmp_path):
    """Evaluate `generator`, and return the stage's output directory."""
    save_generator(generator, tmp_path)
    output_directory = make_directory(tmp_path / "out")
    evaluate_generator(
        replace(settings, evaluate=replace(settings.evaluate, curve_faces_per_group=1)),
        "mine",
        shard_directory=shard_directory,
        generator_directory=tmp_path,
        estimator_directory=estimator_directory,
        api_cache_directory=tmp_path,
        output_directory=output_directory,
    )
    return output_directory


def test_estimator_generalizes_to_unseen_people(estimator_directory):
    metrics = read_json(estimator_directory / "metrics.json")
    assert metrics["test"]["mean_absolute_error"] < 10  # A constant prediction has an error of 18.
    assert set(metrics["years_added_by"]) == {"blur", "noise", "colour_cast"}


def test_identity_generator_scores_as_input_baseline(demo_dataset, estimator_directory, tmp_path):
    generator = build_identity_generator(demo_dataset)
    output_directory = run_stage(TINY, generator, demo_dataset / "acgan", estimator_directory, tmp_path)

    test = read_json(output_directory / "metrics.json")["test"]
    assert test["model"] == pytest.approx(test["input"], abs=0.1) and test["model"]["age_error"] > 10
    assert len(test["moves"]) == 6 and {metrics["shift_share"] for metrics in test["moves"].values()} == {0}
    shift, *_, verified, kid = read_json(output_directory / "verdict.json")["objections"]
    assert "makes 0% of the real age shift" in shift
    assert "identity.network is none" in verified and "evaluate.inception is none" in kid
    assert test["model"]["own_age_drift"] < 0.1 and test["model"]["background_change"] == 0
    assert read_json(output_directory / "summary.json")["age_error"] == test["model"]["age_error"]
    overall = read_results(output_directory)["model", "all", "all"]
    assert float(overall["age_error_low"]) < test["model"]["age_error"] < float(overall["age_error_high"])
    estimator_error = read_json(estimator_directory / "metrics.json")["test"]["mean_absolute_error"]
    assert f"error of <b>{estimator_error} years" in (output_directory / "report.html").read_text()
    with Image.open(output_directory / "grids" / "older.png") as grid:
        assert grid.size == (96 * 9, 96 * 6 + 20)
    assert is_synthetic((output_directory / "grids" / "older.png").read_bytes())


@pytest.mark.download
def test_report_flags_embedding_that_is_not_a_face_verifier(demo_dataset, estimator_directory, tmp_path):
    settings = replace(
        TINY,
        identity=IdentitySettings("timm/resnet18.tv_in1k"),
        evaluate=EvaluateSettings(inception="resnet18.tv_in1k"),
    )
    generator = build_untrained_generator(demo_dataset, "cyclegan")
    output_directory = run_stage(
        settings, generator, demo_dataset / "cyclegan", estimator_directory, tmp_path
    )
    page = (output_directory / "report.html").read_text()
    assert "which is not a face verifier" in page and "too few impostor pairs" in page
    assert float(
        read_results(output_directory)["return the input", "4-10", "4-10* vs 60+"]["similarity"]
    ) == pytest.approx(1)


@pytest.mark.browser
def test_report_opens_with_conclusion_and_fits_mlflow_frame(
    demo_dataset, estimator_directory, tmp_path, page
):
    generator = build_identity_generator(demo_dataset)
    settings = replace(TINY, evaluate=replace(TINY.evaluate, faces_per_group=2))
    report_path = (
        run_stage(settings, generator, demo_dataset / "acgan", estimator_directory, tmp_path) / "report.html"
    )
    page.set_viewport_size({"width": 514, "height": 700})
    page.goto(report_path.as_uri())
    assert (
        page.locator("p").first.inner_text().startswith("This model is not shown to age faces: it makes 0%")
    )
    assert "training step 1,500" in page.inner_text("body") and REPORT_PLACEHOLDER in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") <= 514


def test_split_without_faces_still_gets_every_output(demo_dataset, estimator_directory, tmp_path):
    shard_directory = shutil.copytree(demo_dataset / "acgan", tmp_path / "shard")
    for path in (*shard_directory.glob("validation/*"), *shard_directory.glob("test/*")):
        pq.write_table(pq.read_table(path)[:0], path)
    generator = build_identity_generator(demo_dataset)
    output_directory = run_stage(TINY, generator, shard_directory, estimator_directory, tmp_path)
    assert "too few faces" in read_json(output_directory / "verdict.json")["objections"][0]
    assert read_json(output_directory / "summary.json") == {} and (output_directory / "tables").is_dir()


@pytest.mark.download
def test_float32_precision_is_used_on_bf16_hardware(demo_dataset, estimator_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("faceage.runtime.tensors.has_bf16", lambda device: True)
    settings = replace(
        TINY,
        evaluate=EvaluateSettings(faces_per_group=1, inception="resnet18.tv_in1k"),
        compute=replace(TINY.compute, precision="float32"),
    )
    generator = build_identity_generator(demo_dataset)
    dtypes = set()

    def record_dtype(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        run_stage(settings, generator, demo_dataset / "acgan", estimator_directory, tmp_path)
    assert dtypes == {torch.float32}


def test_precomputed_outputs_are_scored_in_same_tables(demo_dataset, estimator_directory, tmp_path):
    save_generator(build_identity_generator(demo_dataset), tmp_path)
    labels = CropDataset(demo_dataset / "acgan" / "test").labels.to_pandas().query("group == 0")[:4]
    files = {
        f"{path.split('/')[1].removesuffix('.jpg')}_65.png": encode_image(
            draw_face(int(person.split("_")[1]), 65), "PNG"
        )
        for path, person in zip(labels["path"], labels["person"], strict=True)
    }
    files[next(iter(files))] = encode_image(Image.new("RGB", (99, 99)))
    evaluate = partial(
        evaluate_on_dataset,
        TINY,
        "title",
        Evaluators.load(TINY, estimator_directory, tmp_path),
        generator_directory=tmp_path,
        shard_directory=demo_dataset / "acgan",
        raw_directory=None,
    )
    output_directory = tmp_path / "out"
    evaluate(
        precomputed_directories={"<b>oracle": write_files(tmp_path / "oracle", files)},
        output_directory=output_directory,
    )

    rows = read_results(output_directory)
    assert [key for key in rows if key[0] == "<b>oracle"] == [
        ("<b>oracle", "14-30", "51+"),
        ("<b>oracle", "all", "all"),
    ]
    oracle = rows["<b>oracle", "14-30", "51+"]
    model = rows["model", "14-30", "51+"]
    assert oracle["faces"] == model["faces"] == "4" and float(oracle["detected"]) == 0.75
    assert float(oracle["shift_share"]) > 0.5 and float(model["shift_share"]) == 0
    assert "&lt;b&gt;oracle" in (output_directory / "report.html").read_text()

    with pytest.raises(FaceageError, match="has no file named"):
        evaluate(precomputed_directories={"x": output_directory}, output_directory=tmp_path / "second")


def test_mlflow_model_can_be_age_estimator(demo_dataset, estimator_directory, tmp_path):
    import mlflow

    (tmp_path / "mine.py").write_text(
        "import mlflow\nmlflow.models.set_model(lambda model_input: model_input.assign(age=42.0)[['age']])\n"
    )
    mlflow.pyfunc.save_model(tmp_path / "saved", python_model=str(tmp_path / "mine.py"), pip_requirements=[])
    settings = replace(TINY, evaluate=replace(TINY.evaluate, judge=str(tmp_path / "saved")))
    faces = CropDataset(demo_dataset / "acgan" / "test")
    scores = Evaluators.load(settings, estimator_directory, tmp_path).score_images(
        faces.iter_batches([0, 1]), faces.spec.crop
    )
    np.testing.assert_array_equal(scores.age_quantiles[:, 1], [42, 42])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"judge": "nowhere"}, "nowhere is neither"),
        ({"inception": "no_such_network"}, "timm network no_such_network could not be loaded"),
    ],
)
def test_unavailable_evaluator_raises(tmp_path, overrides, message):
    with pytest.raises(FaceageError, match=message):
        check_evaluators(replace(TINY, evaluate=replace(TINY.evaluate, **overrides)), tmp_path)
