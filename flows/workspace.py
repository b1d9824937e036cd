"""The workspace: a directory with dvc.yaml, params.yaml and data/. Its paths, locks and pipeline list."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import FaceageError
from ..settings import RECIPES, Settings
from ..settings.custom_recipe import trust_settings
from ..settings.parsing import parse_settings
from ..storage.files import write_atomically
from ..storage.mlflow_store import get_store_uri
from .params import dump_yaml, parse_yaml
from .pipeline_list import PipelineList


def check_dataset_name(dataset: str) -> None:
    """Raise `FaceageError` unless `dataset` is safe in a path, a shell command and a model name."""
    if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", dataset, re.ASCII) or dataset.lower() == "raw":
        raise FaceageError(
            f"{dataset!r} cannot name a dataset. Start with a letter, use up to 64 letters, digits, "
            "- and _, and avoid 'raw'."
        )


@dataclass(frozen=True)
class Workspace:
    """The workspace in the absolute directory `root`. `workspace_setup.py` creates and upgrades one."""

    root: Path

    @classmethod
    def find(cls) -> Workspace:
        """Return the workspace that contains the current directory. Nothing is written."""
        for directory in (Path.cwd(), *Path.cwd().parents):
            workspace = cls(directory)
            if workspace.pipelines_path.is_file() and workspace.graph_path.is_file():
                return workspace
        raise FaceageError(f"{Path.cwd()} is not in a workspace. Create one with: faceage init")

    @property
    def original_root(self) -> Path:
        """`root`, or in the temporary copy of a DVC experiment, the root of the workspace that was copied."""
        dvc_root = os.environ.get("DVC_ROOT")
        return Path(dvc_root) if dvc_root and self.root.is_relative_to(Path(dvc_root, ".dvc")) else self.root

    @property
    def graph_path(self) -> Path:
        """DVC's stage graph."""
        return self.root / "dvc.yaml"

    @property
    def params_path(self) -> Path:
        """The user's settings."""
        return self.root / "params.yaml"

    @property
    def pipelines_path(self) -> Path:
        """The datasets and models for which the graph is instantiated."""
        return self.root / "pipelines.yaml"

    @property
    def prefect_settings_path(self) -> Path:
        """The settings that the `prefect` command reads."""
        return self.root / "prefect.toml"

    @property
    def state_directory(self) -> Path:
        """Locks, logs, caches and Prefect's database. DVC experiments share them."""
        return self.original_root / ".faceage"

    @property
    def work_root(self) -> Path:
        """The stages' unfinished work."""
        return self.root / ".faceage" / "work"

    @property
    def api_cache_directory(self) -> Path:
        """The cached responses of cloud APIs."""
        return self.state_directory / "answers"

    @property
    def tracking_uri(self) -> str:
        """`MLFLOW_TRACKING_URI`, or else the URI of the workspace's local MLflow store."""
        return os.environ.get("MLFLOW_TRACKING_URI") or get_store_uri(self.original_root)

    @property
    def registration_directory(self) -> Path:
        """The last `Registration` of each pipeline, as JSON files."""
        return self.root / ".faceage" / "registered"

    def get_raw_directory(self, dataset: str) -> Path:
        """Return the path of the photos of `dataset`."""
        check_dataset_name(dataset)
        return self.root / "data" / "raw" / dataset

    def get_dataset_directory(self, dataset: str) -> Path:
        """Return the directory of the stage outputs of `dataset`."""
        check_dataset_name(dataset)
        return self.root / "data" / dataset

    def require_outputs(self, dataset: str, *stages: str) -> list[Path]:
        """Return the output directories of `stages`, such as `judge` or `acgan/train`. Each must exist."""
        directories = [self.get_dataset_directory(dataset) / stage for stage in stages]
        for directory in directories:
            if not directory.exists():
                raise FaceageError(f"{directory} has not been made yet. First use faceage run or dvc repro.")
        return directories

    def get_registration_path(self, dataset: str, model: str) -> Path:
        """Return the JSON file with the last `Registration` of `model` on `dataset`."""
        return self.registration_directory / f"{model}-{dataset}.json"

    def get_lock(self, name: str) -> FileLock:
        """Return the interprocess lock `name`, not yet acquired."""
        return FileLock(self.state_directory / "locks" / f"{name}.lock")

    def is_locked(self, name: str) -> bool:
        """Return whether any process holds the lock `name`."""
        try:
            with self.get_lock(name).acquire(blocking=False):
                return False
        except Timeout:
            return True

    def read_settings(self, dataset: str) -> Settings:
        """Return the resolved settings of `dataset`, which are the output of its `settings` stage.

        A custom recipe in them is the workspace's own code, so this process is allowed to run it.
        """
        path = self.get_dataset_directory(dataset) / "settings.yaml"
        settings = parse_settings(parse_yaml(path.read_bytes(), str(path)), f"{path}: ")
        trust_settings(*vars(settings).values())
        return settings

    def write_settings(self, dataset: str, settings: Settings) -> None:
        """Write `settings` as the resolved settings of `dataset`."""
        with write_atomically(self.get_dataset_directory(dataset) / "settings.yaml") as temp_path:
            temp_path.write_text(dump_yaml(asdict(settings)), "utf-8")

    def read_pipelines(self) -> PipelineList:
        """Return the content of pipelines.yaml."""
        return PipelineList.read(self.pipelines_path)

    def add_pipeline(self, dataset: str, model: str) -> None:
        """Add the stages that train `model` on `dataset` to DVC's graph."""
        if model not in RECIPES:
            raise FaceageError(f"There is no model {model!r}. Choose from {', '.join(RECIPES)}.")
        with self.get_lock("pipelines"):
            pipeline_list = self.read_pipelines()
            pipeline_list.added.add(dataset)
            pipeline_list.pipelines[f"{model}-{dataset}"] = {"dataset": dataset, "model": model}
            pipeline_list.write(self.pipelines_path)

    def mark_private(self, dataset: str) -> None:
        """Keep `dvc push` from sending the crops of `dataset`."""
        with self.get_lock("pipelines"):
            pipeline_list = self.read_pipelines()
            pipeline_list.private.add(dataset)
            pipeline_list.write(self.pipelines_path)
