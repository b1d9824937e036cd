import csv
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image

from faceage.benchmarks.stock_mtcnn import load_stock_mtcnn
from faceage.data.align import stage
from faceage.data.align.batch import align_files
from faceage.data.crop_dataset import CropDataset
from faceage.data.ingest.stage import ingest_dataset
from faceage.errors import FaceageError
from faceage.imaging.crop_spec import TEMPLATE, CropSpec, Mipmap, estimate_similarity_transform
from faceage.imaging.procedural_faces import draw_face
from faceage.storage.files import hash_files
from faceage.vision.face_aligner import align_photos
from tests.helpers import (
    TINY,
    compute_mean_difference,
    draw_jpeg,
    encode_image,
    make_directory,
    run_data_stages,
    write_files,
)

CROP = CropSpec(96, 0.3)
BLANK = encode_image(Image.new("RGB", (200, 150), "teal"))


def align_largest_face(data, crop=CROP):
    return align_photos([data], crop)[0][0]


@given(st.floats(0.1, 10), st.floats(-3.14, 3.14), st.floats(-500, 500))
def test_similarity_transform_recovers_rotation_scale_and_translation(scale, angle, shift):
    cos = scale * np.cos(angle)
    sin = scale * np.sin(angle)
    matrix = np.array([[cos, -sin, shift], [sin, cos, -shift]])
    np.testing.assert_allclose(
        estimate_similarity_transform(TEMPLATE, TEMPLATE @ matrix[:, :2].T + matrix[:, 2]), matrix, atol=1e-8
    )


@pytest.mark.parametrize("scale", [0.125, 0.3, 1, 2])
def test_warp_affine_maps_centroid_by_matrix(scale):
    pixels = np.zeros((257, 259, 3), np.uint8)
    pixels[96:128, 64:96] = 255
    weights = Mipmap(pixels).warp_affine(np.array([[scale, 0, 3], [0, scale, 5]]), 300, 300)[..., 0]
    center = [np.average(axis + 0.5, weights=weights) for axis in np.indices(weights.shape)]
    assert center == pytest.approx([112 * scale + 5, 80 * scale + 3], abs=0.1)


def test_landmarks_match_stock_detector():
    stock = load_stock_mtcnn()
    for person in range(6):
        stock_landmarks = stock.detect(draw_face(person, 10 * person + 5), landmarks=True)[2][0].astype(float)
        assert (
            compute_mean_difference(
                align_largest_face(draw_jpeg(person, 10 * person + 5)).landmarks, stock_landmarks
            )
            < 3
        )


def test_mixed_batch_returns_one_result_per_photo():
    pair = Image.new("RGB", (650, 400), "gray")
    pair.paste(draw_face(1, 30).resize((300, 300)))
    pair.paste(draw_face(2, 30).resize((400, 400)), (250, 0))
    two, blank, corrupt, one = align_photos(
        [encode_image(pair), BLANK, b"text", draw_jpeg()], CROP, max_faces=4
    )
    assert [face.landmarks[2, 0] > 300 for face in two] == [True, False]
    assert (blank.reason, corrupt.reason, len(one)) == ("no face", "unreadable", 1)
    assert compute_mean_difference(one[0].landmarks, align_largest_face(draw_jpeg()).landmarks) < 0.01


@pytest.mark.parametrize("degrees", [20, 90, 180, 270])
def test_landmarks_follow_rotation(degrees):
    # A public-domain portrait from matplotlib. MTCNN often detects a rotated drawing as an upright face.
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    rotated = photo.rotate(degrees, Image.Resampling.BICUBIC, expand=True)
    before, after = (
        (align_largest_face(encode_image(image)).landmarks - np.array(image.size) / 2) @ (1, 1j)
        for image in (photo, rotated)
    )
    errors = np.abs(after - before * np.exp(-1j * np.radians(degrees)))
    assert errors.mean() < 0.1 * abs(before[1] - before[0])


def test_heavily_tilted_faces_are_cropped_upright():
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((256, 300))
    angles = range(120, 241, 5)
    files = [
        encode_image(photo.rotate(angle, Image.Resampling.BICUBIC, expand=True), "BMP") for angle in angles
    ]
    for angle, faces in zip(angles, align_photos(files, CROP), strict=True):
        left_eye, right_eye = faces[0].landmarks[:2] @ (1, 1j)
        assert abs(np.angle((right_eye - left_eye) * np.exp(1j * np.radians(angle)), deg=True)) < 20


def test_small_face_in_large_photo_is_cropped_at_full_resolution():
    photo = Image.new("RGB", (4000, 3000), "gray")
    photo.paste(draw_face(0, 30).resize((500, 500)), (3000, 400))
    data = encode_image(photo, quality=95)
    crop = CropSpec(256, 0.1)
    face = align_largest_face(data, crop)
    assert (
        compute_mean_difference(face.landmarks, align_largest_face(draw_jpeg()).landmarks * 2 + (3000, 400))
        < 6
    )
    assert (
        compute_mean_difference(face.image, crop.extract_face(Mipmap(np.asarray(photo)), face.landmarks)) < 1
    )


