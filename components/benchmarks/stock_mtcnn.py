"""The baseline of the alignment and inference benchmarks."""

from functools import partial
from typing import Any
from unittest import mock

from ..vision.legacy_weights import read_mtcnn_weights


def load_stock_mtcnn(device: str = "cpu") -> Any:
    """Return facenet-pytorch's `MTCNN()` on `device`. Its own weight loading fails under current torch."""
    from facenet_pytorch.models import mtcnn

    classes = {name: partial(getattr(mtcnn, name), pretrained=False) for name in ("PNet", "RNet", "ONet")}
    with mock.patch.multiple(mtcnn, **classes):  # type: ignore[call-overload]
        detector = mtcnn.MTCNN(device=device)
    for name in ("pnet", "rnet", "onet"):
        getattr(detector, name).load_state_dict(read_mtcnn_weights(name))
    return detector
