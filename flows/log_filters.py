"""Filters that keep Prefect's log from repeating an error message."""

import logging

from prefect.exceptions import FailedRun


def install_duplicate_error_filters() -> None:
    """Drop two of the three copies of a failed task's message, and the traceback of Prefect's own code."""
    logging.getLogger("prefect.task_runs").addFilter(lambda record: "Failed(" not in record.getMessage())
    for name in ("prefect.flow_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(lambda record: not _is_failed_run_traceback(record))


def hide_final_state_message() -> None:
    """Hide a flow run's final state on the console, where the command prints it. The server still gets it."""
    logging.getLogger("EventsWorker").setLevel(logging.ERROR)  # It would log its queue's length at exit.
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: not _is_final_state_message(record))


def _is_failed_run_traceback(record: logging.LogRecord) -> bool:
    return bool(record.exc_info and isinstance(record.exc_info[1], FailedRun))


def _is_final_state_message(record: logging.LogRecord) -> bool:
    return record.name == "prefect.flow_runs" and "Finished in state" in record.getMessage()
