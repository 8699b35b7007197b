"""A model's classes, and how the values in mask files turn into them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from segmentation.images.files import COLOUR, is_colour, pack, unpack

VOID = -1  # In a table, and from `lookup`: the pixel is ignored.
UNKNOWN = -2  # From `lookup`: the value is neither a class nor ignored.


@dataclasses.dataclass(frozen=True)
class Labels:
    """The classes are 0..len(names)-1. If `ignore_index` is one of them, that class is never a target.

    With `multi_label`, a mask has a layer for each class, which holds 1, 0 or `ignore_index`. No class is the
    background, and `table` turns the values in one class's files into 1, 0 or VOID.
    """

    names: tuple[str, ...]
    ignore_index: int = 255
    # From a mask's value, or colour, to its class or VOID. With none, the values are the classes.
    table: Mapping[int, int] | None = dataclasses.field(default=None, hash=False)
    palette: tuple[int, ...] = ()  # Each class's 0xRRGGBB in overlays. With none, those of Pascal VOC.
    multi_label: bool = False

    @property
    def colours(self) -> np.ndarray:
        """(classes, 3) uint8 RGB."""
        if self.palette:
            return unpack(np.array(self.palette))
        # Pascal VOC deals a class number's bits to the three channels in turn, from the top bit down.
        numbers = np.arange(len(self.names)) + self.multi_label  # Its 0 is the background's black.
        bits = numbers[:, None] >> np.arange(24) & 1
        return (bits.reshape(-1, 8, 3) << np.arange(7, -1, -1)[:, None]).sum(axis=1).astype(np.uint8)

    def painted(self, classes: np.ndarray) -> np.ndarray:
        """(height, width, 3) uint8, of class ids or of boolean layers. Where those overlap, their colours mix."""
        if not self.multi_label:
            return self.colours[classes]
        total = classes.astype(np.float32) @ self.colours.astype(np.float32)
        return (total / np.maximum(classes.sum(-1, keepdims=True), 1)).astype(np.uint8)

    @functools.cached_property
    def by_colour(self) -> bool:
        """Whether masks are read by how they look, so that a grey level or an index stands for its colour."""
        return self.table is not None and all(map(is_colour, self.table))

    def may_equal(self, other: Self) -> bool:
        """Whether they are the same classes. Where either has only numbers for names, as many will do."""
        numbers = tuple(map(str, range(len(self.names))))
        if len(self.names) != len(other.names) or self.multi_label != other.multi_label:
            return False
        return self.names == other.names or numbers in (self.names, other.names)

    def lookup(self, values: np.ndarray, palette: np.ndarray | None = None) -> np.ndarray:
        """The int32 class, VOID or UNKNOWN for each of a mask's `values`, given its `palette` if any."""
        if values.dtype == np.uint8 and values.size > 256:
            return self.lookup(np.arange(256), palette)[values]
        if self.by_colour and palette is not None:
            values = palette[values]
        elif self.by_colour:
            grey = (values >= 0) & (values < 256)
            values = np.where(grey, pack(np.broadcast_to(values[..., None], (*values.shape, 3))), values)
        keys, classes = self._sorted_table
        index = np.searchsorted(keys, values).clip(max=len(keys) - 1)
        return np.where(keys[index] == values, classes[index], np.int32(UNKNOWN))

    @functools.cached_property
    def _sorted_table(self) -> tuple[np.ndarray, np.ndarray]:
        table = self.table
        if not table:
            table = {number: number for number in range(len(self.names))} | {self.ignore_index: VOID}
        keys = sorted(table)
        return np.array(keys, np.int32), np.array([table[key] for key in keys], np.int32)

    def to_json(self) -> dict[str, Any]:
        """As `{"names": ["road"], "ignore_index": 255, "table": {"7": 0, "#000000": null}}`."""
        stored: dict[str, Any] = {"names": list(self.names), "ignore_index": self.ignore_index}
        if self.table:
            entries = sorted(self.table.items())
            stored["table"] = {_to_key(value): None if to == VOID else to for value, to in entries}
        if self.palette:
            stored["palette"] = [f"#{colour:06x}" for colour in self.palette]
        if self.multi_label:
            stored["multi_label"] = True
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        table = {_from_key(key): VOID if to is None else to for key, to in stored.get("table", {}).items()}
        palette = tuple(int(colour[1:], 16) for colour in stored.get("palette", ()))
        return cls(
            tuple(stored["names"]), stored["ignore_index"], table or None, palette, stored.get("multi_label", False)
        )


def _to_key(value: int) -> str:
    return f"#{value - COLOUR:06x}" if is_colour(value) else str(value)


def _from_key(key: str) -> int:
    return COLOUR | int(key[1:], 16) if key.startswith("#") else int(key)
