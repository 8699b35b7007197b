"""From samples as they come, in pieces of any size and at any rate, to the features of one chunk after another.

Every sum is over a block that starts at a fixed place in the stream, so not a bit depends on the pieces' sizes.
"""

import collections
import threading
from typing import NamedTuple

import numpy as np
import soxr

from asr.audio.features import QUIETEST_DB, CausalFrontend

_BLOCKS_A_SECOND = 100  # That the resampler is given.


class Chunk(NamedTuple):
    features: np.ndarray  # (frames, bins), with the encoder's context on either side.
    mask: np.ndarray  # (frames,): False before the audio's start, and after its end.
    frames: int  # The real ones, without the context.


class _Queue:
    """Samples, first in and first out. Its cost doesn't grow with how many wait."""

    def __init__(self) -> None:
        self._blocks: collections.deque[np.ndarray] = collections.deque()
        self.size = 0

    def put(self, samples: np.ndarray) -> None:
        if len(samples):
            self._blocks.append(samples)
            self.size += len(samples)

    def take(self, count: int) -> np.ndarray:
        """Zeros make up for any that it lacks."""
        samples = np.zeros(count, np.float32)
        taken = 0
        while taken < count and self._blocks:
            block = self._blocks.popleft()
            part = block[: count - taken]
            samples[taken : taken + len(part)] = part
            taken += len(part)
            if len(part) < len(block):
                self._blocks.appendleft(block[len(part) :])
        self.size -= taken
        return samples


class Chunker:
    """One thread may `push` and `close` while another takes chunks."""

    def __init__(self, frontend: CausalFrontend, sample_rate: int, frames: int, context: tuple[int, int]) -> None:
        """A chunk has so many `frames` of features. `context` is the encoder's."""
        self._frontend = frontend
        self._frames = frames
        self._before, self._after = context
        self._lock = threading.Lock()
        self.closed = False

        self._resampler = None
        if sample_rate != frontend.sample_rate:
            self._resampler = soxr.ResampleStream(sample_rate, frontend.sample_rate, 1)
        self._block = sample_rate // _BLOCKS_A_SECOND
        self._unresampled = _Queue()
        self._samples = _Queue()  # At the model's rate, as are the counts of samples.
        self._received = 0

        self._overlap = np.zeros(frontend.window - frontend.hop, np.float32)  # What the next frame reaches back to.
        self._peak = QUIETEST_DB
        self._features = np.zeros((self._before, frontend.bins), np.float32)  # Those that the next chunk shares.
        self._computed = 0  # Frames.
        self._start = 0  # The next chunk's first frame.

    def push(self, samples: np.ndarray) -> None:
        """It keeps the array, which is mono float32."""
        with self._lock:
            if not self._resampler:
                self._receive(samples)
                return
            self._unresampled.put(samples)
            while self._unresampled.size >= self._block:
                self._receive(self._resampler.resample_chunk(self._unresampled.take(self._block)))

    def close(self) -> None:
        with self._lock:
            if self._resampler and not self.closed:
                rest = self._unresampled.take(self._unresampled.size)
                self._receive(self._resampler.resample_chunk(rest, last=True))
            self.closed = True

    @property
    def ready(self) -> bool:
        with self._lock:
            if self.closed:
                return self._start < self._total_frames()
            return self._samples.size >= self._missing_frames() * self._frontend.hop

    @property
    def seconds_taken(self) -> float:
        """The audio that the chunks so far have needed."""
        return min(self._computed * self._frontend.hop, self._received) / self._frontend.sample_rate

    @property
    def seconds_waiting(self) -> float:
        return self._samples.size / self._frontend.sample_rate

    def take(self) -> Chunk:
        """The next chunk, which must be `ready`."""
        with self._lock:
            missing = self._missing_frames()
            samples = np.concatenate([self._overlap, self._samples.take(missing * self._frontend.hop)])
            places = self._start + np.arange(-self._before, self._frames + self._after)
            mask = (places >= 0) & (places < self._total_frames())
            self._computed += missing
            self._start += self._frames
        self._overlap = samples[missing * self._frontend.hop :]
        levels, self._peak = self._frontend.levels_after(self._peak, samples)
        features = np.concatenate([self._features, self._frontend.standardised(levels)])
        self._features = features[self._frames :]
        return Chunk(features, mask, int(mask[self._before : self._before + self._frames].sum()))

    def _receive(self, samples: np.ndarray) -> None:
        self._samples.put(samples)
        self._received += len(samples)

    def _missing_frames(self) -> int:
        return self._start + self._frames + self._after - self._computed

    def _total_frames(self) -> int:
        """Those of a file of the samples so far."""
        return 1 + self._received // self._frontend.hop + self._frontend.tail if self._received else 0
