"""Reads `parquet:file#column/row` paths: audio that is embedded in a Parquet file, as hub data sets have it.

Parquet gives up a row only with all of its group, which may be the whole file. Training reads rows at random, so the
column is copied once into a tar archive under `$KEEL_CACHE`.
"""

import contextlib
import functools
import hashlib
import io
import re
import tarfile
import threading
import urllib.parse
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from asr.audio import archives
from common.io.errors import BadFile, Refusal, require_extra
from common.io.files import cache_dir

_PATH = re.compile(r"parquet:(.+)#([^/#]+)/(\d+)(?:/[^/#]*)?", re.DOTALL)
_BATCH_ROWS = 16
_BUFFER_BYTES = 1 << 20

_unpacking = threading.Lock()
_damaged: dict[Path, str] = {}  # Why each archive can't be made. Else every row of its file would try again.


class Cell(NamedTuple):
    file: str
    column: str
    row: int  # From 1.


def path_of(cell: Cell, name: str = "") -> str:
    """`name` is the file that the audio once was. It is only for people, and for pairing hypotheses."""
    path = f"parquet:{cell.file}#{urllib.parse.quote(cell.column, safe='')}/{cell.row}"
    last_part = re.split(r"[/\\#]", name)[-1]
    return f"{path}/{last_part}" if last_part else path


def cell_of(path: str) -> Cell | None:
    found = _PATH.fullmatch(path)
    return found and Cell(found[1], urllib.parse.unquote(found[2]), int(found[3]))


@contextlib.contextmanager
def open_table(file: str) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. Any fault in it becomes a `BadFile`."""
    require_extra("pyarrow", "parquet", f"reading {file}")
    import pyarrow
    import pyarrow.parquet

    with Path(file).open("rb") as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise BadFile(file, "unreadable archive", f"it is not a whole Parquet file ({error}).") from error


def values(table: Any, column: str) -> Iterator[Any]:
    """One column's, a few rows at a time."""
    for batch in table.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
        yield from batch.column(0).to_pylist()


def holds_audio(value: Any) -> bool:
    """Whether a cell has a file's bytes, or samples and their rate, and not just a path."""
    if isinstance(value, dict):
        return bool(value.get("bytes") or (value.get("array") and value.get("sampling_rate")))
    return isinstance(value, bytes)


def read(path: str, cell: Cell) -> bytes:
    archive = _unpacked(cell.file, cell.column)
    if str(cell.row) not in archives.members(archive):
        raise BadFile(path, "missing file", f"this row's {cell.column} holds no audio.")
    return archives.read_member(archive, str(cell.row))


def _unpacked(file: str, column: str) -> str:
    status = Path(file).stat()
    archive = _archive_of(file, column, status.st_size, status.st_mtime_ns)
    with _unpacking:
        if archive not in _damaged and not archive.exists():
            try:
                _unpack(file, column, archive)
            except BadFile as fault:
                _damaged[archive] = fault.reason
    if archive in _damaged:
        raise BadFile(file, "unreadable archive", _damaged[archive])
    return str(archive)


@functools.cache
def _archive_of(*source: str | int) -> Path:
    return cache_dir("parquet") / f"{hashlib.sha256(ascii(source).encode()).hexdigest()}.tar"


def _unpack(file: str, column: str, archive: Path) -> None:
    draft = archive.with_suffix(f".{uuid.uuid4().hex}")  # Another process may be doing the same.
    try:
        with open_table(file) as table, tarfile.open(draft, "w") as tar:
            for row, value in enumerate(values(table, column), start=1):
                if holds_audio(value):
                    content = _encoded(value)
                    member = tarfile.TarInfo(str(row))
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        draft.replace(archive)
    except OSError as error:
        if error.errno is None:  # So pyarrow reports a page that it can't decompress.
            raise BadFile(file, "unreadable archive", f"it is damaged ({error}). Copy it again.") from error
        raise Refusal(
            f"can't copy the audio of {file} to {archive.parent}: {error.strerror}. "
            "Set KEEL_CACHE to a folder with room for it."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _encoded(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if value.get("bytes"):
        return value["bytes"]
    wav = io.BytesIO()
    samples = np.array(value["array"])
    scaled = samples / 2**15 if samples.dtype.kind == "i" else samples.astype(np.float32)
    soundfile.write(wav, scaled.T, int(value["sampling_rate"]), "FLOAT", format="WAV")  # Theirs is (channels, time).
    return wav.getvalue()
