"""Decodes audio. A file that holds less than its header promises is an error, never a shorter clip."""

import contextlib
import hashlib
import io
import math
import os
import signal
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr

from asr.audio import archives, headers
from common.io.errors import BadFile, Refusal
from common.io.heartbeat import Heartbeat

MAX_SECONDS = 3600.0  # Of one clip. The recording that it is cut from may be longer.
MIN_RATE = 1_000  # Hz. Resampling from a wrong header's rate could fill the memory.
MAX_RATE = 1_000_000
MAX_OVERSHOOT = 0.5  # Seconds by which a segment may end after its recording, as Kaldi's extract-segments allows.

_COMMAND_SECONDS = 600
_BLOCK_SAMPLES = 1 << 20
_MP3_RUN_UP_SECONDS = 2
_MP3_TRAILER = 2048  # Bytes: room for a last frame and a tag.


class Clip(NamedTuple):
    """Where some audio is: all of a recording, or a segment of one."""

    path: str  # A file, `tar:archive#member`, or with `command` a shell command that prints audio.
    offset: float = 0.0  # Seconds.
    duration: float | None = None  # Seconds. None means to the end.
    channel: int | None = None  # None means the mean of all.
    command: bool = False


class Measurement(NamedTuple):
    seconds: float
    sample_rate: int
    peak: float  # Full scale is 1.
    digest: str  # Equal for equal samples, whatever the file's name or container.


def read_audio(path: str, sample_rate: int, offset: float = 0.0, duration: float | None = None) -> np.ndarray:
    """Mono float32 samples [time] at `sample_rate`, with full scale at 1. Times are in seconds."""
    return read_clip(Clip(path, offset, duration), sample_rate)


def read_clip(clip: Clip, sample_rate: int) -> np.ndarray:
    with _open(clip) as sound:
        samples = np.concatenate(list(_blocks(sound, clip)))
        if sound.samplerate == sample_rate:
            return samples
        resampled = soxr.resample(samples, sound.samplerate, sample_rate)
    return resampled if len(resampled) else samples[:1]


def stream_clip(clip: Clip, sample_rate: int) -> Iterator[np.ndarray]:
    """`read_clip` a block at a time, and so with no limit on the length."""
    with _open(clip) as sound:
        blocks = _with_progress(_blocks(sound, clip, limited=False), sound, clip)
        if sound.samplerate == sample_rate:
            yield from blocks
            return
        resampler = soxr.ResampleStream(sound.samplerate, sample_rate, 1)
        yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in blocks)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def from_array(samples: np.ndarray, their_rate: int, sample_rate: int) -> np.ndarray:
    """As `read_clip`, for a caller's (time,) or (time, channels) floats or signed PCM."""
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind not in "if" or array[0].size > len(array):
        raise Refusal(f"the audio is {array.dtype} of shape {array.shape}. Give (time,) or (time, channels) floats.")
    if array.dtype == np.int64:
        raise Refusal("the audio is int64, whose full scale can't be told. Give int16, int32, or floats in -1..1.")
    if not np.isfinite(array).all() or their_rate <= 0:
        raise Refusal("the audio must be finite, and its sample rate above 0.")
    if not MIN_RATE <= their_rate <= MAX_RATE:
        raise Refusal(f"the audio is given {_outside_rates(their_rate)}. Give sample_rate in Hz, as 16000.")
    scale = np.float32(1 if array.dtype.kind == "f" else -1 / np.iinfo(array.dtype).min)
    mono = array.reshape(len(array), -1).mean(1, np.float32) * scale
    resampled = mono if their_rate == sample_rate else soxr.resample(mono, their_rate, sample_rate)
    return resampled if len(resampled) else mono[:1]


def measure(clip: Clip) -> Measurement:
    """Decodes all of `clip`, a block at a time, so it raises whatever `read_clip` would."""
    frames = 0
    peak = 0.0
    digest = hashlib.sha256()
    with _open(clip) as sound:
        for block in _blocks(sound, clip):
            frames += len(block)
            peak = max(peak, float(np.abs(block).max()))
            digest.update(block.tobytes())
        return Measurement(frames / sound.samplerate, sound.samplerate, peak, digest.hexdigest()[:16])


class _Sound(soundfile.SoundFile):
    exact = True  # Whether `frames` is a promise, not an estimate.

    def seekable(self) -> bool:
        # Else soundfile seeks after every read, which is slow in FLAC and garbles the next MP3 frame.
        return False


@contextlib.contextmanager
def _open(clip: Clip) -> Iterator[_Sound]:
    """Any fault in opening the clip, or in reading it inside the block, becomes a `BadFile`."""
    try:
        with _open_bytes(clip) as file:
            head, last_page = headers.read_ends(file)
            if not head:
                raise BadFile(clip.path, "empty audio", "the file is empty.")
            try:
                # By descriptor, libsndfile reads without the GIL and goes by content, not by name.
                sound = _Sound(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))
            except soundfile.LibsndfileError as error:
                raise BadFile(clip.path, "not audio", headers.why_not_audio(head, error)) from error
            with sound:
                _check_header(sound, clip, head, last_page)
                sound.exact = headers.states_length(sound, head)
                yield sound
                if sound.format == "MP3" and not sound.exact and sound.tell() == sound.frames:
                    _expect_end(file, clip)
    except soundfile.LibsndfileError as error:
        reason = f"it is truncated or damaged ({error.error_string.rstrip('.')}). Copy it again."
        raise BadFile(clip.path, "truncated audio", reason) from error
    except (FileNotFoundError, NotADirectoryError) as error:
        reason = "the file is missing. If the corpus has moved, name its folder with --data_root."
        raise BadFile(clip.path, "missing file", reason) from error
    except (OSError, ValueError) as error:  # A ValueError is a NUL or a lone surrogate in the path.
        cause = error.strerror if isinstance(error, OSError) else None
        raise BadFile(clip.path, "unreadable file", f"it can't be read: {cause or error}.") from error


