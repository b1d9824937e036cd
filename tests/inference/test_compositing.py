import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from faceage.imaging.crop_spec import HEAD_MARGIN, CropSpec, Mipmap
from faceage.inference.compositing import FaceCrop, add_residual
from faceage.inference.texture_layer import HAIR_MARGIN, HairCropSpec


@pytest.mark.parametrize("spec", [CropSpec(128, HEAD_MARGIN), HairCropSpec(160, HAIR_MARGIN)])
@given(nose_shift=st.floats(-20, 20), mouth_shift=st.floats(-10, 10))
def test_residual_returns_to_its_own_pixels_for_a_turned_head(spec, nose_shift, mouth_shift):
    noise = np.random.default_rng(0).integers(0, 256, (25, 25, 3), np.uint8)
    photo = cv2.resize(noise, (250, 250), interpolation=cv2.INTER_CUBIC)
    landmarks = CropSpec(128, HEAD_MARGIN).landmarks + 60
    landmarks[2, 0] += nose_shift
    landmarks[3:, 1] += mouth_shift
    crop = FaceCrop.from_landmarks(
        None, spec, landmarks, (250, 250), lambda box: Mipmap(photo[box[1] : box[3], box[0] : box[2]])
    )
    (left, top, right, bottom), restored = crop.warp_residual(crop.aligned + np.float32(1), feather=False)
    coverage = crop.warp_residual(np.ones((spec.size, spec.size, 3), np.float32), feather=False)[1]
    assert np.abs(restored - 1 - photo[top:bottom, left:right])[coverage > 0.999].mean() < 2


@given(st.integers(0, 127), st.integers(0, 127), st.integers(-30, 150), st.sampled_from([0, 100]))
def test_box_of_a_residual_is_small_and_holds_all_of_it(x, y, offset, level):
    spec = CropSpec(128, HEAD_MARGIN)
    crop = FaceCrop.from_landmarks(None, spec, spec.landmarks + offset, (251, 251), lambda box: None)
    residual = np.zeros((128, 128, 3), np.float32)
    residual[y, x, 2] = level
    (left, top, right, bottom), warped = crop.warp_residual(residual, feather=False)
    assert 0 <= left < right <= min(251, left + 12) and 0 <= top < bottom <= min(251, top + 12)
    assert left % 2 == top % 2 == 0 and warped.shape == (bottom - top, right - left, 3)
    is_visible = 0 <= x + offset < 251 and 0 <= y + offset < 251
    assert warped.sum() == pytest.approx(level * is_visible, abs=0.1)


def test_fine_lines_of_a_residual_keep_their_contrast_on_a_tilted_face():
    spec = CropSpec(128, HEAD_MARGIN)
    rotation = np.array([[np.cos(0.2), np.sin(0.2)], [-np.sin(0.2), np.cos(0.2)]])
    landmarks = (spec.landmarks - 64) @ rotation + 125
    crop = FaceCrop.from_landmarks(None, spec, landmarks, (250, 250), lambda box: None)
    lines = np.tile(np.float32([10, 0, -10, 0]), (128, 3, 32)).transpose(0, 2, 1).copy()
    _, warped = crop.warp_residual(lines, feather=False)
    assert warped[50:110, 50:110].std() == pytest.approx(lines.std(), rel=0.05)


@given(st.floats(-np.pi, np.pi), st.floats(0.5, 4))
def test_flow_moves_the_finest_detail_toward_the_chin_of_a_face_of_any_size_and_tilt(angle, scale):
    spec = HairCropSpec(160, HAIR_MARGIN)
    down = np.array([-np.sin(angle), np.cos(angle)])
    rotation = np.array([[np.cos(angle), np.sin(angle)], down])
    landmarks = (spec.landmarks - spec.landmarks[2]) @ rotation * scale + 400
    crop = FaceCrop.from_landmarks(None, spec, landmarks, (800, 800), lambda box: None)
    pixels = np.full((800, 800, 4), 100, np.uint8)
    pixels[400, 400] = 250
    flow = np.zeros((160, 160, 2), np.float32)
    flow[30:110, 40:120, 1] = 0.2
    image = Image.fromarray(pixels)
    add_residual(
        image, *crop.compute_flow_residual(lambda box: pixels[box[1] : box[3], box[0] : box[2], :3], flow)
    )
    red, alpha = np.asarray(image)[..., 0], np.asarray(image)[..., 3]
    y, x = np.unravel_index(red.argmax(), red.shape)
    assert (x, y) == pytest.approx(400 + 0.2 * scale * spec.eye_distance * down, abs=0.6)
    assert red.max() > 145 and red[400, 400] == 100
    assert (alpha == pixels[..., 3]).all()
