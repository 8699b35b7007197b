"""Traces a few steps, for TensorBoard's profile plugin or Perfetto."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from common import cluster
from common.io.console import log

_WARM_UP = 10
_STEPS = 5


class Profiler(contextlib.ExitStack):
    """Traces five of the run's `steps`, after a warm-up, into `folder`. It does nothing without a folder.

    In a cluster, only the leader is traced.
    """

    def __init__(self, folder: Path | None, steps: range) -> None:
        super().__init__()
        self._folder = folder
        self._steps = range(0)
        if folder and cluster.is_leader():
            self._steps = steps[: _WARM_UP + _STEPS][-_STEPS:]  # A short run has a shorter warm-up.

    def before(self, step: int, state: Any) -> None:
        """Call it before each step. It starts or ends the trace, once the devices have finished `state`."""
        if self._steps and step in (self._steps.start, self._steps.stop):
            jax.block_until_ready(state)
            self.close()
            if step in self._steps:
                self.enter_context(self._trace())

    @contextlib.contextmanager
    def _trace(self) -> Iterator[None]:
        with jax.profiler.trace(str(self._folder), create_perfetto_trace=True):
            yield
        log.info(f"A trace from step {self._steps.start:,} on is in {self._folder}")
