"""The `faceage` command. Each subcommand imports what it needs, so that the others start quickly."""

import sys
from typing import Annotated

import typer
from typer import Option

from ...errors import FaceageError
from ...runtime.environment import configure_logging, freeze_gc_after_imports
from . import bench, data, evaluation, inference, pipeline

app = typer.Typer(
    help="From a face dataset, as published, to a registered and measured face-aging model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(pipeline.commands)
app.add_typer(data.commands)
app.add_typer(evaluation.commands)
app.add_typer(inference.commands)
app.add_typer(bench.commands, name="bench")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"faceage {version('faceage')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


def main() -> None:
    """Run the command line. An error in the input or the environment exits with its message alone."""
    freeze_gc_after_imports()
    configure_logging()
    try:
        app()
    except (FaceageError, OSError) as error:
        sys.exit(f"Error: {error}")
