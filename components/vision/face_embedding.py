"""Face embeddings: vectors that are close for photos of the same person."""

import importlib.util
from collections.abc import Callable
from functools import cache
from http.client import HTTPException
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import torch

from ..errors import FaceageError
from ..imaging.crop_spec import CropSpec
from ..imaging.decoding import ImageArray
from ..runtime.tensors import move_to_device, normalize_images, select_batch_size
from ..settings import IdentitySettings
from .legacy_weights import VGGFACE2_FILE, download_vggface2, read_state_dict

Embedder = Callable[[ImageArray], np.ndarray]

VGGFACE2_CLASSES = 8631
# Approximately the framing that each network was trained on.
INPUT_CROPS = {"vggface2": CropSpec(160, 0.06), "dlib": CropSpec(200, 0.2)}
DEFAULT_INPUT_CROP = CropSpec(128, 0)


def embed_faces(settings: IdentitySettings, images: ImageArray, crop: CropSpec, device: str) -> np.ndarray:
    """Return one embedding row for each of `images`, framed as `crop`, from `settings.network`."""
    inputs = np.stack(
        [crop.reframe_image(image, INPUT_CROPS.get(settings.network, DEFAULT_INPUT_CROP)) for image in images]
    )
    return load_embedder(settings, device)(inputs)


@cache
def load_embedder(settings: IdentitySettings, device: str) -> Embedder:
    """Load `settings.network` on `device`, and return a function from RGB crops to embeddings."""
    if not settings.is_face_network:
        from .backbone import Backbone

        return _build_normalized_embedder(
            Backbone(settings.network.removeprefix("timm/"), True, num_classes=0), device
        )
    return _load_dlib() if settings.network == "dlib" else _load_vggface2(settings.weights, device)


def _load_vggface2(weights: str | None, device: str) -> Embedder:
    from facenet_pytorch import InceptionResnetV1

    try:
        state_dict = read_state_dict(Path(weights) if weights else download_vggface2(), VGGFACE2_FILE)
        network = InceptionResnetV1(classify=True, num_classes=VGGFACE2_CLASSES)
        network.load_state_dict(state_dict)
        network.classify = False
    except (FaceageError, HTTPException, OSError, RuntimeError, UnpicklingError) as error:
        raise FaceageError(
            f"The VGGFace2 face network could not be loaded ({str(error)[:400]}). In params.yaml, either\n"
            "  set identity.weights to a copy of facenet-pytorch's 20180402-114759-vggface2.pt,\n"
            "  set identity.network to dlib (install faceage with its dlib extra), or\n"
            "  set identity.network to none, which leaves identity unchecked and unmeasured."
        ) from error
    return _build_normalized_embedder(network, device)


def _build_normalized_embedder(network: torch.nn.Module, device: str) -> Embedder:
    network = move_to_device(network.eval(), device)

    @torch.inference_mode()
    def embed_images(images: ImageArray) -> np.ndarray:
        inputs = normalize_images(torch.from_numpy(images).to(device))
        batches = inputs.split(select_batch_size(inputs.device, inputs.shape[-1]))
        return torch.nn.functional.normalize(torch.cat(list(map(network, batches)))).cpu().numpy()

    return embed_images


def _load_dlib() -> Embedder:
    # The weights' package is located without importing it, since it imports the removed pkg_resources.
    package = importlib.util.find_spec("face_recognition_models")
    if not (package and package.origin and importlib.util.find_spec("dlib")):
        raise FaceageError(
            'identity.network is dlib, which is not installed. Run: pip install "faceage[dlib]"'
        )
    import dlib

    model_directory = Path(package.origin).with_name("models")
    find_landmarks = dlib.shape_predictor(str(model_directory / "shape_predictor_5_face_landmarks.dat"))
    network = dlib.face_recognition_model_v1(
        str(model_directory / "dlib_face_recognition_resnet_model_v1.dat")
    )
    face_box = dlib.rectangle(37, 51, 162, 176)  # The box of dlib's detector in this framing.

    def embed_images(images: ImageArray) -> np.ndarray:
        chips = [dlib.get_face_chip(image, find_landmarks(image, face_box)) for image in images]
        return np.array(network.compute_face_descriptor(chips), np.float32)

    return embed_images
