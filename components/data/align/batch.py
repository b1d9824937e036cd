"""`faceage align`: alignment of any photos, written as JPEG files and a CSV table."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from ...imaging.crop_spec import CropSpec
from ...progress import Progress
from ...settings import ComputeSettings
from ...storage.files import require_empty_directory, write_atomically, write_csv
from .image_inputs import iter_numbered_stems, read_photos, truncate_stem
from .stage import KeyedImage, align_in_parts

HEADER = ("path", "crop", *(f"{axis}{point}" for point in range(1, 6) for axis in "xy"), "rejected")
NO_LANDMARKS = [None] * 10


def align_files(paths: Sequence[Path], crop: CropSpec, output_directory: Path) -> tuple[int, int]:
    """Write the largest face of each photo under `paths`, framed as `crop`, to `output_directory`.

    Returns the number of aligned photos and the total number of photos.
    """
    require_empty_directory(output_directory)
    rows: list[list] = []
    used_names: set[str] = set()
    for photo in chain.from_iterable(iter_aligned_photos(paths, crop, excluded_directory=output_directory)):
        output_directory.mkdir(parents=True, exist_ok=True)
        if photo["rejected"]:
            rows.append([photo["path"], None, *NO_LANDMARKS, photo["rejected"]])
        else:
            name = _reserve_file_name(photo["path"], used_names)
            (output_directory / name).write_bytes(photo["image"])
            # As in MTCNN's output, the origin is the center of the first pixel.
            rows.append([photo["path"], name, *(round(value - 0.5, 2) for value in photo["landmarks"]), None])
    with (
        write_atomically(output_directory / "faces.csv") as temp_path,
        temp_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        write_csv(stream, HEADER, sorted(rows, key=lambda row: row[0]))
    return len(used_names), len(rows)


def iter_aligned_photos(
    paths: Sequence[Path], crop: CropSpec, excluded_directory: Path | None = None
) -> Iterator[list[dict]]:
    """Yield batches of rows for the largest face of each photo under `paths`, framed as `crop`.

    A row has `path` and `rejected` and, unless it is rejected, the other columns of `ALIGNED_SCHEMA`.
    A subdirectory equal to `excluded_directory` is skipped.
    """
    unreadable_rows: list[dict] = []
    progress = Progress("align", None, "photos")
    for part in align_in_parts(
        _iter_readable_photos(paths, excluded_directory, unreadable_rows),
        crop,
        ComputeSettings(),
        max_faces=1,
    ):
        yield part.rename_columns({"digest": "path"}).to_pylist()
        progress.advance(part.num_rows)
    yield unreadable_rows


def _iter_readable_photos(
    paths: Sequence[Path], excluded_directory: Path | None, unreadable_rows: list[dict]
) -> Iterator[KeyedImage]:
    for path, data in read_photos(paths, excluded_directory):
        if isinstance(data, bytes):
            yield path, data
        else:
            unreadable_rows.append({"path": path, "rejected": data.reason})


def _reserve_file_name(path: str, used_names: set[str]) -> str:
    stem = truncate_stem(path).lstrip("=+-@") or "face"
    names = (f"{candidate}.jpg" for candidate in iter_numbered_stems(stem))
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name
