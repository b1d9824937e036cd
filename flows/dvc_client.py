"""Querying DVC's graph, and running its stages. No other module imports DVC's `Repo`."""

import logging
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager

import networkx
from dvc.exceptions import DvcException
from dvc.repo import Repo

from ..errors import FaceageError
from .processes import start_process_group
from .workspace import Workspace

STAGE_ERROR_PREFIX = "Error: "
DVC_ERROR_PREFIX = "ERROR: "
TRACEBACK_HEADER = "Traceback (most recent call last)"
IGNORED_PREFIXES = (
    *("Running stage", "> faceage", "Updating lock", "Generating lock", "Use `dvc push`"),
    *("To track the changes", "To enable auto staging", "git add", "dvc config"),
)

logging.getLogger("dvc").setLevel(logging.WARNING)  # In this process, DVC would log each update of dvc.lock.


@contextmanager
def _open_repo(workspace: Workspace) -> Iterator[Repo]:
    try:
        # Stage names are relative to the current directory. `--wait-for-lock` has no public Python form.
        with chdir(workspace.root), Repo(_wait_for_lock=True) as repo:
            yield repo
    except DvcException as error:
        raise FaceageError(f"DVC: {error}") from error


def list_upstream_stages(workspace: Workspace, *targets: str) -> list[str]:
    """Return those of `targets` that exist, and their ancestors, topologically and in dvc.yaml's order."""
    with _open_repo(workspace) as repo:
        stages = repo.index.stages
        graph = repo.index.graph  # Its edges point from a stage to its dependencies.
        selected = {stage for stage in stages if stage.addressing in targets}
        selected = selected.union(*(networkx.descendants(graph, stage) for stage in selected))
        ordered = networkx.lexicographical_topological_sort(graph.subgraph(selected).reverse(), stages.index)
        return [stage.addressing for stage in ordered]


def find_changed_stages(workspace: Workspace, stages: Sequence[str]) -> set[str]:
    """Return those of `stages` whose command, dependencies or outputs differ from dvc.lock."""
    with _open_repo(workspace) as repo:
        return set(repo.status(targets=list(stages)))


def commit_stage(workspace: Workspace, stage_name: str, extra_arguments: Sequence[str] = ()) -> None:
    """Record in dvc.lock, and in the cache, a stage that this process ran.

    `extra_arguments` are appended to the recorded command. It then differs from the command in dvc.yaml,
    so the next `dvc repro` runs the stage again.
    """
    with _open_repo(workspace) as repo, repo.lock, repo.scm_context(quiet=True):
        (stage,) = repo.stage.collect(stage_name)
        if extra_arguments:
            stage.cmd += f" {shlex.join(extra_arguments)}"
        stage.save()
        stage.commit()
        stage.dump(update_pipeline=False)


def reproduce_stage(workspace: Workspace, stage: str, log_line: Callable[[str], None]) -> None:
    """Run `dvc repro` on `stage` alone, and call `log_line` with each line of its output.

    A failure raises `FaceageError` with the stage's own error message or exception, if it printed one.
    """
    command = ["dvc", "--wait-for-lock", "repro", "--single-item", stage]
    with start_process_group(
        command, workspace.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        error_lines, exception_line = _forward_output(process.stdout or (), log_line)
        exit_status = process.wait()
    if not exit_status:
        for line in error_lines:
            log_line(line)
    elif error_lines and error_lines[0].startswith(STAGE_ERROR_PREFIX):
        stage_lines = [line for line in error_lines if not line.startswith(DVC_ERROR_PREFIX)]
        raise FaceageError("\n".join(stage_lines).removeprefix(STAGE_ERROR_PREFIX))
    elif exception_line:
        raise FaceageError(f"{stage} raised {exception_line}")
    else:
        raise FaceageError("\n".join(error_lines) or f"{stage} ended with exit status {exit_status}.")


def _forward_output(lines: Iterable[str], log_line: Callable[[str], None]) -> tuple[list[str], str | None]:
    """Log `lines` up to the first error message. Return the rest, and the last traceback's exception."""
    error_lines: list[str] = []
    exception_line = None
    is_in_traceback = False
    for raw_line in lines:
        line = raw_line.strip()
        if not line or line.startswith(IGNORED_PREFIXES):
            continue
        if error_lines or line.startswith((STAGE_ERROR_PREFIX, DVC_ERROR_PREFIX)):
            error_lines.append(line)
            continue
        if is_in_traceback and not raw_line.startswith(" "):
            exception_line = line
            is_in_traceback = False
        is_in_traceback |= line.startswith(TRACEBACK_HEADER)
        log_line(line)
    return error_lines, exception_line
