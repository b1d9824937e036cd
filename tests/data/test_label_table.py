import csv
import io
from contextlib import suppress
from datetime import date

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faceage.data.ingest import table_reader
from faceage.data.ingest.file_index import FileIndex
from faceage.data.ingest.label_table import apply_label_tables, iter_label_tables
from faceage.errors import FaceageError

PHOTOS = ["set/photos/a.jpg", "set/photos/café.jpg", "set/photos/c.jpg"]
TABLE = "path,age,person,sex\nphotos/a.jpg,25,7,male\nphotos/café.jpg,4-6,8,female\nphotos/c.jpg,60+,,\n"
EXPECTED = [
    (PHOTOS[0], 25, 25, "7", "male"),
    (PHOTOS[1], 4, 6, "8", "female"),
    (PHOTOS[2], 60, 120, None, None),
]


def read_records(tables, photos=PHOTOS, columns=None):
    files = {name: data.encode() if isinstance(data, str) else data for name, data in tables.items()}
    return apply_label_tables(list(iter_label_tables(files, columns or {})), FileIndex(photos, files), [])


def read_labels(table, name="set/labels.csv", photos=PHOTOS, columns=None):
    faces = read_records({name: table}, photos, columns)
    return [(face.path, face.age_min, face.age_max, face.person, face.sex) for face in faces]


def build_workbook(*rows, merged_range=None):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    hidden_sheet = workbook.create_sheet("Old")
    hidden_sheet.sheet_state = "hidden"
    hidden_sheet.append(["path", "age"])
    hidden_sheet.append(["a.jpg", 99])
    sheet = workbook.create_sheet()
    for row in rows:
        sheet.append(row)
    if merged_range:
        sheet.merge_cells(merged_range)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        TABLE.replace(",", ";").replace("25", "25,5"),
        "Étude\n".encode("cp1252") + TABLE.encode(),
        "sep=;\n" + TABLE.replace(",", ";"),
        "Study faces, 2026\n,,,\n\n" + TABLE.replace("\n", "\n,,,\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", " , "),
        TABLE.upper().replace("PATH", "File Name").replace("SEX", "Gender"),
        TABLE.replace("photos/", "C:\\Study\\photos\\"),
        TABLE.replace("photos/", "./photos/"),
        TABLE.replace("photos/", "").replace(".jpg", ""),
        TABLE.replace("25", "25 years").replace("4-6", "4 \u2013 6").replace(",male", ",M"),
        TABLE.replace("25", "2.5E+01"),
        TABLE + TABLE,
        TABLE.replace("person", "participant").replace("sex", "Sex (M/F)"),
        TABLE.replace("person", "Subject No").replace("age", "Age (years)"),
        TABLE.replace("60+,,", "more than 60,,Prefer not to say"),
        TABLE.replace("sex", "sex,notes").replace(",male", ',male,"two\nlines, 5\'11"""'),
        "sex,age_max,age_min,person,path\nm,25,25,7,a.jpg\nf,6,4,8,café.jpg\nn/a,120,60,NA,c.jpg",
    ],
)
def test_table_variants_give_same_labels(table):
    assert read_labels(table) == EXPECTED


@pytest.mark.parametrize(
    "spelling",
    [
        "1990",
        "1990-03-04",
        "4/3/1990",
        "4 Mar 1990",
        "19900304",
        "32936",
        "14-Mar-90",
        "3/4/90",
        "1990-0-0",
        "4 mars 1990",
    ],
)
def test_date_formats_give_same_year(spelling):
    assert read_records({"t.csv": f"path,age,dob\na.jpg,25,{spelling}"})[0].birth_year == 1990


