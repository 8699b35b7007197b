"""Decodes audio. A file that holds less than its header promises is an error, never a shorter clip."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soxr

from asr.audio.headers import EMPTY
from asr.audio.opening import MAX_RATE, MIN_RATE, Sound, open_clip, outside_rates
from asr.audio.opening import Clip as Clip
from common.io.console import count, log
from common.io.errors import BadFile, Refusal
from common.io.heartbeat import Heartbeat

MAX_SECONDS = 3600.0  # Of one clip. The recording that it is cut from may be longer.
MAX_OVERSHOOT = 0.5  # Seconds by which a segment may end after its recording, as Kaldi's extract-segments allows.
CANCELLING = "its channels are in opposite phase, so they cancel in their mean. Pick one with --channel=0."

_BLOCK_SAMPLES = 1 << 20
_MP3_RUN_UP_SECONDS = 2
_LOUDEST = 1e15  # Far over any PCM's full scale. The power of larger samples might overflow, and the text be noise.
_CANCELLED = 0.25  # The energy of the channels' sum, over the sum of their energies. For unrelated channels it is 1.


class Header(NamedTuple):
    sample_rate: int
    channels: int
    seconds: float  # 0 if it states none.


class Measurement(NamedTuple):
    seconds: float
    sample_rate: int
    peak: float  # Full scale is 1.
    digest: str  # Equal for equal samples, whatever the file's name or container.


class Survey(NamedTuple):
    measurement: Measurement
    cancels: bool  # Whether the channels do, in their mean.
    needs_ffmpeg: bool


def read_audio(path: str, sample_rate: int, offset: float = 0.0, duration: float | None = None) -> np.ndarray:
    """Mono float32 samples [time] at `sample_rate`, with full scale at 1. Times are in seconds."""
    return read_clip(Clip(path, offset, duration), sample_rate)


def read_clip(clip: Clip, sample_rate: int) -> np.ndarray:
    with open_clip(clip) as sound:
        samples = np.concatenate(list(map(_mono, _blocks(sound, clip))))
        if sound.samplerate == sample_rate:
            return samples
        resampled = soxr.resample(samples, sound.samplerate, sample_rate)
    return resampled if len(resampled) else samples[:1]


def stream_clip(clip: Clip, sample_rate: int) -> Iterator[np.ndarray]:
    """`read_clip` a block at a time, and so with no limit on the length."""
    mix = Mix()
    with open_clip(clip) as sound:
        blocks = _not_too_loud(_blocks(sound, clip, limited=False), clip)
        blocks = _with_progress(map(mix, blocks), sound, clip)
        if sound.samplerate == sample_rate:
            yield from blocks
        else:
            resampler = soxr.ResampleStream(sound.samplerate, sample_rate, 1)
            yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in blocks)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    if mix.cancels:
        log.warning(f"{clip.path}: {CANCELLING}")


def from_array(samples: np.ndarray, their_rate: int, sample_rate: int) -> np.ndarray:
    """As `read_clip`, for a caller's (time,) or (time, channels) floats or signed PCM."""
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind not in "if" or array[0].size > len(array):
        raise Refusal(f"the audio is {array.dtype} of shape {array.shape}. Give (time,) or (time, channels) floats.")
    if array.dtype == np.int64:
        raise Refusal("the audio is int64, whose full scale can't be told. Give int16, int32, or floats in -1..1.")
    if not np.isfinite(array).all() or their_rate <= 0:
        raise Refusal("the audio must be finite, and its sample rate above 0.")
    if float(np.abs(array).max()) > _LOUDEST:
        raise Refusal("the audio's samples are far too large. Give floats in -1..1.")
    if not MIN_RATE <= their_rate <= MAX_RATE:
        raise Refusal(f"the audio is given {outside_rates(their_rate)}. Give sample_rate in Hz, as 16000.")
    scale = np.float32(1 if array.dtype.kind == "f" else -1 / np.iinfo(array.dtype).min)
    mix = Mix()
    mono = mix(array.reshape(len(array), -1).astype(np.float32)) * scale
    if mix.cancels:
        log.warning("the audio's channels are in opposite phase, so they cancel in their mean. Give only one.")
    resampled = mono if their_rate == sample_rate else soxr.resample(mono, their_rate, sample_rate)
    return resampled if len(resampled) else mono[:1]


def read_header(path: str) -> Header:
    with open_clip(Clip(path)) as sound:
        return Header(sound.samplerate, sound.channels, sound.stated_seconds)


def measure(clip: Clip) -> Measurement:
    """Decodes all of `clip`, a block at a time, so it raises whatever `read_clip` would."""
    return survey(clip).measurement