@pytest.fixture
def run_stage(tmp_path, monkeypatch):
    """A function that runs ingest and align on `tmp_path/raw`, and returns the crops."""
    monkeypatch.setattr(stage, "PHOTOS_PER_PART", 3)
    write_part = stage._write_part

    def run(stop_after=None):
        saved = []

        def write_or_interrupt(part, *rest):
            if len(saved) == stop_after:
                raise InterruptedError
            saved.append(part)
            write_part(part, *rest)

        monkeypatch.setattr(stage, "_write_part", write_or_interrupt)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        ingest_dataset(
            TINY.ingest, raw_directory=tmp_path / "raw", output_directory=make_directory(tmp_path / "ingest")
        )
        stage.align_dataset(
            TINY.align,
            TINY.compute,
            raw_directory=tmp_path / "raw",
            ingest_directory=tmp_path / "ingest",
            work_directory=tmp_path / "work",
            output_directory=make_directory(tmp_path / "out"),
        )
        return CropDataset(tmp_path / "out")

    return run


def test_stage_resumes_and_aligns_only_new_photos(tmp_path, run_stage, capsys):
    write_files(tmp_path / "raw", {f"30_P_{number:04}.jpg": draw_jpeg(number) for number in range(8)})
    with pytest.raises(InterruptedError):
        run_stage(stop_after=2)
    assert len(run_stage()) == 8
    assert "2 photos pending, 6 already aligned" in capsys.readouterr().err

    (tmp_path / "raw" / "30_P_0000.jpg").unlink()
    (tmp_path / "raw" / "30_P_0001.jpg").rename(tmp_path / "raw" / "31_Renamed_0001.jpg")
    write_files(tmp_path / "raw", {"30_P_0002.jpg": draw_jpeg(20), "30_P_0009.jpg": draw_jpeg(9)})
    assert len(set(run_stage().labels["digest"].to_pylist())) == 8
    assert "2 photos pending, 6 already aligned" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "margin"), [("30_P_0001.jpg", 0.3), ("30_0_0_20170101000000000.jpg.chip.jpg", 0)]
)
def test_tight_crops_get_no_margin(tmp_path, run_stage, name, margin):
    write_files(tmp_path / "raw", {name: draw_jpeg()})
    assert run_stage().spec.crop == CropSpec(48, margin)


def test_align_files_lists_every_photo_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "PHOTOS_PER_PART", 1)  # Enough parts to use the process pool.
    monkeypatch.chdir(tmp_path)
    photos = {
        "a/x.jpg": draw_jpeg(1),
        "b/X.png": draw_jpeg(2),
        "=1+1.jpg": BLANK,
        "z.jpg": b"",
        "notes.txt": "text",
    }
    write_files(tmp_path, photos)
    current_directory = tmp_path.relative_to(tmp_path)
    assert align_files([current_directory], CROP, tmp_path / "out") == (2, 4)

    rows = list(csv.DictReader((tmp_path / "out" / "faces.csv").read_text().splitlines()))
    assert [(row["path"], row["crop"], row["rejected"]) for row in rows] == [
        ("'=1+1.jpg", "", "no face"),
        ("a/x.jpg", "x.jpg", ""),
        ("b/X.png", "X-2.jpg", ""),
        ("z.jpg", "", "unreadable"),
    ]
    assert float(rows[1]["x2"]) == pytest.approx(
        align_largest_face(draw_jpeg(1)).landmarks[1, 0] - 0.5, abs=0.02
    )
    assert (
        compute_mean_difference(
            Image.open(tmp_path / "out" / "X-2.jpg"), align_largest_face(draw_jpeg(2)).image
        )
        < 4
    )
    with pytest.raises(FaceageError, match="not empty"):
        align_files([current_directory], CROP, tmp_path / "out")


def test_crops_do_not_depend_on_thread_count(tmp_path, run_stage):
    write_files(tmp_path / "raw", {f"30_P_{number:04}.jpg": draw_jpeg(number) for number in range(6)})
    original_thread_count = torch.get_num_threads()
    outputs = []
    for thread_count in (1, 4):
        torch.set_num_threads(thread_count)
        shutil.rmtree(tmp_path / "work", ignore_errors=True)
        run_stage()
        assert torch.get_num_threads() == thread_count
        outputs.append(hash_files(tmp_path / "out"))
    torch.set_num_threads(original_thread_count)
    assert outputs[0] == outputs[1]


def test_empty_part_files_are_recomputed(tmp_path):
    write_files(tmp_path / "raw", {f"30_P_{number:04}.jpg": draw_jpeg(number) for number in range(2)})
    run_data_stages(tmp_path / "raw", tmp_path, until_clean=True)
    expected = hash_files(tmp_path / "align", tmp_path / "measure")
    for name in ("align", "measure"):
        shutil.rmtree(tmp_path / name)
        (part,) = (tmp_path / f"{name}-work").rglob("*.parquet")
        part.write_bytes(b"")
    run_data_stages(tmp_path / "raw", tmp_path, until_clean=True)
    assert hash_files(tmp_path / "align", tmp_path / "measure") == expected
