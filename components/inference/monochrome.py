"""Keeping the tone of black-and-white and sepia images, to which a generator would add skin color.

In such an image, chroma is a function of luma: its *tone curve*.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from ..imaging.decoding import LUMA_WEIGHTS, ImageArray

SAMPLE_SIZE = 48
POLYNOMIAL_DEGREE = 3
MAX_CHROMA_ERROR = 2.0  # RMS, in 8-bit levels. Toned scans lie below it, and faded color prints above.


@dataclass(frozen=True)
class ToneCurve:
    """`colors` holds the RGB value for each of the 256 luma levels."""

    colors: ImageArray

    def apply_tone(self, pixels: ImageArray) -> ImageArray:
        """Return the RGB `pixels` with their own luma and the chroma of this curve."""
        return self.colors.take(np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8), axis=0)


def fit_tone_curve(crop: ImageArray) -> ToneCurve | None:
    """Return the tone curve of an RGB face `crop`, or None if the crop is in color."""
    samples = cv2.resize(crop, (SAMPLE_SIZE, SAMPLE_SIZE), interpolation=cv2.INTER_AREA).reshape(-1, 3)
    luma = samples @ LUMA_WEIGHTS
    chroma = samples - luma[:, None]
    basis = np.vander(luma / 255, POLYNOMIAL_DEGREE + 1)
    coefficients = np.linalg.lstsq(basis, chroma)[0]
    if np.sqrt(np.square(basis @ coefficients - chroma).mean()) > MAX_CHROMA_ERROR:
        return None
    levels = np.arange(256)
    fitted_levels = levels.clip(luma.min(), luma.max())  # A polynomial does not extrapolate.
    colors = levels[:, None] + np.vander(fitted_levels / 255, POLYNOMIAL_DEGREE + 1) @ coefficients
    return ToneCurve(colors.round().clip(0, 255).astype(np.uint8))
