"""Creating a workspace, and upgrading one to the running release."""

import shutil
from pathlib import Path

import faceage

from ..errors import FaceageError
from ..settings.parsing import RECIPE_DIRECTORY
from ..storage.files import hash_bytes, write_atomically
from ..storage.mlflow_store import get_store_uri, upgrade_store
from .pipeline_list import LOCAL_REMOTE, PipelineList
from .workspace import Workspace

PACKAGE_DIRECTORY = Path(faceage.__file__).resolve().parent
TEMPLATE_DIRECTORY = Path(__file__).with_name("template")
TEMPLATE_NAMES = {
    "params.yaml": "params.yaml",
    ".dvc/config": "dvc-config",
    ".dvc/.gitignore": "dvc-gitignore",
    ".dvcignore": "dvcignore",
    ".gitignore": "gitignore",
}
GRAPH_HEADER = "# faceage keeps this file up to date, until you edit it: {}\n"


def create_workspace(root: Path) -> Workspace:
    """Return the workspace in `root`, after creating the files that it lacks. Nothing is overwritten."""
    from dvc.scm import Git

    workspace = Workspace(root.absolute())
    get_store_uri(workspace.root)  # Rejects a path that would otherwise fail at the first training.
    if not workspace.pipelines_path.exists():
        for name in ("dvc.yaml", "params.yaml", "components"):
            if (root / name).exists():
                raise FaceageError(f"{root} already has its own {name}. Choose another directory.")
        PipelineList().write(workspace.pipelines_path)
    for name, template_name in TEMPLATE_NAMES.items():
        path = root / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(TEMPLATE_DIRECTORY / template_name, path)
    (root / "data" / "raw").mkdir(parents=True, exist_ok=True)
    if not (root / ".git").exists():
        Git.init(str(root)).close()
    upgrade_workspace(workspace)
    return workspace


def open_workspace() -> Workspace:
    """Return the workspace that contains the current directory, after `upgrade_workspace`."""
    workspace = Workspace.find()
    upgrade_workspace(workspace)
    return workspace


def upgrade_workspace(workspace: Workspace) -> bool:
    """Adapt `workspace` to its location and to the running release. Return whether its graph changed.

    This updates the links, the local MLflow store, pipelines.yaml, and dvc.yaml unless the user edited it.
    """
    with workspace.get_lock("pipelines"):
        _create_recipe_directory(workspace)
        _link_package(workspace)
        _link_original_photos(workspace)
        _add_local_remote(workspace)
        upgrade_store(workspace.original_root)
        is_list_changed = workspace.read_pipelines().write(workspace.pipelines_path)
        return _update_graph(workspace) or is_list_changed


def _create_recipe_directory(workspace: Workspace) -> None:
    """DVC fails on a dependency that is missing, and warns of an empty one."""
    placeholder = workspace.root / RECIPE_DIRECTORY / ".gitkeep"
    if not placeholder.exists():
        placeholder.parent.mkdir(exist_ok=True)
        placeholder.touch()


def _link_package(workspace: Workspace) -> None:
    link = workspace.root / "components"
    if link.resolve() != PACKAGE_DIRECTORY and (link.is_symlink() or not link.exists()):
        with write_atomically(link) as temp_path:
            temp_path.symlink_to(PACKAGE_DIRECTORY)


def _link_original_photos(workspace: Workspace) -> None:
    """A DVC experiment's temporary copy has only the files that Git or DVC tracks."""
    link = workspace.root / "data" / "raw"
    if workspace.root != workspace.original_root and not link.exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(workspace.original_root / "data" / "raw")


def _add_local_remote(workspace: Workspace) -> None:
    """Define the DVC remote of private crops. It is the cache itself, so a push to it copies nothing."""
    dvc_directory = workspace.root / ".dvc"
    if LOCAL_REMOTE not in (dvc_directory / "config").read_text("utf-8"):
        from dvc.config import Config

        with Config(str(dvc_directory)).edit("repo") as config:
            config["remote"][LOCAL_REMOTE] = {"url": str(dvc_directory / "cache")}


def _update_graph(workspace: Workspace) -> bool:
    template = (TEMPLATE_DIRECTORY / "graph.yaml").read_text("utf-8")
    if workspace.graph_path.exists():
        text = workspace.graph_path.read_text("utf-8")
        body = text.partition("\n")[2]
        is_edited = text != _prepend_checksum(body)
        if is_edited or body == template:
            return False
    with write_atomically(workspace.graph_path) as temp_path:
        temp_path.write_text(_prepend_checksum(template), "utf-8")
    return True


def _prepend_checksum(graph: str) -> str:
    return GRAPH_HEADER.format(hash_bytes(graph.encode())) + graph
