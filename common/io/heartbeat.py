"""Progress inside one large input, where a count of files would stand still."""

import time

from common.io.console import clock, log

QUIET_SECONDS = 10.0


class Heartbeat:
    """Logs a line every `QUIET_SECONDS`, so work that ends sooner says nothing."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._done = 0.0
        self._started = time.monotonic()
        self._last_line_time = self._started

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._last_line_time < QUIET_SECONDS:
            return
        self._last_line_time = now
        if not self._total:
            log.info(f"{self._label}: {self._done:,.0f} {self._unit}")
            return
        left = (now - self._started) * max(self._total - self._done, 0) / self._done
        log.info(f"{self._label}: {self._done:,.0f}/{self._total:,} {self._unit}  ETA {clock(left)}")
