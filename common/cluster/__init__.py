"""Communication between the processes of a multi-process job. Most runs have just one process.

Process 0 is the leader: it alone prints, and it alone touches the workdir.
"""

import contextlib
import functools
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, ParamSpec, TypeVar

from common.cluster import channel
from common.cluster.schedulers import Membership
from common.io.console import log
from common.io.errors import Refusal

P = ParamSpec("P")
T = TypeVar("T")

_HEARTBEAT_SECONDS = 60  # For a host that vanishes without closing its sockets.

_ALONE = Membership("", 0, 1, "")
_member = _ALONE
_channel: channel.Channel | None = None
_ending = threading.Lock()  # Held by the thread that ends the process, so that only one cause is reported.
_hosts: list[str] = []  # By rank.
_allowed_cores: list[list[int]] = []  # By rank.


def join(member: Membership, timeout: float, report: Callable[[int, str], None]) -> None:
    """Waits for the other processes. From then on, the failure of any ends this one with `report(status, cause)`."""

    def abort(status: int, message: str) -> None:
        _ending.acquire()
        report(status, message)
        _exit(status)

    global _member, _channel
    if not 0 <= member.rank < member.size:
        raise Refusal(f"--process_id must be from 0 to {member.size - 1}, not {member.rank}.")
    if not member.address:
        raise Refusal(f"this is {member}, which doesn't say where process 0 runs. Add --coordinator_address=HOST:PORT.")
    _member = member
    _channel = channel.Channel(member.address, member.rank, member.size, timeout, abort)
    quieten_followers()
    _hosts[:] = gather(socket.gethostname())
    _allowed_cores[:] = gather(_affinity())


def _affinity() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def rank() -> int:
    """This process's number, from 0."""
    return _member.rank


def size() -> int:
    """The number of processes in the job."""
    return _member.size


def quieten_followers() -> None:
    """Only the leader logs what every process does."""
    if not is_leader():
        log.setLevel(logging.ERROR)


def is_leader() -> bool:
    return _member.rank == 0


def describe() -> str:
    """The job's processes, for the run's summary. Empty for a single process."""
    return f"{_member.size} processes, by {_member.launcher}" if _channel else ""


def gather(value: T) -> list[T]:
    """All-gather: every process's `value`, by rank. It must be JSON. All must call it, in the same order."""
    return _channel.gather(value) if _channel else [value]


def from_leader(compute: Callable[[], T]) -> T:
    """Broadcast: calls `compute()` on process 0, and returns its result everywhere. It must be JSON."""
    return gather(compute() if is_leader() else None)[0]  # type: ignore[return-value]


def leader_only(action: Callable[P, None]) -> Callable[P, None]:
    """Decorates a function so that it does nothing on any process but the leader."""

    @functools.wraps(action)
    def act(*arguments: P.args, **options: P.kwargs) -> None:
        if is_leader():
            action(*arguments, **options)

    return act


def neighbours() -> int:
    """How many of the processes, this one included, share this host's memory."""
    return len(_ranks_here())


def core_sharers() -> int:
    """How many of the processes, this one included, may run on its cores. 1 if a launcher gave it its own."""
    if not _channel:
        return 1
    mine = set(_allowed_cores[rank()])
    return sum(not mine.isdisjoint(_allowed_cores[number]) for number in _ranks_here())


def _ranks_here() -> list[int]:
    """The ranks of the processes on this host."""
    if not _channel:
        return [rank()]
    return [number for number, host in enumerate(_hosts) if host == _hosts[rank()]]


def own_gpus(visible: Sequence[str]) -> list[int]:
    """The GPUs that this process should use, as indices into `visible`, which lists UUIDs."""
    visible_by_rank = gather(list(visible))
    if _member.launcher == "SLURM" and any(visible_by_rank[number] != list(visible) for number in _ranks_here()):
        log.warning(
            "SLURM hides each task's GPUs from the others on its node, and NCCL may then fail or run slowly. "
            "Ask for them with --gres or --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
        )
    return share_gpus(visible_by_rank, rank())


def share_gpus(visible: Sequence[Sequence[str]], rank: int) -> list[int]:
    """Processes that see the same GPUs split them. So one task a node gets all, and one task a GPU gets one."""
    mine = list(visible[rank])
    sharers = [number for number, theirs in enumerate(visible) if list(theirs) == mine]
    each, spare = divmod(len(mine), len(sharers))
    if spare:
        raise Refusal(
            f"{len(sharers)} processes can't share a node's {len(mine)} GPUs evenly. "
            "Start one process for each node, or one for each GPU."
        )
    first = sharers.index(rank) * each
    return list(range(first, first + each))


def start_jax() -> None:
    """Connects JAX's runtimes, on a port that process 0 finds free. Call it before any device is used."""
    if not _channel:
        return
    import jax

    if jax.distributed.is_initialized():  # By an earlier run of this program.
        return
    host, _ = channel.split_address(_member.address)

    def free_port() -> int:
        with channel.listen_on(host, 0) as server:
            return server.getsockname()[1]

    address = f"{_member.address.rpartition(':')[0]}:{from_leader(free_port)}"
    # Gloo prints a banner on standard output, which --json needs for itself.
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # gRPC would send even a local connection to a proxy, and hang there.
    os.environ.update(no_grpc_proxy=host)
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    jax.distributed.initialize(
        address,
        _member.size,
        _member.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if channel.is_loopback(host) else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


@contextlib.contextmanager
def leaving(status: int, fault: str) -> Iterator[None]:
    """Leaves the job, around the block that prints this process's result. With a `fault`, the whole job exits."""
    global _member, _channel
    if _channel and fault:
        _ending.acquire()
        yield
        _channel.abort(status, f"process {rank()} stopped the job: {fault}")
        _exit(status)
    if _channel:
        _channel.gather(None)
        jax = sys.modules.get("jax")
        if jax:
            jax.distributed.shutdown()  # It waits for every process, so do it while a death is still noticed.
        _channel.close()
    yield
    _member = _ALONE
    _channel = None


def await_cause() -> None:
    """Waits a moment before an error is reported.

    A lost peer also breaks JAX's collectives, and the channel's message about that is the clearer one.
    """
    time.sleep(1.0)


def _exit(status: int) -> NoReturn:
    """Exits at once. A normal exit would wait for JAX's peers, and the main thread may be stuck in a collective."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
