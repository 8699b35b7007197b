"""Reads from an audio file's headers what libsndfile doesn't report: truncation, and why a file won't open."""

import io
import re
from typing import BinaryIO

import soundfile

EMPTY = "it is empty: it holds no samples."
STREAMED_SIZE = range(0x7F000000, 2**32)  # What programs that write to a pipe put in a header.
SIGNATURE_BYTES = 8

_SIGNATURE = re.compile(
    rb"RIFF|RIFX|RF64|riff|fLaC|OggS|FORM|NIST|\.snd|caff|wvpk|ID3|#!AMR|FLV\x01|....ftyp"
    rb"|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75",  # WebM and WMA.
    re.DOTALL,
)
# Lines of libsndfile's log, with the size that a header states and the size that the file has room for.
_SHORT_SAMPLES = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_FILE = re.compile(r"^\s*(?:RIFF|riff|Riff size|FORM)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_FULL_LOG = 2000  # libsndfile stops logging here, which long tags reach before the samples.
_TAGS_FOR_SAMPLES = re.compile(rb"data\0{4}(LIST|id3 |ID3 |JUNK|cue |_PMX)")
_PLAYLISTS = b"#EXTM3U", b"ffconcat", b"[playlist]"
_HEAD_BYTES = 1024
_ID3_HEADER_BYTES = 10
_LONGEST_OGG_PAGE = 65307
_OGG_END_OF_STREAM = 4  # A flag in byte 5 of a page's header.


def read_ends(file: BinaryIO) -> tuple[bytes, bytes]:
    """The first bytes after any ID3 tag, and for Ogg the last page. Leaves `file` at its start."""
    head = file.read(_HEAD_BYTES)
    last_page = b""
    if head.startswith(b"ID3") and len(head) >= _ID3_HEADER_BYTES:
        # The tag's size is in four bytes of seven bits each.
        tag_size = sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True))
        file.seek(_ID3_HEADER_BYTES + tag_size)
        head = file.read(_HEAD_BYTES) or head
    elif head.startswith(b"OggS"):
        file_size = file.seek(0, io.SEEK_END)
        file.seek(max(file_size - 2 * _LONGEST_OGG_PAGE, 0))
        _, marker, rest = file.read().rpartition(b"OggS\0")
        last_page = marker + rest
    file.seek(0)
    return head, last_page


def has_header(head: bytes) -> bool:
    """Whether bytes that should be raw samples start as a file does. An MP3 with no tag can't be told."""
    return bool(_SIGNATURE.match(head))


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
    if head.startswith(_PLAYLISTS):
        return "it is a playlist, which names other files and holds no audio. Name those files."
    if head[4:8] == b"ftyp" or head.startswith(b"\x1a\x45\xdf\xa3"):
        return "it starts as MP4, M4A or WebM, but its index is missing or damaged. Copy it again."
    if head[8:12] == b"WAVE" or head.startswith((b"fLaC", b"OggS", b"NIST_1A")):
        return f"its header is truncated or damaged ({error.error_string.rstrip('.')}). Copy it again."
    return "it is not audio in a format that Keel reads (WAV, FLAC, MP3, Ogg, Opus, sphere, M4A, AAC, WebM or a video)."


def may_lack_sizes(sound: soundfile.SoundFile, head: bytes) -> bool:
    """Whether it may be a WAV whose writer streamed it, or was stopped, and so left the sizes at 0."""
    return sound.format in ("WAV", "WAVEX", "RF64") and not sound.frames and not _TAGS_FOR_SAMPLES.search(head)


def why_container_is_truncated(file: BinaryIO) -> str:
    """For an Ogg, WAV or AVI file whose codec libsndfile lacks. FFmpeg would read what there is. Empty if it isn't."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head, last_page = read_ends(file)
    if last_page and not _ends_ogg_stream(last_page):
        return "the Ogg stream has no last page"
    promised = int.from_bytes(head[4:8], "little")
    if head.startswith(b"RIFF") and promised > size and promised not in STREAMED_SIZE:
        return f"the header promises {promised:,} bytes and the file holds {size:,}"
    return ""


def why_truncated(sound: soundfile.SoundFile, head: bytes, last_page: bytes) -> str:
    """Empty if it isn't. libsndfile shortens these formats to what the file holds, and carries on."""
    if sound.format == "NIST":
        return _why_sphere_is_truncated(sound, head)
    if sound.format == "OGG":
        return "" if _ends_ogg_stream(last_page) else "the Ogg stream has no last page"
    return _why_chunks_are_truncated(sound)


def _why_sphere_is_truncated(sound: soundfile.SoundFile, head: bytes) -> str:
    count = re.search(rb"sample_count -i (\d+)", head)
    if count and int(count[1]) > sound.frames:
        return f"the header promises {int(count[1]):,} samples and the file holds {sound.frames:,}"
    return ""


def _ends_ogg_stream(page: bytes) -> bool:
    """A page is a header of 27 bytes, whose last counts the segments, then each segment's size, then the segments."""
    body_start = 27 + sum(page[26:27])
    is_whole = len(page) >= body_start + sum(page[27:body_start])
    return is_whole and bool(page[5] & _OGG_END_OF_STREAM)


def _why_chunks_are_truncated(sound: soundfile.SoundFile) -> str:
    """For WAV, AIFF and their like."""
    log = sound.extra_info
    sizes = _SHORT_SAMPLES.search(log)
    if not sizes and (sound.format in ("RF64", "W64") or len(log) > _FULL_LOG):
        sizes = _SHORT_FILE.search(log)
    if not sizes:
        return ""
    promised = int(sizes[1])
    held = int(sizes[2])
    if held + 1 < promised and promised not in STREAMED_SIZE:  # Some omit a final padding byte.
        return f"the header promises {promised:,} bytes and the file holds {held:,}"
    return ""
