"""`faceage up`: the Prefect server and the MLflow UI of a workspace, on loopback."""

import asyncio
import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..errors import FaceageError
from ..runtime.environment import get_no_proxy
from ..storage.files import write_json
from .addresses import DEFAULT_PORTS, HOST, get_mlflow_start_url, get_ports_path, has_tracking_server
from .prefect_settings import configure_prefect, has_user_settings, write_api_url
from .processes import start_process_group
from .workspace import Workspace

STARTUP_TIMEOUT_SECONDS = 180


def serve_workspace(workspace: Workspace, prefect_port: int | None, mlflow_port: int | None) -> None:
    """Run the servers and the deployments of `workspace` until a signal. A None port is chosen here."""
    if workspace.is_locked("up"):
        raise FaceageError("faceage up is already running in this workspace.")
    configure_prefect(workspace)
    if has_user_settings(workspace):
        raise FaceageError(
            f"{workspace.prefect_settings_path} was not written by faceage. Rename it to use faceage up."
        )
    ports = {"prefect": _select_port("prefect", prefect_port), "mlflow": _select_port("mlflow", mlflow_port)}
    prefect_url = f"http://{HOST}:{ports['prefect']}"
    os.environ.update(
        PREFECT_API_URL=f"{prefect_url}/api",
        PREFECT_SERVER_UI_API_URL="/api",
        PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS=prefect_url,
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    commands = {"prefect": ["prefect", "server", "start"]}
    if not has_tracking_server(workspace):
        store_options = ["--backend-store-uri", workspace.tracking_uri]
        commands["mlflow"] = ["mlflow", "server", "--workers", "1", *store_options]

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    with workspace.get_lock("up"), ExitStack() as stack, suppress(KeyboardInterrupt):
        processes = {}
        for name, command in commands.items():
            log = stack.enter_context(_get_log_path(workspace, name).open("w"))
            address_options = ["--host", HOST, "--port", str(ports[name])]
            processes[name] = stack.enter_context(
                start_process_group(command + address_options, workspace.root, stdout=log, stderr=log)
            )
        write_json(get_ports_path(workspace), ports)
        stack.callback(write_api_url, workspace, None)
        for name, process in processes.items():
            _wait_until_listening(workspace, name, process, ports[name])
        write_api_url(workspace, f"{prefect_url}/api")
        from .deployments import serve_deployments  # Prefect reads its settings when it is imported.

        asyncio.run(serve_deployments(workspace, _format_ready_message(workspace, prefect_url)))


def _format_ready_message(workspace: Workspace, prefect_url: str) -> str:
    command = "prefect deployment run acgan-pipeline/demo"
    if no_proxy := get_no_proxy():  # Prefect has no proxy setting that prefect.toml could hold.
        command = f"no_proxy={shlex.quote(no_proxy)} {command}"
    return (
        f"Prefect: {prefect_url}\n"
        f"MLflow:  {get_mlflow_start_url(workspace)}\n"
        f"Ready. In another terminal: {command}"
    )


def _get_log_path(workspace: Workspace, server_name: str) -> Path:
    return workspace.state_directory / f"{server_name}.log"


def _select_port(server_name: str, requested_port: int | None) -> int:
    """Return `requested_port`. Without one, return the default port, or any free port if that is in use."""
    for port in (requested_port,) if requested_port else (DEFAULT_PORTS[server_name], 0):
        with suppress(OSError), socket.create_server((HOST, port)) as probe:
            return probe.getsockname()[1]
    raise FaceageError(f"Port {requested_port} is in use. Choose another with --{server_name}-port.")


def _wait_until_listening(workspace: Workspace, name: str, process: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
            return
        time.sleep(0.2)
    raise FaceageError(f"The {name} server did not start. See {_get_log_path(workspace, name)}")
