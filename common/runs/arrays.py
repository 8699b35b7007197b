"""Writes and reads a flat dictionary of named arrays with Orbax, in a local folder of any name."""

import asyncio
import contextlib
import functools
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from common.io.console import leaving_logging_alone
from common.layers.network import Arrays

with leaving_logging_alone():
    import orbax.checkpoint as ocp

P = ParamSpec("P")
T = TypeVar("T")

_PLAIN_PATH = re.compile(r"[\w/.=,+-]+", re.ASCII)


def _off_the_main_thread(function: Callable[P, T]) -> Callable[P, T]:
    """A signal's handler may raise anywhere in the main thread, and asyncio's loops don't survive that quietly."""

    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments, **options).result()

    return run


@_off_the_main_thread
def save_arrays(folder: Path, arrays: Arrays) -> None:
    handler = _WaitingHandler()
    try:
        with _plainly_named(folder) as name, _orbax(handler) as orbax:
            orbax.save(name, args=ocp.args.PyTreeSave(arrays))
    finally:
        if handler.failed_writes:  # The cause of anything else that Orbax has raised.
            raise handler.failed_writes[0]


@_off_the_main_thread
def load_arrays(folder: Path) -> Arrays:
    with _plainly_named(folder) as name, _orbax(_WaitingHandler()) as orbax:
        return orbax.restore(name, args=ocp.args.PyTreeRestore())


class _WaitingHandler(ocp.type_handlers.NumpyHandler):
    """Lets every read or write end before one that failed is reported.

    Orbax's own closes its event loop at the first failure, and each array that is still under way
    then prints an "Event loop is closed" traceback.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failed_writes: list[Exception] = []

    async def _open_and_write(self, *arguments: Any, **options: Any) -> None:
        try:
            await super()._open_and_write(*arguments, **options)
        except Exception as error:
            self.failed_writes.append(error)

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any] | None = None) -> list[np.ndarray]:
        read = super().deserialize
        results = await asyncio.gather(*(read([info]) for info in infos), return_exceptions=True)
        arrays: list[np.ndarray] = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """`folder`, or a link to it if its path is unusual: Orbax takes one for a glob, and TensorStore for a URL."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(folder.parent, target_is_directory=True)
        yield link / folder.name


def _orbax(numpy_handler: _WaitingHandler) -> ocp.Checkpointer:
    """A checkpointer that works in this process alone, without waiting for the others."""
    logging.getLogger("absl").addFilter(_is_not_duplicate)
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    usual = [(kind, ocp.type_handlers.get_type_handler(kind)) for kind in (np.number, jax.Array)]
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, numpy_handler), *usual)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_not_duplicate(record: logging.LogRecord) -> bool:
    """A log filter. Orbax's threads log the traceback of each error that they go on to raise."""
    return not (record.exc_info and "orbax" in Path(record.pathname).parts)
