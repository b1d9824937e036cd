"""The demo dataset: procedural faces in CACD's layout, with some of the defects of real datasets."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from ..imaging.procedural_faces import SIZE, draw_face

AGE_BANDS = ((4, 10), (4, 10), (14, 30), (14, 30), (31, 40), (41, 50), (51, 65), (60, 80))


def write_demo_dataset(directory: Path, people: int = 100) -> None:
    """Create `directory` atomically, with a photo of each of `people` persons in each of `AGE_BANDS`."""
    temp_path = directory.with_name(f".{directory.name}.draft")
    photo_directory = temp_path / "CACD2000"
    photo_directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for person in range(people):
        for serial, (age_min, age_max) in enumerate(AGE_BANDS, 1):
            age = int(rng.integers(age_min, age_max + 1))
            draw_face(person, age, serial).save(
                photo_directory / f"{age}_Drawn_{person}_{serial:04}.jpg", quality=90
            )

    original, other = (photo_directory / f"{age}_Drawn_0_{age:04}.jpg" for age in (25, 35))
    draw_face(0, 25, 25).save(original)
    draw_face(0, 35, 35).save(other)
    shutil.copy(original, photo_directory / "25_Drawn_0_0101.jpg")
    shutil.copy(other, photo_directory / "70_Drawn_0_0102.jpg")
    (photo_directory / "30_Drawn_1_0103.jpg").write_bytes(original.read_bytes()[:2000])
    Image.new("RGB", (SIZE, SIZE), "teal").save(photo_directory / "40_Drawn_2_0104.jpg")
    draw_face(3, 50, 105).save(photo_directory / "250_Drawn_3_0105.jpg")
    draw_face(4, 50, 106).save(photo_directory / "holiday.jpg")
    temp_path.rename(directory)
