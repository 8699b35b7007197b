"""Turns a compiler's failure into a refusal, even where the compiler aborts the process.

A failed check in XLA calls abort(), which no Python handler can survive. So the compiler gets a thread of its own, and
a C handler parks whichever thread aborts, while the main one reports it.
"""

import atexit
import contextlib
import contextvars
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax

from common.io.errors import REFUSED, Refusal, is_out_of_memory

_FATAL = signal.SIGABRT, signal.SIGSEGV
_STACK_BYTES = 2**25  # Under `ulimit -s unlimited`, as on many clusters, a thread would get only 2 MiB.
_SIGACTION_BYTES = 256  # More than the struct takes. It is only saved and put back.

_compiling: futures.Future[Any] = futures.Future()


class _Crash(Exception):
    """The compiler aborted, or had a segmentation fault."""


def compile_or_refuse(compile_it: Callable[[], Any], what: str, platform: str) -> Any:
    """What `compile_it()` returns. A lack of memory is passed on, and so is an error of the Python that it traces."""
    try:
        return _in_own_thread(compile_it)
    except (jax.errors.JaxRuntimeError, _Crash) as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0][:400]
        raise Refusal(
            f"XLA could not compile {what} for the {platform.upper()}: {cause}\n"
            "  Another --config.precision, batch size or crop may compile, as may another version of JAX."
        ) from error


def _in_own_thread(compile_it: Callable[[], Any]) -> Any:
    global _compiling
    result: futures.Future[Any] = futures.Future()
    _compiling = result

    def work() -> None:
        try:
            result.set_result(compile_it())
        except BaseException as error:
            result.set_exception(error)

    with _parking_crashes():
        usual = threading.stack_size(_STACK_BYTES)
        threading.Thread(target=contextvars.copy_context().run, args=[work], name="compiler", daemon=True).start()
        threading.stack_size(usual)
        try:
            return result.result()
        finally:
            futures.wait([result])  # After a signal too: Python can't exit cleanly while XLA is at work.
            _compiling = futures.Future()  # Lets the executable be freed.


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _park(number: int) -> None:
    """The signal handler. It reports the crash to the main thread, and blocks the crashed one for ever."""
    atexit.register(os._exit, REFUSED)  # XLA would wait for this thread as it shuts down.
    with contextlib.suppress(futures.InvalidStateError):  # Several threads may crash.
        _compiling.set_exception(_Crash(f"the compiler crashed with {signal.Signals(number).name}."))
    threading.Event().wait()


@contextlib.contextmanager
def _parking_crashes() -> Iterator[None]:
    """Installs `_park` as the handler of the fatal signals."""
    libc = ctypes.CDLL(None)
    saved = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in _FATAL}
    for number, action in saved.items():
        libc.sigaction(number, None, action)
        libc.signal(number, _park)
    try:
        yield
    except _Crash:
        saved.clear()  # More of the compiler's threads may be about to crash.
        raise
    finally:
        for number, action in saved.items():
            libc.sigaction(number, action, None)
