"""Corrupt files give a result or a `FaceageError`, and never another exception."""

import gzip
import io
import json
import tarfile
import zipfile
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from scipy.io import savemat

from faceage.data.ingest.stage import read_dataset
from faceage.data.schema import build_face_table
from faceage.errors import FaceageError
from faceage.generation.synthetic_image import SyntheticImage
from faceage.generation.trained_generator import TrainedGenerator
from faceage.imaging.decoding import open_photo
from faceage.inference.input_image import InputImage
from tests.helpers import build_untrained_generator, encode_image, write_files

TOKENS = [b"", b"\0", b'"', b",", b"\n", b"-1", b"9" * 12, b"\xff" * 4, b"1e99", "²٣".encode()]
SPLICES = st.lists(
    st.tuples(st.integers(0, 2**16), st.integers(0, 4), st.sampled_from(TOKENS) | st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)
PHOTO = encode_image(Image.linear_gradient("L").resize((24, 24)))
ROWS = [["path", "age", "person", "sex", "dob"], ["a.jpg", "25-32", "Drawn", "f", "36526"]]
TABLE = "\n".join(map(",".join, ROWS)).encode()


def apply_splices(data, splices):
    for position, length, replacement in splices:
        start = position * 7919 % len(data)
        data = (
            data[:start]
            + (replacement.ljust(length, b"\0") if length else replacement)
            + data[start + length :]
        )
    return data


def build_label_files():
    workbook = openpyxl.Workbook()
    files = {name: io.BytesIO() for name in ("xlsx", "zip", "tar", "mat")}
    for row in ROWS:
        workbook.active.append(row)
    timestamped = io.BytesIO()
    workbook.save(timestamped)
    with zipfile.ZipFile(timestamped) as parts, zipfile.ZipFile(files["xlsx"], "w") as reproducible:
        for name in (name for name in parts.namelist() if name != "docProps/core.xml"):
            reproducible.writestr(zipfile.ZipInfo(name), parts.read(name), zipfile.ZIP_DEFLATED)
    with (
        zipfile.ZipFile(files["zip"], "w") as zip_archive,
        tarfile.open(None, "w", files["tar"]) as tar_archive,
    ):
        for name, data in (("é/a.jpg", PHOTO[:20]), ("é/labels.csv", TABLE)):
            zip_archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar_archive.addfile(member, io.BytesIO(data))
    columns = {
        "name": np.array(["30_Drawn_0001.jpg"] * 2, object),
        "birth": [1980.0] * 2,
        "year": [2010.0] * 2,
    }
    savemat(files["mat"], {"celebrityImageData": columns})
    return {
        "labels.csv": TABLE,
        "labels.xlsx": files["xlsx"].getvalue(),
        "more.zip": files["zip"].getvalue(),
        "more.tar": files["tar"].getvalue()[:4608],
        "more.tgz": gzip.compress(files["tar"].getvalue(), mtime=0),
        "celebrity2000_meta.mat": files["mat"].getvalue(),
        "fold_0_data.txt": b"user_id\toriginal_image\tface_id\tage\tgender\n1@N00\ta.jpg\t2\t(25, 32)\tf\n",
        "ffhq_aging_labels.csv": b"image_number,age_group,age_group_confidence,gender\n7,30-39,1,male\n",
    }


@pytest.mark.parametrize(("name", "data"), build_label_files().items(), ids=list(build_label_files()))
@given(splices=SPLICES)
def test_corrupt_label_files_and_archives(tmp_path_factory, name, data, splices):
    files = {name: apply_splices(data, splices), "a.jpg": PHOTO, "30_Drawn_0001.jpg": PHOTO}
    with suppress(FaceageError):
        faces = build_face_table(
            read_dataset(write_files(tmp_path_factory.mktemp("fuzz"), files))
        ).to_pylist()
        assert all(0 <= face["age_min"] <= face["age_max"] <= 120 for face in faces if not face["rejected"])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "GIF", "BMP"])
@given(splices=SPLICES)
def test_corrupt_photos(format, splices):
    exif = Image.Exif()
    exif[274] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes().replace(b"\0s\0R", b"\0x\0R")
    valid_data = encode_image(
        Image.new("RGB", (24, 32), "teal"), format, exif=exif.tobytes(), icc_profile=profile
    )
    with suppress(FaceageError):
        data = apply_splices(valid_data, splices)
        input_image = InputImage.open(data)
        pixels = input_image.convert_from_srgb(input_image.convert_to_srgb(input_image.image.copy()))
        assert pixels.shape == open_photo(data).pixels.shape
        assert input_image.encode(SyntheticImage.from_image(input_image.image, input_image.profile))


@pytest.fixture(scope="module")
def saved_model(demo_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    build_untrained_generator(demo_dataset, "acgan", "fast").save(directory)
    return directory, (directory / "model.json").read_text()


@given(
    key=st.sampled_from(
        [
            "format",
            "model",
            "settings",
            "settings.recipe",
            "settings.blocks",
            "settings.generator_width",
            "settings.attention",
            "crop",
            "crop.size",
            "crop.margin",
            "groups",
            "mean_ages",
            "trained_on",
        ]
    ),
    value=st.sampled_from([None, "x", -1, 0, 0.5, 10**9, [], [1], [[9, 1], [0, 0]], [["a", "b"]], {}]),
)
def test_invalid_model_metadata(saved_model, key, value):
    directory, metadata_text = saved_model
    metadata = json.loads(metadata_text)
    *parents, last = key.split(".")
    reduce(getitem, parents, metadata)[last] = value
    (directory / "model.json").write_text(json.dumps(metadata))
    with suppress(FaceageError):
        generator = TrainedGenerator.load(directory)
        faces = np.zeros((1, 48, 48, 3), np.uint8)
        assert generator.age_crops(faces, generator.get_typical_age(-1))[0].shape == faces.shape
