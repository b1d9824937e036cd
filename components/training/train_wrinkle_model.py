"""Fitting the wrinkle model to the oldest training faces. It has no gradient descent."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from ..data.bucket import compute_midpoint_ages
from ..data.crop_dataset import CropDataset
from ..data.shard.pairing_attributes import EYE_DISTANCE_COLUMN, PAIRING_ATTRIBUTES_COLUMN
from ..generation.face_atlas import ATLAS_CROP, FaceAtlas, extract_edges, sample_atlas
from ..generation.face_geometry import get_face_coordinates
from ..generation.hair_color import compute_log_luma
from ..generation.hair_model import HairModel
from ..generation.wrinkle_model import WrinkleModel, segment_skin
from ..models.fast.filters import blur_images, resize_images
from ..runtime.tensors import normalize_images
from ..vision.hair_parser import HairParser
from .train_hair_model import BATCH_SIZE, extract_sample_tokens
from .wrinkle_map import EXAMPLE_COUNT, blend_wrinkles, extract_wrinkles

OLD_FACE_COUNT, YOUNG_FACE_COUNT = 320, 96
MIN_OLD_AGE, MAX_YOUNG_AGE = 50, 35
MIN_EYE_DISTANCE = 0.8 * ATLAS_CROP.eye_distance
ATLAS_STEPS = 3
GLASSES_SHARE = 0.3  # The share of faces with the strongest edges where glasses are, which is left out.

logger = logging.getLogger(__name__)


@torch.no_grad()
def train_wrinkle_model(dataset: CropDataset, hair: HairModel) -> WrinkleModel | None:
    """Return a model on the device of `hair`, or None if `dataset` has too few detailed faces."""
    old_rows, young_rows = select_rows(dataset)
    if len(old_rows) < 3 * EXAMPLE_COUNT or len(young_rows) < EXAMPLE_COUNT:
        counts = f"{len(old_rows)} people over {MIN_OLD_AGE} and {len(young_rows)} under {MAX_YOUNG_AGE}"
        logger.info(f"wrinkles: left out, because only {counts} are detailed enough")
        return None
    old, young = (_load_typical_faces(dataset, rows, hair.parser) for rows in (old_rows, young_rows))
    model = WrinkleModel().to(old.tokens.device)
    fit_atlas(model.atlas, old.images, hair.parser.center_tokens(old.tokens))
    old_wrinkles, young_wrinkles = (_register_wrinkles(model.atlas, hair, faces) for faces in (old, young))
    model.wrinkles.copy_(blend_wrinkles(old_wrinkles, young_wrinkles))
    return model


def select_rows(dataset: CropDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the oldest faces and of some young ones that are large, lit and without glasses."""
    labels = dataset.labels.to_pandas()
    ages = compute_midpoint_ages(dataset.labels)
    lightness, *_, glasses, _ = np.stack(labels[PAIRING_ATTRIBUTES_COLUMN]).T
    eye_distances = np.minimum(labels.get(EYE_DISTANCE_COLUMN, np.inf), dataset.spec.crop.eye_distance)
    is_usable = (eye_distances >= MIN_EYE_DISTANCE) & (lightness > 70) & (glasses <= 1.2 * np.median(glasses))
    faces = labels.assign(age=ages)[is_usable]
    old = faces[faces["age"] > MIN_OLD_AGE].sort_values("age", ascending=False, kind="stable")
    young = faces[faces["age"] < MAX_YOUNG_AGE]
    return _select_distinct_people(old)[:OLD_FACE_COUNT], _select_distinct_people(young)[:YOUNG_FACE_COUNT]


def _select_distinct_people(faces: pd.DataFrame) -> np.ndarray:
    """Return each person's first row. The oldest photos of CACD, for one, show only a few people."""
    return faces.index[faces["person"].isna() | ~faces["person"].duplicated()].to_numpy()


