import hashlib
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from facenet_pytorch import InceptionResnetV1

from faceage.data.measure.feature_store import FeatureStore
from faceage.errors import FaceageError
from faceage.settings import IdentitySettings
from faceage.vision import legacy_weights
from faceage.vision.backbone import Backbone
from faceage.vision.face_embedding import VGGFACE2_CLASSES, load_embedder
from faceage.vision.legacy_weights import PINNED_SHA256, VGGFACE2_FILE, download_vggface2, read_state_dict
from tests.helpers import draw_jpeg, run_data_stages, write_files


@pytest.fixture(scope="module")
def legacy_file(tmp_path_factory):
    """Untrained weights with the published VGGFace2 file's shapes and its non-zip format."""
    path = tmp_path_factory.mktemp("weights") / "vggface2.pt"
    state_dict = InceptionResnetV1(classify=True, num_classes=VGGFACE2_CLASSES).state_dict()
    torch.save(state_dict, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture
def pinned_file(legacy_file, monkeypatch):
    monkeypatch.setitem(PINNED_SHA256, VGGFACE2_FILE, hashlib.sha256(legacy_file.read_bytes()).hexdigest())
    return legacy_file


def test_pinned_legacy_file_embeds_the_people_with_enough_photos(pinned_file, tmp_path):
    files = {f"30_Often_000{photo}.jpg": draw_jpeg(0, 30, photo) for photo in range(3)}
    raw_directory = write_files(tmp_path / "raw", files | {"30_Once_0001.jpg": draw_jpeg(1)})
    run_data_stages(
        raw_directory,
        tmp_path,
        until_clean=True,
        identity=IdentitySettings(weights=str(pinned_file)),
    )

    feature_store = FeatureStore(tmp_path / "measure")
    _, embeddings = feature_store.read_vectors("identity", feature_store.table, np.float16)
    assert embeddings.shape == (3, 512)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=0.01)


def test_missing_weights_file_names_the_remedies(tmp_path):
    with pytest.raises(FaceageError, match=r"(?s)identity\.weights.*dlib.*none"):
        load_embedder(IdentitySettings(weights=str(tmp_path / "absent.pt")), "cpu")


def test_unpinned_legacy_file_is_never_unpickled(tmp_path):
    class TouchOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    torch.save(TouchOnLoad(), tmp_path / "weights.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(FaceageError, match="SHA-256 differs"):
        load_embedder(IdentitySettings(weights=str(tmp_path / "weights.pt")), "cpu")
    assert not (tmp_path / "unpickled").exists()


def test_zip_file_needs_no_pinned_hash(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    assert read_state_dict(tmp_path / "weights.pt", VGGFACE2_FILE)["weight"].tolist() == [1, 1]


def test_truncated_download_is_discarded_and_a_complete_one_is_reused(pinned_file, tmp_path, monkeypatch):
    source = tmp_path / "source.pt"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(legacy_weights, "VGGFACE2_URL", source.as_uri())
    source.write_bytes(pinned_file.read_bytes()[:100_000])
    with pytest.raises(RuntimeError, match="invalid hash"):
        download_vggface2()
    assert list(tmp_path.glob("cache/checkpoints/*")) == []

    source.write_bytes(pinned_file.read_bytes())
    path = download_vggface2()
    source.unlink()
    assert download_vggface2() == path


@pytest.mark.download
def test_cached_timm_network_loads_without_any_connection(monkeypatch):
    expected = Backbone("resnet18.tv_in1k", pretrained=True).state_dict()
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda *arguments, **_: attempts.append(arguments)
    )
    torch.testing.assert_close(Backbone("resnet18.tv_in1k", pretrained=True).state_dict(), expected)
    assert attempts == []
