"""Shares passes of the model among the devices. Each pass runs alone on one, so their number changes no result."""

import collections
import contextlib
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from common.hardware import sharding
from common.layers.network import Weights

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(function: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> Iterator[Result]:
    """`map`, with so many calls under way in threads. `items` are taken in the caller's thread, as they are needed."""
    if at_once == 1:
        yield from map(function, items)
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(at_once) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == at_once:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Replicas:
    """Lends each device to one thread at a time. A device gets its copy of the weights when it is first needed."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.devices = list(devices)
        self._copies: dict[jax.Device, tuple[Weights, Weights]] = {}  # The original, and its copy there.
        self._idle: queue.LifoQueue[jax.Device] = queue.LifoQueue()  # So that passes in turn compile only once.
        for device in reversed(self.devices):
            self._idle.put(device)

    @contextlib.contextmanager
    def borrowed(self, weights: Weights) -> Iterator[Weights]:
        """`weights` on a device that is idle. It waits for one."""
        device = self._idle.get()
        try:
            if device not in self._copies or self._copies[device][0] is not weights:
                self._copies[device] = weights, sharding.share(weights, [device])
            yield self._copies[device][1]
        finally:
            self._idle.put(device)
