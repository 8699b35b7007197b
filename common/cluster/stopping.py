"""Lets a signal or a time limit end a run between two steps."""

import math
import signal
import threading
import time
from typing import Any, Self

from common import cluster
from common.io.errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_UNFINISHED = "training is done and saved, but the model is not finished. Run the same command again."


class StopRequest:
    """True once the job should save and exit. A second Ctrl-C ends it without saving.

    Before `defer` there is nothing to save, so a signal ends the job at once.
    """

    def __init__(self) -> None:
        self._started, self._deadline = time.monotonic(), math.inf
        self._deferred = False
        self._trained = False
        self._signals: set[int] = set()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            heeded = set(SIGNALS)
            if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # As under nohup.
                heeded.remove(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def defer(self, max_minutes: float) -> None:
        """The minutes count from the job's start, as a scheduler's do. 0 means no limit."""
        self._deferred, self._deadline = True, self._started + (60 * max_minutes or math.inf)

    def heed_at_once(self) -> None:
        """For work that follows the last save. A signal that has come already ends it too."""
        self._trained = True
        self._deferred = False
        self._deadline = math.inf
        if any(cluster.gather(bool(self._signals))):  # It also waits for the leader to save.
            raise Stopped(_UNFINISHED)

    def __bool__(self) -> bool:
        return bool(self._signals) or time.monotonic() > self._deadline

    def _handle(self, number: int, _: object) -> None:
        first, again = not self._signals, number in self._signals
        self._signals.add(number)
        if again and number == signal.SIGINT:
            raise KeyboardInterrupt
        if first and not self._deferred:
            if self._trained:
                raise Stopped(_UNFINISHED)
            raise Stopped(f"{signal.Signals(number).name} came before any new step. Run the same command again.")
