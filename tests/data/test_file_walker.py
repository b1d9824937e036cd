import io
import os
import tarfile
import zipfile

import pytest

from faceage.data.ingest import file_walker
from faceage.data.ingest.file_walker import CorruptArchive, walk_files
from faceage.data.ingest.stage import ingest_dataset, read_dataset
from faceage.errors import FaceageError
from faceage.settings import IngestSettings
from tests.helpers import draw_jpeg, write_files


def build_zip(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def build_tar(members, mode="w:gz"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def read_contents(root):
    return {file.path: file.read() for file in walk_files(root)}


def test_nested_archives_are_read_and_hidden_files_skipped(tmp_path):
    inner = build_tar({"./x/b.jpg": b"b", "x/._b.jpg": b"hidden"})
    outer = build_zip({"deep/inner.TAR.GZ": inner, "__MACOSX/c.jpg": b"hidden", "c.jpg": b"c"})
    write_files(tmp_path, {"a.jpg": b"a", ".DS_Store": b"hidden", "outer.zip": outer})
    assert read_contents(tmp_path) == {
        "a.jpg": b"a",
        "outer.zip/deep/inner.TAR.GZ/x/b.jpg": b"b",
        "outer.zip/c.jpg": b"c",
    }


def test_members_with_escaping_paths_write_nothing(tmp_path):
    members = {"../out.jpg": b"1", f"{tmp_path}/absolute.jpg": b"2"}
    root = write_files(tmp_path / "raw", {"a.zip": build_zip(members), "b.tgz": build_tar(members)})
    assert sorted(read_contents(root).values()) == [b"1", b"1", b"2", b"2"]
    assert {path.name for path in tmp_path.rglob("*")} == {"raw", "a.zip", "b.tgz"}


@pytest.mark.parametrize(("name", "mode"), [("part.tar.gz", "w:gz"), ("part.tar", "w")])
def test_truncated_tar_lists_its_intact_photos(tmp_path, name, mode):
    archive = build_tar({f"30_P_{number:04}.jpg": draw_jpeg(number) for number in range(10)}, mode)
    faces = read_dataset(write_files(tmp_path, {name: archive[: len(archive) * 55 // 100]}))
    assert (faces[0].path, faces[0].rejected) == (name, "damaged archive")
    assert 4 <= sum(face.rejected is None for face in faces) <= 6


def test_tar_truncated_in_label_file_lists_its_photos(tmp_path):
    archive = build_tar({"30_P_0001.jpg": draw_jpeg(), "celebrity2000_meta.mat": os.urandom(10**5)})
    faces = read_dataset(write_files(tmp_path, {"a.tgz": archive[:-5000]}))
    assert [face.rejected for face in faces] == ["damaged archive", None, "unreadable"]


def test_truncated_zip_is_corrupt(tmp_path):
    (entry,) = walk_files(write_files(tmp_path, {"a.zip": build_zip({"a.jpg": b"a"})[:-30]}))
    assert isinstance(entry, CorruptArchive)


def test_nesting_and_expansion_limits(tmp_path, monkeypatch):
    archive = b""
    for _ in range(4):
        archive = build_zip({"a.zip": archive})
    with pytest.raises(FaceageError, match="inside 3 other archives"):
        read_contents(write_files(tmp_path / "deep", {"a.zip": archive}))
    monkeypatch.setattr(file_walker, "MIN_EXPANSION_LIMIT_BYTES", 0)
    with pytest.raises(FaceageError, match="expands to over 100 times"):
        read_contents(write_files(tmp_path / "big", {"a.zip": build_zip({"a.jpg": bytes(10**7)})}))


def test_symlink_loops_fifos_and_invalid_names_do_not_stop_walk(tmp_path):
    write_files(tmp_path, {os.fsdecode(b"30_\xe9_0001.jpg"): None})
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "31_Gone_0001.jpg").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert [(face.age_min, face.rejected) for face in read_dataset(tmp_path)] == [
        (30, None),
        (31, "unreadable"),
    ]


@pytest.mark.parametrize("length", [1024, 1100, 1600], ids=["between members", "in a header", "in a member"])
def test_truncated_archive_stops_ingest(tmp_path, length):
    archive = build_tar({f"30_P_{number:04}.jpg": bytes([number]) * 500 for number in range(4)}, "w")
    raw_directory = write_files(tmp_path / "raw", {"part.tar": archive[:length]})
    with pytest.raises(FaceageError, match=r"part\.tar is damaged or incomplete"):
        ingest_dataset(IngestSettings(), raw_directory=raw_directory, output_directory=tmp_path)
