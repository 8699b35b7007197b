"""Gathers work from many clients into batches for the device."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Work = TypeVar("Work")
Result = TypeVar("Result")


class Batcher(Generic[Work, Result]):
    """Runs one batch at a time, on a thread of its own. It never waits for more work to fill a batch.

    `choose` takes all that waits, the oldest first, and gives the indices of the next batch. `run` gives a result for
    each piece of work in that batch.
    """

    def __init__(
        self, choose: Callable[[list[Work]], Sequence[int]], run: Callable[[list[Work]], Sequence[Result]]
    ) -> None:
        self._choose = choose
        self._run = run
        self._waiting: dict[Future[Result], Work] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, work: Work) -> Future[Result]:
        """Work whose future is cancelled before its turn is never run."""
        future: Future[Result] = Future()
        with self._changed:
            self._waiting[future] = work
            self._changed.notify()
        return future

    def close(self) -> None:
        """Finishes what waits."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
            self._take_turn()

    def _take_turn(self) -> None:
        with self._changed:
            futures = list(self._waiting)
            chosen = [futures[index] for index in self._choose(list(self._waiting.values()))]
            batch = {future: self._waiting.pop(future) for future in chosen}
        batch = {future: work for future, work in batch.items() if future.set_running_or_notify_cancel()}
        if not batch:
            return
        try:
            results = self._run(list(batch.values()))
        except Exception as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, result in zip(batch, results, strict=True):
                future.set_result(result)
