"""The part of a dataset on which the `fast` recipes train their face generator."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

import cv2
import numpy as np

from ..data.crop_dataset import CropDataset
from ..data.shard.pairing_attributes import EYE_DISTANCE_COLUMN
from ..imaging.crop_spec import FACE_MARGIN, HEAD_MARGIN, CropSpec, DatasetSpec
from ..imaging.decoding import ImageArray
from ..settings import FastGanSettings, GanSettings

MAX_UPSCALING = 1.2


def select_face_crop(settings: GanSettings, spec: DatasetSpec) -> CropSpec | None:
    """Return the face generator's framing within shards of `spec`, or None if it takes them as they are."""
    if not isinstance(settings, FastGanSettings) or spec.removes_background:  # A child's whole head differs.
        return None
    margin = FACE_MARGIN if spec.crop.margin >= HEAD_MARGIN else spec.crop.margin
    return CropSpec(min(settings.face_size, spec.crop.size), margin)


class FaceDataset:
    """The faces of `heads`, cut and resized to `crop`, without those whose photos are too small for it.

    Photos of the young tend to be smaller, so a model would otherwise learn that younger means blurrier.
    """

    def __init__(self, heads: CropDataset, crop: CropSpec) -> None:
        self.heads = heads
        self.rows = _select_detailed_rows(heads, crop)
        self.spec = replace(heads.spec, crop=crop)
        self.labels = heads.labels.take(self.rows)

    def load_images(self, rows: Iterable[int], mirrored: Iterable[bool] = repeat(False)) -> ImageArray:
        """Return the faces at `rows`, as `CropDataset.load_images` does."""
        crop = self.spec.crop
        window = self.heads.spec.crop.locate_window(crop.margin)
        images = self.heads.load_images(self.rows[list(rows)], mirrored)
        return np.stack(
            [cv2.resize(image[window], (crop.size,) * 2, interpolation=cv2.INTER_AREA) for image in images]
        )


type TrainingDataset = CropDataset | FaceDataset


def _select_detailed_rows(heads: CropDataset, crop: CropSpec) -> np.ndarray:
    """Return the rows whose photos need little upscaling, and at least half of each age group."""
    labels = heads.labels.to_pandas()
    if EYE_DISTANCE_COLUMN not in labels:  # Shards of release 0.1.0.
        return np.arange(len(labels))
    medians = labels.groupby("group")[EYE_DISTANCE_COLUMN].transform("median")
    return np.flatnonzero(
        labels[EYE_DISTANCE_COLUMN] >= medians.clip(upper=crop.eye_distance / MAX_UPSCALING)
    )
