"""Copying a run's directories to workers on nodes that do not have the workspace.

The workspace stays the only persistent copy, so a run on a cluster resumes as a local one does.
"""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..storage.files import write_atomically

UPLOAD_INTERVAL_SECONDS = 10

type FileStats = dict[Path, tuple[int, int]]  # The size and modification time of each relative path.


class WorkspaceFileServer:
    """A Ray actor on the node that has the workspace."""

    def list_files(self, directory: Path) -> FileStats:
        return _list_files(directory)

    def read_file(self, path: Path) -> bytes:
        return path.read_bytes()

    def write_file(self, path: Path, data: bytes) -> None:
        _write_file(path, data)

    def delete_file(self, path: Path) -> None:
        path.unlink(missing_ok=True)


def start_file_server() -> Any:
    """Return the handle of a `WorkspaceFileServer` on this node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(WorkspaceFileServer).options(num_cpus=0, scheduling_strategy=this_node).remote()


@contextmanager
def sync_directory(server: Any, directory: Path, upload: bool = False) -> Iterator[Path]:
    """Yield a local copy of the `server`'s `directory`. With `upload`, changes are sent back periodically."""
    import ray

    with tempfile.TemporaryDirectory(prefix="faceage-") as temp_directory, ThreadPoolExecutor(1) as pool:
        copy = Path(temp_directory)
        for name in ray.get(server.list_files.remote(directory)):
            _write_file(copy / name, ray.get(server.read_file.remote(directory / name)))
        stop_event = threading.Event()
        uploader = (
            pool.submit(_upload_changes, server, copy, _list_files(copy), directory, stop_event)
            if upload
            else None
        )
        try:
            yield copy
        finally:
            stop_event.set()
            if uploader:
                uploader.result()


def _upload_changes(
    server: Any, copy: Path, uploaded: FileStats, directory: Path, stop_event: threading.Event
) -> None:
    import ray

    is_last = False
    while not is_last:
        is_last = stop_event.wait(UPLOAD_INTERVAL_SECONDS)
        current = _list_files(copy)
        # A checkpoint goes last, so that the files of the steps before it are already there.
        for name in sorted(current, key=lambda name: name.suffix == ".pt"):
            if uploaded.get(name) != current[name]:
                with suppress(FileNotFoundError):
                    ray.get(server.write_file.remote(directory / name, (copy / name).read_bytes()))
        ray.get([server.delete_file.remote(directory / name) for name in uploaded.keys() - current])
        uploaded = current


def _list_files(directory: Path) -> FileStats:
    stats = {}
    for path in directory.rglob("[!.]*"):
        with suppress(FileNotFoundError):  # An old checkpoint can be deleted meanwhile.
            if path.is_file():
                stats[path.relative_to(directory)] = path.stat().st_size, path.stat().st_mtime_ns
    return stats


def _write_file(path: Path, data: bytes) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(data)
