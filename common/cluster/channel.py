"""A line of communication between the processes of one job, beside JAX's.

JAX's collectives need working devices, time out, and answer a lost peer with a hang or a C++ abort.
This one works before any device does, waits as long as a data scan takes, and notices a death at
once, because the kernel closes a dead process's sockets. Process 0 is the hub. Messages are lines of JSON.
"""

import contextlib
import ipaddress
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from common.io.console import log
from common.io.errors import STOPPED_EARLY, Refusal

_GREETING_SECONDS = 5.0
_REMINDER_SECONDS = 10.0


class _Peer:
    """A connection to another process. A thread reads its `lines`, and puts the values in its `inbox`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.lines = connection.makefile("rb")
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sending = threading.Lock()

    def send(self, line: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # The thread that reads reports a loss.
            self.connection.sendall(line)


class Channel:
    """All-gather and abort messages over TCP. Process 0 is connected to every other process."""

    def __init__(
        self, address: str, rank: int, size: int, timeout: float, on_abort: Callable[[int, str], None]
    ) -> None:
        """Returns once all have met. `on_abort(status, message)` is called, on any thread, if another fails."""
        self._rank = rank
        self._on_abort = on_abort
        if rank == 0:
            self._peers = _accept_peers(address, size, timeout)
        else:
            self._peers = {0: _connect_to_leader(address, rank, size, timeout)}
        for number, peer in self._peers.items():
            threading.Thread(target=self._listen, args=(number, peer), daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank. All must call it, in the same order."""
        if self._rank != 0:
            self._send("value", value)
            return self._peers[0].inbox.get()
        own = json.loads(json.dumps(value))  # As the others will see it.
        values = [own, *(peer.inbox.get() for peer in self._peers.values())]
        self._send("value", values)
        return values

    def abort(self, status: int, message: str) -> None:
        """Tells the other processes to exit with this status and message."""
        self._send("abort", [status, message])

    def close(self) -> None:
        """Waits for the others, and tells them that this process is about to exit normally."""
        self.gather(None)
        self._send("bye", None)

    def _send(self, kind: str, content: Any) -> None:
        line = _encode(kind, content)
        for peer in self._peers.values():
            peer.send(line)

    def _listen(self, number: int, peer: _Peer) -> None:
        """Receives from process `number` until it leaves. If it dies or aborts, this process aborts too."""
        status = STOPPED_EARLY
        message = (
            f"process {number} died, so the job stops. Its own log, or the scheduler's, may say why.\n"
            "  Run the same command again to go on from the last checkpoint."
        )
        with contextlib.suppress(OSError, ValueError):
            for line in peer.lines:
                kind, content = json.loads(line)
                if kind == "bye":
                    return
                if kind == "abort":
                    status, message = content
                    break
                peer.inbox.put(content)
        if self._rank == 0:
            self.abort(status, message)
        self._on_abort(status, message)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise Refusal(f"the coordinator's address must be HOST:PORT, not {address!r}.")
    return host.strip("[]"), int(port)


def listen_on(host: str, port: int) -> socket.socket:
    """A listening socket: on loopback if `host` is loopback, and otherwise on every interface.

    A node's own name often resolves to loopback on that node alone, so it can't be bound by name.
    """
    if is_loopback(host):
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _encode(kind: str, content: Any) -> bytes:
    return json.dumps([kind, content]).encode() + b"\n"


def _accept_peers(address: str, size: int, timeout: float) -> dict[int, _Peer]:
    """On process 0: waits for every other process to connect. Returns them by rank."""
    try:
        server = listen_on(*split_address(address))
    except OSError as error:
        raise Refusal(
            f"can't listen on {address}: {error.strerror}. Give --coordinator_address another port."
        ) from error
    peers: dict[int, _Peer] = {}
    deadline = time.monotonic() + timeout
    with server:
        while True:
            missing = [str(rank) for rank in range(1, size) if rank not in peers]
            if not missing:
                break
            left = deadline - time.monotonic()
            if left <= 0:
                raise _refuse_peers(
                    list(peers.values()),
                    f"process {', '.join(missing)} of {size} did not reach {address} within {timeout:g} s. "
                    "Check that it started and that the port is open, or raise --cluster_timeout.",
                )
            server.settimeout(min(left, _REMINDER_SECONDS))
            try:
                peer = _Peer(server.accept()[0])
            except TimeoutError:
                log.info(f"Waiting at {address} for process {', '.join(missing)}.")
                continue
            try:
                peer.connection.settimeout(_GREETING_SECONDS)
                _, (rank, their_size) = json.loads(peer.lines.readline(100))
                peer.connection.settimeout(None)
            except (OSError, ValueError, TypeError):  # Not one of ours: a health check, perhaps.
                continue
            if their_size != size or rank in peers:
                raise _refuse_peers(
                    [*peers.values(), peer],
                    f"a process came to {address} as number {rank} of {their_size}, which doesn't fit this job "
                    f"of {size}. Give each the same --num_processes and a --process_id of its own.",
                )
            peers[rank] = peer
    for peer in peers.values():
        peer.send(_encode("welcome", ""))
    return dict(sorted(peers.items()))


def _refuse_peers(peers: list[_Peer], message: str) -> Refusal:
    """Sends `message` to these processes, and returns the same refusal for process 0 to raise."""
    for peer in peers:
        peer.send(_encode("refused", message))
    return Refusal(message)


def _connect_to_leader(address: str, rank: int, size: int, timeout: float) -> _Peer:
    """On any other process: connects to process 0, and waits until all have done so."""
    deadline = time.monotonic() + timeout
    place = split_address(address)
    while True:
        try:
            peer = _Peer(socket.create_connection(place, timeout=_GREETING_SECONDS))
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise Refusal(
                    f"process {rank} could not reach process 0 at {address} within {timeout:g} s ({error}). "
                    "Check that it started, and --coordinator_address; or raise --cluster_timeout."
                ) from error
            time.sleep(0.1)
    peer.send(_encode("hello", [rank, size]))
    try:
        peer.connection.settimeout(timeout + _GREETING_SECONDS)
        kind, message = json.loads(peer.lines.readline())
        peer.connection.settimeout(None)
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"process 0 at {address} went away, or is not Keel. See its log.") from error
    if kind != "welcome":
        raise Refusal(message)
    return peer
