"""Runs commands within a time limit, and keeps what each one printed or why it failed."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
OK = "ok"
FAILED = "failed"
TIMED_OUT = "timed out"
NOT_RUN = "not run"

_POLL_SECONDS = 0.1
_ERROR_CHARACTERS = 3000

Record = dict[str, Any]  # A `status`, the `seconds` taken, and a `result` or an `error`.


def run_within(commands: Mapping[str, Sequence[str]], seconds: float, at_once: int = 1) -> Iterator[tuple[str, Record]]:
    """Starts the commands in order, and yields each one's name and record as it ends.

    A command's result is the JSON on its last line of output. After `seconds`, those that are running
    are killed, and the rest are not started and not yielded.
    """
    deadline = time.monotonic() + seconds
    waiting = list(commands)
    running: dict[str, _Child] = {}
    with contextlib.ExitStack() as cleanup:
        while running or (waiting and time.monotonic() < deadline):
            late = time.monotonic() >= deadline
            while waiting and len(running) < at_once and not late:
                name = waiting.pop(0)
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                running[name] = _Child(commands[name], folder)
                cleanup.callback(running[name].kill)
            time.sleep(_POLL_SECONDS)
            for name in list(running):
                if late or running[name].has_ended():
                    yield name, running.pop(name).finish()


class _Child:
    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._output = folder / "stdout"
        self._errors = folder / "stderr"
        self._began = time.monotonic()
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """With the processes that it started, which may hold the device."""
        if self.has_ended():
            return
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        self._process.wait()

    def finish(self) -> Record:
        status = self._process.poll()
        self.kill()
        seconds = round(time.monotonic() - self._began, 1)
        errors = self._errors.read_text(errors="replace")[-_ERROR_CHARACTERS:]
        if status is None:
            return {"status": TIMED_OUT, "seconds": seconds, "error": errors}
        if status == 0:
            last_line = self._output.read_text(errors="replace").strip().rpartition("\n")[2]
            with contextlib.suppress(ValueError):
                return {"status": OK, "seconds": seconds, "result": json.loads(last_line)}
        return {
            "status": FAILED,
            "seconds": seconds,
            "error": f"{errors}\nIt ended with status {status} and no result.",
        }
