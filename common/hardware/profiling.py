"""Traces a few steps, for TensorBoard's profile plugin or Perfetto."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from common import cluster
from common.io.console import log

_WARM_UP, _STEPS = 10, 5


class Profiler(contextlib.ExitStack):
    """Does nothing without a `folder`. In a cluster, the leader alone is traced."""

    def __init__(self, folder: Path | None, steps: range) -> None:
        super().__init__()
        self._folder = folder
        self._steps = steps[: _WARM_UP + _STEPS][-_STEPS:] if folder and cluster.is_leader() else range(0)

    def before(self, step: int, state: Any) -> None:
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
