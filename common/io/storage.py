"""Writing to a workdir, which is a folder or a bucket such as `gs://name/run`."""

import contextlib
import errno
import glob
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upath import UPath

from common.io.errors import Refusal

AnyPath = Path | UPath

DRAFT = ".draft-"  # Starts the name of whatever is not yet whole, or no longer is.
_UPLOAD_SECONDS = 30.0
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_TRANSIENT_FAULTS = ("PERMISSION_DENIED", "UNAVAILABLE", "DEADLINE_EXCEEDED")  # As TensorStore words them.


def open_path(spec: str) -> AnyPath:
    """A path for a folder on disk, or for a bucket's address, which is checked to be reachable."""
    if "://" not in spec:
        return Path(spec).expanduser()
    try:
        path = UPath(spec, use_listings_cache=False)  # Another job may be writing.
        path.exists()
    except Exception as error:  # Each store's client has its own kinds.
        raise Refusal(f"can't reach {spec}: {error}. Check the address and your credentials.") from error
    return path


def local_folder(workdir: str, name: str) -> Path:
    """A folder for files that can't go in a bucket: inside a local workdir, or else in the working folder."""
    return Path("" if "://" in workdir else workdir, name).expanduser()


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Turns a failure to write into a refusal."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        # TensorStore reports the system's error as text in a ValueError.
        full = [cause for cause in _NO_ROOM if cause in str(error)]
        cause = full[0] if full else _cause(error)
        raise Refusal(
            f"can't write {path}: {cause}. What was saved before is intact.\n"
            f"  {'Free some space' if full else 'Mend that'}, then run the same command to go on from there."
        ) from error


@contextlib.contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turns a fault of the disk, the network or a permission into a refusal, so that it isn't taken for damage."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or str(error).startswith(_TRANSIENT_FAULTS)):
            raise
        raise Refusal(f"can't read {path}: {_cause(error)}. Mend that, then run the same command.") from error


def write_file(path: AnyPath, data: bytes) -> None:
    """Replaces `path` in one step: a reader, or a killed job, finds the old contents or the new."""
    with writing(path):
        if not isinstance(path, Path):
            path.write_bytes(data)  # A bucket's objects appear whole.
            return
        draft = _draft_beside(path)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: AnyPath, marker: str) -> Iterator[Path]:
    """A local folder to fill, which then becomes `path`. A folder that has the file `marker` is whole."""
    with writing(path):
        draft = _draft_beside(path).absolute() if isinstance(path, Path) else Path(tempfile.mkdtemp())
        try:
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
            if isinstance(path, Path):
                draft.rename(path)
                _sync(path.parent)
                return
            _remove_objects(path)  # A killed job's half.
            files = [file for file in draft.rglob("*") if file.is_file() and file != draft / marker]
            path.fs.put(list(map(str, files)), [(path / file.relative_to(draft).as_posix()).path for file in files])
            (path / marker).write_bytes((draft / marker).read_bytes())
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def local_copy(folder: AnyPath) -> Iterator[Path]:
    """`folder` on the local disk: itself, or a temporary download of a bucket's."""
    if isinstance(folder, Path):
        yield folder.absolute()
        return
    with tempfile.TemporaryDirectory() as parent:
        copy = Path(parent, "copy")
        objects = _objects(folder)
        files = [copy / name for name in objects.values()]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
        folder.fs.get(list(objects), list(map(str, files)))
        yield copy


def whole_folders(parent: AnyPath, marker: str) -> list[str]:
    """The names of the folders that `new_folder` finished. In a bucket, which can't rename, they have `marker`."""
    with reading(parent):
        folders: list[Any] = list(parent.iterdir()) if parent.is_dir() else []
        return [folder.name for folder in folders if isinstance(folder, Path) or (folder / marker).exists()]


def move_folder(folder: AnyPath, name: str) -> None:
    """Renames `folder` to `name`, in the same parent."""
    with writing(folder):
        if isinstance(folder, Path):
            folder.rename(folder.with_name(name))
        else:
            for source, inner in _objects(folder).items():
                folder.fs.cp_file(source, (folder.with_name(name) / inner).path)
            _remove_objects(folder)


def remove_folder(folder: AnyPath, marker: str) -> None:
    """Removes a folder that `new_folder` wrote. It stops looking complete before any of its data goes."""
    with writing(folder):
        if isinstance(folder, Path):
            shutil.rmtree(folder.rename(_draft_beside(folder)), ignore_errors=True)
        else:
            remove_file(folder / marker)
            _remove_objects(folder)


def remove_file(path: AnyPath) -> None:
    """Removes a file if it exists. A bucket's own `unlink` would take the path for a glob pattern."""
    with writing(path), contextlib.suppress(FileNotFoundError):
        if isinstance(path, Path):
            path.unlink()
        elif path.exists():
            path.fs.rm_file(path.path)


def remove_drafts(folder: AnyPath) -> None:
    """Clears what a killed job left. Call it only while holding the workdir's lock."""
    if isinstance(folder, Path):
        for draft in folder.glob(f"{DRAFT}*"):
            if draft.is_dir():
                shutil.rmtree(draft, ignore_errors=True)
            else:
                draft.unlink()


class Log:
    """A file that grows. A bucket can't append, so there it is uploaded whole, from time to time.

    What can't be written is kept, and goes with the next write that succeeds.
    """

    def __init__(self, path: AnyPath, start: bytes) -> None:
        write_file(path, start)
        self._path = path
        self._contents = bytearray(start)
        self._written = len(start)
        self._uploaded = time.monotonic()

    def append(self, data: bytes) -> None:
        self._contents += data
        if isinstance(self._path, Path) or time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._write_pending()

    def flush(self) -> None:
        self._write_pending()
        if isinstance(self._path, Path):
            _sync(self._path)

    def _write_pending(self) -> None:
        if self._written == len(self._contents):
            return
        if isinstance(self._path, Path):
            with writing(self._path), self._path.open("ab") as file:
                # The file may have been removed, or may end in half of a write that failed.
                whole = min(file.tell(), self._written)
                file.truncate(whole)
                file.write(self._contents[whole:])
        else:
            self._uploaded = time.monotonic()
            write_file(self._path, bytes(self._contents))
        self._written = len(self._contents)


def _objects(folder: UPath) -> dict[str, str]:
    """Each object under a bucket's folder, with its name there. fsspec's `get` would glob the folder's name."""
    top = folder.path.strip("/")
    return {path: path.strip("/").removeprefix(f"{top}/") for path in folder.fs.find(folder.path)}


def _remove_objects(folder: UPath) -> None:
    if glob.has_magic(folder.path):  # As a pattern, it could match another run's folder.
        for path in _objects(folder):
            folder.fs.rm_file(path)
    elif folder.exists():
        folder.fs.rm(folder.path, recursive=True)


def _draft_beside(path: Path) -> Path:
    return path.with_name(f"{DRAFT}{uuid.uuid4().hex}")


def _sync(path: Path) -> None:
    """Makes a file, or the names in a folder, outlast a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
