"""Resumable downloads, and safe unpacking of archives."""

import gzip
import hashlib
import http.client
import tarfile
import tempfile
import urllib.error
import urllib.request
import zlib
from http import HTTPStatus
from pathlib import Path

from common.io.console import Progress, log
from common.io.errors import Refusal

_MEGABYTE = 1_000_000
_ATTEMPTS = 3  # In a row that bring nothing new.
_TIMEOUT_SECONDS = 30


def download(url: str, path: Path, md5: str = "") -> None:
    """Saves `url` as `path`, going on from `path.part`. `path` appears only once its checksum is right."""
    partial = path.with_name(f"{path.name}.part")
    was_there = path.exists()
    if not was_there:
        _fetch(url, partial)
    fetched = path if was_there else partial
    with fetched.open("rb") as file:
        actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if not md5:
        log.warning(f"no checksum is known for {path.name}. This copy's MD5 is {actual}.")
    elif actual != md5.lower():
        if was_there:  # The user put it there, so it is not Keel's to delete.
            raise Refusal(f"{path} has the MD5 checksum {actual}, not {md5}. Remove it and run again.")
        partial.unlink()
        raise Refusal(f"{url} came with the MD5 checksum {actual}, not {md5}, and was discarded. Run again.")
    fetched.replace(path)


def _fetch(url: str, partial: Path) -> None:
    """Tries again for as long as the attempts bring new bytes."""
    partial.touch()
    largest_size = partial.stat().st_size
    failures = 0
    while True:
        try:
            return _resume(url, partial)
        except (OSError, ValueError, http.client.HTTPException) as error:
            size = partial.stat().st_size
            failures = 0 if size > largest_size else failures + 1
            largest_size = max(largest_size, size)
            if failures == _ATTEMPTS:
                reason = error.reason if isinstance(error, urllib.error.URLError) else error
                raise Refusal(
                    f"can't download {url}: {reason}. Run again to resume, "
                    f"or fetch it on another machine and put it at {partial.with_suffix('')}."
                ) from error


def _resume(url: str, partial: Path) -> None:
    received = partial.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={received}-"} if received else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to send.
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        received = 0  # This server can't resume, and sends it all.
    total = received + int(response.headers.get("Content-Length", 0))
    progress = Progress(f"Downloading {partial.stem} (MB)", total // _MEGABYTE, received // _MEGABYTE)
    with response, partial.open("ab" if received else "wb") as file, progress:
        while block := response.read(_MEGABYTE):
            received += file.write(block)
            progress.advance(len(block) // _MEGABYTE)
    if received < total:
        raise ConnectionError(f"the connection closed after {received:,} of {total:,} bytes")


def unpack(archive: Path, folder: Path, wanted: str) -> None:
    """Unpacks the .tar.gz `archive`'s folder `wanted` as `folder/wanted`, which appears whole or not at all.

    Only plain files and folders are taken, so no link or `..` can lead out of `folder`.
    """
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder, ignore_cleanup_errors=True) as draft:
        try:
            _extract(archive, draft)
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Refusal(f"{archive} is damaged ({error}). Remove it and run again.") from error
        unpacked = Path(draft, wanted)
        if not unpacked.is_dir():
            raise Refusal(f"{archive} has no folder {wanted}, so it is another archive. Remove it and run again.")
        (folder / wanted).parent.mkdir(parents=True, exist_ok=True)
        unpacked.rename(folder / wanted)


def _extract(archive: Path, folder: str) -> None:
    progress = Progress(f"Unpacking {archive.name} (MB)", archive.stat().st_size // _MEGABYTE)
    megabytes_shown = 0

    def admit(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        """tarfile's data filter, which alone would allow some links and absolute names."""
        nonlocal megabytes_shown
        leads_out = member.name.startswith("/") or ".." in Path(member.name).parts
        if leads_out or not (member.isfile() or member.isdir()):
            raise Refusal(f"{archive} holds {member.name!r}, which is not safe to unpack. Remove it.")
        megabytes = compressed.tell() // _MEGABYTE
        progress.advance(megabytes - megabytes_shown)
        megabytes_shown = megabytes
        # The files get the user's umask, so that a shared folder stays shared. They also get today's date,
        # since a cluster may purge the old files of its scratch space.
        return tarfile.data_filter(member, destination).replace(mode=None, mtime=None, deep=False)  # type: ignore[arg-type]

    with archive.open("rb") as compressed, gzip.open(compressed) as stream, progress:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            tar.extractall(folder, filter=admit)
        while stream.read(_MEGABYTE):
            pass  # gzip checks its CRC only at the very end.
