"""Runs the service on uvicorn: it listens, warms up, and on a signal finishes what is under way."""

import asyncio
import functools
import json
import signal
import socket
import sys
import time
from http import HTTPStatus
from types import FrameType
from typing import Any, cast

import h11
import jax
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from asr.serving import streams
from asr.serving.app import HEADERS, build_app
from asr.serving.limits import Limits, Rejected, too_slow
from asr.serving.paddle import PaddleServer
from asr.serving.process import address_of
from asr.serving.service import READY, STOPPING, WARMING_UP, Service
from common.hardware.compiling import compile_or_refuse
from common.io.console import log

STREAMS_GRACE = 2.0  # Seconds that streams have to end by themselves, once the server is stopping.

_GOODBYE = 0.2  # Seconds for a WebSocket's closing handshake.


class Server(uvicorn.Server):
    def __init__(self, service: Service, http: socket.socket, paddle: socket.socket | None = None) -> None:
        """The sockets are listening already."""
        config = uvicorn.Config(
            build_app(service),
            loop="asyncio",
            http=cast(Any, functools.partial(_Connection, service.limits)),
            ws="websockets-sansio",
            ws_max_size=streams.MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=None,  # A pong can wait behind a backlog of audio. The idle limit does its job.
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=list(HEADERS.items()),
        )
        super().__init__(config)
        self._service = service
        self._http = http
        self._paddle_socket = paddle
        self._paddle = PaddleServer(service)
        for listener in filter(None, [http, paddle]):
            _tune(listener, service.limits.idle_seconds)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self._http])
        if self._paddle_socket:
            self.servers.append(await asyncio.start_server(self._paddle.answer, sock=self._paddle_socket))
            log.info(f"Paddle's protocol is on {address_of(self._paddle_socket)}.")
        self._warming = asyncio.create_task(self._warm_up())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn raises a signal again once it has stopped, which is right only for Ctrl-C."""
        if sig == signal.SIGTERM:
            self.should_exit = True
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        service.status = STOPPING
        log.info("Stopping, once the requests under way are finished.")
        for server in self.servers:
            server.close()
        if service.streams.taken:  # uvicorn would close them at once, and lose their last words.
            await service.streams.emptied(STREAMS_GRACE)
            service.streams_must_end.set()
            await service.streams.emptied()
            await asyncio.sleep(_GOODBYE)
        await super().shutdown(sockets)
        if not self.force_exit:
            await self._paddle.requests.emptied()
        await self._warming  # It raises whatever ended the warm-up.

    async def _warm_up(self) -> None:
        service = self._service
        address = f"http://{address_of(self._http)}"
        log.info(f"Decoder: {service.recognizer.joint or service.recognizer.decoder}")
        log.info(f"Warming up at {address} ...")
        started = time.monotonic()
        try:
            await asyncio.to_thread(compile_or_refuse, service.warm_up, "the model", jax.default_backend())
        except Exception:
            self.should_exit = True
            raise
        if service.status == WARMING_UP:
            service.status = READY
            log.info(f"Ready at {address}, after {time.monotonic() - started:.0f} s.")


def _tune(listener: socket.socket, idle_seconds: float) -> None:
    """Each connection inherits these."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # Drops a client that takes none of its reply for so long.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(round(1000 * idle_seconds), 2**31 - 1))


class _Connection(H11Protocol):
    """Limits the time between requests. uvicorn would wait for ever for headers, or for the rest of a refused body."""

    def __init__(self, limits: Limits, **options: Any) -> None:
        super().__init__(**options)
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._start_timer()
        super().on_response_complete()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._stop_timer()
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(self._limits.idle_seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _time_out(self) -> None:
        if self.transport.is_closing() or (self.cycle and not self.cycle.response_complete):
            return
        if self.conn.our_state is h11.IDLE:
            self.transport.write(_raw_response(too_slow(self._limits.idle_seconds)))
        self.transport.close()


def _raw_response(rejection: Rejected) -> bytes:
    body = json.dumps(rejection.to_json())
    status = f"HTTP/1.1 {rejection.status} {HTTPStatus(rejection.status).phrase}"
    headers = "Content-Type: application/json", f"Content-Length: {len(body)}", "Connection: close"
    return "\r\n".join([status, *headers, "", body]).encode()
