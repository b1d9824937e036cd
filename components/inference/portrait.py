"""A photo with its detected faces, and the images that can be generated from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ..age_groups import ADULT_AGE
from ..generation.synthetic_image import SyntheticImage, encode_animation
from ..generation.trained_generator import EncodedBatch, TrainedGenerator
from ..imaging.crop_spec import HEAD_MARGIN, CropSpec, Mipmap
from ..imaging.decoding import ImageArray
from .compositing import Box, FaceCrop, add_residual, select_crop
from .face_selection import Face, FaceSelector, check_face_exists, select_faces
from .face_selection import parse_face as parse_face  # Stored name: registered models import it here.
from .input_image import InputImage
from .texture_layer import (
    EncodedTexture,
    TextureEdit,
    add_texture_residual,
    apply_flow,
    apply_texture_edit,
    select_hair_crop,
)

MAX_HAIR_CROP_SIZE = 640
SWEEP_FRAME_COUNT = 16
SWEEP_MAX_SIZE = 768


@dataclass(frozen=True)
class Portrait:
    """The image `original` with the `faces` to age. Each face is encoded once, for any target age."""

    generator: TrainedGenerator
    original: InputImage
    faces: Sequence[Face]
    detected: Sequence[Face] = ()  # Every face, if `faces` is a selection. The others' hair must not change.

    @property
    def format(self) -> str:
        """The format that `write` produces."""
        return self.original.format

    def select_faces(self, face: FaceSelector, source_age: float | None = None) -> Portrait:
        """Return the portrait of the faces that `face` selects, aged from `source_age` if it is given."""
        selected = select_faces(self.faces, face, source_age)
        if not selected:
            check_face_exists(face, len(self.faces), "photo")
        return replace(self, faces=selected, detected=self.detected or self.faces)

    def get_preview(self, face: FaceSelector) -> Portrait:
        """Return this portrait: a photo has only one image that can show `face`."""
        return self

    def downscale_to(self, max_size: int) -> Portrait:
        """Return a portrait of the same faces whose longer side is at most `max_size` pixels."""
        smaller = self.original.downscale_to(max_size)
        scale = smaller.image.width / self.original.image.width
        faces, detected = (
            [replace(face, landmarks=face.landmarks * scale) for face in group]
            for group in (self.faces, self.detected)
        )
        return Portrait(self.generator, smaller, faces, detected)

    def render_age(self, age: float, crop: bool = False) -> SyntheticImage:
        """Return the photo with its faces at `age`. With `crop` or under 18, return a row of face crops."""
        if crop or age < ADULT_AGE:
            return SyntheticImage.from_image(
                _join_crops([face.render_age(age) for face in self._encoded_faces])
            )
        image = self.original.image.copy()
        for face in self._encoded_faces:
            face.composite_into(image, age)
        return self.original.mark_composite(image)

    aged = render_age  # Stored name: registered models call it.

    def write(self, stream: IO[bytes], age: float, crop: bool = False) -> None:
        """Write `render_age(age, crop)` to `stream`, in the format of the input."""
        stream.write(self.original.encode(self.render_age(age, crop)))

    def render_masks(self, age: float) -> SyntheticImage | None:
        """Return a row of attention masks for `age` (white keeps the input), or None if there are none."""
        batches = [face.generate(age).masks for face in self._encoded_faces]
        masks = [batch[0, ..., 0] for batch in batches if batch is not None]
        return SyntheticImage.from_image(_join_crops(masks)) if masks else None

    def strip(self, ages: Sequence[float]) -> SyntheticImage:
        """Return one row for each face: the input crop, and then the crop at each of `ages`."""
        faces = self._encoded_faces
        size = max(len(face.crop.pixels) for face in faces)
        rows = [_join_crops([face.crop.pixels, *map(face.render_age, ages)], size) for face in faces]
        return SyntheticImage.from_image(Image.fromarray(np.concatenate([np.asarray(row) for row in rows])))

    def encode_sweep(self, age_min: float, age_max: float, crop: bool = False) -> bytes:
        """Return an animated WebP from `age_min` to `age_max`, of crops if `crop` or `age_min` < 18."""
        ages = [
            age
            for age in np.linspace(age_min, age_max, SWEEP_FRAME_COUNT).tolist()
            if any(first <= age < last + 1 for first, last in self.generator.ranges)
        ]
        crop = crop or age_min < ADULT_AGE
        portrait = self if crop else self.downscale_to(SWEEP_MAX_SIZE)
        return encode_animation([portrait.render_age(age, crop) for age in ages])

    @cached_property
    def _encoded_faces(self) -> list[_EncodedFace]:
        return [
            _EncodedFace(self.generator, self.original, face, self.detected or self.faces)
            for face in self.faces
        ]


class _AgedCrops(NamedTuple):
    """One face at one age. The face generator turns `inputs`, with their aged texture, into `outputs`."""

    texture_edit: TextureEdit | None
    inputs: ImageArray
    outputs: ImageArray
    masks: ImageArray | None


class _EncodedFace:
    """One `face` of `original`, aligned and encoded as far as no target age is needed."""

    def __init__(
        self, generator: TrainedGenerator, original: InputImage, face: Face, all_faces: Sequence[Face]
    ) -> None:
        self.original = original
        self.face = face
        spec = select_crop(generator, face.landmarks)
        self.encoded: EncodedBatch | EncodedTexture
        if generator.texture:
            hair_spec = select_hair_crop(face.landmarks, MAX_HAIR_CROP_SIZE)
            hair_crop = _extract_crop(generator, hair_spec, face, original)
            is_within_hair_box = spec.margin <= HEAD_MARGIN
            self.crop = (
                replace(hair_crop, spec=spec)
                if is_within_hair_box
                else _extract_crop(generator, spec, face, original)
            )
            self.encoded = EncodedTexture(
                hair_crop, [other.landmarks for other in all_faces if other.number != face.number]
            )
        else:
            self.crop = _extract_crop(generator, spec, face, original)
            self.encoded = EncodedBatch(generator, self.crop.pixels[np.newaxis])
        self.generate = lru_cache(maxsize=1)(self._generate_crops)

    def render_age(self, age: float) -> ImageArray:
        """Return the sRGB crop at `age`."""
        return self.crop.match_tone(self.generate(age).outputs)

    def composite_into(self, image: Image.Image, age: float) -> None:
        """Add the residuals for `age` to `image`, a copy of the original, in place."""
        edit, inputs, outputs, _ = self.generate(age)
        if isinstance(self.encoded, EncodedTexture) and edit:
            crop = self.encoded.crop
            if edit.flow is not None:
                add_residual(image, *crop.compute_flow_residual(partial(_read_rgb, image), edit.flow))
            before = apply_flow(crop.pixels, crop.spec, edit.flow)
            residual = self._convert_change(
                crop, before, add_texture_residual(before, crop.spec, edit.residual)
            )
            add_residual(image, *crop.warp_residual(residual, feather=False))
        residual = self._convert_change(self.crop, inputs, outputs)
        add_residual(image, *self.crop.warp_residual(residual))

    def _generate_crops(self, age: float) -> _AgedCrops:
        batch, edit = self.encoded, None
        source_age = self.face.get_source_age(self.crop.generator, age)
        if isinstance(batch, EncodedTexture):
            source_age = batch.estimate_source_age(age) if source_age is None else source_age
            edit = batch.compute_edit(age, source_age)
            pixels = apply_texture_edit(self.crop, edit)
            batch = EncodedBatch(self.crop.generator, pixels[np.newaxis], has_aged_texture=True)
        outputs, masks = batch.generate(age, source_age)
        return _AgedCrops(edit, batch.crops[0], outputs[0], masks)

    def _convert_change(self, crop: FaceCrop, before: ImageArray, after: ImageArray) -> np.ndarray:
        """Return `after` minus `before`, two sRGB versions of `crop`, in the original's tone and profile."""
        before, after = (self.original.convert_from_srgb(crop.match_tone(item)) for item in (before, after))
        return cv2.subtract(after, before, dtype=cv2.CV_32F)


def _extract_crop(generator: TrainedGenerator, spec: CropSpec, face: Face, original: InputImage) -> FaceCrop:
    def read_box(box: Box) -> Mipmap:
        return Mipmap(original.convert_to_srgb(original.image.crop(box)))

    return FaceCrop.from_landmarks(generator, spec, face.landmarks, original.image.size, read_box)


def _read_rgb(image: Image.Image, box: Box) -> ImageArray:
    return np.asarray(image.crop(box).convert("RGB"))


def _join_crops(crops: Sequence[ImageArray], size: int | None = None) -> Image.Image:
    """Return the square `crops` side by side, each resized to `size` or to the largest."""
    size = size or max(map(len, crops))
    resized = [cv2.resize(crop, (size, size), interpolation=cv2.INTER_CUBIC) for crop in crops]
    return Image.fromarray(np.concatenate(resized, 1))