def test_workbook_gives_same_labels():
    rows = ["a.jpg", 25, 7, "male"], ["café.jpg", "4-6", 8, "F"], [], ["c.jpg", "60+"]
    assert (
        read_labels(build_workbook(["Title"], ["Path", "Age", "Person", "Sex"], *rows), "labels.xlsx")
        == EXPECTED
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("4-6", "06-Apr"), "row 3: '06-Apr' is not an age.*date"),
        (TABLE.replace("4-6", "04.06.2026"), "row 3: '04.06.2026' is not an age"),
        (TABLE.replace(",male", ",0"), "row 2: the sex '0' is ambiguous"),
        (TABLE.replace("25", "25,5"), "row 2 has more cells"),
        (TABLE.encode("cp1252"), "row 3 is not UTF-8"),
        (TABLE + ",40,,", "row 5: the path is empty"),
        (TABLE.replace(",7,", ',"7,'), 'row 2: a cell starts with a " that is not closed'),
        (TABLE.replace(",7,", ',"7,').replace(",8,", ',"8",'), "row 2: a cell starts"),
        (TABLE.replace(",7,", ',"7,') + "a.jpg,1,,\n" * 20_000, "row 2: a cell starts"),
        ('path,age,notes\na.jpg,3,"\nc.jpg,4,"\n', "row 2: a cell starts"),
        (TABLE.replace("sex", "Age"), "two columns named age"),
        (TABLE.replace("sex", "split"), "row 2: 'male' is not a split"),
        (TABLE.replace("sex", "dob"), "row 2: 'male' is not a date"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_ambiguous_value_raises_with_row_number(table, message):
    with pytest.raises(FaceageError, match=message):
        read_labels(table)


def test_range_converted_to_date_raises():
    with pytest.raises(FaceageError, match="row 2: '2026-04-06' is not an age"):
        read_labels(build_workbook(["path", "age"], ["a.jpg", date(2026, 4, 6)]), "labels.xlsx")


def test_path_never_matches_same_name_in_other_directory():
    photos = ["p1/1.jpg", "p2/1.jpg"]
    assert read_labels("path,age\np2/1.jpg,9\np3/1.jpg,8", photos=photos) == [
        ("p2/1.jpg", 9, 9, None, None),
        ("p3/1.jpg", 8, 8, None, None),
    ]
    assert read_labels("path,age\n/old/p3/1.jpg,8", photos=photos[:1])[0][0] == "old/p3/1.jpg"
    with pytest.raises(FaceageError, match=r"could be p1/1\.jpg or p2/1\.jpg"):
        read_labels("path,age\n1.jpg,9", photos=photos)


@given(
    st.lists(
        st.tuples(st.integers(0, 120), st.from_regex(r'P[a-zé,;"|]{0,8} x', fullmatch=True)), min_size=1
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_quoted_names_round_trip_with_any_delimiter(rows, delimiter, quoting):
    expected = [(f"{number}.jpg", age, age, person, None) for number, (age, person) in enumerate(rows)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows(
        [("path", "age", "person"), *((path, age, person) for path, age, _, person, _ in expected)]
    )
    assert read_labels(text.getvalue(), photos=[row[0] for row in expected]) == expected


@given(
    st.binary(max_size=60),
    st.sampled_from([b"", b"path,age,sex,dob\n"]),
    st.sampled_from(["t.csv", "t.xlsx"]),
)
def test_arbitrary_bytes_give_labels_or_faceage_error(noise, header, name):
    with suppress(FaceageError):
        assert all(isinstance(row[1], int | None) for row in read_labels(header + noise, name))


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("age", "<1", (0, 0)),
        ("age", "under 18", (0, 17)),
        ("age", "70 and over", (70, 120)),
        ("age", "18 months", (1, 1)),
        ("dob,photo_date", "1980-03-14,2010-03-13", (29, 29)),
        ("dob,photo_date", "14-Mar-80,14-Mar-10", (30, 30)),
        ("dob,photo_date", "14-Mar-20,2010:03:14 10:00:00", (90, 90)),
        ("dob,photo_date", "02/09/1980,2010-06-15", (29, 30)),
        ("year_of_birth,photo_year", "1980,2010", (29, 30)),
        ("year_of_birth,photo_year", "2010,2010", (0, 0)),
    ],
)
def test_age_range_is_parsed_or_computed_from_dates(columns, cells, expected):
    assert read_labels(f"path,{columns}\na.jpg,{cells}")[0][1:3] == expected


def test_age_in_unknown_unit_is_not_read_as_years():
    assert read_labels("path,age (weeks)\na.jpg,30") == []


def test_merged_person_cell_applies_to_each_row():
    rows = ["person", "path", "age"], ["P1", "a.jpg", 5], [None, "c.jpg", 9]
    assert [row[3] for row in read_labels(build_workbook(*rows, merged_range="A2:A3"), "t.xlsx")] == [
        "P1"
    ] * 2


def test_column_overrides_replace_and_disable_guesses():
    columns = {"path": "Bild", "age": "geschätzt", "sex": None}
    assert read_labels("bild,age,geschätzt,sex\na.jpg,1,2,0", columns=columns) == [
        (PHOTOS[0], 2, 2, None, None)
    ]


def test_tables_without_ages_add_people_and_splits():
    tables = {
        "ages.csv": "path,age\na.jpg,3\nc.jpg,4",
        "people.csv": "path,person\na.jpg,P1\nc.jpg,P2",
        "splits.csv": "person,split\nP1,Valid\nP2,train",
    }
    assert [(face.age_min, face.person, face.published_split) for face in read_records(tables)] == [
        (3, "P1", "validation"),
        (4, "P2", "train"),
    ]


def test_table_name_selects_split_and_its_directory():
    tables = dict.fromkeys(["myTrain.csv", "test_labels.csv", "latest.csv"], "path,age\n1.jpg,3")
    faces = read_records(tables, ["1.jpg", "train/1.jpg", "test/1.jpg"])
    assert [(face.path, face.published_split) for face in faces] == [
        ("train/1.jpg", "train"),
        ("test/1.jpg", "test"),
        ("1.jpg", None),
    ]


def test_row_limit(monkeypatch):
    monkeypatch.setattr(table_reader, "MAX_TABLE_ROWS", 2)
    with pytest.raises(FaceageError, match="over the limit of 2 rows"):
        read_labels(TABLE)


def test_unicode_forms_of_a_name_are_one_person():
    table = "path,age,person\na.jpg,3,Zo\u00eb\nc.jpg,4,Zoe\u0308"
    assert {row[3] for row in read_labels(table, "labels.txt")} == {"Zo\u00eb"}
