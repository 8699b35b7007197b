"""What an audio file's container says that libsndfile keeps to itself."""

import io
import re
from typing import BinaryIO

import soundfile

_STREAMED_SIZE = range(0x7F000000, 2**32)  # What programs that write to a pipe put in a header.
_SHORT_SAMPLES = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_FILE = re.compile(r"^\s*(?:RIFF|riff|Riff size|FORM)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_FULL_LOG = 2000  # libsndfile stops logging here, which long tags reach before the samples.
_LONGEST_OGG_PAGE = 65307
_OGG_END_OF_STREAM = 4


def read_ends(file: BinaryIO) -> tuple[bytes, bytes]:
    """The first bytes after any ID3 tag, and for Ogg the last page. Leaves `file` at its start."""
    head, last_page = file.read(1024), b""
    if head.startswith(b"ID3") and len(head) >= 10:
        file.seek(10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True)))
        head = file.read(1024) or head
    elif head.startswith(b"OggS"):
        file.seek(max(file.seek(0, io.SEEK_END) - 2 * _LONGEST_OGG_PAGE, 0))
        last_page = b"".join(file.read().rpartition(b"OggS\0")[1:])
    file.seek(0)
    return head, last_page


def states_length(sound: soundfile.SoundFile, head: bytes) -> bool:
    """Whether `sound.frames` is a promise, not a guess."""
    if sound.format == "MP3":
        return b"Xing" in head[:64] or b"Info" in head[:64]
    return sound.frames < 2**62


def why_not_audio(head: bytes, error: soundfile.LibsndfileError) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not audio. Fetch the audio with git lfs pull."
    if head.startswith(b"NIST_1A") and b"shorten" in head:
        return "it is sphere audio compressed with shorten. Convert it with sph2pipe -f wav."
    if head[4:8] == b"ftyp" or head.startswith(b"\x1a\x45\xdf\xa3"):
        return "it is MP4, M4A or WebM, which Keel can't decode. Convert it: ffmpeg -i FILE out.flac."
    if head.startswith((b"RIFF", b"fLaC", b"OggS", b"NIST_1A")):
        return f"its header is truncated or damaged ({error.error_string.rstrip('.')}). Copy it again."
    return "it is not audio in a format that Keel reads (WAV, FLAC, MP3, Ogg, Opus or sphere)."


def why_truncated(sound: soundfile.SoundFile, head: bytes, last_page: bytes) -> str:
    """Empty if it isn't. libsndfile shortens these formats to what the file holds, and carries on."""
    if sound.format == "NIST":
        count = re.search(rb"sample_count -i (\d+)", head)
        if count and int(count[1]) > sound.frames:
            return f"the header promises {int(count[1]):,} samples and the file holds {sound.frames:,}"
    elif sound.format == "OGG":
        body = 27 + sum(last_page[26:27])  # After the page's header and its table of segment sizes.
        if len(last_page) < body + sum(last_page[27:body]) or not last_page[5] & _OGG_END_OF_STREAM:
            return "the Ogg stream has no last page"
    else:
        log = sound.extra_info
        by_file = sound.format in ("RF64", "W64") or len(log) > _FULL_LOG
        if sizes := _SHORT_SAMPLES.search(log) or (by_file and _SHORT_FILE.search(log)):
            promised, held = int(sizes[1]), int(sizes[2])
            if held + 1 < promised and promised not in _STREAMED_SIZE:  # Some omit a final padding byte.
                return f"the header promises {promised:,} bytes and the file holds {held:,}"
    return ""
