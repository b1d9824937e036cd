"""Child processes that are terminated, with their descendants, when their parent is done or killed."""

import os
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

TERMINATE_TIMEOUT_SECONDS = 10


@contextmanager
def start_process_group(
    command: Sequence[str], directory: Path, **options: Any
) -> Iterator[subprocess.Popen]:
    """Yield the process of `command`, run in `directory`, and terminate its process tree after the block.

    This environment's scripts are on its PATH, even if it is not activated. `options` go to `Popen`.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    # In a new session it gets no SIGINT from the terminal, so its descendants can still be listed on Ctrl-C.
    with (
        subprocess.Popen(
            command,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        ) as process,
        # A watchdog kills the process group when its stdin closes, which happens even on SIGKILL.
        subprocess.Popen(
            ["sh", "-c", f"read _; kill -KILL -{process.pid} 2>/dev/null"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        ),
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                _terminate_process_tree(psutil.Process(process.pid))


def _terminate_process_tree(parent: psutil.Process) -> None:
    processes = [parent, *parent.children(recursive=True)]
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                send_signal(process)
        processes = psutil.wait_procs(processes, TERMINATE_TIMEOUT_SECONDS)[1]
