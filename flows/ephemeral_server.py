"""A Prefect server that lasts for one command.

Prefect's own ephemeral server starts only after its client is imported, receives the terminal's SIGINT
before the run can report its final state, and outlives a killed run.
"""

import atexit
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import FaceageError
from ..runtime.environment import freeze_gc_after_imports
from .addresses import HOST
from .prefect_settings import has_api_url
from .processes import start_process_group
from .workspace import Workspace


@contextmanager
def ensure_prefect_server(workspace: Workspace) -> Iterator[None]:
    """Start a server for `workspace` unless one is configured. It is reachable once the block has ended.

    The server starts concurrently with the block, which should do the slow import of Prefect.
    """
    log_path = workspace.state_directory / "prefect.log"
    with workspace.get_lock("prefect"):  # Two servers must not migrate the database at once.
        is_configured = has_api_url(workspace)
        if not is_configured:
            _start_server(workspace, log_path)
        yield
        from prefect import get_client

        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                remedy = f"Check {client.api_url}" if is_configured else f"See {log_path}"
                raise FaceageError(f"The Prefect server does not respond ({error}). {remedy}")


def _start_server(workspace: Workspace, log_path: Path) -> None:
    stack = ExitStack()
    atexit.register(stack.close)  # Runs after Prefect's handlers have sent the last logs and events.
    with socket.create_server((HOST, 0)) as listener, log_path.open("a") as log:
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
        stack.enter_context(
            start_process_group(command, workspace.root, pass_fds=[listener.fileno()], stdout=log, stderr=log)
        )
        os.environ.update(PREFECT_API_URL=f"http://{HOST}:{listener.getsockname()[1]}/api", PREFECT_UI_URL="")


def _serve_api(listener: socket.socket) -> None:
    freeze_gc_after_imports()
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=True, final=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])


if __name__ == "__main__":
    _serve_api(socket.socket(fileno=int(sys.argv[1])))
