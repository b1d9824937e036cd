"""Adding photos to a workspace as symlinks. Nothing is copied, and the originals are never modified."""

import io
import logging
import os
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ruamel.yaml import YAML

from ..data.ingest.columns import ColumnOverrides
from ..data.ingest.file_index import FileIndex
from ..data.ingest.file_walker import File, iter_disk_files, normalize_path
from ..data.ingest.label_table import iter_label_tables
from ..data.ingest.sources import SOURCES
from ..data.ingest.stage import read_label_file
from ..data.ingest.table_reader import TABLE_SUFFIXES
from ..errors import FaceageError
from ..storage.files import read_json, write_atomically, write_json
from .params import resolve_settings
from .workspace import Workspace

DEMO = "demo"
ADULT2CHILD = "adult2child"
ADULT2CHILD_SOURCES = ("utkface", "imdb-wiki", "cafe", "adience")
DOWNLOAD_INSTRUCTIONS = {name: reader.download_instructions for name, reader in SOURCES.items()} | {
    ADULT2CHILD: "any of UTKFace, IMDB-WIKI, CAFE and Adience (see docs/datasets.md)"
}
SOURCES_FILE = ".sources.json"  # In a directory of symlinks: the paths that `add_dataset` was given.

logger = logging.getLogger(__name__)


def require_dataset(workspace: Workspace, dataset: str) -> None:
    """Update the raw directory of `dataset`, or raise a `FaceageError` that says what to download."""
    raw_directory = workspace.get_raw_directory(dataset)
    if dataset == DEMO and not raw_directory.exists():
        from ..data.demo import write_demo_dataset

        logger.info("Drawing the demo's faces.")
        write_demo_dataset(raw_directory)
    if dataset == ADULT2CHILD and not raw_directory.exists():
        _join_adult2child(workspace)
    refresh_links(workspace, dataset)
    if raw_directory.is_file() or (raw_directory.is_dir() and any(iter_disk_files(raw_directory))):
        return
    instructions = f"Get {DOWNLOAD_INSTRUCTIONS[dataset]}. " if dataset in DOWNLOAD_INSTRUCTIONS else ""
    raise FaceageError(
        f"The dataset {dataset} is missing. {instructions}Put the files or archives in {raw_directory}, "
        f"or run: faceage add {dataset} PATH"
    )


def _join_adult2child(workspace: Workspace) -> None:
    """Join those of the paper's datasets that `workspace` has. CACD is only the test set."""
    present = [name for name in (*ADULT2CHILD_SOURCES, "cacd") if workspace.get_raw_directory(name).exists()]
    if set(present) & set(ADULT2CHILD_SOURCES):
        logger.info(f"Making {ADULT2CHILD} from {', '.join(present)}.")
        add_dataset(workspace, ADULT2CHILD, [workspace.get_raw_directory(name) for name in present])


def add_dataset(
    workspace: Workspace, dataset: str, paths: Sequence[Path], columns: ColumnOverrides | None = None
) -> None:
    """Link `paths` as `dataset`, replacing symlinks but never a file. `columns` is `ingest.columns`."""
    raw_directory = workspace.get_raw_directory(dataset)
    is_in_place = [path.resolve() for path in paths] == [raw_directory.resolve()]
    if is_in_place and not find_directory_symlinks(raw_directory):
        return
    is_real_directory = raw_directory.is_dir() and not raw_directory.is_symlink()
    if raw_directory.is_file() or (is_real_directory and not _has_only_symlinks(raw_directory)):
        raise FaceageError(
            f"{raw_directory} holds files of its own. Put the new ones there too, or choose another name."
        )
    raw_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=raw_directory.parent) as temp_directory:
        new_directory = Path(temp_directory, "new")
        _link_paths(paths, new_directory, columns or {})
        absolute_paths = [_make_absolute(path) for path in paths]
        # Paths inside the raw directory cease to exist when it is replaced.
        if not new_directory.is_symlink() and not any(
            path.is_relative_to(raw_directory) for path in absolute_paths
        ):
            write_json(new_directory / SOURCES_FILE, list(map(str, absolute_paths)))
        if raw_directory.is_symlink() or raw_directory.exists():
            raw_directory.rename(Path(temp_directory, "old"))
        new_directory.rename(raw_directory)


def refresh_links(workspace: Workspace, dataset: str) -> None:
    """Link the files that have appeared in the paths added as `dataset`, and unlink those that are gone."""
    raw_directory = workspace.get_raw_directory(dataset)
    if not (raw_directory / SOURCES_FILE).is_file():
        return
    paths = list(map(Path, read_json(raw_directory / SOURCES_FILE)))
    if missing := [path for path in paths if not path.exists()]:
        logger.warning(f"{missing[0]} no longer exists, so {dataset} is not checked for new photos.")
        return
    if dataset == ADULT2CHILD:  # It links to other datasets, which may have new photos too.
        for path in paths:
            if path.parent == raw_directory.parent:
                refresh_links(workspace, path.name)
    for _, location in list(iter_disk_files(raw_directory)):
        if not os.access(location, os.F_OK):
            Path(location).unlink(missing_ok=True)
    _link_files(paths, raw_directory, resolve_settings(workspace.params_path, dataset).ingest.columns)


