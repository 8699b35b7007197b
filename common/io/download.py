"""Fetches a large archive so that it can be interrupted, and unpacks it so that it can't do harm."""

import gzip
import hashlib
import http.client
import shutil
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
    fetched = path if path.exists() else partial
    if fetched == partial:
        _fetch(url, partial)
    with fetched.open("rb") as file:
        actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 and actual != md5.lower():
        if fetched == path:  # The user put it there, so it is not Keel's to delete.
            raise Refusal(f"{path} has the MD5 checksum {actual}, not {md5}. Remove it and run again.")
        partial.unlink()
        raise Refusal(f"{url} came with the MD5 checksum {actual}, not {md5}, and was discarded. Run again.")
    if not md5:
        log.warning(f"no checksum is known for {path.name}. This copy's MD5 is {actual}.")
    fetched.replace(path)


def _fetch(url: str, partial: Path) -> None:
    partial.touch()
    most, failures = partial.stat().st_size, 0
    while True:
        try:
            return _resume(url, partial)
        except (OSError, ValueError, http.client.HTTPException) as error:
            size = partial.stat().st_size
            most, failures = max(most, size), 0 if size > most else failures + 1
            if failures == _ATTEMPTS:
                raise Refusal(
                    f"can't download {url}: {getattr(error, 'reason', error)}. Run again to resume, "
                    f"or fetch it on another machine and put it at {partial.with_suffix('')}."
                ) from error


def _resume(url: str, partial: Path) -> None:
    have = partial.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to send.
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        have = 0  # This server can't resume, and sends it all.
    total = have + int(response.headers.get("Content-Length", 0))
    progress = Progress(f"Downloading {partial.stem} (MB)", total // _MEGABYTE, have // _MEGABYTE)
    with response, partial.open("ab" if have else "wb") as file, progress:
        while block := response.read(_MEGABYTE):
            have += file.write(block)
            progress.advance(len(block) // _MEGABYTE)
    if have < total:
        raise ConnectionError(f"the connection closed after {have:,} of {total:,} bytes")


def unpack(archive: Path, folder: Path, wanted: str) -> None:
    """Unpacks the .tar.gz `archive`'s folder `wanted` as `folder/wanted`, which appears whole or not at all.

    Only plain files and folders are taken, so no link or `..` can lead out of `folder`.
    """
    draft = Path(tempfile.mkdtemp(prefix=".unpacking-", dir=folder))
    progress, shown = Progress(f"Unpacking {archive.name} (MB)", archive.stat().st_size // _MEGABYTE), 0
    try:
        with (
            archive.open("rb") as raw,
            gzip.open(raw) as plain,
            tarfile.open(fileobj=plain, mode="r|") as tar,
            progress,
        ):
            for member in tar:
                outside = member.name.startswith("/") or ".." in Path(member.name).parts
                if outside or not (member.isfile() or member.isdir()):
                    raise Refusal(f"{archive} holds {member.name!r}, which is not safe to unpack. Remove it.")
                if member.isfile() and (content := tar.extractfile(member)):
                    (draft / member.name).parent.mkdir(parents=True, exist_ok=True)
                    with (draft / member.name).open("wb") as file:
                        shutil.copyfileobj(content, file)
                progress.advance(raw.tell() // _MEGABYTE - shown)
                shown = raw.tell() // _MEGABYTE
            while plain.read(_MEGABYTE):
                pass  # gzip checks its CRC only at the very end.
        if not (draft / wanted).is_dir():
            raise Refusal(f"{archive} has no folder {wanted}, so it is another archive. Remove it and run again.")
        (folder / wanted).parent.mkdir(parents=True, exist_ok=True)
        (draft / wanted).rename(folder / wanted)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Refusal(f"{archive} is damaged ({error}). Remove it and run again.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
