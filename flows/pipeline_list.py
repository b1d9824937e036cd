"""pipelines.yaml: the datasets and models for which dvc.yaml is instantiated."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import FaceageError
from ..settings import RECIPES
from ..storage.files import write_atomically
from .params import dump_yaml, parse_yaml, require_mapping

HEADER = (
    "# What dvc.yaml runs for. `faceage add` and every run add to it; delete an entry to stop running it.\n"
    "# `dvc push` skips the crops of `private` datasets. faceage derives the crop remotes from that list.\n"
)
LOCAL_REMOTE = "local-only"
DEFAULT_REMOTE = ""


@dataclass
class PipelineList:
    """The field names are the file's keys. `pipelines` has each pipeline's `dataset` and `model`, by name."""

    added: set[str] = field(default_factory=set)
    private: set[str] = field(default_factory=set)
    pipelines: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> PipelineList:
        """Return the validated content of `path`. A section whose last entry was deleted is empty."""
        content = require_mapping(parse_yaml(path.read_bytes(), path.name), path.name)
        pipelines = require_mapping(content.get("pipelines"), f"{path.name}: pipelines")
        for name, entry in pipelines.items():
            is_valid = isinstance(entry, dict) and isinstance(entry.get("dataset"), str)
            if not is_valid or str(entry.get("model")) not in RECIPES:
                raise FaceageError(f"{path.name}: pipelines.{name} needs a dataset and a known model.")
        return cls(_read_names(path, content, "added"), _read_names(path, content, "private"), pipelines)

    def write(self, path: Path) -> bool:
        """Write the list to `path`, unless that already has the same values. Return whether it did."""
        # DVC can interpolate an output's `remote`, but not its `push` flag.
        content = {
            "added": sorted(self.added),
            "private": sorted(self.private),
            "crop_remotes": {dataset: self._get_crop_remote(dataset) for dataset in self.added},
            "pipelines": {
                name: entry | {"crop_remote": self._get_crop_remote(entry["dataset"])}
                for name, entry in self.pipelines.items()
            },
        }
        if path.exists() and parse_yaml(path.read_bytes(), path.name) == content:
            return False
        with write_atomically(path) as temp_path:
            temp_path.write_text(HEADER + dump_yaml(content), "utf-8")
        return True

    def _get_crop_remote(self, dataset: str) -> str:
        return LOCAL_REMOTE if dataset in self.private else DEFAULT_REMOTE


def _read_names(path: Path, content: dict, key: str) -> set[str]:
    names = content.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FaceageError(f"{path.name}: {key} should be a list of datasets, such as [cacd, utkface].")
    return set(names)
