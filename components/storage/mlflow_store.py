"""A workspace's local MLflow store: a SQLite database, and an artifact directory beside it."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from ..errors import FaceageError
from .files import sync_files

DATABASE_FILE = "mlflow.db"
ARTIFACTS_DIRECTORY = "mlruns"
DATABASE_TIMEOUT_SECONDS = 60
PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
FORMAT_1_MODULE = "startup.py"  # Only the package that format 1 models bundle has this module.


def get_store_uri(directory: Path) -> str:
    """Return the tracking URI of the store in `directory`, which need not exist yet."""
    if match := re.search(r"\?|%[0-9A-Fa-f]{2}", str(directory)):
        raise FaceageError(f"MLflow would misread the {match[0]} in {directory}. Rename the directory.")
    return f"sqlite:///{directory / DATABASE_FILE}"


def upgrade_store(directory: Path) -> None:
    """Adapt the store in `directory`, if there is one, to its location and to this release."""
    relocate_artifact_paths(directory)
    for model_directory in directory.glob(f"{ARTIFACTS_DIRECTORY}/*/models/*/artifacts"):
        upgrade_bundled_code(model_directory)


def relocate_artifact_paths(directory: Path) -> None:
    """Point the database in `directory` at the artifacts beside it, after a move or a copy.

    MLflow stores absolute paths, and its client cannot change them.
    """
    path = directory / DATABASE_FILE
    if not path.exists():
        return
    try:
        with closing(sqlite3.connect(path, timeout=DATABASE_TIMEOUT_SECONDS)) as database, database:
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'").fetchone():
                _update_path_columns(database, directory / ARTIFACTS_DIRECTORY)
    except sqlite3.DatabaseError as error:
        raise FaceageError(f"{path} cannot be used: {error}.") from error


def _update_path_columns(database: sqlite3.Connection, artifacts_directory: Path) -> None:
    experiments = database.execute("SELECT experiment_id, artifact_location FROM experiments").fetchall()
    for experiment_id, old_path in experiments:
        new_path = artifacts_directory / str(experiment_id)
        is_local = old_path.endswith(f"/{ARTIFACTS_DIRECTORY}/{experiment_id}")
        if is_local and old_path != str(new_path) and new_path.is_dir():
            for table, column in PATH_COLUMNS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": old_path, "new": str(new_path)},
                )


def upgrade_bundled_code(model_directory: Path) -> None:
    """Replace format 1's `code/faceage` in the logged model `model_directory` with the running package.

    That code cannot load MTCNN under current torch. The weights and the model's script do not change.
    The copy is complete before it is renamed into use, and the next call finishes an interrupted upgrade.
    """
    code_directory = model_directory / "code" / "faceage"
    new_directory = code_directory.with_name(".faceage.new")
    old_directory = code_directory.with_name(".faceage.old")
    if (code_directory / FORMAT_1_MODULE).exists():
        shutil.rmtree(new_directory, ignore_errors=True)
        copy_package(new_directory)
        sync_files(new_directory)
        code_directory.rename(old_directory)
    if old_directory.exists():
        if new_directory.exists():
            new_directory.rename(code_directory)
        shutil.rmtree(old_directory)


def copy_package(destination: Path) -> None:
    """Copy the running package, without `flows`, to the new directory `destination`."""
    package_directory = Path(__file__).parents[1]
    shutil.copytree(package_directory, destination, ignore=shutil.ignore_patterns("__pycache__", "flows"))
