"""The image features that the cleaning rules use. Every `face` is an RGB crop framed as `INNER_FACE`."""

from functools import cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ...imaging.crop_spec import CropSpec
from ...imaging.decoding import ImageArray

if TYPE_CHECKING:
    from ...vision.backbone import Backbone

INNER_FACE = CropSpec(128, 0.0)
DCT_FREQUENCY_COUNT = 13
POOLING_SIZES = (2, 4, 2, 1)  # For the backbone's last four stages. The early ones encode skin texture.


def compute_sharpness(face: ImageArray) -> float:
    """Return the ratio of high- to mid-frequency contrast in `face`, which is invariant to brightness."""
    gray = cv2.cvtColor(face[20:-20, 20:-20], cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, middle, coarse = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in (0.7, 1.5, 5))
    return float((fine - middle).std() / ((middle - coarse).std() + 1e-3))


def compute_dct_descriptor(face: ImageArray) -> np.ndarray:
    """Return the normalized low DCT frequencies of `face`, which are robust to resizing and compression."""
    downscaled = cv2.resize(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(downscaled.astype(np.float32))[:DCT_FREQUENCY_COUNT, :DCT_FREQUENCY_COUNT].ravel()[1:]
    return spectrum / (np.linalg.norm(spectrum) + 1e-3)


def mirror_dct_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Return the `descriptors` of the mirrored faces. Mirroring negates the odd horizontal frequencies."""
    horizontal_frequencies = np.arange(1, DCT_FREQUENCY_COUNT**2) % DCT_FREQUENCY_COUNT
    return np.where(horizontal_frequencies % 2, -descriptors, descriptors)


def extract_backbone_features(faces: ImageArray, backbone: str, device: str) -> np.ndarray:
    """Return the pooled features of the timm network `backbone` for `faces`, quantized to uint8."""
    import torch  # With no backbone set, measuring needs no torch.

    from ...runtime.tensors import has_bf16, normalize_images

    network = _load_backbone(backbone, device)
    with (
        torch.inference_mode(),
        torch.autocast(device, torch.bfloat16, enabled=has_bf16(torch.device(device))),
    ):
        stages = network(normalize_images(torch.from_numpy(faces).to(device)))
    pooled = (
        torch.nn.functional.adaptive_avg_pool2d(stage.float(), size).flatten(1)
        for stage, size in zip(reversed(stages), reversed(POOLING_SIZES), strict=False)
    )
    return (torch.cat(list(pooled), 1).abs().sqrt() * 64).clamp(max=255).to(torch.uint8).cpu().numpy()


@cache
def _load_backbone(name: str, device: str) -> Backbone:
    from ...runtime.tensors import move_to_device
    from ...vision.backbone import Backbone

    return move_to_device(Backbone(name, pretrained=True, features_only=True).eval(), device)


def draw_synthetic_occlusion(face: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Return `face` with random sunglasses or a mask, as a positive example for the occlusion classifier."""
    left_eye, right_eye, nose, left_lip, right_lip = INNER_FACE.landmarks + rng.normal(0, 1.5, (5, 2))
    mask = np.zeros(face.shape[:2], np.float32)
    if rng.random() < 0.6:
        color = rng.uniform(0, 45) + rng.uniform(0, 15, 3)
        opacity = rng.uniform(0.85, 1)
        axes = int(rng.uniform(19, 25)), int(rng.uniform(13, 20))
        for eye in (left_eye, right_eye):
            cv2.ellipse(mask, (int(eye[0]), int(eye[1]) + 3), axes, 0, 0, 360, (1,), -1)
        cv2.line(mask, (5, int(left_eye[1]) - 4), (123, int(right_eye[1]) - 4), (1,), 3)
    else:
        color = rng.uniform(20, 220) + rng.uniform(-35, 35, 3)
        opacity = 1.0
        center = (nose + left_lip + right_lip) / 3 + (0, 8)
        cv2.ellipse(
            mask, (int(center[0]), int(center[1])), (int(rng.uniform(42, 58)), 36), 0, 0, 360, (1,), -1
        )
    # Soft edges and uneven shading, so that the classifier does not learn drawing artifacts.
    alpha = opacity * cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.8, 2))[..., None]
    shading = cv2.resize(rng.normal(0, 14, (9, 9)), face.shape[:2], interpolation=cv2.INTER_CUBIC)[..., None]
    return (face + alpha * (color + shading - face)).clip(0, 255).astype(np.uint8)
