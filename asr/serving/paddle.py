"""The TCP protocol of Paddle's demo server.

A request is a 4-byte big-endian length, then that many bytes of 16 kHz mono 32-bit PCM. The reply is the UTF-8 text,
and the server then closes. The protocol has no errors and no key, so an error is a reply that starts with `error: `,
and a server with a key wants that first, after a length of its own.
"""

import asyncio
import contextlib
import tempfile
import traceback
import wave
from collections.abc import AsyncIterator

from asr.serving.limits import Patience, Places, Rejected, server_fault
from asr.serving.service import Service
from common.io.console import log

RATE = 16000
SAMPLE_BYTES = 4

_LENGTH_BYTES = 4
_LONGEST_KEY = 4096
_BLOCK_BYTES = 2**16
_LINGER_SECONDS = 2


class PaddleServer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.requests = Places(service.limits.max_requests, "requests at once")

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves one connection."""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                with self.requests.take():
                    writer.write((await self._text(reader)).encode())
                    await writer.drain()
                    return
            except Rejected as error:
                rejection = error
            except ConnectionError:
                return
            except Exception:
                log.error(traceback.format_exc())
                rejection = server_fault()
            log.info(f"Refused with {rejection.status}: {rejection}")
            writer.write(f"error: {rejection.status} {rejection}".encode())
            writer.write_eof()
            # Closing with bytes unread would reset the connection, and the client might never see why.
            async with asyncio.timeout(_LINGER_SECONDS):
                await _discard(reader)

    async def _text(self, reader: asyncio.StreamReader) -> str:
        service = self._service
        service.check_ready()
        request = _Request(reader, Patience(service.limits.idle_seconds))
        if service.access.needs_key:
            size = await request.length()
            if size > _LONGEST_KEY:
                raise Rejected(401, "invalid_api_key", "Send the API key first, after its length in 4 bytes.")
            service.access.check_key(await request.read(size))
        size = await request.length()
        service.limits.check_size(size)
        service.queue.check()
        if size % SAMPLE_BYTES:
            raise Rejected(400, "invalid_audio", f"{size:,} bytes are no whole number of 32-bit samples.")
        with tempfile.TemporaryFile() as file:
            with wave.open(file, "wb") as sound:
                sound.setparams((1, SAMPLE_BYTES, RATE, size // SAMPLE_BYTES, "NONE", ""))
                async for block in request.blocks(size):
                    sound.writeframesraw(block)
            heard = await service.transcribe(file, lambda: _reset(reader))
        return heard.transcript.text if heard else ""


class _Request:
    """The bytes that a client sends, for as long as it keeps them coming."""

    def __init__(self, reader: asyncio.StreamReader, patience: Patience) -> None:
        self._reader = reader
        self._patience = patience

    async def length(self) -> int:
        return int.from_bytes(await self.read(_LENGTH_BYTES), "big")

    async def read(self, size: int) -> bytes:
        return b"".join([block async for block in self.blocks(size)])

    async def blocks(self, size: int) -> AsyncIterator[bytes]:
        while size:
            async with self._patience.waiting():
                block = await self._reader.read(min(size, _BLOCK_BYTES))
            if not block:
                raise Rejected(400, "invalid_audio", f"The request ended {size:,} bytes short of its length.")
            self._patience.received(len(block))
            size -= len(block)
            yield block


async def _discard(reader: asyncio.StreamReader) -> None:
    while await reader.read(_BLOCK_BYTES):
        pass


async def _reset(reader: asyncio.StreamReader) -> None:
    """Ends if the connection breaks. A client that has only closed its sending half still waits for the text."""
    with contextlib.suppress(OSError):
        await _discard(reader)
        await asyncio.Future()