def survey(clip: Clip) -> Survey:
    """`measure`, with what else the check wants to know."""
    frames = 0
    peak = 0.0
    digest = hashlib.sha256()
    mix = Mix()
    with open_clip(clip) as sound:
        for block in map(mix, _blocks(sound, clip)):
            frames += len(block)
            peak = max(peak, float(np.abs(block).max()))
            digest.update(block.tobytes())
        measurement = Measurement(frames / sound.samplerate, sound.samplerate, peak, digest.hexdigest()[:16])
        return Survey(measurement, mix.cancels, sound.format == "FFmpeg")


class Mix:
    """Takes (time, channels) blocks to mono, and notices if the channels cancel."""

    def __init__(self) -> None:
        self._together = 0.0
        self._apart = 0.0

    def __call__(self, block: np.ndarray) -> np.ndarray:
        mono = _mono(block)
        if block.shape[1] > 1:
            self._together += block.shape[1] ** 2 * np.square(mono, dtype=float).sum()
            self._apart += np.square(block, dtype=float).sum()
        return mono

    @property
    def cancels(self) -> bool:
        return bool(self._together < _CANCELLED * self._apart)


def _mono(block: np.ndarray) -> np.ndarray:
    return block.mean(axis=1) if block.shape[1] > 1 else block[:, 0]


def _blocks(sound: Sound, clip: Clip, *, limited: bool = True) -> Iterator[np.ndarray]:
    """The clip's (time, channels) samples at the file's own rate, in one block or more, none of them empty."""
    rate = sound.samplerate
    limit = round(MAX_SECONDS * rate) if limited else math.inf
    start = round(clip.offset * rate)
    wanted = sound.frames - start if clip.duration is None else round(clip.duration * rate)
    available = min(wanted, sound.frames - start)
    if clip.channel is not None and clip.channel >= sound.channels:
        reason = f"it has {count(sound.channels, 'channel')}, so no channel {clip.channel}, counting from 0."
        raise BadFile(clip.path, "missing channel", reason)
    if available > limit and sound.exact:
        raise _too_long(clip)
    if start and available > 0:
        # An MP3 frame borrows bits from earlier ones, so the first few after a seek decode as silence.
        run_up = min(start, _MP3_RUN_UP_SECONDS * rate) if sound.format == "MP3" else 0
        sound.seek(start - run_up)
        sound.read(run_up, "float32")
    done = 0
    while done < available:
        block = sound.read(min(available - done, _BLOCK_SAMPLES // sound.channels), "float32", always_2d=True)
        if not len(block):
            break
        if not np.isfinite(block).all():
            raise BadFile(clip.path, "NaN audio", "it holds NaN or infinite samples. Make it again.")
        done += len(block)
        if done > limit:
            raise _too_long(clip)
        yield block if clip.channel is None else block[:, [clip.channel]]

    end = (sound.frames if start >= sound.frames else sound.tell()) / rate
    if done < available and sound.exact:
        reason = f"it is truncated: it ends at {end:.2f} s of {sound.frames / rate:.2f} s. Copy it again."
        raise BadFile(clip.path, "truncated audio", reason)
    starts_too_late = start and not done and start >= round(end * rate)
    ends_too_late = clip.duration is not None and wanted - done > MAX_OVERSHOOT * rate
    if starts_too_late or ends_too_late:
        span = f"{clip.offset:g} s"
        if clip.duration:
            span += f" to {clip.offset + clip.duration:g} s"
        reason = (
            f"the segment from {span} runs past the recording's end at {end:.2f} s. Times are in seconds. "
            "If they are named fields, and the clip is cut already, skip them: --columns=start=_,end=_."
        )
        raise BadFile(clip.path, "segment past the end", reason)
    if not done:
        raise BadFile(clip.path, "empty audio", EMPTY)


def _not_too_loud(blocks: Iterator[np.ndarray], clip: Clip) -> Iterator[np.ndarray]:
    for block in blocks:
        if np.abs(block).max() > _LOUDEST:
            raise BadFile(clip.path, "unreadable file", "its samples are far too large to be sound. Make it again.")
        yield block


def _with_progress(blocks: Iterator[np.ndarray], sound: Sound, clip: Clip) -> Iterator[np.ndarray]:
    """A block counts as done when the next is asked for."""
    seconds = clip.duration
    if seconds is None and sound.stated_seconds:
        seconds = sound.stated_seconds - clip.offset
    heartbeat = Heartbeat(clip.path, round(seconds) if seconds else None, "s of audio")
    for block in blocks:
        yield block
        heartbeat.advance(len(block) / sound.samplerate)


def _too_long(clip: Clip) -> BadFile:
    reason = f"it is longer than the limit of {MAX_SECONDS:,.0f} s. List its parts, each with an offset."
    return BadFile(clip.path, "over the length limit", reason)
