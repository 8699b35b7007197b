"""Writes and reads a flat dictionary of named arrays with Orbax, in a local folder of any name."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from common.network import Arrays

_PLAIN_PATH = re.compile(r"[\w/.=,+-]+", re.ASCII)


def save_arrays(folder: Path, arrays: Arrays) -> None:
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=_alone())
    with _plainly_named(folder) as name, ocp.Checkpointer(handler, multiprocessing_options=_alone()) as orbax:
        orbax.save(name, args=ocp.args.StandardSave(arrays))


def load_arrays(folder: Path) -> Arrays:
    usual = [(kind, ocp.type_handlers.get_type_handler(kind)) for kind in (np.number, jax.Array)]
    readers = ocp.type_handlers.create_type_handler_registry((np.ndarray, _PatientReader()), *usual)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone(), type_handler_registry=readers)
    with _plainly_named(folder) as name, ocp.Checkpointer(handler, multiprocessing_options=_alone()) as orbax:
        return orbax.restore(name, args=ocp.args.PyTreeRestore())


class _PatientReader(ocp.type_handlers.NumpyHandler):
    """Lets every read end before it reports one that failed.

    Orbax's own closes its event loop at the first failure, and each read that is still under way
    then prints an "Event loop is closed" traceback.
    """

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
    """Orbax takes a path for a glob pattern and TensorStore for a URL, so they get a link to any unusual one."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(folder.parent, target_is_directory=True)
        yield link / folder.name


def _alone() -> ocp.options.MultiprocessingOptions:
    me = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
