"""The commands that evaluate, compare and promote trained models."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ...errors import FaceageError
from ...storage.files import require_empty_directory
from .options import Model

commands = typer.Typer()

ReportDirectory = Annotated[Path, Option("--out", help="A new directory for the report.")]


@commands.command("evaluate")
def evaluate_model(
    dataset: Annotated[str, Argument(metavar="NAME", help="The dataset that the model was trained on.")],
    output_directory: ReportDirectory,
    model: Model = "acgan",
    test_paths: Annotated[
        list[Path] | None, Option("--on", metavar="PATH", help="Test on this dataset instead.")
    ] = None,
    precomputed_options: Annotated[
        list[str] | None, Option("--beside", metavar="NAME=DIR", help="Also score another method's outputs.")
    ] = None,
) -> None:
    """Test a model on another dataset, or together with other methods' outputs."""
    from ...evaluation.evaluators import Evaluators
    from ...evaluation.external_dataset import evaluate_on_dataset
    from ..datasets import link_temporary_dataset
    from ..params import resolve_settings
    from ..workspace import Workspace

    require_empty_directory(output_directory)
    precomputed_directories = {}
    for option in precomputed_options or ():
        method_name, separator, directory = option.partition("=")
        if not separator:
            raise FaceageError(f"--beside takes NAME=DIR, such as snapchat=outputs, not {option!r}.")
        precomputed_directories[method_name] = Path(directory)
    workspace = Workspace.find()
    estimator_directory, generator_directory, shard_directory = workspace.require_outputs(
        dataset, "judge", f"{model}/train", f"{model}/shard"
    )
    settings = resolve_settings(workspace.params_path, dataset)
    evaluators = Evaluators.load(settings, estimator_directory, workspace.api_cache_directory)
    test_name = ", ".join(path.name for path in test_paths) if test_paths else "its test split"
    with link_temporary_dataset(test_paths) if test_paths else nullcontext() as raw_directory:
        evaluate_on_dataset(
            settings,
            f"{model}-{dataset} on {test_name}",
            evaluators,
            generator_directory=generator_directory,
            shard_directory=shard_directory,
            raw_directory=raw_directory,
            precomputed_directories=precomputed_directories,
            output_directory=output_directory,
        )
    print(f"Wrote {output_directory / 'report.html'}")


@commands.command("compare")
def compare_stored_models(
    model_names: Annotated[
        list[str],
        Argument(
            metavar="MODEL MODEL...", help="Model directories or MLflow URIs. The first is the reference."
        ),
    ],
    output_directory: ReportDirectory,
    dataset: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Supplies the test faces and the evaluators. Needed if there are several."
        ),
    ] = None,
) -> None:
    """Score stored models under one age estimator and on the same faces."""
    require_empty_directory(output_directory)
    if len(set(model_names)) < max(2, len(model_names)):
        raise FaceageError("compare takes two or more different models, each named once.")

    from ...data.crop_dataset import CropDataset
    from ...evaluation.comparison import load_compared_model, write_comparison
    from ...evaluation.evaluators import Evaluators
    from ..params import resolve_settings
    from ..workspace import Workspace

    workspace = Workspace.find()
    if not dataset:
        datasets = sorted(workspace.read_pipelines().added)
        if len(datasets) != 1:
            raise FaceageError(
                "Choose the test faces with --dataset NAME. "
                f"This workspace has: {', '.join(datasets) or 'none'}."
            )
        dataset = datasets[0]
    settings = resolve_settings(workspace.params_path, dataset)
    models = {name: load_compared_model(name, settings.compute) for name in model_names}
    pipeline = models[model_names[0]].generator.model_name
    estimator_directory, shard_directory = workspace.require_outputs(dataset, "judge", f"{pipeline}/shard")
    conclusions = write_comparison(
        settings.evaluate,
        f"Comparison on the test split of {dataset}",
        Evaluators.load(settings, estimator_directory, workspace.api_cache_directory),
        CropDataset(shard_directory / "test"),
        models,
        output_directory,
    )
    print(*conclusions, f"Wrote {output_directory / 'report.html'}", sep="\n")


@commands.command("promote")
def promote_model(
    uri: Annotated[str, Argument(metavar="models:/NAME/VERSION", help="A registered version.")],
) -> None:
    """Move the alias champion to a version. It stays there until a newly trained version beats it."""
    match = re.fullmatch(r"models:/([^/@]+)/(\d+)", uri)
    if not match:
        raise FaceageError(f"promote takes a version such as models:/acgan-cacd/2, not {uri!r}.")

    from mlflow import MlflowClient, MlflowException

    from ...tracking.champion import promote_version
    from ..workspace import Workspace

    client = MlflowClient(Workspace.find().tracking_uri)
    try:
        promote_version(
            client, client.get_model_version(*match.groups()), "it was chosen with faceage promote"
        )
    except MlflowException as error:
        raise FaceageError(
            f"MLflow cannot promote {uri}: {error.message}. `faceage up` shows the versions."
        ) from error
