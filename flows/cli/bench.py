"""`faceage bench`: benchmarks of faceage against baselines."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .inference import TrustCode
from .options import Json

commands = typer.Typer(help="Run a benchmark.", no_args_is_help=True)


@commands.command("align")
def bench_align(
    paths: Annotated[
        list[Path] | None, Argument(metavar="[PATH]...", help="By default, drawn faces.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time the align stage against a stock MTCNN().detect loop."""
    from ...benchmarks.alignment import benchmark_alignment

    _print_metrics(benchmark_alignment(paths or []), as_json)


@commands.command("train")
def bench_train(as_json: Json = False) -> None:
    """Time the papers' training steps against the same models in plain PyTorch."""
    from ...benchmarks.training import benchmark_training

    _print_metrics(benchmark_training(), as_json)


@commands.command("age")
def bench_age(
    photo: Annotated[Path | None, Argument(help="By default, a drawn face at 12 megapixels.")] = None,
    model: Annotated[str | None, Option(help="By default, an untrained fast ACGAN of 256 px.")] = None,
    as_json: Json = False,
    trust_code: TrustCode = False,
) -> None:
    """Time aging a photo, from file to file, against stock MTCNN detection alone."""
    from ...benchmarks.inference import benchmark_aging

    _print_metrics(benchmark_aging(model, photo), as_json)


@commands.command("video")
def bench_video(
    photo: Annotated[Path | None, Argument(help="The portrait to film. By default, a drawn face.")] = None,
    model: Annotated[str | None, Option(help="By default, an untrained fast ACGAN of 256 px.")] = None,
    frame_count: Annotated[int, Option("--frames", min=2, help="The length of the video.")] = 120,
    as_json: Json = False,
    trust_code: TrustCode = False,
) -> None:
    """Time aging a 1080p video against stock MTCNN detection alone, and measure flicker."""
    from ...benchmarks.video import benchmark_video

    _print_metrics(benchmark_video(model, photo, frame_count), as_json)


@commands.command("clean")
def bench_clean(name: str, seed: Annotated[int, Option(min=0)] = 0, as_json: Json = False) -> None:
    """Inject wrong labels into a copy of a dataset's table, and count how many cleaning rejects."""
    from ...benchmarks.cleaning import benchmark_label_noise
    from ..workspace import Workspace

    workspace = Workspace.find()
    ingest_directory, align_directory, measure_directory = workspace.require_outputs(
        name, "ingest", "align", "measure"
    )
    _print_metrics(
        benchmark_label_noise(
            workspace.read_settings(name).clean, ingest_directory, align_directory, measure_directory, seed
        ),
        as_json,
    )


@commands.command("identity")
def bench_identity(name: str, as_json: Json = False) -> None:
    """Measure the face verifier on a dataset's real pairs of one person at two ages."""
    from ...benchmarks.verification import benchmark_verification
    from ..workspace import Workspace

    _print_metrics(
        benchmark_verification(*Workspace.find().require_outputs(name, "ingest", "measure")), as_json
    )


def _print_metrics(metrics: dict, as_json: bool) -> None:
    print(json.dumps(metrics) if as_json else "\n".join(f"{key:38}{value}" for key, value in metrics.items()))
