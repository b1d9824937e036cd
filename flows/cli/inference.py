"""The commands that use a trained model."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ...errors import FaceageError
from ...settings.custom_recipe import TRUST_VARIABLE
from ...storage.files import write_csv
from .options import Photos

GENERATOR_HELP = "An exported directory, or a URI such as models:/acgan-utkface@champion."
PARTIAL_FAILURE_STATUS = 3  # 1 is any other error, and 2 a usage error.

commands = typer.Typer()


def _grant_code_trust(is_trusted: bool) -> bool:
    """Record the consent in the environment, which worker processes inherit."""
    if is_trusted:
        os.environ[TRUST_VARIABLE] = "1"
    return is_trusted


TrustCode = Annotated[
    bool,
    Option("--trust-code", callback=_grant_code_trust, help="Run the code of a model with a custom recipe."),
]


@commands.command("age")
def age_faces(
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Photos, videos, directories or archives.")
    ],
    ages: Annotated[
        list[int], Option("--to", metavar="AGE", help="A target age in years. Repeat it for more.")
    ],
    model: Annotated[str, Option(help=GENERATOR_HELP)],
    output_directory: Annotated[
        Path, Option("--out", help="The directory for <stem>_<age>.<ext>. No file is overwritten.")
    ],
    source_age: Annotated[
        int | None,
        Option("--from", metavar="AGE", help="The present age in years. By default it is estimated."),
    ] = None,
    face: Annotated[str, Option(help="largest, all, or a number, counted from the left.")] = "largest",
    crop: Annotated[bool, Option("--crop", help="Write the aligned face alone.")] = False,
    strip: Annotated[bool, Option("--strip", help="Also write the ages side by side.")] = False,
    sweep: Annotated[bool, Option("--sweep", help="Also write an animation through the ages.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Age the faces in photos and videos. The exit status is 3 if only some files could be aged."""
    from ...inference.batch import OutputOptions, age_files
    from ...inference.face_selection import parse_face
    from ...inference.model import Model

    options = OutputOptions(list(dict.fromkeys(ages)), parse_face(face), crop, strip, sweep, source_age)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Removes temporary files.
    aged_count, total_count = age_files(Model.load(model), paths, options, output_directory)
    if not aged_count:
        raise FaceageError("No file could be aged.")
    print(f"Aged {aged_count:,} of {total_count:,} files into {output_directory}")
    if aged_count < total_count:
        raise typer.Exit(PARTIAL_FAILURE_STATUS)


@commands.command("estimate")
def print_age_estimates(
    paths: Photos,
    model: Annotated[
        str, Option(help="An age estimator's directory or URI, such as models:/age-judge-utkface@champion.")
    ],
) -> None:
    """Print path,age for the largest face in each photo."""
    from ...inference.estimate import estimate_ages

    estimates = list(estimate_ages(paths, model))
    write_csv(sys.stdout, ("path", "age"), ((estimate.path, estimate.age) for estimate in estimates))
    rejected = [estimate for estimate in estimates if estimate.age is None]
    for estimate in rejected:
        print(f"{estimate.path}: {estimate.rejection_reason}", file=sys.stderr)
    if len(rejected) == len(estimates):
        raise FaceageError("No photo has a usable face.")


@commands.command("export")
def export_generator(
    model: Annotated[str, Argument(help=GENERATOR_HELP)],
    output_directory: Annotated[Path, Option("--out", help="A new or empty directory.")],
    trust_code: TrustCode = False,
) -> None:
    """Write a model's weights, card and ONNX graph to a directory."""
    from ...inference.export import export_model

    export_model(model, output_directory)
    print(f"Exported {model} to {output_directory}")


@commands.command("app")
def serve_web_page(
    models: Annotated[
        list[str] | None,
        Option("--model", help=f"{GENERATOR_HELP} By default, all in the workspace's registry."),
    ] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="By default 7860, if it is free.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Serve a web page on this machine for aging photos, until Ctrl-C."""
    from ...inference.app import serve_app
    from ...storage.model_uri import list_registered_generators

    models = models or list_registered_generators()
    if not models:
        raise FaceageError(
            "No model is registered here. Train one with faceage run, or name one with --model."
        )
    serve_app(models, port)