def _check_header(sound: _Sound, clip: Clip, head: bytes, last_page: bytes) -> None:
    if not MIN_RATE <= sound.samplerate <= MAX_RATE:
        reason = f"its header states {_outside_rates(sound.samplerate)}. Mend the header, or resample it."
        raise BadFile(clip.path, "impossible sample rate", reason)
    reason = headers.why_truncated(sound, head, last_page)
    if reason:
        raise BadFile(clip.path, "truncated audio", f"it is truncated: {reason}. Copy it again.")


def _open_bytes(clip: Clip) -> BinaryIO:
    if clip.command:
        return io.BytesIO(_command_output(clip.path))
    path, member = archives.split(clip.path)
    if not stat.S_ISREG(Path(path).stat().st_mode):  # Opening a pipe would wait for ever.
        raise BadFile(clip.path, "not audio", "it is a folder, pipe or device, not a file.")
    if member is None:
        return Path(path).open("rb", buffering=0)
    return io.BytesIO(archives.read_member(path, member))


def _command_output(command: str) -> bytes:
    with subprocess.Popen(
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # So that a signal that asks the job to save and stop does not fail the clip.
    ) as run:
        try:
            output, errors = run.communicate(timeout=_COMMAND_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise BadFile(command, "failed command", f"it ran for over {_COMMAND_SECONDS} s.") from error
        finally:
            if run.returncode is None:
                os.killpg(run.pid, signal.SIGKILL)  # The whole pipeline, not just its shell.
    if run.returncode or not output:  # A pipeline's status is only that of its last program.
        outcome = f"exited with status {run.returncode}" if run.returncode else "printed no audio"
        said = " ".join(errors[-200:].decode(errors="replace").split())
        raise BadFile(command, "failed command", f"it {outcome}: {said or 'it gave no reason.'}")
    return output


def _expect_end(file: BinaryIO, clip: Clip) -> None:
    """libsndfile guesses a headerless MP3's length from its first frame, and stops there whatever is left."""
    if len(file.read(_MP3_TRAILER + 1)) > _MP3_TRAILER:
        reason = "this MP3 has a varying bit rate but no length header. Convert it: ffmpeg -i FILE out.flac."
        raise BadFile(clip.path, "unreadable file", reason)


def _blocks(sound: _Sound, clip: Clip, *, limited: bool = True) -> Iterator[np.ndarray]:
    """The clip's mono samples at the file's own rate, in one block or more, none of them empty."""
    rate = sound.samplerate
    limit = round(MAX_SECONDS * rate) if limited else math.inf
    start = round(clip.offset * rate)
    wanted = sound.frames - start if clip.duration is None else round(clip.duration * rate)
    available = min(wanted, sound.frames - start)
    if clip.channel is not None and clip.channel >= sound.channels:
        raise BadFile(clip.path, "missing channel", f"it has no channel {clip.channel}, counting from 0.")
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
        if clip.channel is None and sound.channels > 1:
            yield block.mean(axis=1)
        else:
            yield block[:, clip.channel or 0]

    end = min(start + done, sound.frames) / rate
    if done < available and sound.exact:
        reason = f"it is truncated: it ends at {end:.2f} s of {sound.frames / rate:.2f} s. Copy it again."
        raise BadFile(clip.path, "truncated audio", reason)
    starts_too_late = start and available <= 0
    ends_too_late = clip.duration is not None and wanted - done > MAX_OVERSHOOT * rate
    if starts_too_late or ends_too_late:
        span = f"{clip.offset:g} s"
        if clip.duration:
            span += f" to {clip.offset + clip.duration:g} s"
        reason = f"the segment from {span} runs past the recording's end at {end:.2f} s. Times are in seconds."
        raise BadFile(clip.path, "segment past the end", reason)
    if not done:
        raise BadFile(clip.path, "empty audio", "it is empty: it holds no samples.")


def _with_progress(blocks: Iterator[np.ndarray], sound: _Sound, clip: Clip) -> Iterator[np.ndarray]:
    """A block counts as done when the next is asked for."""
    seconds = clip.duration
    if seconds is None and sound.exact:
        seconds = sound.frames / sound.samplerate - clip.offset
    heartbeat = Heartbeat(clip.path, round(seconds) if seconds else None, "s of audio")
    for block in blocks:
        yield block
        heartbeat.advance(len(block) / sound.samplerate)


def _outside_rates(rate: int) -> str:
    return f"a sample rate of {rate:,} Hz, outside the limits of {MIN_RATE:,} to {MAX_RATE:,} Hz"


def _too_long(clip: Clip) -> BadFile:
    reason = f"it is longer than the limit of {MAX_SECONDS:,.0f} s. List its parts, each with an offset."
    return BadFile(clip.path, "over the length limit", reason)
