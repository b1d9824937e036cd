"""Attributes other than age, by which training selects faces, and pairs them across age groups."""

import cv2
import numpy as np

from ...imaging.crop_spec import CropSpec
from ...imaging.decoding import ImageArray

INNER_FACE = CropSpec(64, 0.0)
PAIRING_ATTRIBUTES_COLUMN = "look"
EYE_DISTANCE_COLUMN = "eye_distance"  # In the pixels of the original photo.
ATTRIBUTE_WEIGHTS = (1, 1, 1, 0.5, 2, 1)


def compute_pairing_attributes(image: ImageArray, crop: CropSpec) -> list[float]:
    """Return the skin's Lab color and scores for side light, glasses and teeth, for `image` in `crop`."""
    face = cv2.cvtColor(crop.reframe_image(image, INNER_FACE), cv2.COLOR_RGB2LAB).astype(np.float32)
    lightness = face[..., 0]
    skin = face[26:38, 14:50].mean((0, 1))
    side_light = (lightness[26:44, 12:26].mean() - lightness[26:44, 38:52].mean()) / (skin[0] + 20)
    # A horizontal edge on the bridge of the nose indicates glasses.
    bridge = np.abs(np.diff(lightness[12:25, 29:35].mean(1), 2)).max() / (skin[0] + 20)
    teeth = np.diff(lightness[41:49, 27:37].mean(1)).max() / (skin[0] + 20)
    return [*skin.tolist(), float(side_light), float(np.sqrt(bridge)), float(teeth)]
