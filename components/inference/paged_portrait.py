"""A TIFF with several pages. Each page is aged as a separate photo."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, ClassVar

from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import AppendingTiffWriter

from ..age_groups import ADULT_AGE
from ..generation.trained_generator import TrainedGenerator
from ..imaging.decoding import check_image_size
from .face_selection import Face, FaceSelector, check_face_exists, find_faces, select_faces
from .input_image import InputImage, reject_decoder_errors
from .portrait import Portrait

THUMBNAIL_FLAG = 1  # In the tag NewSubfileType.


@dataclass(frozen=True)
class PagedPortrait:
    """The TIFF file `content`, with the faces to age on each page. Only one page is decoded at a time."""

    generator: TrainedGenerator
    content: bytes
    faces_by_page: Sequence[Sequence[Face]]
    detected_by_page: Sequence[Sequence[Face]]
    format: ClassVar[str] = "TIFF"

    @classmethod
    def open(
        cls, generator: TrainedGenerator, content: bytes, face: FaceSelector, device: str
    ) -> PagedPortrait:
        """Detect the faces on every page of `content`. `face` and `device` are as for `find_faces`."""
        faces_by_page = [find_faces(page, face, device) for page in _iter_pages(content)]
        return cls(generator, content, faces_by_page, faces_by_page)

    @property
    def faces(self) -> Sequence[Face]:
        """The faces of the first page that has the most."""
        return max(self.faces_by_page, key=len)

    def select_faces(self, face: FaceSelector, source_age: float | None = None) -> PagedPortrait:
        """`Portrait.select_faces` on each page. At least one page must have the face."""
        check_face_exists(face, len(self.faces), "photo")
        return replace(
            self, faces_by_page=[select_faces(faces, face, source_age) for faces in self.faces_by_page]
        )

    def get_preview(self, face: FaceSelector) -> Portrait:
        """Return the first page that has the most faces. It shows every possible `face`."""
        index = [len(faces) for faces in self.faces_by_page].index(len(self.faces))
        return Portrait(self.generator, next(islice(_iter_pages(self.content), index, None)), self.faces)

    def write(self, stream: IO[bytes], age: float, crop: bool = False) -> None:
        """Write every page at `age` to `stream`. Among crops, a page without a face is omitted."""
        with AppendingTiffWriter(stream) as writer:
            for page, faces, detected in zip(
                _iter_pages(self.content), self.faces_by_page, self.detected_by_page, strict=True
            ):
                if faces or not (crop or age < ADULT_AGE):
                    Portrait(self.generator, page, faces, detected).write(writer, age, crop)
                    writer.newFrame()


def list_page_indices(tiff: Image.Image) -> list[int]:
    """Return the indices of the images in `tiff` that are not thumbnails."""
    indices = []
    for index in range(getattr(tiff, "n_frames", 1)):
        tiff.seek(index)
        if not tiff.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_FLAG:
            indices.append(index)
    return indices


def _iter_pages(content: bytes) -> Iterator[InputImage]:
    with reject_decoder_errors():
        for index in list_page_indices(Image.open(io.BytesIO(content), formats=["TIFF"])):
            page = Image.open(io.BytesIO(content), formats=["TIFF"])
            page.seek(index)
            check_image_size(page)
            ImageOps.exif_transpose(page, in_place=True)
            yield InputImage.from_decoded(page, content)
