"""The WebSocket at /v1/stream: PCM in, partial and final texts out. docs/serving.md has its messages."""

import asyncio
import contextlib
import json
from typing import Any

import numpy as np
from fastapi import WebSocket, WebSocketDisconnect

from asr.audio.headers import has_header
from asr.serving.limits import Patience, Rejected, server_fault, unless
from asr.serving.service import Service
from asr.serving.uploads import MAX_RATE, MIN_RATE
from asr.text.normalizer import join_words
from common.io.console import log

PROTOCOL = "keel"  # A browser that offers its key as a subprotocol needs the server to choose some other.
MESSAGE_BYTES = 2**20
ENCODINGS: dict[str, np.dtype] = {"s16le": np.dtype("<i2"), "f32le": np.dtype("<f4")}

_LOUDEST = 16  # Of floats, whose full scale is 1. Anything above it is in some other scale or encoding.
_CLOSE_CODES_FROM = 4000  # Those that a WebSocket leaves to applications. HTTP's status is added.


async def stream(service: Service, socket: WebSocket) -> None:
    """It accepts before it refuses, since a browser hides a failed handshake's reason from the page."""
    await socket.accept(PROTOCOL if PROTOCOL in socket.scope["subprotocols"] else None)
    with contextlib.suppress(WebSocketDisconnect):
        try:
            service.check_ready()
            with service.streams.take():
                await _Session(service, socket).run()
        except Rejected as rejection:
            await _close_with(rejection, socket)
        except WebSocketDisconnect:
            raise
        except Exception:
            await _close_with(server_fault(), socket)
            raise
        else:
            await socket.close()


async def _close_with(rejection: Rejected, socket: WebSocket) -> None:
    log.info(f"Ended a stream with {rejection.status}: {rejection}")
    await socket.send_json({"type": "error", "status": rejection.status, **rejection.to_json()})
    await socket.close(_CLOSE_CODES_FROM + rejection.status, rejection.code)


class _Session:
    """It reads a message only once the last is transcribed, so TCP holds back a client that sends too fast."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        if not service.recognizer.streams:
            message = "This model was not trained for streaming. Send whole files to /v1/audio/transcriptions."
            raise Rejected(400, "model_does_not_stream", message)
        self._service = service
        self._socket = socket
        self._rate, self._encoding = _format_of(socket, service.recognizer.frontend.sample_rate)
        self._stream = service.recognizer.stream(service.chunk_ms, sample_rate=self._rate)
        self._patience = Patience(service.limits.idle_seconds)
        self._odd_bytes = b""  # Of a sample that two messages share.
        self._samples = 0
        self._texts: list[str] = []

    async def run(self) -> None:
        """A stream that the server has to end still gets the text of what it had sent."""
        await self._send(type="ready", sample_rate=self._rate, encoding=self._encoding, chunk_ms=self._stream.chunk_ms)
        try:
            while await self._take_audio():
                await self._report()
        except Rejected:
            await self._finish()
            raise
        await self._finish()
        await self._send(type="done", text=join_words(self._texts), seconds=self._seconds)
        self._service.answered += 1
        log.info(f"Transcribed a stream of {self._seconds:.1f} s.")

    @property
    def _seconds(self) -> float:
        return round(self._samples / self._rate, 4)

    async def _take_audio(self) -> bool:
        """Reads one message. False once the client has said that there is no more."""
        must_end = self._service.streams_must_end
        async with self._patience.waiting():
            message = None if must_end.is_set() else await unless(must_end.wait(), self._socket.receive())
        if message is None:
            raise Rejected(503, "stopping", f"The server is stopping. It heard the first {self._seconds:.1f} s.")
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        if message.get("bytes") is None:
            _check_is_end(message["text"])
            return False
        self._patience.received(len(message["bytes"]))
        samples = self._decode(message["bytes"])
        most = self._service.limits.max_stream_seconds
        within = samples[: round(most * self._rate) - self._samples]
        self._samples += len(within)
        self._stream.push(within)
        if len(within) < len(samples):
            raise Rejected(413, "audio_too_long", f"The stream has reached the limit of {most:,g} s. Start another.")
        return True

    def _decode(self, data: bytes) -> np.ndarray:
        dtype = ENCODINGS[self._encoding]
        data = self._odd_bytes + data
        if not self._samples and has_header(data):
            message = "This is a file, with a header. Send raw PCM here, or the file to /v1/audio/transcriptions."
            raise Rejected(400, "invalid_audio", message)
        samples = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        self._odd_bytes = data[samples.nbytes :]
        if dtype.kind == "f" and not (np.abs(samples) <= _LOUDEST).all():
            raise Rejected(400, "invalid_audio", "The samples are not floats from -1 to 1. Check `encoding`.")
        return samples

    async def _report(self) -> None:
        while self._stream.ready:
            news = await self._service.advance(self._stream)
            seconds = round(self._stream.seconds_heard, 4)
            for utterance in news.utterances:
                self._texts.append(utterance.text)
                await self._send(type="final", **utterance.to_json(), seconds=seconds)
            await self._send(type="partial", text=news.partial, seconds=seconds)

    async def _finish(self) -> None:
        self._stream.close()
        await self._report()

    async def _send(self, **message: Any) -> None:
        idle_seconds = self._service.limits.idle_seconds
        try:
            async with asyncio.timeout(idle_seconds):
                await self._socket.send_json(message)
        except TimeoutError:  # It reads nothing, so it can't be told why.
            raise WebSocketDisconnect from None


def _format_of(socket: WebSocket, default_rate: int) -> tuple[int, str]:
    """The sample rate and the encoding. A misspelt parameter is refused, since the audio would be misread."""
    query = dict(socket.query_params)
    rate = query.pop("sample_rate", str(default_rate))
    encoding = query.pop("encoding", "s16le")
    if query:
        message = f"There is no parameter {min(query)!r:.60}. There are sample_rate and encoding."
        raise Rejected(400, "unknown_parameter", message)
    if not (rate.isdecimal() and len(rate) < 10 and MIN_RATE <= int(rate) <= MAX_RATE):
        message = f"sample_rate can't be {rate!r:.60}. Give {MIN_RATE} to {MAX_RATE}, in Hz."
        raise Rejected(400, "invalid_value", message, "sample_rate")
    if encoding not in ENCODINGS:
        message = f"encoding can't be {encoding!r:.60}. Choose from: {', '.join(ENCODINGS)}."
        raise Rejected(400, "invalid_value", message, "encoding")
    return int(rate), encoding


def _check_is_end(text: str) -> None:
    with contextlib.suppress(ValueError, RecursionError):
        if json.loads(text) == {"type": "end"}:
            return
    raise Rejected(400, "invalid_value", 'Send audio in binary messages, and then the text {"type": "end"}.')
