"""Decodes what libsndfile can't, through PyAV: M4A, AAC, WebM, WMA, AMR and the sound of a video."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np

from asr.audio.headers import EMPTY
from common.io.errors import BadFile

# FFmpeg also reads playlists and scripts, which would have it open other files and URLs. These formats hold their own
# samples. With no protocol allowed, it can open nothing but the file that it is handed.
_OPTIONS = {
    "format_whitelist": "mov,matroska,aac,ac3,eac3,amr,asf,avi,caf,flv,mpeg,mpegts,ogg,wav,wv",
    "protocol_whitelist": "none",
}
# In seconds:
_RUN_UP = 2  # A decoder needs the frames before a seek's target.
_JITTER = 0.1  # Of timestamps, and of a stated length.
_LONGEST_GAP = 600


class NotMedia(Exception):
    """It is in none of the formats that are allowed, or its header can't be read."""


class Media:
    """A file's main sound track, with those members of `soundfile.SoundFile` that Keel uses.

    Times count from its first sample. Where the timestamps leave a gap, as a call's recording may, there is silence.
    """

    format = "FFmpeg"
    frames = 2**62  # The length is known only once it is decoded.
    exact = False

    _blocks: Iterator[np.ndarray]
    _held: np.ndarray  # What has been decoded, and not yet read.

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file = file
        self._path = path
        self._cleanup = contextlib.ExitStack()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()

    def tell(self) -> int:
        return self._position

    def seek(self, frame: int) -> None:
        """Forwards, and no further than the end."""
        target = frame / self.samplerate - _RUN_UP
        if target > 0 and not self._jump(target, latest=frame):
            self._start()
        while self._position < frame and len(self.read(min(frame - self._position, self.samplerate))):
            pass

    def read(self, frames: int, dtype: str = "float32", always_2d: bool = True) -> np.ndarray:
        """(time, channels). It has fewer `frames` only at the end."""
        blocks = [self._held]
        size = len(self._held)
        while size < frames:
            block = next(self._blocks, None)
            if block is None:
                break
            blocks.append(block)
            size += len(block)
        samples, self._held = np.split(np.concatenate(blocks, dtype=dtype), [frames])
        self._position += len(samples)
        return samples

    def _start(self) -> None:
        self.close()
        self._file.seek(0)
        try:
            container = av.open(self._file, "r", container_options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise NotMedia from error
        self._container = self._cleanup.enter_context(container)
        tracks = container.streams.audio
        if not tracks:
            raise BadFile(self._path, "not audio", "it has no sound track.")
        self._track = max(tracks, key=lambda track: bool(track.disposition & av.stream.Disposition.default))
        if self._track.codec_context is None:
            raise BadFile(self._path, "not audio", "FFmpeg has no decoder for its sound track. Save it as FLAC.")
        self._tick = float(self._track.time_base or 1)  # Seconds, of its timestamps.
        self.stated_seconds = self._stated_seconds()

        decoded = self._decode()
        first = next(decoded, None)
        if first is None:
            raise self._truncated(0) if self.stated_seconds else BadFile(self._path, "empty audio", EMPTY)
        self.samplerate = first.sample_rate  # For HE-AAC, the header has half of it.
        self.channels = first.layout.nb_channels
        self._origin = first.time or 0.0
        self._continue_from(0, itertools.chain([first], decoded))

    def _jump(self, seconds: float, latest: int) -> bool:
        """Whether it landed at or before the frame `latest`. A file with no index may not let it."""
        try:
            self._container.seek(int((self._origin + seconds) / self._tick), stream=self._track)
            decoded = self._decode()
            first = next(decoded, None)
        except (av.FFmpegError, BadFile):
            return False
        if first is None or first.time is None or self._place(first) > latest:
            return False
        self._continue_from(self._place(first), itertools.chain([first], decoded))
        return True

    def _continue_from(self, position: int, decoded: Iterator[av.AudioFrame]) -> None:
        self._position = position
        self._held = np.zeros((0, self.channels), np.float32)
        self._blocks = self._samples(position, decoded)

    def _decode(self) -> Iterator[av.AudioFrame]:
        is_mp4 = "mp4" in self._container.format.name  # Only there does a short packet mean a cut file.
        try:
            for packet in self._container.demux(self._track):
                if packet.is_corrupt and is_mp4:
                    raise BadFile(self._path, "truncated audio", "it is truncated inside its sound. Copy it again.")
                yield from packet.decode()
        except av.FFmpegError as error:
            reason = f"it is truncated, damaged or encrypted ({error.strerror}). Copy it again."
            raise BadFile(self._path, "truncated audio", reason) from error

    def _samples(self, position: int, decoded: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
        to_floats = av.AudioResampler("flt")
        for frame in decoded:
            gap = 0 if frame.time is None else self._place(frame) - position
            changes = (frame.sample_rate, frame.layout.nb_channels) != (self.samplerate, self.channels)
            if changes or gap > _LONGEST_GAP * self.samplerate:
                what = "its sample rate or its channels change" if changes else "its timestamps jump"
                reason = f"{what} at {position / self.samplerate:.2f} s. Convert it: ffmpeg -i FILE out.flac."
                raise BadFile(self._path, "unreadable file", reason)
            if gap > _JITTER * self.samplerate:
                for done in range(0, gap, self.samplerate):
                    yield np.zeros((min(gap - done, self.samplerate), self.channels), np.float32)
                position += gap
            for floats in to_floats.resample(frame):
                yield floats.to_ndarray().reshape(-1, self.channels)
                position += floats.samples
        # An encoder's delay counts in the stated length, and is at most two frames.
        delay = 2 * self._track.codec_context.frame_size / self.samplerate
        if max(self._origin, 0) + position / self.samplerate + delay + _JITTER < self.stated_seconds:
            raise self._truncated(position / self.samplerate)

    def _place(self, frame: av.AudioFrame) -> int:
        return round(((frame.time or 0.0) - self._origin) * self.samplerate)

    def _stated_seconds(self) -> float:
        """The track's length where its header promises one, and else 0. For other formats FFmpeg only estimates it."""
        kind = self._container.format.name
        if "mp4" in kind and self._track.duration:
            return self._track.duration * self._tick
        if "matroska" not in kind:
            return 0.0
        if len(self._container.streams) == 1:
            return (self._container.duration or 0) / av.time_base
        try:  # The picture may outlast the sound.
            hours, minutes, seconds = map(float, self._track.metadata["DURATION"].split(":"))
        except (KeyError, ValueError):
            return 0.0
        total = 3600 * hours + 60 * minutes + seconds
        return total if math.isfinite(total) else 0.0

    def _truncated(self, end: float) -> BadFile:
        reason = f"it is truncated: it ends at {end:.2f} s of {self.stated_seconds:.2f} s. Copy it again."
        return BadFile(self._path, "truncated audio", reason)
