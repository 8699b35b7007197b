"""Transcribes whole recordings. Each goes through `asr.transcribe`'s own code on a thread, and shares the device."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import numpy as np

from asr.audio.opening import Clip, open_clip
from asr.inference.recognizer import Recognizer
from asr.inference.transcripts import Transcript
from asr.serving.batching import Batcher
from asr.serving.limits import Limits, Rejected
from asr.serving.windows import Window, Windows
from common.data.batches import padded_size
from common.io.errors import BadFile

# With the duration, these bound what a small file can decode to.
MIN_RATE = 4_000
MAX_RATE = 384_000
MAX_CHANNELS = 16

_LENGTH_RATIO = 1.1  # Less than that between any two padded lengths.


class Heard(NamedTuple):
    transcript: Transcript
    seconds: float


class Job:
    """An upload's work, which any thread may abandon. It then stops at its next window."""

    def __init__(self) -> None:
        self._abandoned = False
        self._window: Future[Any] = Future()

    def abandon(self) -> None:
        self._abandoned = True
        self._window.cancel()

    def check(self) -> None:
        if self._abandoned:
            raise CancelledError

    def wait_for(self, window: Future[Any]) -> Any:
        self._window = window
        if self._abandoned:
            window.cancel()
        return window.result()


class Uploads:
    def __init__(self, recognizer: Recognizer, limits: Limits) -> None:
        self._recognizer = recognizer
        self._limits = limits
        self.windows = Windows(recognizer, limits.batch_seconds)
        self.batcher = Batcher(self.windows.choose, self.windows.run)
        self._threads = ThreadPoolExecutor(limits.max_queue, "upload")

    def close(self) -> None:
        self._threads.shutdown()
        self.batcher.close()

    def submit(self, file: IO[bytes], job: Job) -> Future[Heard | None]:
        """The result is None for a job that was abandoned."""
        return self._threads.submit(self._transcribe, file, job)

    def warm_up(self) -> Iterator[None]:
        """Compiles all that any upload can need, a step at a time."""
        recognizer = self._recognizer
        rate = recognizer.frontend.sample_rate
        window = round(recognizer.config.decoder.window_seconds / recognizer.frame_seconds)
        seconds = min(2 * window * recognizer.frame_seconds, self._limits.max_seconds)
        while seconds > 0.2:
            list(self._listen(np.zeros(round(seconds * rate), np.float32), seconds, self.windows.compile))
            seconds /= _LENGTH_RATIO
            yield

        # The searches are compiled too, and the joint one for each length. Silence ends them at once.
        parts = self._listen(np.zeros(rate, np.float32), 1, lambda window: self.windows.run([window])[0])
        frame = next(iter(parts))[:1]
        frame[:, : len(recognizer.vocabulary)] = -1e3
        frame[:, recognizer.vocabulary.blank] = 0
        seconds = min(2 * recognizer.config.decoder.window_seconds, self._limits.max_seconds) + 1
        most = round(seconds / recognizer.frame_seconds) if recognizer.joint else 1
        for frames in sorted({min(padded_size(frames), most) for frames in range(1, most + 1)}):
            recognizer.read([np.repeat(frame, frames, 0)])
            yield

    def _transcribe(self, file: IO[bytes], job: Job) -> Heard | None:
        # The client's name for the file never reaches the disk or a decoder, which goes by the bytes alone.
        with tempfile.NamedTemporaryFile(prefix="keel-upload-") as named:
            file.seek(0)
            shutil.copyfileobj(file, named)
            named.flush()
            clip = Clip(named.name)
            try:
                seconds = self._duration(clip, job)
                parts = self._listen(clip, seconds, lambda window: job.wait_for(self.batcher.submit(window)))
                return Heard(self._recognizer.read(parts), seconds)
            except BadFile as fault:
                raise Rejected(400, "invalid_audio", f"The audio can't be used: {fault.reason}", "file") from None
            except CancelledError:
                return None

    def _duration(self, clip: Clip, job: Job) -> float:
        """In seconds. What is too long is refused before the model hears any, and is decoded only up to the limit."""
        most = self._limits.max_seconds
        with open_clip(clip) as sound:
            if not MIN_RATE <= sound.samplerate <= MAX_RATE or sound.channels > MAX_CHANNELS:
                message = f"The audio must be of {MIN_RATE:,} to {MAX_RATE:,} Hz, in at most {MAX_CHANNELS} channels."
                raise Rejected(400, "invalid_audio", message, "file")
            frames = sound.frames if sound.exact else 0
            while not sound.exact and frames <= most * sound.samplerate:
                job.check()
                block = sound.read(sound.samplerate, "float32", always_2d=True)
                if not len(block):
                    break
                frames += len(block)
            seconds = frames / sound.samplerate
        if seconds > most:
            message = f"The audio is longer than the limit of {most:,g} s. Send it in parts."
            raise Rejected(413, "audio_too_long", message, "file")
        return seconds

    def _listen(self, audio: Clip | np.ndarray, seconds: float, run: Callable[[Window], Any]) -> Iterable[np.ndarray]:
        """The emissions of a recording of so many `seconds`. Its windows go to `run`, not straight to the device."""
        return self._recognizer.listen(audio, run=lambda features, frames: run(Window(features, frames, seconds)))
