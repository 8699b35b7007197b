"""Audio from a pipe. Raw PCM and 16-bit WAV are read as they come. Any other format is read once it has all come."""

import contextlib
import io
import math
import shutil
import tempfile
import wave
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from asr.audio.files import CANCELLING, Clip, Mix, from_array
from asr.audio.headers import EMPTY, SIGNATURE_BYTES, STREAMED_SIZE, has_header
from asr.audio.opening import MAX_RATE, MIN_RATE, outside_rates
from common.io.console import count, log
from common.io.errors import BadFile

NAME = "-"  # Of standard input, among a command's files.

_BLOCK_BYTES = 1 << 16


class Pcm(NamedTuple):
    sample_rate: int
    blocks: Iterator[np.ndarray]  # Mono float32.

    def read_all(self, sample_rate: int) -> np.ndarray:
        return from_array(np.concatenate(list(self.blocks)), self.sample_rate, sample_rate)


@contextlib.contextmanager
def open_pipe(pipe: io.BufferedIOBase, raw_rate: int | None = None, channel: int | None = None) -> Iterator[Pcm | Clip]:
    """With a `raw_rate`, the pipe has mono 16-bit little-endian samples, and no header."""
    if raw_rate:
        head = pipe.read(SIGNATURE_BYTES)
        if has_header(head):
            raise BadFile(NAME, "not audio", "it has a header, so it is not raw samples. Leave out --sample_rate.")
        yield Pcm(raw_rate, _blocks(pipe, head, 1, channel, math.inf))
        return
    recorded = _Recorded(pipe)
    header = _wav_header(recorded)
    if header:
        if not MIN_RATE <= header.framerate <= MAX_RATE:
            raise BadFile(NAME, "impossible sample rate", f"its header states {outside_rates(header.framerate)}.")
        size = 2 * header.nchannels * header.nframes
        blocks = _blocks(pipe, b"", header.nchannels, channel, math.inf if size in STREAMED_SIZE else size)
        yield Pcm(header.framerate, blocks)
        return
    with tempfile.NamedTemporaryFile() as file:
        file.write(recorded.so_far)
        shutil.copyfileobj(pipe, file)
        file.flush()
        try:
            yield Clip(file.name, channel=channel)
        except BadFile as fault:
            hint = " If it is raw 16-bit samples, add --sample_rate." if fault.kind == "not audio" else ""
            raise BadFile(NAME, fault.kind, fault.reason + hint) from fault


class _Recorded:
    """Keeps what is read through it, since a pipe can't go back."""

    def __init__(self, pipe: io.BufferedIOBase) -> None:
        self._pipe = pipe
        self.so_far = bytearray()

    def read(self, size: int) -> bytes:
        data = self._pipe.read(size)
        self.so_far += data
        return data


def _wav_header(recorded: _Recorded) -> Any:
    """Reads up to the first sample. None unless it is a 16-bit WAV file that says that it has some."""
    try:
        with wave.open(cast(Any, recorded), "rb") as wav:
            return wav.getparams() if wav.getsampwidth() == 2 and wav.getnframes() else None
    except (wave.Error, EOFError):
        return None


def _blocks(
    pipe: io.BufferedIOBase, held: bytes, channels: int, channel: int | None, promised: float
) -> Iterator[np.ndarray]:
    """`held` has been read already. `promised` is the bytes in all, or infinity for as many as there are."""
    if channel is not None and channel >= channels:
        reason = f"it has {count(channels, 'channel')}, so no channel {channel}, counting from 0."
        raise BadFile(NAME, "missing channel", reason)
    mix = Mix()
    done = 0
    while True:
        more = pipe.read1(int(min(_BLOCK_BYTES, promised - done - len(held))))
        held += more
        whole = len(held) - len(held) % (2 * channels)
        samples = np.frombuffer(held[:whole], "<i2").reshape(-1, channels) / np.float32(2**15)
        held = held[whole:]
        done += whole
        yield mix(samples) if channel is None else samples[:, channel]
        if not more:
            break
    if done < promised < math.inf:
        reason = f"it is truncated: it has {done:,} of the {promised:,} bytes of samples that its header states."
        raise BadFile(NAME, "truncated audio", reason)
    if not done:
        raise BadFile(NAME, "empty audio", EMPTY)
    if mix.cancels:
        log.warning(f"{NAME}: {CANCELLING}")
