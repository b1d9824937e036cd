"""Progress as log lines, which read the same in a terminal, in DVC and in Prefect."""

import logging
import time
from datetime import timedelta

LOG_INTERVAL_SECONDS = 10

logger = logging.getLogger(__name__)


class Progress:
    """Logs the count, rate and remaining time of `task`. `total` is None if it is unknown."""

    def __init__(self, task: str, total: int | None, unit: str, done: int = 0) -> None:
        self.task = task
        self.total = total
        self.unit = unit
        self.done = self.initial_count = done
        self.start_time = self.last_log_time = time.monotonic()

    def advance(self, count: int = 1) -> None:
        """Add `count` completed items. Logs every `LOG_INTERVAL_SECONDS`, and at the end."""
        self.done += count
        now = time.monotonic()
        if self.done != self.total and now - self.last_log_time < LOG_INTERVAL_SECONDS:
            return
        self.last_log_time = now
        rate = max(self.done - self.initial_count, 1) / max(now - self.start_time, 1e-6)
        speed = f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"
        if self.total is None:
            line = f"{self.done:,} {self.unit}, {speed}"
        else:
            remaining_time = timedelta(seconds=round((self.total - self.done) / rate))
            line = f"{self.done:,}/{self.total:,} {self.unit}, {speed}, {remaining_time} left"
        logger.info(f"{self.task}: {line}")
