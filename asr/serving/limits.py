"""The server's limits, and the error that a client gets for going past one."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from common.io.errors import Refusal

T = TypeVar("T")

SLOWEST_CLIENT = 1000  # Bytes a second. Telephone audio is 16 times as much.

ABOUT = {
    "max_upload_mb": "The largest request, in megabytes.",
    "max_seconds": "The longest recording in an upload.",
    "max_queue": "The most uploads that are being transcribed, or waiting for it.",
    "max_streams": "The most streams at once.",
    "max_stream_seconds": "The most audio in one stream.",
    "max_requests": "The most requests under way on each port, with those that are still arriving.",
    "idle_seconds": "How long a client may keep the server waiting.",
    "batch_seconds": "The most padded audio in one batch of uploads. A longer window runs alone.",
}


class Limits(NamedTuple):
    max_upload_mb: float = 100.0
    max_seconds: float = 3600.0
    max_queue: int = 64
    max_streams: int = 16
    max_stream_seconds: float = 14400.0
    max_requests: int = 256
    idle_seconds: float = 30.0
    batch_seconds: float = 60.0

    def checked(self) -> Self:
        for name, value in self._asdict().items():
            if not 0 < value < math.inf:
                raise Refusal(f"--{name} can't be {value}. Give a finite number above 0.")
        return self

    def check_size(self, size: int) -> None:
        """`size` is in bytes."""
        if size > self.max_upload_mb * 1e6:
            message = f"The upload is over the limit of {self.max_upload_mb:g} MB. Compress it, or send it in parts."
            raise Rejected(413, "upload_too_large", message, "file")


class Rejected(Exception):
    """What a client is told in place of a result. `status` is HTTP's, and `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def to_json(self) -> dict[str, Any]:
        """In the shape of OpenAI's errors."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def server_fault() -> Rejected:
    return Rejected(500, "internal_error", "The server failed. Its log has the cause.")


def too_slow(idle_seconds: float) -> Rejected:
    message = f"Nothing came for {idle_seconds:g} s, or under {SLOWEST_CLIENT:,} bytes a second. Send it again."
    return Rejected(408, "timeout", message)


class Places:
    """Counts what is under way, and turns away one too many. Only the event loop uses it."""

    def __init__(self, most: int, noun: str) -> None:
        self.taken = 0
        self._most = most
        self._noun = noun

    def check(self) -> None:
        if self.taken >= self._most:
            raise Rejected(503, "busy", f"The server is at its limit of {self._most} {self._noun}. Try again shortly.")

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        self.check()
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    async def emptied(self, seconds: float = math.inf) -> None:
        """Waits until none is taken, for at most `seconds`."""
        deadline = time.monotonic() + seconds
        while self.taken and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


class Patience:
    """The time that one client may keep the server waiting. Bytes earn it back, so a trickle runs out of it too."""

    def __init__(self, idle_seconds: float) -> None:
        self._most = idle_seconds
        self._left = idle_seconds

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._left):
                yield
        except TimeoutError:
            raise too_slow(self._most) from None
        self._left -= time.monotonic() - started

    def received(self, size: int) -> None:
        self._left = min(self._left + size / SLOWEST_CLIENT, self._most)


async def unless(interruption: Awaitable[Any], work: Awaitable[T]) -> T | None:
    """The result of `work`, or None if `interruption` ends first. The slower is cancelled."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
