"""Messages and progress bars, which all go to standard error."""

import contextlib
import datetime
import errno
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self, cast

import rich.console
import rich.progress

log = logging.getLogger("keel")


class _StandardError:
    """Standard error, which falls silent rather than end a run once its terminal, pipe or disk has gone."""

    def write(self, text: str) -> None:
        if sys.stderr is None:
            return
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            _discard(sys.stderr)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return sys.stderr is not None and sys.stderr.isatty()

    @property
    def encoding(self) -> str | None:
        return getattr(sys.stderr, "encoding", None)


_console = rich.console.Console(
    file=cast(IO[str], _StandardError()), markup=False, highlight=False, emoji=False, soft_wrap=True
)


class _Handler(logging.Handler):
    """Prints through rich, so that a message lands above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _console.print(prefix + record.getMessage())


def show_messages() -> None:
    """Sends `log` to standard error. Only commands call this: a library leaves logging alone."""
    log.handlers = [_Handler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    """Shows messages during the block, unless the program has set up logging, which then gets them as usual."""
    handlers = log.handlers
    level = log.level
    propagate = log.propagate
    if not log.hasHandlers():
        show_messages()
    try:
        with leaving_logging_alone():
            yield
    finally:
        log.handlers = handlers
        log.propagate = propagate
        log.setLevel(level)


def print_result(text: str) -> None:
    """Prints on standard output. It is no fault if the reader has gone, as `head` or a closed terminal has."""
    if sys.stdout is None:
        return
    encoding = sys.stdout.encoding or "utf-8"  # A file's name may not be in it.
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        _discard(sys.stdout)


def _discard(stream: IO[str]) -> None:
    """Points a broken stream at the null device.

    Python flushes it again as it exits, and a failure then would change the exit status.
    """
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def leaving_logging_alone() -> Iterator[None]:
    """Keeps absl, which Orbax logs through, from setting up the root logger of a program that hasn't."""
    root = logging.getLogger()
    guard = logging.StreamHandler()
    guard.setLevel(logging.WARNING)  # As Python's handler of last resort.
    if not root.handlers:
        root.addHandler(guard)
    try:
        yield
    finally:
        root.removeHandler(guard)


def clock(seconds: float) -> str:
    """A duration as H:MM:SS."""
    return str(datetime.timedelta(seconds=round(seconds)))


def count(number: int, noun: str) -> str:
    """A number with its noun, as `1 image` or `2,975 images`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Progress:
    """A bar with an ETA on a terminal, and plain lines anywhere else, such as a cluster log.

    A plain line is written for each `note`, and after `quiet_seconds` without one.
    """

    def __init__(self, label: str, total: int, done: int = 0, quiet_seconds: float = 30.0) -> None:
        self._label = label
        self._total = total
        self._quiet_seconds = quiet_seconds
        self._done_at_start = done
        self._done = done
        self._started = time.monotonic()
        self._last_line_time = self._started
        self._live = _console.is_interactive and log.isEnabledFor(logging.INFO)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(label, markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("ETA"),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=_console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
            redirect_stdout=False,
            disable=not self._live,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._live:
            self._bar.update(self._task, completed=self._done)
        elif time.monotonic() - self._last_line_time > self._quiet_seconds:
            self.note("")

    def note(self, text: str) -> None:
        """Shows `text`, such as the latest loss, beside the count."""
        if self._live:
            self._bar.update(self._task, description=text)
            return
        self._last_line_time = time.monotonic()
        seconds_each = (self._last_line_time - self._started) / max(self._done - self._done_at_start, 1)
        eta = f"ETA {clock(seconds_each * max(self._total - self._done, 0))}"
        log.info("  ".join(filter(None, [f"{self._label} {self._done:,}/{self._total:,}", text, eta])))
