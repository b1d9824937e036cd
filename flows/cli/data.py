"""The commands that read datasets and photos."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ...errors import FaceageError
from ...settings import IngestSettings
from .options import Model, Photos, Sources

Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=HEADING", help="Read a field from this column, as in age=real_age."),
]

commands = typer.Typer()


@commands.command("add")
def add_dataset(name: str, paths: Sources, model: Model = "acgan", assignments: Columns = None) -> None:
    """Add directories, archives or label tables to the workspace as a dataset."""
    from ...data.ingest.stage import check_scan, scan_dataset
    from .. import datasets
    from ..params import resolve_settings
    from ..workspace import check_dataset_name
    from ..workspace_setup import open_workspace

    workspace = open_workspace()
    check_dataset_name(name)
    settings = _apply_column_assignments(resolve_settings(workspace.params_path, name).ingest, assignments)
    with datasets.link_temporary_dataset(paths, settings.columns) as raw_directory:
        scan = scan_dataset(raw_directory, settings)
        check_scan(scan, raw_directory)
    datasets.add_dataset(workspace, name, paths, settings.columns)
    if assignments:
        datasets.store_columns(workspace, name, settings.columns)
    workspace.add_pipeline(name, model)
    for note in scan.table_notes:
        print(note)
    print(f"Added {name}. Train on it with `faceage run {name} --model {model}` or `dvc repro`.")


@commands.command("inspect")
def inspect_dataset(
    paths: Sources,
    as_csv: Annotated[bool, Option("--csv", help="List every photo.")] = False,
    format_name: Annotated[str, Option("--format", help="Use only this reader.")] = "auto",
    assignments: Columns = None,
) -> None:
    """Show what would be read from a dataset."""
    from ...data.ingest.stage import check_archives, scan_dataset
    from ...data.ingest.summary import format_summary, write_records_csv
    from ..datasets import link_temporary_dataset

    settings = _apply_column_assignments(IngestSettings(format_name), assignments)
    with link_temporary_dataset(paths, settings.columns) as raw_directory:
        scan = scan_dataset(raw_directory, settings, decode=True)
        if as_csv:
            write_records_csv(sys.stdout, scan.faces)
        else:
            print(format_summary(scan.faces))
        for note in scan.table_notes:
            print(note, file=sys.stderr if as_csv else sys.stdout)
        check_archives(scan)


def _apply_column_assignments(settings: IngestSettings, assignments: list[str] | None) -> IngestSettings:
    """Return `settings` with the `--column` options in `columns`. An empty heading ignores the field."""
    columns = dict(settings.columns)
    for assignment in assignments or ():
        field, equals, heading = assignment.partition("=")
        if not equals:
            raise FaceageError(f"--column takes FIELD=HEADING, such as age=real_age, not {assignment!r}.")
        columns[field.strip()] = heading.strip() or None
    try:
        return replace(settings, columns=columns)
    except ValueError as error:
        raise FaceageError(f"--column: {error}.") from error


@commands.command("align")
def align_photos(
    paths: Photos,
    output_directory: Annotated[Path, Option("--out", help="The directory for the crops and faces.csv.")],
    size: Annotated[int, Option(min=32, max=1024, help="The width and height of a crop, in pixels.")] = 256,
    margin: Annotated[
        float | None, Option(min=0, max=1, help="As a fraction of the face's width; 0.3 by default.")
    ] = None,
) -> None:
    """Detect and align the largest face in any photos."""
    from ...data.align.batch import align_files
    from ...imaging.crop_spec import HEAD_MARGIN, CropSpec

    crop = CropSpec(size, HEAD_MARGIN if margin is None else margin)
    aligned_count, photo_count = align_files(paths, crop, output_directory)
    print(
        f"Aligned {aligned_count:,} of {photo_count:,} photos. {output_directory / 'faces.csv'} lists each."
    )
