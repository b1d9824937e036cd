"""Synthetic datasets in each publisher's layout, with the irregularities of the real file names."""

import io
import unicodedata

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from faceage.data.ingest.stage import ingest_dataset, read_dataset
from faceage.data.schema import read_faces
from faceage.errors import FaceageError
from faceage.settings import IngestSettings
from tests.helpers import draw_jpeg, encode_image, write_files


def read_labels(root, files, **options):
    faces = read_dataset(write_files(root, files), **options)
    return [(face.source, face.age_min, face.age_max, face.person, face.sex, face.rejected) for face in faces]


def build_mat_file(struct, shape, **columns):
    arrays = {
        name: np.array(values, object if isinstance(values[0], str) else float).reshape(shape)
        for name, values in columns.items()
    }
    stream = io.BytesIO()
    savemat(stream, {struct: arrays})
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CACD2000/54_Drawn_Person_0006.jpg", ("cacd", 54, 54, "Drawn_Person", None)),
        ("29_50_Drawn_0011.jpg", ("cacd", 29, 29, "50_Drawn", None)),
        ("47_O'Drawn_Jr._0009.jpg", ("cacd", 47, 47, "O'Drawn_Jr.", None)),
        (unicodedata.normalize("NFD", "42_Dessinée_0004.jpg"), ("cacd", 42, 42, "Dessinée", None)),
        ("UTKFace/26_1_3_20170101000000001.jpg.chip.jpg", ("utkface", 26, 26, None, "female")),
        ("part1/1_0_2_20170101000000002.jpg", ("utkface", 1, 1, None, "male")),
        ("61_1_20170101000000003.jpg", ("utkface", 61, 61, None, None)),
        ("53__0_20170101000000004.jpg", ("utkface", 53, 53, None, None)),
        ("24_0_1_20170101000000005 .jpg", ("utkface", 24, 24, None, "male")),
        ("55_0_0_20170101000000006jpg", ("utkface", 55, 55, None, "male")),
        ("44_1_4_20170101000000007.pg", ("utkface", 44, 44, None, "female")),
        ("FGNET/images/901A43b.JPG", ("fgnet", 43, 43, "901", None)),
        ("909a00.jpg", ("fgnet", 0, 0, "909", None)),
        ("Album2/000123_08F70.JPG", ("morph", 70, 70, "123", "female")),
        ("AgeDB/16079_DrawnPerson _45_m.jpg", ("agedb", 45, 45, "DrawnPerson", "male")),
        ("sessions/1/9977-angryopen_F-AA-01.jpg", ("cafe", 2, 8, "F-AA-01", "female")),
        ("17/17_1981-05-05_2009.jpg", ("imdb-wiki", 28, 28, "17", None)),
        ("12/12_1948-07-03_2008.jpg", ("imdb-wiki", 59, 59, "12", None)),
        ("03/nm0000003_rm1_1982-0-0_2006.jpg", ("imdb-wiki", 24, 24, "nm0000003", None)),
        ("45/45_1994-11-18._2015.jpg", ("imdb-wiki", 20, 20, "45", None)),
    ],
)
def test_labels_are_parsed_from_file_names(tmp_path, name, expected):
    assert read_labels(tmp_path, [name]) == [(*expected, None)]


def test_cacd_metadata_adds_years_and_missing_photos(tmp_path):
    metadata = build_mat_file(
        "celebrityImageData",
        (-1, 1),
        name=["30_A_0001.jpg", "31_A_0002.jpg"],
        birth=[1980] * 2,
        year=[2010, 2011],
    )
    missing, present = read_dataset(
        write_files(tmp_path, {"celebrity2000_meta.mat": metadata, "CACD2000/30_A_0001.jpg": None})
    )
    assert (present.birth_year, present.photo_year, present.rejected) == (1980, 2010, None)
    assert (missing.path, missing.age_min, missing.rejected) == ("31_A_0002.jpg", 31, "photo missing")


