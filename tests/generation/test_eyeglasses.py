import cv2
import numpy as np
import pytest
import torch

from faceage.generation.head_generator import HeadGenerator
from faceage.imaging.crop_spec import FACE_MARGIN, HEAD_MARGIN, CropSpec
from faceage.models.fast.generator import DETAIL, EditGenerator
from faceage.runtime.tensors import normalize_images
from faceage.settings import FastGanSettings

CROP = CropSpec(256, HEAD_MARGIN)
SKIN, LINE = (200, 150, 125), (150, 110, 90)
LINES = {  # The x of each end, and the y.
    "bridge": (-0.15, 0.15, -0.05),
    "under the left eye": (-0.8, -0.3, 0.35),
    "under the right eye": (0.3, 0.8, 0.35),
    "chin": (-0.3, 0.3, 1.4),
}


def measure_kept_contrast(line_names, detail):
    """Draw `line_names`, apply a uniform `detail` edit, and return the factor on each line's contrast."""
    image = np.full((CROP.size, CROP.size, 3), SKIN, np.uint8)
    centers = {}
    for name in line_names:
        left, right, y = LINES[name]
        ends = np.array([[left, y], [right, y]]) * CROP.eye_distance + CROP.landmarks[:2].mean(0)
        cv2.line(image, *ends.astype(int).tolist(), LINE)
        centers[name] = ends.mean(0).astype(int)
    network = EditGenerator(FastGanSettings(generator_width=4), 128, (20, 50, 85)).eval()
    edit_map = torch.zeros(1, 7, 128, 128)
    edit_map[:, DETAIL] = detail
    network.edit_predictor.predict_edit_map = lambda *_: edit_map
    inputs = normalize_images(torch.from_numpy(image[None]))
    with torch.no_grad():
        outputs = HeadGenerator(network, CROP, FACE_MARGIN, None, False)(inputs, torch.tensor([25.0])).images
    before, after = (images.mean((0, 1)) for images in (inputs, outputs))
    return {
        name: float((after[y - 4, x] - after[y, x]) / (before[y - 4, x] - before[y, x]))
        for name, (x, y) in centers.items()
    }


def test_smoothing_keeps_wire_frames_and_removes_other_wrinkles():
    *frames, chin = measure_kept_contrast(LINES, detail=-1).values()
    assert frames == pytest.approx([1] * 3, abs=0.02) and chin < 0.5


@pytest.mark.parametrize("missing", ["bridge", "under the left eye"])
def test_smoothing_removes_lines_around_the_eyes_that_are_not_glasses(missing):
    assert max(measure_kept_contrast(LINES.keys() - {missing}, detail=-1).values()) < 0.5


def test_glasses_do_not_prevent_sharpening():
    assert min(measure_kept_contrast(LINES, detail=1).values()) > 1.1
