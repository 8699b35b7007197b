"""One process of a training job in the fault drill. It can stop itself at a chosen moment, and shows what it was doing.

Each is forked from a server that has done the imports, which would otherwise be most of its time. Linux only.
"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

MOMENTS = "starting", "stepping", "evaluating", "mid-save", "averaging", "tuning"
BETWEEN = "between"  # None of those, as when it waits for a batch or writes its log.

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "common.training.trainer",
        "asr.train",
        "asr.task",
        "asr.inference.recipe_decoder",
        "segmentation.train",
        "segmentation.task",
    ]
)


class Aim(NamedTuple):
    """Stop `delay` seconds into the `occasion`th time that `moment` comes, counting from 1."""

    moment: str
    occasion: int
    delay: float


class Process:
    """It has the part of Popen's interface that the drill needs. Both its outputs go into one pipe."""

    def __init__(self, task: str, argv: Sequence[str], aim: Aim | None = None) -> None:
        self._active = _FORKS.RawArray("b", len(MOMENTS))
        self._seconds = _FORKS.RawArray("d", len(MOMENTS))
        self._log = b""
        self._pipe, output = _FORKS.Pipe(duplex=False)
        os.set_blocking(self._pipe.fileno(), False)
        self._process = _FORKS.Process(target=_train, args=(task, argv, output, aim, self._active, self._seconds))
        self._process.start()
        output.close()
        self.pid: Any = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        self.read_log()  # A full pipe would hold it up.
        return self.returncode

    def wait(self, timeout: float = 600) -> int | None:
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            self._process.join(0.1)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def read_log(self) -> str:
        with contextlib.suppress(BlockingIOError):
            while not self._pipe.closed:
                more = os.read(self._pipe.fileno(), 2**16)
                if not more:
                    break
                self._log += more
        return self._log.decode(errors="replace")

    def close_pipe(self) -> None:
        self.read_log()
        self._pipe.close()

    def has_stopped(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def doing(self) -> list[str]:
        """The moments that are under way. A save goes on beside the others."""
        return [moment for moment, active in zip(MOMENTS, self._active, strict=True) if active]

    def seconds(self) -> dict[str, float]:
        """The least time that each moment has taken, of those that have ended."""
        return {moment: seconds for moment, seconds in zip(MOMENTS, self._seconds, strict=True) if seconds}


class _Watch:
    """Marks the moments in memory that the drill shares."""

    def __init__(self, aim: Aim | None, active: Any, seconds: Any) -> None:
        self._aim = aim
        self._active = active
        self._seconds = seconds
        self._occasions = dict.fromkeys(MOMENTS, 0)

    def marked(self, moment: str, action: Callable[..., Any]) -> Callable[..., Any]:
        place = MOMENTS.index(moment)

        @functools.wraps(action)
        def run(*arguments: Any, **options: Any) -> Any:
            self._occasions[moment] += 1
            began = time.monotonic()
            self._active[place] = True
            if self._aim and (self._aim.moment, self._aim.occasion) == (moment, self._occasions[moment]):
                timer = threading.Timer(self._aim.delay, os.kill, [os.getpid(), signal.SIGSTOP])
                timer.daemon = True
                timer.start()
            try:
                return action(*arguments, **options)
            finally:
                self._active[place] = False
                took = time.monotonic() - began
                self._seconds[place] = min(self._seconds[place] or took, took)

        return run

    def install(self) -> None:
        from asr.inference.recipe_decoder import RecipeDecoder
        from common.runs.checkpoint import Checkpoints
        from common.training.dev_scores import DevScores
        from common.training.trainer import Trainer

        methods = {
            "starting": (Trainer, "__init__"),
            "evaluating": (DevScores, "of_step"),
            "mid-save": (Checkpoints, "_write"),
            "averaging": (Trainer, "score_average"),
            "tuning": (RecipeDecoder, "store"),
        }
        for moment, (owner, name) in methods.items():
            setattr(owner, name, self.marked(moment, getattr(owner, name)))
        run = Trainer.run

        def run_with_marked_steps(trainer: Trainer, *arguments: Any) -> Any:
            trainer.train_step = self.marked("stepping", trainer.train_step)
            return run(trainer, *arguments)

        Trainer.run = run_with_marked_steps  # type: ignore[method-assign, assignment]


def _train(task: str, argv: Sequence[str], output: Connection, aim: Aim | None, active: Any, seconds: Any) -> None:
    import jax

    from common.cli import command

    for descriptor in 1, 2:
        os.dup2(output.fileno(), descriptor)
    output.close()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The drill itself may run under nohup.
    gc.disable()  # The job is short, and a collection would copy every page of the server's.
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", True)
    _Watch(aim, active, seconds).install()
    train = importlib.import_module(f"{task}.train")
    sys.exit(command.run(train.main, train.FLAGS, train.__doc__, argv))
