"""Procedurally drawn faces with visible age, so that the demo and the tests need no real photo."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw

SIZE = 250
OVERSAMPLING = 2
LIGHTEST_SKIN = np.array([245, 208, 182])
DARKEST_SKIN = np.array([135, 90, 62])
HAIR_COLORS = np.array([[58, 48, 44], [84, 52, 32], [118, 62, 32], [135, 100, 50]])
GRAY_HAIR = np.array([150, 148, 148])


@dataclass(frozen=True)
class SymmetricCanvas:
    """Draws each shape and its mirror image, in units of `eye_distance` from the eyes' midpoint `origin`."""

    draw: ImageDraw.ImageDraw
    origin: np.ndarray
    eye_distance: float

    def draw_ellipse(self, x: float, y: float, width: float, height: float, color: np.ndarray) -> None:
        """Fill the ellipse with center (`x`, `y`) and semi-axes `width` and `height` with `color`."""
        for center_x in (-x, x):
            corners = self.origin + self.eye_distance * np.array(
                [[center_x - width, y - height], [center_x + width, y + height]]
            )
            self.draw.ellipse(corners.ravel().tolist(), _convert_to_rgb(color))

    def draw_curve(self, points: list[tuple[float, float]], width: float, color: np.ndarray) -> None:
        """Stroke the quadratic Bezier curve of three `points`, with line `width` and `color`."""
        start, control, end = np.array(points)
        t = np.linspace(0, 1, 12)[:, None]
        path = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        for mirror in ((1, 1), (-1, 1)):
            line = (self.origin + self.eye_distance * path * mirror).ravel().tolist()
            self.draw.line(
                line, _convert_to_rgb(color), max(1, round(width * self.eye_distance)), joint="curve"
            )


def _convert_to_rgb(color: np.ndarray) -> tuple[int, ...]:
    return tuple(np.clip(color, 0, 255).astype(int).tolist())


def _interpolate_color(start: np.ndarray, end: np.ndarray, fraction: float) -> np.ndarray:
    return start + (end - start) * np.clip(fraction, 0, 1)


def draw_face(person: int, age: float, photo: int = 0) -> Image.Image:
    """Return a `SIZE` px portrait at `age`. `person` seeds the features, and `photo` the pose and scene."""
    person_rng = np.random.default_rng([person, 0])
    scene_rng = np.random.default_rng([person, 1, int(age), photo])
    youth = float(np.clip((18 - age) / 14, 0, 1))
    aging = float(np.clip((age - 24) / 40, 0, 1))
    skin = _interpolate_color(LIGHTEST_SKIN, DARKEST_SKIN, person_rng.random())
    hair = _interpolate_color(person_rng.choice(HAIR_COLORS), GRAY_HAIR, 0.7 * aging)
    width = person_rng.uniform(0.97, 1.1) + 0.08 * youth
    chin = person_rng.uniform(1.72, 1.9) - 0.35 * youth
    nose = person_rng.uniform(0.54, 0.66) - 0.12 * youth
    mouth = person_rng.uniform(1.0, 1.12) - 0.18 * youth
    eye = person_rng.uniform(0.19, 0.23) + 0.03 * youth
    lips = person_rng.uniform(0.32, 0.45)
    brow = person_rng.uniform(0.24, 0.34)
    wrinkle_color = skin * (1 - 0.3 * aging)

    image = Image.new(
        "RGB",
        (SIZE * OVERSAMPLING,) * 2,
        _convert_to_rgb(scene_rng.uniform(70, 170) + scene_rng.uniform(-40, 40, 3)),
    )
    origin = OVERSAMPLING * (np.array([125, 112]) + scene_rng.uniform(-8, 8, 2))
    canvas = SymmetricCanvas(ImageDraw.Draw(image), origin, OVERSAMPLING * scene_rng.uniform(44, 54))

    canvas.draw_ellipse(0, 3.4, 2.3, 1.4, scene_rng.uniform(20, 220, 3))
    canvas.draw_ellipse(0, 1.6, 0.55, 0.75, skin * 0.78)
    canvas.draw_ellipse(0, -0.5, width + 0.16, 1.3, hair)
    if person_rng.random() < 0.5:
        canvas.draw_ellipse(width - 0.1, 0.4, 0.32, 1.15, hair)
    canvas.draw_ellipse(width, 0.25, 0.14, 0.3, skin * 0.9)
    hairline = -person_rng.uniform(0.9, 1.05) - 0.08 * aging
    for inset in np.linspace(0, 1, 6):
        canvas.draw_ellipse(
            0,
            (chin + hairline) / 2,
            width - 0.25 * inset,
            (chin - hairline) / 2 - 0.15 * inset,
            skin * (0.76 + 0.24 * inset),
        )

    for height in (0.56, 0.72, 0.88):
        canvas.draw_curve(
            [(0, -height), (0.3, -height - 0.04), (0.62 - height / 5, -height + 0.04)], 0.065, wrinkle_color
        )
    canvas.draw_curve([(0.3, 0.17), (0.52, 0.36), (0.76, 0.17)], 0.065, wrinkle_color)
    canvas.draw_curve(
        [(0.24, nose - 0.04), (0.58, nose + 0.2), (lips + 0.14, mouth + 0.2)], 0.08, wrinkle_color
    )
    canvas.draw_ellipse(0.62, nose, 0.2 * youth, 0.15 * youth, skin * (1.04, 0.86, 0.86))

    canvas.draw_ellipse(0.5, -0.03, eye + 0.07, 0.17, skin * 0.8)
    canvas.draw_ellipse(0.5, 0, eye, 0.105 + 0.04 * youth - 0.025 * aging, np.full(3, 235))
    canvas.draw_ellipse(0.5, 0, 0.08, 0.085, person_rng.uniform(30, 110, 3))
    canvas.draw_ellipse(0.5, 0, 0.05, 0.05, np.zeros(3))
    canvas.draw_curve([(0.5 - eye, 0), (0.5, -0.2 - 0.06 * youth), (0.5 + eye, 0)], 0.04, skin * 0.25)
    canvas.draw_curve(
        [(0.24, -brow), (0.52, -brow - 0.13), (0.8, -brow + 0.04)],
        person_rng.uniform(0.05, 0.11),
        hair * 0.75,
    )
    canvas.draw_curve([(0.13, 0.05), (0.11, 0.3), (0.2, nose - 0.05)], 0.05, skin * 0.86)
    canvas.draw_ellipse(0, nose / 2, 0.08, nose / 2, skin * 1.1)
    canvas.draw_ellipse(0, nose, 0.22, 0.08, skin * 0.8)
    canvas.draw_ellipse(0.11, nose + 0.02, 0.06, 0.035, skin * 0.4)
    canvas.draw_ellipse(0, mouth, lips, 0.125 - 0.05 * aging, skin * (0.85, 0.55, 0.58))
    canvas.draw_curve(
        [(0, mouth), (lips / 2, mouth + 0.02), (lips, mouth - scene_rng.uniform(0, 0.09))], 0.035, skin * 0.35
    )

    rotation = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), scene_rng.uniform(-10, 10), 1)
    pixels = cv2.warpAffine(
        np.asarray(image.reduce(OVERSAMPLING)), rotation, (SIZE, SIZE), borderMode=cv2.BORDER_REPLICATE
    )
    light = 1 + np.linspace(-1, 1, SIZE)[:, None] * scene_rng.uniform(-0.2, 0.2)
    return Image.fromarray((pixels * light).clip(0, 255).astype(np.uint8))
