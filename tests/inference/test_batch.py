import os
import subprocess
import sys

import pytest
from PIL import Image

from faceage.errors import FaceageError
from faceage.flows.cli import app
from faceage.imaging.procedural_faces import draw_face
from faceage.inference.batch import OutputOptions, age_files
from faceage.settings.custom_recipe import TRUST_VARIABLE
from tests.helpers import compute_mean_difference, draw_jpeg, encode_image, is_synthetic, write_files


def test_age_files_skips_bad_files_and_overwrites_nothing(model, tmp_path, capsys):
    files = {
        "a.jpg": draw_jpeg(0),
        "a_60.jpg": draw_jpeg(1),
        "sub/a.jpg": draw_jpeg(2),
        "b.bmp": encode_image(draw_face(3, 30), "BMP"),
        "cut.jpg": draw_jpeg()[:900],
        "empty.png": None,
    }
    write_files(tmp_path, files)
    assert age_files(model, [tmp_path], OutputOptions([60]), tmp_path) == (4, 6)
    outputs = {path.name: path.read_bytes() for path in tmp_path.glob("*.*") if path.name not in files}
    assert sorted(outputs) == ["a-2_60.jpg", "a-3_60.jpg", "a_60_60.jpg", "b_60.png"]
    assert all(map(is_synthetic, outputs.values())) and (tmp_path / "a_60.jpg").read_bytes() == draw_jpeg(1)
    console_output = capsys.readouterr().err
    assert "cut.jpg: unreadable" in console_output and "empty.png: no face" in console_output
    assert "6/6 files" in console_output and "left" in console_output


def test_process_pool_matches_serial_results(model, tmp_path, monkeypatch, capsys):
    photos = write_files(tmp_path / "in", {f"{n}.png": draw_jpeg(n) for n in range(4)} | {"raw.dng": "raw"})
    assert age_files(model, [photos], OutputOptions([60]), tmp_path / "serial") == (4, 5)
    monkeypatch.setattr("faceage.inference.batch.PHOTOS_PER_TASK", 1)
    monkeypatch.setattr(type(model), "open_media", None)  # So that only another process can do the work.
    assert age_files(model, [photos], OutputOptions([60]), tmp_path / "parallel") == (4, 5)
    for serial in (tmp_path / "serial").iterdir():
        assert (
            compute_mean_difference(Image.open(serial), Image.open(tmp_path / "parallel" / serial.name)) < 0.1
        )
    assert capsys.readouterr().err.count("raw.dng: unreadable: camera raw") == 2


def test_unsupported_age_is_rejected_before_reading_files(model, tmp_path):
    with pytest.raises(FaceageError, match="age 99"):
        age_files(model, [tmp_path / "absent"], OutputOptions([60, 99]), tmp_path)


def test_age_command_writes_all_outputs_and_reports_partial_failure(models_directory, tmp_path):
    write_files(tmp_path, {"me.JPEG": draw_jpeg(), "blank.jpg": None})
    script = """
import sys
from faceage.flows.cli import app
status = app(standalone_mode=False)
print(status, sorted({"ray", "prefect", "dvc", "mlflow", "av", "starlette"} & set(sys.modules)))
"""
    options = [
        "age",
        "me.JPEG",
        "blank.jpg",
        "--from",
        "30",
        "--to",
        "30",
        "--to",
        "70",
        "--strip",
        "--sweep",
        "--out",
        "out",
        "--model",
    ]
    console_output = subprocess.check_output(
        [sys.executable, "-c", script, *options, models_directory / "acgan"], cwd=tmp_path, text=True
    )
    assert console_output == "Aged 1 of 2 files into out\n3 []\n"
    outputs = {path.name: Image.open(path) for path in (tmp_path / "out").iterdir()}
    assert sorted(outputs) == ["me_30.JPEG", "me_70.JPEG", "me_strip.JPEG", "me_sweep.webp"]
    assert (
        outputs["me_70.JPEG"].size == outputs["me_sweep.webp"].size == (250, 250)
        and outputs["me_sweep.webp"].n_frames > 8
    )
    assert compute_mean_difference(outputs["me_30.JPEG"], Image.open(tmp_path / "me.JPEG")) < 0.5
    assert outputs["me_strip.JPEG"].width == 3 * outputs["me_strip.JPEG"].height
    assert all(is_synthetic(path.read_bytes()) for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(("flags", "expected"), [([], ""), (["--trust-code"], "1")])
@pytest.mark.parametrize(
    "command", ["age a.jpg --to 60 --out out --model", "export --out out", "app --model"]
)
def test_trust_code_flag_sets_the_variable_that_workers_inherit(
    tmp_path, monkeypatch, command, flags, expected
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(TRUST_VARIABLE, "")
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    with pytest.raises(FaceageError, match="absent is neither"):
        app([*command.split(), "absent", *flags], standalone_mode=False)
    assert os.environ[TRUST_VARIABLE] == expected
