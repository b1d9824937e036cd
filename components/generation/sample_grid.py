"""Sample grids: one row for each face, and one column for each age group."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ..age_groups import format_age_group
from ..data.crop_dataset import CropDataset
from ..imaging.decoding import ImageArray
from ..storage.files import write_atomically
from .synthetic_image import encode_synthetic_png
from .trained_generator import EncodedBatch, TrainedGenerator

MIN_CELL_SIZE = 96
HEADING_HEIGHT = 20


def select_public_rows(faces: CropDataset, group: int, count: int) -> list[int]:
    """Return the indices of the first `count` of `faces` in the age `group` that are not private."""
    is_candidate = (faces.labels["group"].to_numpy() == group) & ~faces.labels["private"].to_numpy()
    return np.flatnonzero(is_candidate)[:count].tolist()


def save_sample_grid(
    generator: TrainedGenerator, faces: CropDataset, rows: Sequence[int], path: Path
) -> None:
    """Write a PNG to `path` of `rows` of `faces`, with `generator`'s output and mask for each age group.

    Nothing is written if `rows` is empty.
    """
    if not rows:
        return
    inputs = faces.load_images(rows)
    batch = EncodedBatch(generator, inputs)
    image_columns = {"input": inputs}
    mask_columns = {}
    for index, name in enumerate(map(format_age_group, generator.spec.groups)):
        image_columns[name], masks = batch.generate(generator.get_typical_age(index))
        if masks is not None:
            mask_columns[f"mask {name}"] = masks.repeat(3, -1)
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(render_image_table(list((image_columns | mask_columns).items())))


def render_image_table(columns: Sequence[tuple[str, ImageArray]]) -> bytes:
    """Return a PNG, marked synthetic, of `columns`: pairs of a heading and equally many square images."""
    row_count, image_size = columns[0][1].shape[:2]
    cell_size = max(MIN_CELL_SIZE, image_size)
    table = Image.new("RGB", (cell_size * len(columns), HEADING_HEIGHT + cell_size * row_count), "white")
    for index, (heading, images) in enumerate(columns):
        center = (cell_size * (index + 0.5), HEADING_HEIGHT / 2)
        ImageDraw.Draw(table).text(center, heading, "black", anchor="mm", font_size=13)
        column = Image.fromarray(np.concatenate(images)).resize((cell_size, cell_size * row_count))
        table.paste(column, (cell_size * index, HEADING_HEIGHT))
    return encode_synthetic_png(table)
