"""The index of examples that a run is frozen to, so that a batch stays a function of (seed, step).

Without it, one file that broke between two jobs would shift every later batch.
"""

import collections
import dataclasses
import gzip
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, Protocol, TypeVar

from common import cluster
from common.io.console import count, log
from common.io.errors import BadFile, Refusal


class Example(Protocol):
    """A dataclass whose fields are JSON values."""

    @property
    def file(self) -> str: ...

    @property
    def identity(self) -> Any:
        """JSON for what training takes from it, beside the file's contents: its transcript, its size."""


E = TypeVar("E", bound=Example)

_DEV_SETS = "dev", "val"  # How their names start.


class ExampleIndex:
    """Records a run's examples when it starts, and compares them with those that are found when it resumes."""

    def __init__(
        self,
        digest: str = "",
        read: Callable[[], str] = str,
        on_change: Callable[[list[str]], None] = print,
        allow_change: bool = False,
    ) -> None:
        """A new run needs no arguments. The rest are for a run that resumes.

        `digest` is the stored index's hash, and `read()` returns that index's text. `on_change(lines)` is told how the
        data differs, and may raise to refuse it. With `allow_change`, dev examples that have broken are dropped, since
        the run can't be scored with them.
        """
        self._allow_change = allow_change
        self.digest = digest
        self._read = read
        self._on_change = on_change
        self._sets: Mapping[str, list[Any]] = {}

    def settle(self, sets: dict[str, list[E]], load: Callable[[E], object]) -> dict[str, list[E]]:
        """The examples to use: those that were found just now, or the frozen ones if some have since broken."""
        digest = _digest(sets)
        if len(set(cluster.gather(digest))) > 1:
            raise Refusal("the processes found different examples. Give each the same flags and the same files.")
        if self.digest and self.digest != digest:
            frozen = self._reconcile(sets, load)
            if frozen:
                return frozen
        self.digest = digest
        self._sets = sets
        return sets

    def contents(self) -> bytes | None:
        """The index to store, as gzipped JSON lines. None if the stored index still holds."""
        if not self._sets:
            return None
        lines = []
        for name, examples in self._sets.items():
            for example in examples:
                fields = {field.name: getattr(example, field.name) for field in dataclasses.fields(example)}
                lines.append(json.dumps([name, fields]))
        return gzip.compress("\n".join(lines).encode(), compresslevel=1)

    def _reconcile(self, sets: dict[str, list[E]], load: Callable[[E], object]) -> dict[str, list[E]] | None:
        """The stored sets, if `sets` differ from them only by broken files. Otherwise it calls `on_change`."""
        found = {_key(example): example for example in _each(sets)}
        kind = type(next(iter(found.values())))
        frozen: dict[str, list[E]] = {}
        try:
            for line in self._read().splitlines():
                name, fields = json.loads(line)
                frozen.setdefault(name, []).append(kind(**fields))
            known = {_key(example): example for example in _each(frozen)}
        except (TypeError, ValueError, RecursionError) as error:
            raise Refusal(f"the workdir's examples.jsonl.gz is damaged: {error}. Restore it from a copy.") from error
        new = [example for key, example in found.items() if key not in known]
        gone = [example for key, example in known.items() if key not in found]
        # One that can still be read was taken out on purpose.
        removed = next((example for example in gone if _loads(example, load)), None)
        changes = []
        if new:
            changes.append(f"  data: {count(len(new), 'example')} new or changed; first: {new[0].file}")
        if removed:
            changes.append(f"  data: some examples are no longer used; first: {removed.file}")
        # A broken file may shift a held-out split, so only with none is a move the user's doing.
        if not (new or gone) and _places(sets) != _places(frozen):
            changes.append("  data: some examples are in another set, or are listed another number of times")
        dev = {name: examples for name, examples in frozen.items() if name.startswith(_DEV_SETS)}
        lost = [example for example in _each(dev) if _key(example) not in found]
        if lost and self._allow_change:
            changes.append(f"  data: {count(len(lost), 'dev example')} gone; first: {lost[0].file}")
        if changes or frozen.keys() != sets.keys():
            self._on_change(changes or ["  data: the sets have other names"])
            return None
        log.info("Keeping the examples and the order that this run started with. Broken files count for nothing.")
        return frozen


def _each(sets: Mapping[str, list[E]]) -> Iterator[E]:
    return (example for examples in sets.values() for example in examples)


def _key(example: Example) -> str:
    return json.dumps([example.file, example.identity])


def _places(sets: Mapping[str, list[E]]) -> collections.Counter[tuple[str, str]]:
    """How many times each (set, example) occurs."""
    return collections.Counter((name, _key(example)) for name, examples in sets.items() for example in examples)


def _digest(sets: Mapping[str, list[E]]) -> str:
    """A hash of the examples. It leaves out their folders, so that a run can resume after the data has moved."""
    digest = hashlib.sha256()
    for name, examples in sets.items():
        for example in examples:
            digest.update(json.dumps([name, PurePath(example.file).name, example.identity]).encode())
    return digest.hexdigest()


def _loads(example: E, load: Callable[[E], object]) -> bool:
    try:
        load(example)
    except BadFile:
        return False
    return True
