"""What the web page shows and downloads for one upload."""

import base64
import io
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..age_groups import ADULT_AGE
from ..data.align.image_inputs import truncate_stem
from ..generation.synthetic_image import SyntheticImage
from .clip import Clip, check_video_target
from .face_selection import FaceSelector
from .media import Media, get_output_suffix
from .portrait import Portrait

PREVIEW_SIZE = 900


@dataclass(frozen=True)
class _Selection:
    """The image that previews a selection of faces: at `full` size, `small`, and as the page's `before`."""

    full: Portrait
    small: Portrait
    before: str
    markers: list[dict]


class PreviewSession:
    """The uploaded file `name`, opened as `media` with all of its faces."""

    def __init__(self, name: str, media: Media) -> None:
        self.name = name
        self.media = media
        self._select = lru_cache(maxsize=1)(self._build_selection)

    def describe_options(self) -> dict:
        """Return what the page's controls offer for this upload."""
        return {
            "face_count": len(self.media.faces),
            "largest_face": self.media.select_faces("largest").faces[0].number,
            "is_video": isinstance(self.media, Clip),
        }

    def render_preview(self, face: FaceSelector, age: int, source_age: int | None) -> dict:
        """Return the page's images as data URLs, and where to draw the number of each face."""
        if isinstance(self.media, Clip):
            check_video_target(age)
        selection = self._select(face, source_age)
        portrait = selection.small if age >= ADULT_AGE else selection.full
        masks = portrait.render_masks(age)
        return {
            "before": selection.before,
            "after": _encode_data_url(portrait.render_age(age)),
            "mask": masks and _encode_data_url(masks),
            "strip": _encode_data_url(portrait.strip([age])),
            "markers": selection.markers,
        }

    def encode_download(self, face: FaceSelector, age: int, source_age: int | None) -> tuple[str, bytes]:
        """Return the name and the content of the full-size result, as `faceage age` writes it."""
        stream = io.BytesIO()
        self.media.select_faces(face, source_age).write(stream, age)
        suffix = get_output_suffix(self.media.format, Path(self.name).suffix)
        return f"{truncate_stem(self.name)}_{age}{suffix}", stream.getvalue()

    def _build_selection(self, face: FaceSelector, source_age: int | None) -> _Selection:
        portrait = self.media.get_preview(face)
        markers = []
        for item in portrait.faces:
            eyes, mouth = item.landmarks[:2].mean(0), item.landmarks[3:].mean(0)
            x, y = ((2 * mouth - eyes) / portrait.original.image.size).clip(0.03, 0.97).tolist()  # The chin.
            markers.append({"number": item.number, "x": x, "y": y})
        full = portrait.select_faces(face, source_age)
        small = full.downscale_to(PREVIEW_SIZE)
        before = SyntheticImage.from_image(small.original.image.copy(), small.original.profile)
        return _Selection(full, small, _encode_data_url(before), markers)


def _encode_data_url(image: SyntheticImage) -> str:
    format = "PNG" if image.mode == "RGBA" else "JPEG"
    return f"data:image/{format.lower()};base64,{base64.b64encode(image.encode(format, quality=88)).decode()}"
