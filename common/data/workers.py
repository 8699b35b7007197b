"""The loader's worker processes, for when one interpreter can't decode examples as fast as the devices use them.

Each worker replies over its standard input and output, and ends when they close. So a killed job leaves
none behind, and none needs shared memory, of which containers have little.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import numpy as np

from common import cluster
from common.cluster.stopping import SIGNALS
from common.hardware.capacity import cores, host_room
from common.io.console import log
from common.io.errors import BadFile, Refusal

Load = Callable[[Any, np.random.Generator], Any]
Job = tuple[Any, list[int]]  # An example, and the seed of its randomness.
Reader = Callable[[Sequence[Job]], list[Any]]  # For each job, its row or its BadFile.

BYTES = 300 * 2**20  # About what a worker takes, nearly all of it for its imports.
_WORKERS_PER_DEVICE = 8
_MEMORY_SHARE = 0.25  # The most of the host's free memory that workers may take.


def suitable_count(devices: Sequence[Any], neighbours: int) -> int:
    """The default number of workers, for one of `neighbours` processes on a host.

    It is 0 when training on a CPU, whose cores are better spent on the step.
    """
    if devices[0].platform == "cpu":
        return 0
    affordable = int(_MEMORY_SHARE * host_room().size / neighbours / BYTES)
    spare_cores = _own_cores(neighbours) - 1  # One drives the devices.
    if spare_cores < 2:
        log.warning(
            "this process has too few cores to read data for an accelerator, which may wait for it. "
            "Give srun more --cpus-per-task, or mpirun --bind-to none."
        )
    return max(min(_WORKERS_PER_DEVICE * len(devices), spare_cores, affordable), 0)


def _own_cores(neighbours: int) -> int:
    """This process's share of the cores. A launcher may bind it to its own, to a shared socket, or to none."""
    is_unbound = cores() == os.cpu_count()
    return cores() // (neighbours if is_unbound else cluster.core_sharers())


def read_here(load: Load, jobs: Sequence[Job]) -> list[Any]:
    """Loads the examples in this process. A broken one's `BadFile` is returned in place of its row."""

    def attempt(item: Any, seed: list[int]) -> Any:
        try:
            return load(item, np.random.default_rng(seed))
        except BadFile as fault:
            return fault

    return [attempt(*job) for job in jobs]


@contextlib.contextmanager
def reading(load: Load, workers: int) -> Iterator[Reader]:
    """A reader that several threads may call. With workers, `load` is pickled."""
    if not workers:
        yield lambda jobs: read_here(load, jobs)
        return
    idle: queue.SimpleQueue[subprocess.Popen] = queue.SimpleQueue()

    def ask(job: Job) -> Any:
        worker = idle.get()
        try:
            return _exchange(worker, job)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as cleanup:
        started = [cleanup.enter_context(_worker()) for _ in range(workers)]
        threads = cleanup.enter_context(ThreadPoolExecutor(workers, "loader"))
        for worker, _ in zip(started, threads.map(_exchange, started, [load] * workers), strict=True):
            idle.put(worker)
        yield lambda jobs: list(threads.map(ask, jobs))


@contextlib.contextmanager
def _worker() -> Iterator[subprocess.Popen]:
    """Starts a worker, with the stop signals blocked.

    A scheduler signals every process of a job, and only the parent should act on that.
    """
    command = [sys.executable, "-c", "import common.data.workers; common.data.workers.serve()"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield worker
    finally:
        worker.kill()
        worker.communicate()


def _exchange(worker: Any, message: Any) -> Any:
    """Sends a worker a message, and returns its reply. An error of the worker's is raised here."""
    request = cloudpickle.dumps(message)  # A worker can't import a function of a script, a recipe or a notebook.
    try:
        worker.stdin.write(request)
        worker.stdin.flush()
        reply = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        worker.kill()
        raise Refusal(
            f"a loader worker ended with status {worker.wait()}; -9 mostly means that memory ran out.\n"
            "  Run the same command to go on from the last checkpoint, with a lower --config.loader.workers."
        ) from error
    if isinstance(reply, Exception) and not isinstance(reply, BadFile):
        raise reply
    return reply


def _receive_load(requests: Any) -> tuple[Any, Any]:
    """Reads the first message. Returns the load function and None, or None and a refusal to send back."""
    try:
        return pickle.load(requests), None
    except EOFError:
        raise
    except Exception as error:  # Unpickling runs the user's imports.
        advice = "Make what your transforms use importable, or set --config.loader.workers=0."
        return None, Refusal(f"a loader worker can't unpickle its work: {type(error).__name__}: {error}.\n  {advice}")


def serve() -> None:
    """A worker's main loop: it receives the load function, and then replies to each job with its row."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the replies.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        load, reply = _receive_load(requests)
        while True:
            replies.write(cloudpickle.dumps(reply))
            replies.flush()
            job = pickle.load(requests)
            try:
                (reply,) = read_here(load, [job])
            except Exception as error:
                error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
                reply = error
    os._exit(0)
