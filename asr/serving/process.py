"""The server's process: its ports, and the signal that stops it."""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Iterator

from common.io.errors import DONE, Refusal

_BACKLOG = 1024


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the one that gave the port."""
    if not host:  # The system would take it for every address.
        raise Refusal("--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every address.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Refusal(f"port {port} of {host} is in use. Stop what has it, or choose another {flag}.") from error
        if error.errno == errno.EACCES:
            raise Refusal(f"port {port} needs privileges. Choose a {flag} above 1023.") from error
        raise Refusal(f"can't listen on {host}. Give --host an address of this machine, as 127.0.0.1.") from error


def address_of(listener: socket.socket) -> str:
    """As HOST:PORT."""
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Until the server runs and takes the signal over, there is nothing to finish.

    An exception would be no way out: one that is raised while jaxlib is being imported crashes the process.
    """
    previous = signal.signal(signal.SIGTERM, lambda *_: os._exit(DONE))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