def test_imdb_wiki_day_numbers_and_sex_codes(tmp_path):
    names = ["01/1_a.jpg", "02/2_b.jpg", "03/3_c.jpg", "04/4_d.jpg"]
    mat = build_mat_file(
        "wiki",
        (1, -1),
        full_path=names,
        dob=[723671, 693726, 100, 723671],
        photo_taken=[2009, 1968, 2000, 1970],
        gender=[0, 1, np.nan, 1],
    )
    assert read_labels(
        tmp_path, {"wiki_crop/wiki.mat": mat} | {f"wiki_crop/{name}": None for name in names}
    ) == [
        ("imdb-wiki", 28, 28, "1", "female", None),
        ("imdb-wiki", 69, 69, "2", "male", None),
        ("imdb-wiki", 1999, 1999, "3", None, "impossible age"),
        ("imdb-wiki", -11, -11, "4", "male", "impossible age"),
    ]


def test_corrupt_mat_file_is_named_in_error(tmp_path):
    with pytest.raises(FaceageError, match=r"imdb\.mat is damaged.*names are enough"):
        read_labels(tmp_path, {"imdb.mat": b"half a download"})


def test_adience_keeps_ranges_and_separates_faces_of_one_photo(tmp_path):
    rows = [
        "u@N1\ta.jpg\t1\t(25, 23)\tf",
        "u@N1\ta.jpg\t2\t35\tu",
        "u@N1\ta.jpg\t2\t35\tu",
        "u@N1\tb.jpg\t3\tNone\t",
    ]
    fold = "\n".join(["user_id\toriginal_image\tface_id\tage\tgender", *rows, "u@N2\tc.jpg\t4\t(60, 100)\tm"])
    photos = [f"aligned/u@N1/landmark_aligned_face.{name}.jpg" for name in ("1.a", "2.a", "3.b")]
    assert read_labels(tmp_path, {"fold_0_data.txt": fold} | dict.fromkeys(photos)) == [
        ("adience", 25, 32, "1", "female", None),
        ("adience", 35, 35, "2", None, None),
        ("adience", None, None, "3", None, "no label"),
        ("adience", 60, 100, "4", "male", "photo missing"),
    ]


def test_ffhq_aging_skips_segmentation_masks(tmp_path):
    table = "image_number,age_group,gender,glasses\n1234,7-9,female,None\n69999,70-120,male,Dark\n"
    files = {"ffhq_aging_labels.csv": table, "x/01000/01234.png": None, "x/01000/parsings/01234.png": None}
    faces = read_dataset(write_files(tmp_path, files))
    assert [(face.path, face.age_min, face.age_max, face.rejected) for face in faces] == [
        ("69000/69999.png", 70, 120, "photo missing"),
        ("x/01000/01234.png", 7, 9, None),
        ("x/01000/parsings/01234.png", None, None, "no label"),
    ]


def test_morph_table_extends_file_name_labels(tmp_path):
    table = (
        "id_num,picture_num,dob,doa,race,gender,facial_hair,age,age_diff,glasses,photo\n"
        "123,0,02/03/1950,11/12/2004,B,M,NULL,54,NULL,NULL,Album2/000123_0M54.jpg\n"
    )
    (face,) = read_dataset(write_files(tmp_path, {"morph.csv": table, "Album2/000123_0M54.JPG": None}))
    assert (face.source, face.person, face.ethnicity, face.birth_year, face.photo_year) == (
        "morph",
        "123",
        "B",
        1950,
        2004,
    )


def test_cafe_reads_ages_by_person_and_stays_private(tmp_path):
    files = {
        "ages.csv": "person,age (months)\nf-aa-01,70\n",
        "happy_F-AA-01.jpg": None,
        "sad_M-EA-02.jpg": None,
    }
    faces = read_dataset(write_files(tmp_path, files))
    assert [(face.age_min, face.age_max, face.private) for face in faces] == [(5, 5, True), (2, 8, True)]


def test_sources_are_joined_unless_format_is_set(tmp_path):
    files = ["a/30_A_0001.jpg", "b/901A05.JPG"]
    assert [row[0] for row in read_labels(tmp_path, files)] == ["cacd", "fgnet"]
    assert [row[-1] for row in read_labels(tmp_path, files, format_name="fgnet")] == ["no label", None]
    with pytest.raises(FaceageError, match=r"no format 'cadc'.*cacd"):
        read_labels(tmp_path, files, format_name="cadc")