def store_columns(workspace: Workspace, dataset: str, columns: ColumnOverrides) -> None:
    """Set `datasets.<dataset>.ingest.columns` in params.yaml to `columns`, keeping the file's comments."""
    yaml = YAML()
    yaml.width = 1000
    yaml.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    section = document = yaml.load(workspace.params_path) or {}
    for key in ("datasets", dataset, "ingest"):
        section[key] = (section.get(key) or {}).copy()  # A copy, since an alias may share the mapping.
        section = section[key]
    section["columns"] = dict(columns)
    with write_atomically(workspace.params_path) as temp_path:
        yaml.dump(document, temp_path)


@contextmanager
def link_temporary_dataset(paths: Sequence[Path], columns: ColumnOverrides | None = None) -> Iterator[Path]:
    """Yield a raw directory for `paths`, laid out as by `add_dataset`. `columns` is `ingest.columns`."""
    if len(paths) == 1 and not _is_table(paths[0]):
        yield paths[0]
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        raw_directory = Path(temp_directory, "dataset")
        _link_paths(paths, raw_directory, columns or {})
        try:
            yield raw_directory
        except FaceageError as error:
            raise FaceageError(
                str(error).replace(str(raw_directory), " and ".join(map(str, paths)))
            ) from error


def find_directory_symlinks(directory: Path) -> list[Path]:
    """Return the symlinks to directories under `directory`. DVC follows only symlinks to files."""
    subdirectories = (Path(parent, name) for parent, names, _ in os.walk(directory) for name in names)
    return [path for path in subdirectories if path.is_symlink() and not path.name.startswith(".")]


def _has_only_symlinks(directory: Path) -> bool:
    files = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return all(file.is_symlink() or file == directory / SOURCES_FILE for file in files)


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - unlike `resolve`, this keeps a symlink's own name


def _link_paths(paths: Sequence[Path], destination: Path, columns: ColumnOverrides) -> None:
    """Create `destination` as a symlink to a single directory, or else as a directory of symlinks."""
    if missing := [path for path in paths if not path.exists()]:
        raise FaceageError(f"{missing[0]} does not exist.")
    if len(paths) == 1 and paths[0].is_dir() and not find_directory_symlinks(paths[0]):
        destination.symlink_to(paths[0].resolve())
    else:
        destination.mkdir()
        _link_files(paths, destination, columns)


def _link_files(paths: Sequence[Path], destination: Path, columns: ColumnOverrides) -> None:
    """Create the missing symlinks in `destination` to the files of `paths`."""
    paths = list(map(_make_absolute, paths))
    names = [path.name for path in paths]
    table_directories = {path.parent for path in paths if _is_table(path)}
    for number, path in enumerate(paths, 1):
        if _is_table(path) and len(table_directories) > 1:  # Their relative paths could collide.
            parent = destination / str(number) / path.parent.name
        else:
            parent = destination / str(number) if names.count(path.name) > 1 else destination
        if path.is_dir() and len(paths) > 1:
            parent /= path.name
        for name, location in (
            _iter_table_files(path, columns, destination)
            if _is_table(path)
            else iter_disk_files(path, destination)
        ):
            link = parent / name
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):  # Another command is refreshing the same dataset.
                    link.symlink_to(Path(location).resolve())


def _is_table(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(TABLE_SUFFIXES)


def _iter_table_files(
    table_path: Path, columns: ColumnOverrides, excluded_directory: Path
) -> Iterator[tuple[str, str]]:
    """Yield the link name and target of the table file `table_path`, and of each photo that it lists."""
    yield table_path.name, str(table_path)
    directory = table_path.parent
    file = File(table_path.name, table_path.stat().st_size, partial(io.FileIO, table_path))
    unresolved = []
    for table in iter_label_tables({file.path: read_label_file(file, columns)}, columns):
        for reference in dict.fromkeys(cells["path"] for _, cells in table.iter_rows() if cells.get("path")):
            # macOS and Windows use different Unicode normalization forms.
            spellings = dict.fromkeys(
                [reference, *(unicodedata.normalize(form, reference) for form in ("NFC", "NFD"))]
            )
            location = next(filter(os.path.isfile, (directory / spelling for spelling in spellings)), None)
            if location:
                yield (
                    "/".join(part for part in normalize_path(reference).split("/") if part != ".."),
                    str(location),
                )
            else:
                unresolved.append((table, reference))
    if unresolved:
        locations = {
            normalize_path(name): location
            for name, location in iter_disk_files(directory, excluded_directory)
        }
        index = FileIndex(list(locations))
        names = (table.find_photo(index, reference) for table, reference in unresolved)
        yield from ((name, locations[name]) for name in names if name)
