"""Ending the Prefect and MLflow runs whose process was killed before it could report a final state.

An active run has a marker file, and its process holds a lock. The operating system releases the lock of a
killed process, so a marker without a held lock belongs to an abandoned run.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal
from uuid import UUID

from ..tracking.run_logger import mark_training_killed
from .workspace import Workspace

type Service = Literal["mlflow", "prefect"]

MLFLOW_TIMEOUT_SECONDS = 20

logger = logging.getLogger(__name__)


@contextmanager
def mark_run_active(workspace: Workspace, service: Service, key: str) -> Iterator[None]:
    """Mark a run as active during the block. `key` is an MLflow training key or a Prefect flow run ID."""
    marker = _get_marker_directory(workspace, service) / key
    marker.parent.mkdir(parents=True, exist_ok=True)
    with workspace.get_lock(f"active/{key}"):
        marker.touch()
        yield
        marker.unlink()  # After an exception, the marker stays, so that the final state is checked.


def end_abandoned_mlflow_runs(workspace: Workspace) -> None:
    """Give the status KILLED to each abandoned MLflow run of `workspace`."""
    end_run = partial(mark_training_killed, workspace.tracking_uri)
    # MLflow's client retries for minutes when its server is down.
    thread = threading.Thread(target=_end_abandoned_runs, args=(workspace, "mlflow", end_run), daemon=True)
    thread.start()
    thread.join(MLFLOW_TIMEOUT_SECONDS)


def end_abandoned_prefect_runs(workspace: Workspace) -> None:
    """Give the state Crashed to each abandoned Prefect flow run of `workspace`, and to its running task."""
    _end_abandoned_runs(workspace, "prefect", _mark_flow_run_crashed)


def _end_abandoned_runs(workspace: Workspace, service: Service, end_run: Callable[[str], None]) -> None:
    for marker in _get_marker_directory(workspace, service).glob("*"):
        if workspace.is_locked(f"active/{marker.name}"):
            continue
        try:
            end_run(marker.name)
        except Exception as error:  # The marker stays, and the next run tries again.
            logger.warning("An interrupted %s run could not be marked as ended: %.200s", service, error)
        else:
            marker.unlink(missing_ok=True)


def _mark_flow_run_crashed(flow_run_id: str) -> None:
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.states import Crashed

    message = "Its process was killed. Repeat the command to resume."
    run_filter = FlowRunFilter(id=FlowRunFilterId(any_=[UUID(flow_run_id)]))
    with get_client(sync_client=True) as client:
        for task_run in client.read_task_runs(flow_run_filter=run_filter):
            if task_run.state and not task_run.state.is_final():
                client.set_task_run_state(task_run.id, Crashed(message=message), force=True)
        for flow_run in client.read_flow_runs(flow_run_filter=run_filter):
            if flow_run.state and not flow_run.state.is_final():
                client.set_flow_run_state(flow_run.id, Crashed(message=message), force=True)


def _get_marker_directory(workspace: Workspace, service: Service) -> Path:
    return workspace.state_directory / "active" / service
