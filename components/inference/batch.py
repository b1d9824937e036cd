"""`faceage age`: ages the files under some paths, and writes the results to a directory."""

import logging
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

from ..data.align.image_inputs import iter_numbered_stems, read_photos, truncate_stem
from ..data.ingest.file_walker import CorruptArchive, iter_disk_files, walk_files
from ..data.ingest.stage import is_photo
from ..errors import FaceageError
from ..progress import Progress
from ..runtime.parallel import MIN_TASKS_FOR_POOL, batch_by_size, map_on_processes
from .clip import Clip, check_video_target
from .face_selection import FaceSelector
from .media import VIDEO_SUFFIXES, get_output_suffix
from .model import Model, check_source_age
from .portrait import Portrait

PHOTOS_PER_TASK = 64

NamedFile = tuple[str, bytes]  # A path and its content.

logger = logging.getLogger(__name__)
_load_cached_model = cache(Model.load)


@dataclass(frozen=True)
class OutputOptions:
    """The options of `faceage age`. `ages` are the target ages in years."""

    ages: Sequence[int]
    face: FaceSelector = "largest"
    crop: bool = False
    strip: bool = False
    sweep: bool = False
    source_age: float | None = None

    def check_multi_frame(self) -> None:
        """Raise `FaceageError` unless these options apply to a file with several frames or pages."""
        if self.strip or self.sweep:
            raise FaceageError("--strip and --sweep apply only to a file with one image.")


@dataclass(frozen=True)
class _AgingResult:
    """The result for the input at `path`: temporary files by what follows the stem, or else an `error`."""

    path: str
    outputs: dict[str, Path] = field(default_factory=dict)
    error: FaceageError | None = None


def age_files(
    model: Model, paths: Sequence[Path], options: OutputOptions, output_directory: Path
) -> tuple[int, int]:
    """Age the photos and videos under `paths`, and return (aged count, total count). Failures are logged."""
    for age in options.ages:
        model.generator.check_age(age)
    check_source_age(options.source_age)
    if options.sweep and len(set(options.ages)) < 2:
        raise FaceageError("--sweep needs two different ages. Give --to twice.")

    photo_counts = [_count_photos(root, output_directory) for root in paths]
    photo_roots = [root for root, count in zip(paths, photo_counts, strict=True) if count]
    videos = [video for root in paths for video in _list_videos(root, output_directory)]
    total_count = sum(photo_counts) + len(videos)
    if not total_count:
        raise FaceageError(f"There are no photos or videos in {', '.join(map(str, paths))}.")
    progress = Progress("age", total_count if total_count > 1 else None, "files")
    aged_count = 0

    def report_failure(path: str, error: FaceageError) -> None:
        logger.warning(f"{path}: {error}")
        progress.advance()

    def iter_readable_photos() -> Iterator[NamedFile]:
        for path, content in read_photos(photo_roots, output_directory) if photo_roots else ():
            if isinstance(content, FaceageError):
                report_failure(path, content)
            else:
                yield path, content

    # Results are written here and then renamed, so that an interrupted run leaves no partial file.
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".faceage-", dir=output_directory) as temp_name:
        temp_directory = Path(temp_name)
        photo_results = _age_photos(model, options, temp_directory, iter_readable_photos())
        video_results = (_age_file(model, options, temp_directory, str(video), video) for video in videos)
        for result in chain(photo_results, video_results):
            if result.error:
                report_failure(result.path, result.error)
            else:
                _move_outputs(result.outputs, truncate_stem(result.path), output_directory)
                aged_count += 1
                progress.advance()
    return aged_count, progress.done


def _get_excluded_directory(root: Path, output_directory: Path) -> Path | None:
    return None if output_directory.resolve() == root.resolve() else output_directory


def _list_videos(root: Path, output_directory: Path) -> list[Path]:
    files = iter_disk_files(root, _get_excluded_directory(root, output_directory))
    return [Path(location) for name, location in files if Path(name).suffix.lower() in VIDEO_SUFFIXES]


def _count_photos(root: Path, output_directory: Path) -> int:
    """Return how many items `read_photos` yields for `root`, or 0 if `root` is a video."""
    if root.is_file() and root.suffix.lower() in VIDEO_SUFFIXES:
        return 0
    files = walk_files(root, _get_excluded_directory(root, output_directory))
    count = sum(isinstance(file, CorruptArchive) or is_photo(file) for file in files)
    return count or int(root.is_file())


def _age_photos(
    model: Model, options: OutputOptions, temp_directory: Path, photos: Iterable[NamedFile]
) -> Iterator[_AgingResult]:
    """Yield results in input order. On the CPU, a large batch runs in one process for each core."""
    tasks = batch_by_size(photos, PHOTOS_PER_TASK)
    first_tasks = list(islice(tasks, MIN_TASKS_FOR_POOL))
    all_tasks = chain(first_tasks, tasks)
    if len(first_tasks) < MIN_TASKS_FOR_POOL or model.device != "cpu":
        yield from (_age_file(model, options, temp_directory, *photo) for task in all_tasks for photo in task)
        return
    with tempfile.TemporaryDirectory() as model_directory:
        model.generator.save(Path(model_directory))
        for results in map_on_processes(
            partial(_run_task, model_directory, options, temp_directory), all_tasks
        ):
            yield from results


def _run_task(
    model_directory: str, options: OutputOptions, temp_directory: Path, photos: list[NamedFile], device: str
) -> list[_AgingResult]:
    model = _load_cached_model(model_directory, device)
    return [_age_file(model, options, temp_directory, *photo) for photo in photos]


def _age_file(
    model: Model, options: OutputOptions, temp_directory: Path, path: str, source: bytes | Path
) -> _AgingResult:
    outputs: dict[str, Path] = {}

    def open_output(ending: str) -> IO[bytes]:
        outputs[ending] = temp_directory / uuid.uuid4().hex
        return outputs[ending].open("w+b")

    try:
        if isinstance(source, Path):
            options.check_multi_frame()  # Also before the tracking pass of a video, which is slow.
            check_video_target(min(options.ages), options.crop)
        media = model.open_media(source, options.face, options.source_age)
        if not isinstance(media, Portrait):
            options.check_multi_frame()
        if isinstance(media, Clip):
            check_video_target(min(options.ages), options.crop)
        suffix = get_output_suffix(media.format, Path(path).suffix)
        for age in options.ages:
            with open_output(f"_{age}{suffix}") as stream:
                media.write(stream, age, options.crop)
        if options.strip and isinstance(media, Portrait):
            with open_output(f"_strip{suffix}") as stream:
                stream.write(media.original.encode(media.strip(options.ages)))
        if options.sweep and isinstance(media, Portrait):
            with open_output("_sweep.webp") as stream:
                stream.write(media.encode_sweep(min(options.ages), max(options.ages), options.crop))
    except FaceageError as error:
        return _AgingResult(path, error=error)
    return _AgingResult(path, outputs)


def _move_outputs(outputs: dict[str, Path], stem: str, output_directory: Path) -> None:
    """Name one input's `outputs`. If any name exists, all of them get the same number after `stem`."""
    stem = next(
        candidate
        for candidate in iter_numbered_stems(stem)
        if not any((output_directory / (candidate + ending)).exists() for ending in outputs)
    )
    for ending, temp_path in outputs.items():
        temp_path.replace(output_directory / (stem + ending))
