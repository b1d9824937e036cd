"""facenet-pytorch's weight files, which predate torch's zip format and so need the full unpickler."""

import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import Tensor

from ..errors import FaceageError

VGGFACE2_FILE = "20180402-114759-vggface2.pt"
VGGFACE2_URL = f"https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/{VGGFACE2_FILE}"
PINNED_SHA256 = {
    "pnet.pt": "a2a71925e0b9996a42f63e47efc1ca19043e69558b5c523b978d611dfae49c8f",
    "rnet.pt": "bbb937de72efc9ef83b186c49f5f558467a1d7e3453a8ece0d71a886633f6a86",
    "onet.pt": "165bfbe42940416ccfb977545cf0e976d5bf321f67083ae2aaaa5c764280118d",
    VGGFACE2_FILE: "281cebca8662831adb987a874bdcb36e73f5b1c6dc5ee5878f305e985625d99b",
}


def read_state_dict(path: Path, published_name: str) -> dict[str, Tensor]:
    """Load `path` on the CPU. A non-zip file is unpickled only if it has the hash of `published_name`."""
    data = path.read_bytes()
    is_pinned = hashlib.sha256(data).hexdigest() == PINNED_SHA256[published_name]
    if not is_pinned and not zipfile.is_zipfile(path):
        raise FaceageError(
            f"{path} is not loaded, because its SHA-256 differs from the published {published_name}. "
            "It is incomplete, damaged or another file."
        )
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not is_pinned)


def read_mtcnn_weights(name: str) -> dict[str, Tensor]:
    """Return the state dict of `name`, which is `pnet`, `rnet` or `onet`."""
    path = distribution("facenet-pytorch").locate_file(f"facenet_pytorch/data/{name}.pt")
    return read_state_dict(Path(str(path)), f"{name}.pt")


def download_vggface2() -> Path:
    """Return the VGGFace2 file in facenet-pytorch's cache. Only a download with the pinned hash is kept."""
    from facenet_pytorch.models.inception_resnet_v1 import get_torch_home

    path = Path(get_torch_home(), "checkpoints", VGGFACE2_FILE)
    expected_hash = PINNED_SHA256[VGGFACE2_FILE]
    if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != expected_hash:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(VGGFACE2_URL, str(path), expected_hash, progress=False)
    return path
