"""Checks every example's files in parallel, and caches the results between runs."""

import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from common import cluster
from common.hardware.capacity import cores
from common.io.console import Progress, log
from common.io.errors import BadFile, Refusal
from common.io.files import cache_dir

S = TypeVar("S")

_BLOCK = 512  # Sources between two writes to the cache, which is all that a killed scan loses.
_MAX_THREADS = 16


def scan(
    sources: Sequence[S],
    probe: Callable[[S], Any],
    *,
    files: Callable[[S], Sequence[str]],
    cache_name: str,
    label: str,
) -> list[Any | BadFile]:
    """`probe(source)` for each source, in order. A `BadFile` that it raises is returned in its place.

    A source is a string or a tuple of JSON scalars, and holds everything that its result depends on.
    Results pass through JSON, so tuples come back as lists and keys as strings. A result is reused
    while the size and modification time of `files(source)` stay the same, so change `cache_name`
    whenever `probe` changes. Faults are never cached: a permission or a mount may have been mended.
    `probe` runs on several threads, and the processes of a job each take a share of the sources.
    """
    if cluster.size() == 1:
        return _scan(sources, probe, files, cache_name, label)
    checksums = cluster.gather(zlib.crc32(json.dumps(sources).encode()))
    if len(set(checksums)) > 1:
        raise Refusal("the processes list different files. Give each the same flags, and the data at the same path.")
    mine = _scan(sources[cluster.rank() :: cluster.size()], probe, files, cache_name, label)
    results: list[Any] = [None] * len(sources)
    tagged = [(True, result.args) if isinstance(result, BadFile) else (False, result) for result in mine]
    for rank, share in enumerate(cluster.gather(tagged)):
        results[rank :: cluster.size()] = [BadFile(*result) if bad else result for bad, result in share]
    return results


def _scan(
    sources: Sequence[S],
    probe: Callable[[S], Any],
    files: Callable[[S], Sequence[str]],
    cache_name: str,
    label: str,
) -> list[Any | BadFile]:
    """`scan` for one process's share of the sources."""

    def attempt(source: S) -> str | BadFile:
        try:
            return json.dumps(probe(source))
        except BadFile as fault:
            return BadFile(fault.file, fault.kind, fault.reason)  # Its traceback would keep the data alive.

    results: list[Any | BadFile] = []
    cache = _Cache(cache_name)
    pool = ThreadPoolExecutor(min(cores(), _MAX_THREADS))
    try:
        with Progress(label, len(sources)) as progress:
            for start in range(0, len(sources), _BLOCK):
                block = sources[start : start + _BLOCK]
                keys = [json.dumps(source) for source in block]
                stamps = [_stamp(files(source)) for source in block]
                known = cache.read(dict(zip(keys, stamps, strict=True)))
                unknown = [source for source, key in zip(block, keys, strict=True) if key not in known]
                probed = pool.map(attempt, unknown)
                rows = []
                for key, stamp in zip(keys, stamps, strict=True):
                    if key in known:
                        results.append(known[key])
                    else:
                        outcome = next(probed)
                        if isinstance(outcome, BadFile):
                            results.append(outcome)
                        else:
                            results.append(json.loads(outcome))
                            if stamp:
                                rows.append((key, stamp, outcome))
                    progress.advance()
                cache.write(rows)
    finally:
        pool.shutdown(cancel_futures=True)
        cache.close()
    return results


def _stamp(paths: Sequence[str]) -> str:
    """The files' sizes and modification times. Empty, so that nothing is cached, if one can't be seen."""
    try:
        return " ".join([f"{status.st_size}:{status.st_mtime_ns}" for status in map(os.stat, paths)])
    except (OSError, ValueError):
        return ""


class _Cache:
    """Results by source, in SQLite, which lets jobs share them. No fault of the cache stops a scan."""

    def __init__(self, name: str) -> None:
        self._path = cache_dir("scans") / f"{name}.sqlite"
        self._database: sqlite3.Connection | None = None
        self._rebuilt = False
        self._unusable = False

    def read(self, stamps: dict[str, str]) -> dict[str, Any]:
        """The results of those sources whose stamps have not changed."""
        query = f"SELECT source, stamp, result FROM scans WHERE source IN ({','.join('?' * len(stamps))})"
        rows = self._run(lambda database: database.execute(query, list(stamps)).fetchall()) or []
        try:
            return {key: json.loads(result) for key, stamp, result in rows if stamps.get(key) == stamp}
        except (TypeError, ValueError):
            return {}  # Damaged rows: the new results will replace them.

    def write(self, rows: list[tuple[str, str, str]]) -> None:
        if rows:
            self._run(lambda database: database.executemany("REPLACE INTO scans VALUES (?, ?, ?)", rows))

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _run(self, transaction: Callable[[sqlite3.Connection], Any]) -> Any:
        """Runs a transaction. A damaged database is made anew, once. Returns None if the cache can't be used."""
        while not self._unusable:
            try:
                if not self._database:
                    self._database = sqlite3.connect(self._path, timeout=30)
                    self._database.execute("PRAGMA synchronous = OFF")  # Losing it costs only a scan.
                    self._database.execute(
                        "CREATE TABLE IF NOT EXISTS scans (source PRIMARY KEY, stamp, result) WITHOUT ROWID"
                    )
                with self._database:
                    return transaction(self._database)
            except sqlite3.Error as error:
                self.close()
                # An OperationalError is a lock, a full disk or a permission, which deleting won't mend.
                if self._rebuilt or isinstance(error, sqlite3.OperationalError) or not self._delete():
                    log.warning(f"can't use the scan cache {self._path} ({error}). Scanning without it.")
                    self._unusable = True
                self._rebuilt = True
        return None

    def _delete(self) -> bool:
        try:
            self._path.unlink(missing_ok=True)
        except OSError:
            return False
        return True
