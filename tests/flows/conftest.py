import sys

import pytest

from faceage.flows import cli
from faceage.flows.workspace_setup import create_workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A new workspace, with the current directory inside it."""
    new_workspace = create_workspace(tmp_path / "workspace")
    monkeypatch.chdir(new_workspace.root / "data")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return new_workspace


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs `faceage` in this process, and returns its error message or else its output."""

    def run_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["faceage", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code or capsys.readouterr().out

    return run_arguments
