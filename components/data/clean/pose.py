"""Face size and yaw, estimated from five landmarks."""

import numpy as np

from ...imaging.crop_spec import TEMPLATE

# The nose tip's distance from the plane of the eyes and mouth, in eye distances.
NOSE_DEPTH = 0.5


def estimate_eye_distance_and_yaw(landmarks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frontal eye distance in pixels and the absolute yaw in degrees, for each of `landmarks`."""
    left_eye, right_eye, nose, left_lip, right_lip = (landmarks.reshape(-1, 5, 2) @ (1, 1j)).T
    eye_center = (left_eye + right_eye) / 2
    vertical_axis = (left_lip + right_lip) / 2 - eye_center
    eye_distance = np.abs(right_eye - left_eye)
    # Yaw foreshortens the eye distance, but not the distance from the eyes to the mouth.
    frontal_eye_distance = (
        np.abs(vertical_axis) * (TEMPLATE[1, 0] - TEMPLATE[0, 0]) / (TEMPLATE[3, 1] - TEMPLATE[0, 1])
    )
    nose_offset = np.abs(((nose - eye_center) * np.exp(-1j * np.angle(vertical_axis))).imag)
    return np.maximum(eye_distance, frontal_eye_distance), np.degrees(
        np.arctan2(nose_offset, NOSE_DEPTH * eye_distance)
    )
