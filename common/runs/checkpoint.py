"""Orbax checkpoints: the last few and the best, in `checkpoints/<step>/`.

`weights/` and `optimizer/` are flat dictionaries of named arrays, so reading one needs neither the
classes that wrote it nor the same devices. With a moving average, `weights/` holds that, and `live/` what
training goes on from. `checkpoint.json` has the format, their checksums and the trainer's notes. If the run's
settings have changed since, `config.json` has those of its time. Only one process reads or writes them, and
they hold whole arrays however the state is sharded.

A LoRA run's frozen weights, its base, lie once in the workdir's `frozen_weights/`. Each checkpoint has their checksum.
"""

import contextlib
import json
import math
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from common.io import json_checks, storage
from common.io.console import log
from common.io.errors import Refusal
from common.layers.network import Arrays
from common.runs import validation
from common.runs.arrays import load_arrays, save_arrays

FORMAT = 1
FOLDER = "checkpoints"
RECORD = "checkpoint.json"
LIVE = "live"
BASE = "frozen_weights"
OWES_EVALUATION = "owes_evaluation"  # In the notes of a checkpoint that has yet to be scored.
_CONFIG = "config.json"


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Arrays]  # By folder: "weights", "optimizer" and perhaps "live".
    notes: dict[str, Any]  # Its `score`, if it was evaluated, ranks it: higher is better.


class Damaged(Refusal):
    """A checkpoint's files are missing, can't be parsed, or fail their checksum."""


class _Unreadable(Exception):
    """A folder of arrays is missing or can't be parsed."""


