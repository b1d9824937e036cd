import os

from faceage.storage.files import write_atomically


def test_complete_content_is_synced_before_the_rename(tmp_path, monkeypatch):
    path = tmp_path / "part"
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda file: syncs.append((os.fstat(file).st_size, path.exists())))
    with write_atomically(path) as temp_path:
        temp_path.write_text("faces")
    assert syncs == [(5, False)]
    assert path.read_text() == "faces"
