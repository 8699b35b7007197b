"""What the server's three protocols share: the model, the limits, and what is under way."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from asr.inference import streaming
from asr.inference.recognizer import Recognizer
from asr.inference.transcripts import Transcript
from asr.serving.access import Access
from asr.serving.batching import Batcher
from asr.serving.limits import Limits, Places, Rejected, unless
from asr.serving.uploads import Heard, Job, Uploads
from common.hardware.allocator import release_freed_memory
from common.io.console import log

WARMING_UP = "warming_up"
READY = "ready"
STOPPING = "stopping"

IDLE_AFTER = 1.0  # Seconds with no upload answered.


class News(NamedTuple):
    """What a stream has to say after a chunk."""

    utterances: list[Transcript]  # Those that it ended.
    partial: str


class Service:
    """Uploads and streams have a batcher each, so a chunk never queues behind a backlog of files."""

    def __init__(self, recognizer: Recognizer, limits: Limits, access: Access, chunk_ms: int | None = None) -> None:
        if chunk_ms is not None:
            recognizer.stream(chunk_ms)  # It refuses a model or a size that can't stream.
        self.recognizer = recognizer
        self.name = Path(recognizer.name).resolve().name  # Clients have no need of the server's paths.
        self.limits = limits
        self.access = access
        self.chunk_ms = chunk_ms
        self.status = WARMING_UP
        self.started = int(time.time())
        self.answered = 0
        self.queue = Places(limits.max_queue, "uploads at once")
        self.streams = Places(limits.max_streams, "streams at once")
        self.streams_must_end = asyncio.Event()
        self._tidying: asyncio.TimerHandle | None = None
        self.uploads = Uploads(recognizer, limits)
        self._chunks = Batcher(lambda waiting: range(len(waiting)), _advance)

    def close(self) -> None:
        self.uploads.close()
        self._chunks.close()

    def warm_up(self) -> None:
        """It gives up once the server is stopping."""
        for _ in self.uploads.warm_up():
            if self.status == STOPPING:
                return
        if self.recognizer.streams:
            streaming.warm_up(self.recognizer, self.chunk_ms, self.limits.max_streams)

    def check_ready(self) -> None:
        if self.status != READY:
            raise Rejected(503, self.status, f"The server is {self.status.replace('_', ' ')}. Try again shortly.")

    async def transcribe(self, file: IO[bytes], departure: Callable[[], Awaitable[Any]]) -> Heard | None:
        """None if the client's `departure` comes first. Either way, the work has ended and left nothing behind."""
        started = time.monotonic()
        job = Job()
        with self.queue.take():
            work = asyncio.wrap_future(self.uploads.submit(file, job))
            try:
                heard = await unless(departure(), asyncio.shield(work))
            finally:
                job.abandon()
                await asyncio.gather(work, return_exceptions=True)
                self._tidy_when_idle()
        if heard:
            self.answered += 1
            log.info(f"Transcribed {heard.seconds:.1f} s in {time.monotonic() - started:.2f} s.")
        return heard

    async def advance(self, stream: streaming.Stream) -> News:
        """Runs one waiting chunk, together with those of the other streams."""
        return await asyncio.wrap_future(self._chunks.submit(stream))

    def _tidy_when_idle(self) -> None:
        """Gives back the memory that a burst of uploads took."""
        if self._tidying:
            self._tidying.cancel()
        self._tidying = asyncio.get_running_loop().call_later(IDLE_AFTER, release_freed_memory)


def _advance(streams: list[streaming.Stream]) -> list[News]:
    streaming.advance(streams)
    return [News(stream.take_utterances(), stream.partial) for stream in streams]
