"""`faceage estimate`: the age estimator's prediction for the largest face in each photo."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.align.batch import iter_aligned_photos
from ..imaging.crop_spec import decode_crop
from ..storage.model_uri import open_model_directory
from ..vision.age_estimator import AgeEstimator


@dataclass(frozen=True)
class AgeEstimate:
    """The result for the photo at `path`: its `age` in years, or else a `rejection_reason`."""

    path: str
    age: float | None = None
    rejection_reason: str | None = None


def estimate_ages(paths: Sequence[Path], model: str) -> Iterator[AgeEstimate]:
    """Yield an estimate for each photo under `paths`. `model` is an age estimator's directory or URI."""
    with open_model_directory(model) as directory:
        estimator = AgeEstimator.load(directory)
    for photos in iter_aligned_photos(paths, estimator.crop):
        crops = [decode_crop(photo["image"]) for photo in photos if not photo["rejected"]]
        ages = iter(estimator.estimate_ages(np.stack(crops)).tolist() if crops else ())
        for photo in photos:
            if photo["rejected"]:
                yield AgeEstimate(photo["path"], rejection_reason=photo["rejected"])
            else:
                yield AgeEstimate(photo["path"], round(next(ages), 1))