class Checkpoints:
    """The checkpoints of one workdir. Saving runs in a background thread."""

    def __init__(self, workdir: storage.AnyPath) -> None:
        self.folder = workdir / FOLDER
        self._base = workdir / BASE
        self._shared: dict[str, int] = {}  # Checksums that each new checkpoint gets, of what lies outside it.
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, oldest first."""
        return sorted(int(name) for name in storage.whole_folders(self.folder, RECORD) if name.isdecimal())

    def notes(self, step: int) -> dict[str, Any]:
        """The trainer's metadata for a checkpoint, such as `score` and `metrics`. Empty if it is damaged."""
        try:
            return self._record(step)["notes"]
        except Damaged:
            return {}

    def replace_notes(self, step: int, notes: dict[str, Any]) -> None:
        _write_record(self.folder / str(step), self._record(step)["checksums"], notes)

    def own_config(self, step: int) -> storage.AnyPath | None:
        """The file of the settings that it was trained with, if the workdir's have changed since."""
        path = self.folder / str(step) / _CONFIG
        with storage.reading(path):
            return path if path.exists() else None

    def keep_config(self, contents: bytes) -> None:
        """Stores the workdir's config.json, before that changes, in each checkpoint that has none of its own."""
        for step in self.steps():
            if not self.own_config(step):
                storage.write_file(self.folder / str(step) / _CONFIG, contents)

    def by_merit(self) -> list[int]:
        """All the steps, best score first. The later of equals comes first, and those without a score last."""
        return sorted(self.steps(), key=lambda step: (self.notes(step).get("score", -math.inf), step), reverse=True)

    def scored(self) -> list[int]:
        """The steps that were evaluated, best score first."""
        return [step for step in self.by_merit() if "score" in self.notes(step)]

    def read(self, step: int, items: Sequence[str]) -> Checkpoint:
        """Reads these `items` of a checkpoint, and verifies them. It raises Damaged if one is not intact."""
        record = self._record(step)
        arrays = {}
        for item in items:
            if item == LIVE and item not in record["checksums"]:
                continue
            try:
                arrays[item] = _read_arrays(self.folder / str(step) / item)
            except _Unreadable as error:
                raise self._damaged(step, f"its {item} can't be read") from error
            if _checksum(arrays[item]) != record["checksums"].get(item):
                raise self._damaged(step, f"the checksum of its {item} is wrong")
        return Checkpoint(step, arrays, record["notes"])

    def read_base(self, step: int) -> Arrays:
        """The frozen weights that a checkpoint was trained on, verified. Empty unless it has adapters.

        No other checkpoint would do without them, so damage is a plain Refusal.
        """
        expected = self._record(step)["checksums"].get(BASE)
        if expected is None:
            return {}
        try:
            arrays = _read_arrays(self._base / "weights")
        except _Unreadable as error:
            raise self._damaged_base("they are missing or can't be read") from error
        if _checksum(arrays) != expected:
            raise self._damaged_base(f"their checksum is not the one in {self.folder / str(step) / RECORD}")
        return arrays

    def has_base(self) -> bool:
        return BASE in storage.whole_folders(self._base.parent, RECORD)

    def write_base(self, arrays: Arrays) -> None:
        _write_folder(self._base, {"weights": arrays}, {})

    def remove_base(self) -> None:
        if (self._base / RECORD).exists():  # Otherwise the folder is not Keel's.
            storage.remove_folder(self._base, RECORD)

    def use_base(self, step: int) -> None:
        """Gives the checkpoints to come the frozen weights of `step`. At step 0, those that were just written."""
        if step:
            self._shared = {BASE: self._record(step)["checksums"][BASE]}
            return
        try:
            with storage.reading(self._base):
                record = json_checks.parse((self._base / RECORD).read_bytes())
        except (OSError, ValueError) as error:
            raise Refusal(
                f"{self._base} is in the way of the run's own. Move it, or choose another --workdir."
            ) from error
        self._shared = {BASE: record["checksums"]["weights"]}

    def first_whole(self, steps: Sequence[int], items: Sequence[str]) -> Checkpoint:
        """The first of `steps` that isn't damaged, with a warning for each that is."""
        faults = []
        for step in steps:
            try:
                checkpoint = self.read(step, items)
            except Damaged as fault:
                faults.append(fault)
                continue
            for skipped in faults:
                log.warning(f"{skipped} Using the one of step {step:,} instead.")
            return checkpoint
        others = " So is every other." if len(faults) > 1 else ""
        raise Refusal(f"{faults[0]}{others} Restore it from a copy, or start again in another --workdir.")

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that a resumed run passed over, since it will write those steps again."""
        storage.remove_drafts(self.folder)
        for later in self.steps():
            if later > step:
                self.set_aside(later)

    def set_aside(self, step: int) -> None:
        """Renames a damaged checkpoint, so that it is kept but no longer used."""
        storage.move_folder(self.folder / str(step), f"damaged-{step}-{uuid.uuid4().hex[:6]}")

    def check_saving(self) -> None:
        """Writes a small checkpoint where the real ones go, reads it back, and removes it."""
        path = self.folder / f"{storage.DRAFT}trial"
        arrays: Arrays = {"trial": np.arange(1024, dtype=np.float32)}
        storage.remove_drafts(self.folder)
        try:
            _write_folder(path, {"weights": arrays}, {})
            with storage.writing(self.folder):
                try:
                    with storage.local_copy(path / "weights") as folder:
                        same = _checksum(load_arrays(folder)) == _checksum(arrays)
                except (ValueError, LookupError, FileNotFoundError):
                    same = False
                finally:
                    storage.remove_folder(path, RECORD)
        finally:
            if isinstance(self.folder, Path):
                with contextlib.suppress(OSError):
                    self.folder.rmdir()  # Only if it is empty.
        if not same:
            raise Refusal(
                f"a checkpoint that is written in {self.folder} can't be read back. Choose another --workdir."
            )

    def save(self, checkpoint: Checkpoint, keep: int, best: int = 1) -> None:
        """Writes in the background, and then prunes all but the last `keep` and the `best` best.

        Pruning comes last so that a full disk loses nothing that was already saved.
        """
        self.wait()
        self._saving = self._writer.submit(self._write, checkpoint, keep, best)

    def wait(self, *, block: bool = True) -> None:
        """Waits for the last save, and raises its error if it failed. Without `block`, it only looks."""
        if self._saving and (block or self._saving.done()):
            saving = self._saving
            self._saving = None
            saving.result()

    def _write(self, checkpoint: Checkpoint, keep: int, best: int) -> None:
        _write_folder(self.folder / str(checkpoint.step), checkpoint.items, checkpoint.notes, self._shared)
        for step in set(self.steps()[:-keep]) - set(self.scored()[:best]):
            storage.remove_folder(self.folder / str(step), RECORD)

    def _record(self, step: int) -> dict[str, Any]:
        """The checked contents of a checkpoint.json."""
        path = self.folder / str(step) / RECORD
        try:
            with storage.reading(path):
                record = json_checks.parse(path.read_bytes())
            require_format(record["format"], self.folder / str(step))
            json_checks.require_like(record, {"checksums": {}, "notes": {}})
            validation.check_notes(record["notes"])
            health = {"first_loss": 0.0, "skipped": 0, "diverged": 0}
            json_checks.require_like_where_given(record["notes"], {"health": {}})
            json_checks.require_like_where_given(record["notes"].get("health", {}), health)
            return {"checksums": dict(record["checksums"]), "notes": dict(record["notes"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(step, f"its {RECORD} is missing or can't be read") from error

    def _damaged(self, step: int, cause: str) -> Damaged:
        return Damaged(f"the checkpoint {self.folder / str(step)} is damaged: {cause}.")

    def _damaged_base(self, cause: str) -> Refusal:
        return Refusal(
            f"the frozen weights in {self._base} are damaged: {cause}. Every checkpoint of the run needs them.\n"
            "  Restore that folder from a copy, or start again in another --workdir."
        )


def require_format(number: object, path: storage.AnyPath) -> None:
    if number != FORMAT:
        raise Refusal(f"{path} has format {number}, and this Keel reads format {FORMAT}. Upgrade Keel.")


def named_leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a pytree, each with its dotted path."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield jax.tree_util.keystr(path, simple=True, separator="."), leaf


def _read_arrays(path: storage.AnyPath) -> Arrays:
    try:
        with storage.reading(path), storage.local_copy(path) as folder:
            return load_arrays(folder)
    except (MemoryError, Refusal):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
        raise _Unreadable from error


def _write_folder(
    path: storage.AnyPath, items: dict[str, Arrays], notes: dict[str, Any], shared: Mapping[str, int] = {}
) -> None:
    with storage.new_folder(path, RECORD) as draft:
        for item, arrays in items.items():
            save_arrays(draft / item, arrays)
        _write_record(draft, {**shared, **{item: _checksum(arrays) for item, arrays in items.items()}}, notes)


def _write_record(folder: storage.AnyPath, checksums: dict[str, int], notes: dict[str, Any]) -> None:
    record = {"format": FORMAT, "checksums": checksums, "notes": notes}
    storage.write_file(folder / RECORD, json.dumps(record, indent=1).encode())


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        contents = np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8)  # bfloat16 has no buffer format.
        checksum = zlib.crc32(contents.data, zlib.crc32(name.encode(), checksum))
    return checksum
