"""Opens a clip, wherever it is kept, with libsndfile or else with FFmpeg."""

import contextlib
import io
import os
import signal
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias

import soundfile

from asr.audio import archives, embedded, headers
from common.io.errors import BadFile

if TYPE_CHECKING:
    from asr.audio.media import Media

MIN_RATE = 1_000  # Hz. Resampling from a wrong header's rate could fill the memory.
MAX_RATE = 1_000_000

_COMMAND_SECONDS = 600
_MP3_TRAILER = 2048  # Bytes: room for a last frame and a tag.


class Clip(NamedTuple):
    """Where some audio is: all of a recording, or a segment of one."""

    # A file, `tar:archive#member`, `parquet:file#column/row`, or with `command` a shell command that prints audio.
    path: str
    offset: float = 0.0  # Seconds.
    duration: float | None = None  # Seconds. None means to the end.
    channel: int | None = None  # None means the mean of all.
    command: bool = False


class _SoundFile(soundfile.SoundFile):
    exact = True  # Whether `frames` is a promise, not an estimate.

    @property
    def stated_seconds(self) -> float:
        return self.frames / self.samplerate if self.exact else 0.0

    def seekable(self) -> bool:
        # Else soundfile seeks after every read, which is slow in FLAC and garbles the next MP3 frame.
        return False


Sound: TypeAlias = "_SoundFile | Media"


@contextlib.contextmanager
def open_clip(clip: Clip) -> Iterator[Sound]:
    """Any fault in opening the clip, or in reading it inside the block, becomes a `BadFile`."""
    try:
        with _open_bytes(clip) as file, contextlib.closing(_decoder(file, clip.path)) as sound:
            if not MIN_RATE <= sound.samplerate <= MAX_RATE:
                reason = f"its header states {outside_rates(sound.samplerate)}. Mend the header, or resample it."
                raise BadFile(clip.path, "impossible sample rate", reason)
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


def file_of(path: str) -> str:
    """The file on disk that holds a clip's `path`."""
    cell = embedded.cell_of(path)
    return cell.file if cell else archives.split(path)[0]


def outside_rates(rate: int) -> str:
    return f"a sample rate of {rate:,} Hz, outside the limits of {MIN_RATE:,} to {MAX_RATE:,} Hz"


def _decoder(file: BinaryIO, path: str) -> Sound:
    """libsndfile has every file that it can read, since the lengths that it measures identify a run's examples."""
    head, last_page = headers.read_ends(file)
    if not head:
        raise BadFile(path, "empty audio", "the file is empty.")
    try:
        # By descriptor, libsndfile reads without the GIL and goes by content, not by name.
        sound = _SoundFile(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))
    except soundfile.LibsndfileError as error:
        return _media(file, path, BadFile(path, "not audio", headers.why_not_audio(head, error)))
    reason = headers.why_truncated(sound, head, last_page)
    if reason:
        sound.close()
        raise _truncated(path, reason)
    if headers.may_lack_sizes(sound, head):
        sound.close()
        return _media(file, path, BadFile(path, "empty audio", "its header states that it holds no samples."))
    sound.exact = headers.states_length(sound, head)
    return sound


def _media(file: BinaryIO, path: str, otherwise: BadFile) -> "Media":
    from asr.audio.media import Media, NotMedia  # Few corpora need FFmpeg, and each loader worker would load it.

    reason = headers.why_container_is_truncated(file)
    if reason:
        raise _truncated(path, reason)
    try:
        return Media(file, path)
    except NotMedia as error:
        raise otherwise from error


def _truncated(path: str, reason: str) -> BadFile:
    return BadFile(path, "truncated audio", f"it is truncated: {reason}. Copy it again.")


def _open_bytes(clip: Clip) -> BinaryIO:
    if clip.command:
        return io.BytesIO(_command_output(clip.path))
    if not stat.S_ISREG(Path(file_of(clip.path)).stat().st_mode):  # Opening a pipe would wait for ever.
        raise BadFile(clip.path, "not audio", "it is a folder, pipe or device, not a file.")
    cell = embedded.cell_of(clip.path)
    if cell:
        return io.BytesIO(embedded.read(clip.path, cell))
    path, member = archives.split(clip.path)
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
