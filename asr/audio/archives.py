"""Reads `tar:archive#member` paths by offset, without unpacking the archive."""

import contextlib
import functools
import hashlib
import json
import tarfile
import threading
import unicodedata
from pathlib import Path

from common.io.errors import BadFile, Refusal
from common.io.files import cache_dir
from common.io.storage import write_file

_indexing = threading.Lock()  # Threads that meet a new archive together index it once.


def split(path: str) -> tuple[str, str | None]:
    """The file on disk that holds `path`, and the member of it that is meant, if any."""
    if not path.startswith("tar:") or "#" not in path:
        return path, None
    # Either name may hold a # of its own.
    cut = path.index(".tar#") + len(".tar") if ".tar#" in path else path.index("#")
    return path[len("tar:") : cut], path[cut + 1 :]


def member_key(name: str) -> str:
    """One spelling of a member's name, whichever system packed it."""
    return unicodedata.normalize("NFC", name).removeprefix("./")


def read_member(archive: str, member: str) -> bytes:
    path = f"tar:{archive}#{member}"
    place = members(archive).get(member_key(member))
    if not place:
        raise BadFile(path, "missing file", "the archive has no such member, or is cut off before it.")
    offset, size = place
    with Path(archive).open("rb") as file:
        file.seek(offset)
        content = file.read(size)
    if len(content) < size:
        raise BadFile(path, "truncated audio", "the archive is cut off inside this member. Copy it again.")
    return content


def members(archive: str) -> dict[str, list[int]]:
    """[offset, size] in bytes, by `member_key`. Kept under `$KEEL_CACHE` while the archive is unchanged."""
    status = Path(archive).stat()
    with _indexing:
        return _cached_index(archive, status.st_size, status.st_mtime_ns)


@functools.cache
def _cached_index(archive: str, *stamp: int) -> dict[str, list[int]]:
    """`stamp` is the archive's size and modification time, which are part of the cache's key."""
    digest = hashlib.sha256(ascii((archive, stamp)).encode()).hexdigest()
    saved = cache_dir("archives") / f"{digest}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(saved.read_bytes())
    index = _index(archive)
    with contextlib.suppress(Refusal):  # The cache may be read-only.
        write_file(saved, json.dumps(index).encode())
    return index


def _index(archive: str) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {}
    try:
        with tarfile.open(archive, "r:") as tar:
            for member in tar:
                if member.isfile() and not member.issparse():
                    index[member_key(member.name)] = [member.offset_data, member.size]
                elif member.islnk() and member_key(member.linkname) in index:
                    index[member_key(member.name)] = index[member_key(member.linkname)]
    except tarfile.TarError as error:
        if not index:  # Else it is cut off, and the members before the cut are still good.
            reason = "it is not a plain tar archive. A compressed one can't be read by offset: gunzip it."
            raise BadFile(archive, "unreadable archive", reason) from error
    return index
