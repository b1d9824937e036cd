"""Process-wide settings: environment variables, logging and garbage collection.

Libraries read these variables when they are imported, and child processes inherit them.
"""

import atexit
import gc
import logging
import os
import sys
from urllib.request import getproxies

PACKAGE_NAME = __name__.partition(".")[0]
LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
MAX_TIMEOUT_SECONDS = 2_000_000  # httpcore passes milliseconds to poll() as a 32-bit integer.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
WARNING_PREFIX = "Warning: "


def configure_libraries() -> None:
    """Set the variables that the Python API needs: no telemetry, and timeouts that httpcore accepts."""
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1"
    )
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > MAX_TIMEOUT_SECONDS:
            os.environ[name] = str(MAX_TIMEOUT_SECONDS)


def configure_pipeline_libraries() -> None:
    """Set the further variables of the `faceage` command and the Prefect flows."""
    os.environ.update(
        DO_NOT_TRACK="1",
        DVC_NO_ANALYTICS="1",
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
    )
    # OpenMP's default spin is 60 times as long, which is costly when another process uses a core.
    # With a shorter one, torch's threads sleep between the operators of a step.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if no_proxy := get_no_proxy():
        os.environ.update(NO_PROXY=no_proxy, no_proxy=no_proxy)


def get_no_proxy() -> str | None:
    """Return `NO_PROXY` with the loopback hosts added, or None if no request would go to a proxy."""
    proxies = getproxies()
    hosts = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if not proxies or "*" in hosts:
        return None
    return ",".join(dict.fromkeys([*hosts, *LOOPBACK_HOSTS]))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = WARNING_PREFIX if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"{prefix}{self.format(record)}\n")
        sys.stderr.flush()


def configure_logging() -> None:
    """Write the package's log records to standard error. Only processes that faceage owns call this."""
    logger = logging.getLogger(PACKAGE_NAME)
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def freeze_gc_after_imports() -> None:
    """Exclude imported modules from garbage collection, which takes a third of a large import's time."""
    module_count = 0

    def freeze_new_modules(phase: str, _: dict) -> None:
        nonlocal module_count
        if phase == "start" and module_count != len(sys.modules):
            module_count = len(sys.modules)
            gc.freeze()

    def unfreeze_modules() -> None:
        gc.callbacks.remove(freeze_new_modules)
        if "triton" in sys.modules:  # Its nanobind types are reported as leaks if they are frozen at exit.
            gc.unfreeze()

    gc.callbacks.append(freeze_new_modules)
    atexit.register(unfreeze_modules)