def test_decode_rejects_invalid_images(tmp_path):
    files = {
        "30_A_0001.jpg": draw_jpeg()[:3000],
        "31_A_0001.jpg": encode_image(Image.new("RGB", (1, 1))),
        "901A05.nef": encode_image(Image.new("RGB", (99, 99)), "TIFF"),
    }
    assert [row[-1] for row in read_labels(tmp_path, files, decode=True)] == [
        "unreadable",
        "too small",
        "unreadable",
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "There are no photos"),
        ({"a.jpg": None}, "None of the 1 photos.*\n.*path and age"),
        ({"a.jpg": None, "l.csv": "bild,alter\na.jpg,3"}, "l.csv: skipped.*its columns are bild, alter"),
        ({"part1.zip": b"PK\x03\x04 cut off"}, "part1.zip is damaged or incomplete"),
    ],
)
def test_dataset_without_labels_raises_with_expected_formats(tmp_path, files, message):
    with pytest.raises(FaceageError, match=message):
        read_labels(tmp_path, files)


def test_imdb_wiki_reads_person_names(tmp_path):
    names = ["nm1_a.jpg", "2_b.jpg", "3_c.jpg"]
    columns = {"dob": [723671] * 3, "photo_taken": [2009] * 3, "gender": [0] * 3}
    mat = build_mat_file("imdb", (1, -1), full_path=names, name=["Drawn A", "Drawn B (actor)", ""], **columns)
    faces = read_dataset(write_files(tmp_path, {"imdb.mat": mat}))
    assert {face.person: face.person_name for face in faces} == {"nm1": "Drawn A", "2": "Drawn B", "3": None}


def test_appa_real_uses_real_ages_and_published_splits(tmp_path):
    files = {}
    for number, split in enumerate(("train", "valid", "test")):
        name = f"00000{number}.jpg"
        files |= {f"{split}/{name}": None, f"{split}/{name}_face.jpg": None, f"{split}/{name}.mat": b"box"}
        files[f"gt_avg_{split}.csv"] = (
            f"file_name,num_ratings,apparent_age_avg,apparent_age_std,real_age\n{name},2,35.5,1.2,3{number}"
        )
        files[f"gt_{split}.csv"] = "file_name,real_age,apparent_age,worker_age,worker_gender\n" + "".join(
            f"{name},3{number},{age},60,male\n" for age in (34, 37)
        )
    faces = [face for face in read_dataset(write_files(tmp_path, files)) if not face.rejected]
    assert [(face.path, face.source, face.age_min, face.sex, face.published_split) for face in faces] == [
        ("test/000002.jpg", "appa-real", 32, None, "test"),
        ("train/000000.jpg", "appa-real", 30, None, "train"),
        ("valid/000001.jpg", "appa-real", 31, None, "validation"),
    ]


def test_fairface_reads_ranges_and_published_splits(tmp_path):
    header = "file,age,gender,race,service_test\n"
    files = {
        "fairface_label_train.csv": header + "train/1.jpg,more than 70,Male,Black,True",
        "fairface_label_val.csv": header + "val/1.jpg,3-9,Female,Indian,False",
    }
    faces = read_dataset(write_files(tmp_path, files | dict.fromkeys(["train/1.jpg", "val/1.jpg"])))
    assert [(face.source, face.age_min, face.age_max, face.sex, face.published_split) for face in faces] == [
        ("fairface", 70, 120, "male", "train"),
        ("fairface", 3, 9, "female", "validation"),
    ]


def test_name_and_terms_describe_only_the_table_of_a_joined_dataset(tmp_path):
    files = {"labels.csv": "path,age\na.jpg,3", "a.jpg": None, "30_A_0001.jpg": None}
    settings = IngestSettings(name="Study 7", terms="Internal use")
    ingest_dataset(settings, raw_directory=write_files(tmp_path / "raw", files), output_directory=tmp_path)
    assert read_faces(tmp_path).select(["dataset_name", "terms"]).to_pydict() == {
        "dataset_name": ["CACD", "Study 7"],
        "terms": ["Academic research only", "Internal use"],
    }
