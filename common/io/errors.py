"""The errors that a user can mend, and the commands' exit statuses."""

import difflib
import importlib.util
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

DONE = 0
CRASHED = 1  # A bug, with its traceback.
REFUSED = 2  # See `Refusal`.
STOPPED_EARLY = 75  # See `Stopped`. The same command goes on from the last checkpoint.
INTERRUPTED = 130  # Ctrl-C.

_OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|RESOURCE_EXHAUSTED.* (allocat(e|ing|ion) |hbm|base limit|to reserve )", re.IGNORECASE
)


class Refusal(Exception):
    """A fault that the user can mend. The message says what is wrong, where, and what to do.

    Commands print it without a traceback and exit with status 2.
    """


class BadFile(Refusal):
    """One example's file can't be used. Training goes on without it.

    `kind` is a few words that group such faults in a count, such as "missing file".
    """

    def __init__(self, file: str, kind: str, reason: str) -> None:
        super().__init__(file, kind, reason)
        self.file = file
        self.kind = kind
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


class Stopped(SystemExit):
    """A signal or a time limit ended the job early. It is no error: a script that doesn't catch it exits with 75."""

    def __init__(self, *message: object) -> None:
        super().__init__(*message)
        self.code = STOPPED_EARLY


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device ran out of memory.

    XLA's status RESOURCE_EXHAUSTED alone doesn't tell: a full disk, a quota and too many open files have it too.
    """
    by_xla = isinstance(error, RuntimeError | ValueError) and _OUT_OF_MEMORY.search(str(error))
    return bool(by_xla) or isinstance(error, MemoryError)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them all when none is near."""
    known = sorted(known)
    near = difflib.get_close_matches(name, known, n=1)
    if near:
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(known)}."


def require_extra(module: str, extra: str, use: str) -> None:
    """Refuses `use`, such as "reading a.parquet", if the `module` that one of Keel's extras installs is absent."""
    if importlib.util.find_spec(module) is None:
        raise Refusal(f"{use} needs {module}. In Keel's folder, run: pip install '.[{extra}]'")


def choose(table: Mapping[str, T], name: str, field: str) -> T:
    """`table[name]`, where `name` is the value that the user gave to the config's `field`."""
    if name not in table:
        raise Refusal(f"config.{field} can't be {name!r}. {suggest(name, table)}")
    return table[name]