class _Faces(NamedTuple):
    images: Tensor  # From 0 to 1, framed as `ATLAS_CROP`.
    tokens: Tensor


def _load_typical_faces(dataset: CropDataset, rows: np.ndarray, parser: HairParser) -> _Faces:
    """Return the half of `rows` that is the most like their mean, and so is frontal and uncovered."""
    crops = np.stack(
        [dataset.spec.crop.reframe_image(image, ATLAS_CROP) for image in dataset.load_images(rows)]
    )
    tokens = extract_sample_tokens("wrinkles", parser, crops, ATLAS_CROP)
    centered = parser.center_tokens(tokens)
    x, y = get_face_coordinates(tokens, ATLAS_CROP)[0]
    scores = (centered * centered.mean(0)).sum(1)[:, (x.abs() < 1) & (y > -0.8) & (y < 1.7)].mean(1)
    selected = scores.argsort(descending=True)[: len(rows) // 2]
    images = normalize_images(torch.from_numpy(crops).to(tokens.device)[selected])
    return _Faces((images.contiguous() + 1) / 2, tokens[selected])


def fit_atlas(atlas: FaceAtlas, images: Tensor, tokens: Tensor) -> None:
    """Set `atlas` to the mean of `images` and their centered `tokens`, each registered to the last mean."""
    edges = extract_edges(images, atlas.edges.shape[-1])
    atlas.tokens.copy_(functional.normalize(tokens.mean(0, keepdim=True)))
    for _ in range(ATLAS_STEPS):
        positions = invert_coordinates(atlas.register_faces(images, tokens, ATLAS_CROP).coordinates)
        registered_tokens = sample_atlas(tokens, resize_images(positions, tokens.shape[-1]))
        atlas.tokens.copy_(functional.normalize(registered_tokens.mean(0, keepdim=True)))
        atlas.edges.copy_(1.3 * sample_atlas(edges, positions).mean(0))  # A mean has less contrast.


def invert_coordinates(coordinates: Tensor) -> Tensor:
    """Return, for each pixel of the atlas, its position in the face that has the atlas `coordinates`."""
    positions = identity = get_face_coordinates(coordinates, ATLAS_CROP)
    positions = positions.expand_as(coordinates)
    for _ in range(5):
        positions = identity - sample_atlas(coordinates - identity, positions)
    return positions


def _register_wrinkles(atlas: FaceAtlas, hair: HairModel, faces: _Faces) -> Tensor:
    """Return the wrinkles of those `faces` that have no glasses, in atlas coordinates."""
    batches = []
    for images, tokens in zip(*(tensor.split(BATCH_SIZE) for tensor in faces), strict=True):
        heads = hair.parse_heads(images, tokens, ATLAS_CROP)
        registration = atlas.register_faces(images, heads.tokens, ATLAS_CROP)
        masks = segment_skin(images, registration, heads.all_hair, ATLAS_CROP)
        luma = compute_log_luma(images)
        maps = torch.cat([extract_wrinkles(luma, masks), luma], 1)
        positions = resize_images(invert_coordinates(registration.coordinates), ATLAS_CROP.size)
        batches.append(sample_atlas(maps, positions, "bicubic"))
    wrinkles, luma = torch.cat(batches).split(1, 1)
    return wrinkles[_find_faces_without_glasses(luma)]


def _find_faces_without_glasses(luma: Tensor) -> Tensor:
    x, y = get_face_coordinates(luma, ATLAS_CROP)[0]
    is_frame = ((x.abs() < 0.15) & (y.abs() < 0.15)) | (
        ((x.abs() - 0.55).abs() < 0.25) & ((y - 0.35).abs() < 0.1)
    )
    smoothed = blur_images(luma)
    contrasts = (smoothed - blur_images(smoothed))[:, 0, is_frame].abs().quantile(0.95, 1)
    return contrasts <= contrasts.quantile(1 - GLASSES_SHARE)
