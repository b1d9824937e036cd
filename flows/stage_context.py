"""The settings and the directories of one stage's run on one dataset."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..settings import Settings
from ..storage.files import hash_files
from .params import parse_yaml
from .workspace import Workspace
from .workspace_setup import PACKAGE_DIRECTORY

CODE_PREFIX = "components/"


@dataclass(frozen=True)
class StageContext:
    """One run of `stage` on `dataset`. `model` is empty for a stage that all models share."""

    workspace: Workspace
    stage: str
    dataset: str
    model: str
    trial_settings: Settings | None = None  # Set for a sweep's trial that trains outside DVC.

    @cached_property
    def settings(self) -> Settings:
        """The dataset's resolved settings, as they were when first read."""
        return self.trial_settings or self.workspace.read_settings(self.dataset)

    @property
    def pipeline_name(self) -> str:
        """The name of the pipeline, and of its MLflow experiment and registered model."""
        return f"{self.model}-{self.dataset}"

    @property
    def work_root(self) -> Path:
        """The parent of this stage's work directories. DVC does not delete it before a rerun."""
        return self.workspace.work_root / self.dataset / self.model / self.stage

    @property
    def output_directory(self) -> Path:
        """Where the stage writes its output, which is moved under `data/` on success."""
        return self.work_root / "out"

    def get_dataset_output(self, stage: str) -> Path:
        """Return the output directory of `stage`, which all models share."""
        return self.workspace.get_dataset_directory(self.dataset) / stage

    def get_model_output(self, stage: str) -> Path:
        """Return the output directory of `stage` for this model."""
        return self.workspace.get_dataset_directory(self.dataset) / self.model / stage

    def list_code_dependencies(self) -> list[Path]:
        """Return the package's files and directories that dvc.yaml lists under this stage's `deps`."""
        graph = parse_yaml(self.workspace.graph_path.read_bytes(), "dvc.yaml")
        return [
            PACKAGE_DIRECTORY / path.removeprefix(CODE_PREFIX)
            for path in graph["stages"][self.stage]["do"]["deps"]
            if path.startswith(CODE_PREFIX)
        ]

    @cached_property
    def code_hash(self) -> str:
        """The hash of the stage's code dependencies."""
        return hash_files(*self.list_code_dependencies())
