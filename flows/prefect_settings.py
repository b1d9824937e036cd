"""Prefect's settings for a workspace: its home directory, and the server that prefect.toml names."""

import os
import tomllib

from ..errors import FaceageError
from .addresses import DEFAULT_PORTS, HOST
from .workspace import Workspace

SETTINGS_HEADER = "# Written by faceage, so that the prefect command finds the server of `faceage up`.\n"
# Without an API URL, the prefect command would start its own server, which sends analytics.
SERVER_SETTINGS = "[server]\nanalytics_enabled = false\nephemeral.enabled = false\n"


def configure_prefect(workspace: Workspace) -> None:
    """Change to the root of `workspace`, and keep Prefect's state in it. Call before importing Prefect."""
    os.chdir(workspace.root)
    clear_stale_api_url(workspace)
    home_directory = workspace.state_directory / "prefect"
    home_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        PREFECT_HOME=str(home_directory),
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
        PREFECT_SERVER_UI_STATIC_DIRECTORY=str(home_directory / "ui"),
        # By default, any web page that the user opens may call the server.
        PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS=f"http://{HOST}:{DEFAULT_PORTS['prefect']}",
    )


def clear_stale_api_url(workspace: Workspace) -> None:
    """Remove the API URL from the prefect.toml of `workspace`, unless `faceage up` is running."""
    if not workspace.is_locked("up"):
        write_api_url(workspace, None)


def write_api_url(workspace: Workspace, url: str | None) -> None:
    """Write prefect.toml with the API `url`, or with none. A file that the user wrote is left as it is."""
    if not has_user_settings(workspace):
        api_settings = f'[api]\nurl = "{url}"\n' if url else ""
        workspace.prefect_settings_path.write_text(SETTINGS_HEADER + SERVER_SETTINGS + api_settings)


def has_api_url(workspace: Workspace) -> bool:
    """Return whether `PREFECT_API_URL`, or the prefect.toml of `workspace`, names a server."""
    try:
        settings = tomllib.loads(workspace.prefect_settings_path.read_text())
    except tomllib.TOMLDecodeError as error:
        raise FaceageError(f"{workspace.prefect_settings_path} is not valid TOML: {error}") from error
    return bool(os.environ.get("PREFECT_API_URL") or settings.get("api", {}).get("url"))


def has_user_settings(workspace: Workspace) -> bool:
    """Return whether `workspace` has a prefect.toml that faceage did not write."""
    path = workspace.prefect_settings_path
    return path.exists() and not path.read_text().startswith(SETTINGS_HEADER)
