"""Resolving a model argument, which is a directory or an MLflow URI, to a local directory."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import FaceageError
from ..settings import RECIPES
from .mlflow_store import DATABASE_FILE, get_store_uri, relocate_artifact_paths
from .model_directory import METADATA_FILE

MLFLOW_SCHEMES = ("models:/", "runs:/")
NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # The second is for an alias.

_tracking_uri_lock = threading.Lock()


@contextmanager
def download_model(model: str) -> Iterator[Path]:
    """Yield `model` if it is a directory. Otherwise download that MLflow URI to a temporary directory."""
    if Path(model).is_dir():
        yield Path(model)
        return
    if not model.startswith(MLFLOW_SCHEMES):
        raise FaceageError(f"{model} is neither a directory nor an MLflow URI such as models:/NAME@champion.")
    import mlflow

    with tempfile.TemporaryDirectory() as temp_directory:
        with _use_registry(model):
            try:
                directory = mlflow.artifacts.download_artifacts(model, dst_path=temp_directory)
            except mlflow.MlflowException as error:
                if error.error_code in NOT_FOUND_CODES:
                    _report_existing_versions(model)
                raise
        yield Path(directory)


def _report_existing_versions(model: str) -> None:
    """If the URI `model` names a registered model, raise an error that lists the versions which it has."""
    import mlflow

    match = re.fullmatch(r"models:/([\w.-]+)([@/])([\w-]+)", model)
    if not match:
        return
    name, separator, reference = match.groups()
    versions = sorted(
        int(item.version) for item in mlflow.MlflowClient().search_model_versions(f"name = '{name}'")
    )
    if not versions or reference in map(str, versions):
        return
    newest = f"models:/{name}/{versions[-1]}"
    kind = "alias" if separator == "@" else "version"
    remedy = f", or set the alias: faceage promote {newest}" if reference == "champion" else "."
    raise FaceageError(
        f"{name} has no {kind} {reference}. Its versions are {', '.join(map(str, versions))}. "
        f"Use {newest}{remedy}"
    )


@contextmanager
def _use_registry(resource: str) -> Iterator[None]:
    """Use the workspace's registry unless one is configured. By default MLflow would create an empty one.

    `resource` names what is requested, for error messages.
    """
    import mlflow

    with _tracking_uri_lock, ExitStack() as stack:
        if not (mlflow.is_tracking_uri_set() or "MLFLOW_REGISTRY_URI" in os.environ):
            databases = (directory / DATABASE_FILE for directory in (Path.cwd(), *Path.cwd().parents))
            database = next(filter(Path.is_file, databases), None)
            if not database:
                raise FaceageError(
                    "There is no registry here. Use a workspace that has trained a model, "
                    "or set MLFLOW_TRACKING_URI."
                )
            relocate_artifact_paths(database.parent)
            # `download_artifacts` resolves models:/ URIs only through the global tracking URI.
            mlflow.set_tracking_uri(get_store_uri(database.parent))
            stack.callback(mlflow.set_tracking_uri, None)  # type: ignore[arg-type]  # None unsets it.
        try:
            yield
        except mlflow.MlflowException as error:
            raise FaceageError(f"MLflow cannot retrieve {resource}: {error.message}") from error


def find_model_directory(directory: Path) -> Path | None:
    """Return the model directory in `directory` (an export, a stage output or an MLflow model), or None."""
    candidates = directory, directory / "model", directory / "artifacts" / "model"
    return next((path for path in candidates if (path / METADATA_FILE).is_file()), None)


@contextmanager
def open_model_directory(model: str) -> Iterator[Path]:
    """Yield the local directory that holds the `model.json` of `model`, a directory or an MLflow URI."""
    with download_model(model) as directory:
        model_directory = find_model_directory(directory)
        if not model_directory:
            raise FaceageError(f"{model} is not a faceage model: it has no {METADATA_FILE}.")
        try:
            yield model_directory
        except FaceageError as error:
            if directory == Path(model):
                raise
            # Name the URI in the message, not the temporary directory.
            raise FaceageError(str(error).replace(str(model_directory), model)) from error


def list_registered_generators() -> list[str]:
    """Return the URIs of the registered generators: aliases first, and then every version, newest first."""
    import mlflow

    with _use_registry("the registered models"):
        client = mlflow.MlflowClient()
        models = [model for model in client.search_registered_models() if model.name.split("-")[0] in RECIPES]
        versions = [
            version for model in models for version in client.search_model_versions(f"name = '{model.name}'")
        ]
    champions = [f"models:/{model.name}@{alias}" for model in models for alias in model.aliases]
    versions.sort(key=lambda version: -version.creation_timestamp)
    return champions + [f"models:/{version.name}/{version.version}" for version in versions]
