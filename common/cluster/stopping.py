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
        self._started = time.monotonic()
        self._deadline = math.inf
        self._deferred = False
        self._trained = False
        self._signals: set[int] = set()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handled = set(SIGNALS)
            if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # As under nohup.
                handled.remove(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in handled}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def defer(self, max_minutes: float) -> None:
        """From now on a signal only sets the request, which the loop checks between steps.

        So does the end of `max_minutes`, which count from the job's start, as a scheduler's do. 0 means no limit.
        """
        self._deferred = True
        self._deadline = self._started + 60 * max_minutes if max_minutes else math.inf

    def heed_at_once(self) -> None:
        """Undoes `defer`, for the work after the last checkpoint. Raises if a signal has already come."""
        self._trained = True
        self._deferred = False
        self._deadline = math.inf
        if self.was_signalled():  # It also waits for the leader to save.
            raise Stopped(_UNFINISHED)

    def was_signalled(self) -> bool:
        """Whether any process of the job was."""
        return any(cluster.gather(bool(self._signals)))

    def __bool__(self) -> bool:
        return bool(self._signals) or time.monotonic() > self._deadline

    def _handle(self, number: int, _: object) -> None:
        is_first = not self._signals
        is_repeated = number in self._signals
        self._signals.add(number)
        if is_repeated and number == signal.SIGINT:
            raise KeyboardInterrupt
        if is_first and not self._deferred:
            if self._trained:
                raise Stopped(_UNFINISHED)
            raise Stopped(f"{signal.Signals(number).name} came before any new step. Run the same command again.")
