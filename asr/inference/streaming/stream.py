"""A stream of live audio, and the means to run many of them together."""

import collections
import math
import numbers
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import jax
import numpy as np

from asr.audio.features import CausalFrontend
from asr.audio.files import from_array
from asr.audio.opening import MAX_RATE, MIN_RATE
from asr.inference.streaming.chunks import Chunker
from asr.inference.streaming.endpoints import Endpointer
from asr.inference.transcripts import Transcript
from asr.text.normalizer import join_words
from common.io.errors import Refusal

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer

_LONGEST_CHUNK_MS = 10_000
_FEWEST_FRAMES = 8  # Of the longest utterance, so that a cut inside it leaves less than there was.


class Stream:
    """What `Recognizer.stream` gives. `feed` and `finish` run it alone, and `push`, `close` and `advance` with others.

    One thread may push, close and take utterances while another advances it.
    """

    on_emissions: Callable[[np.ndarray], None] | None = None  # If set, it is shown those of each chunk.

    def __init__(
        self, model: "Recognizer", chunk_ms: float | None, sample_rate: int | None, pause_seconds: float | None
    ) -> None:
        self._steps = model.steps
        frontend = model.frontend
        assert isinstance(frontend, CausalFrontend)
        settings = model.config.stream
        self._frames = _chunk_frames(chunk_ms, settings.chunk_ms, 1000 * model.frame_seconds)
        self.chunk_ms = round(1000 * self._frames * model.frame_seconds, 3)
        self.sample_rate = _checked_rate(frontend.sample_rate if sample_rate is None else sample_rate)
        pause_seconds = settings.pause_seconds if pause_seconds is None else pause_seconds
        if not (isinstance(pause_seconds, numbers.Real) and 0 < float(pause_seconds) < math.inf):
            raise Refusal(f"pause_seconds can't be {pause_seconds!r}. Give a number of seconds above 0, as 1.2.")
        pause = max(round(float(pause_seconds) / model.frame_seconds), 1)
        longest = max(round(settings.longest_seconds / model.frame_seconds), _FEWEST_FRAMES)

        self._chunker = Chunker(frontend, self.sample_rate, self._frames * self._steps.subsampling, self._steps.context)
        self._cache = self._steps.empty_cache
        self._endpointer = Endpointer(model.decoder, model.vocabulary, model.timed_words, pause, longest)
        self._lock = threading.Lock()  # Over the results.
        self._ended: list[Transcript] = []
        self._ended_text = ""
        self.partial = ""  # The text of the open utterance, which later audio may change.

    def feed(self, samples: np.ndarray) -> str:
        """Takes the next samples, runs each chunk that is then whole, and returns the `text` so far."""
        self.push(samples)
        return self._catch_up()

    def finish(self) -> str:
        """Ends the audio, and returns the whole `text`."""
        self.close()
        return self._catch_up()

    @property
    def text(self) -> str:
        """That of the utterances that have not been taken, and of the open one."""
        with self._lock:
            return join_words([self._ended_text, self.partial])

    def take_utterances(self) -> list[Transcript]:
        """Those that have ended since the last call, with times from the stream's start. The stream forgets them."""
        with self._lock:
            ended = self._ended
            self._ended = []
            self._ended_text = ""
        return ended

    def push(self, samples: np.ndarray) -> None:
        """Only buffers the samples: any number of mono floats, or of int16 or int32 PCM."""
        if self._chunker.closed:
            raise Refusal("this stream has ended. Start another with model.stream().")
        array = np.asarray(samples)
        if array.ndim != 1:
            raise Refusal(
                f"a stream takes a mono array of shape (time,), not {type(samples).__name__} of shape {array.shape}. "
                "Take the mean of any channels, and read bytes with np.frombuffer(data, np.int16)."
            )
        if len(array):
            self._chunker.push(from_array(array, self.sample_rate, self.sample_rate))

    def close(self) -> None:
        """Marks the end of the audio. The stream is then `ready` until all of it has been run."""
        self._chunker.close()

    @property
    def ready(self) -> bool:
        """Whether a chunk waits for `advance`."""
        return self._chunker.ready

    @property
    def seconds_heard(self) -> float:
        """The audio that has been run."""
        return self._chunker.seconds_taken

    @property
    def seconds_waiting(self) -> float:
        """The audio that has been pushed, and not yet run."""
        return self._chunker.seconds_waiting

    def _catch_up(self) -> str:
        while self.ready:
            advance([self])
        return self.text

    def _hear(self, emissions: np.ndarray, cache: jax.Array) -> None:
        self._cache = cache
        if self.on_emissions:
            self.on_emissions(emissions)
        ended = self._endpointer.hear(emissions)
        if self._chunker.closed and not self.ready:
            ended += self._endpointer.end()
        ended = [one._replace(words=[word.until(self.seconds_heard) for word in one.words]) for one in ended]
        partial = self._endpointer.partial
        with self._lock:
            self._ended += ended
            self._ended_text = join_words([self._ended_text, *(utterance.text for utterance in ended)])
            self.partial = partial


def advance(streams: Iterable[Stream]) -> None:
    """Runs one chunk of each stream that is ready. Those with one model and one chunk size share steps."""
    groups = collections.defaultdict(list)
    for stream in dict.fromkeys(streams):
        if stream.ready:
            groups[stream._steps, stream._frames].append(stream)
    for (steps, _), group in groups.items():
        for first in range(0, len(group), steps.rows):
            batch = group[first : first + steps.rows]
            results = steps([stream._chunker.take() for stream in batch], [stream._cache for stream in batch])
            for stream, (emissions, cache) in zip(batch, results, strict=True):
                stream._hear(emissions, cache)


def warm_up(model: "Recognizer", chunk_ms: float | None = None, most_streams: int = 1) -> None:
    """Compiles the step and the search for this chunk size, and holds the caches of so many streams once."""
    streams = [model.stream(chunk_ms) for _ in range(most_streams)]
    for stream in streams:
        stream.push(np.zeros(1, np.float32))
        stream.close()
    advance(streams)


def _chunk_frames(chunk_ms: float | None, default_ms: float, frame_ms: float) -> int:
    """The output frames of a chunk. Only the default is rounded to whole ones."""
    if chunk_ms is None:
        return max(round(default_ms / frame_ms), 1)
    is_within = isinstance(chunk_ms, numbers.Real) and 0 < chunk_ms <= _LONGEST_CHUNK_MS
    frames = max(round(chunk_ms / frame_ms), 1) if is_within else 0
    if not (frames and abs(frames * frame_ms - chunk_ms) < 0.5):
        example = (frames or _chunk_frames(None, default_ms, frame_ms)) * frame_ms
        raise Refusal(
            f"chunk_ms can't be {chunk_ms!r}. It must be a multiple of this model's frame of {frame_ms:g} ms, "
            f"up to {_LONGEST_CHUNK_MS:,}, such as {example:g}."
        )
    return frames


def _checked_rate(rate: int) -> int:
    if not (isinstance(rate, numbers.Real) and MIN_RATE <= rate <= MAX_RATE and rate % 1 == 0):
        raise Refusal(f"sample_rate can't be {rate!r}. Give whole Hz from {MIN_RATE:,} to {MAX_RATE:,}, as 16000.")
    return int(rate)
