"""Turns the manifest fields that `config.data.extra_fields` names into arrays for the rows.

A number is a scalar. Text is its index among the field's values in sorted order. A list is an array: with one entry
for each label it is padded as the labels are, and if it varies otherwise, to the longest, with a `NAME_count`.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr.corpus import Utterance
from common.data.plans import Row
from common.data.transforms import as_device_type
from common.io.errors import Refusal

SPEAKER = "speaker"  # Every form of corpus can give it, under whatever name.
LABELS = "labels"

# What Keel itself puts in an example or a row.
RESERVED = frozenset(
    {"samples", "sample_rate", "file", "text", "frames", "output_frames", "features", "second_view", "labels"}
    | {"label_count", "sound", "sound_frames", "clean", "clean_frames", "sentence", "sentence_count"}
    | {"pseudo_labels", "pseudo_count"}
)


class Layout(NamedTuple):
    """Of an extra array in a row. Each axis is a fixed size, or names the length that it follows, such as "labels"."""

    dtype: np.dtype
    axes: tuple[int | str, ...] = ()

    def shape(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(lengths[axis] if isinstance(axis, str) else axis for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class ExtraFields:
    names: tuple[str, ...] = ()
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)  # With those of the counts.
    ids: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)  # Of each text field's values.

    def arrays(self, utterance: Utterance) -> Row:
        arrays = {}
        for name in self.names:
            value = _value(utterance, name, name in self.ids)
            layout = self.layouts[name]
            array = np.array(self.ids[name][value] if name in self.ids else value, layout.dtype)
            if f"{name}_count" in self.layouts and f"{name}_count" not in self.names:
                arrays[f"{name}_count"] = np.array(len(array), np.int32)
                padded = np.zeros(layout.shape({}), layout.dtype)
                if len(array):
                    padded[: len(array)] = array
                array = padded
            arrays[name] = array
        return arrays

    def describe(self) -> list[str]:
        lines = []
        for name in self.names:
            layout = self.layouts[name]
            if name in self.ids:
                lines.append(f"Extra field {name}: ids 0 to {len(self.ids[name]) - 1}, in the values' sorted order")
            else:
                lines.append(f"Extra field {name}: {layout.dtype} ({', '.join(map(str, layout.axes))})")
        return lines


def survey_fields(
    names: Sequence[str], utterances: Sequence[Utterance], split: Callable[[str], Sequence[str]]
) -> ExtraFields:
    """Reads every training line's value, so that none can surprise the run. `split` gives a transcript's tokens."""
    names = tuple(dict.fromkeys(names))
    layouts = {}
    ids = {}
    for name in names:
        if name in RESERVED:
            raise Refusal(f"config.data.extra_fields names {name!r}, which Keel's rows have already. Rename the field.")
        is_numbered = all(isinstance((utterance.extra or {}).get(name), int) for utterance in utterances)
        values = [_value(utterance, name, as_text=not is_numbered) for utterance in utterances]
        _require_one_kind(name, values, utterances)
        if isinstance(values[0], str):
            _refuse_decimals_as_text(name, values, utterances)
            ids[name] = {text: number for number, text in enumerate(sorted(set(values)))}
            layouts[name] = Layout(np.dtype(np.int32))
            continue
        arrays = [_numbers(name, value, utterance) for value, utterance in zip(values, utterances, strict=True)]
        dtype = _common_type(arrays)
        shapes = {array.shape for array in arrays}
        if len(shapes) == 1:
            layouts[name] = Layout(dtype, shapes.pop())
            continue
        inner = _inner_shape(name, arrays, utterances)
        if all(len(array) == len(split(one.text)) for array, one in zip(arrays, utterances, strict=True)):
            layouts[name] = Layout(dtype, (LABELS, *inner))
        else:
            layouts[name] = Layout(dtype, (max(map(len, arrays)), *inner))
            if f"{name}_count" in names:
                raise Refusal(f"Keel gives the lengths of {name} as {name}_count. Take that out of data.extra_fields.")
            layouts[f"{name}_count"] = Layout(np.dtype(np.int32))
    return ExtraFields(names, layouts, ids)


def _value(utterance: Utterance, name: str, as_text: bool) -> Any:
    """Every form of corpus may have a speaker, which is text unless the lines all give whole numbers."""
    if name == SPEAKER and as_text and utterance.speaker:
        return utterance.speaker
    if not utterance.extra or name not in utterance.extra:
        raise Refusal(
            f"{_place(utterance)} has no {name!r}, which config.data.extra_fields names. "
            "Give it on every training line, in a JSON-lines, CSV or TSV manifest."
        )
    return utterance.extra[name]


def _require_one_kind(name: str, values: Sequence[Any], utterances: Sequence[Utterance]) -> None:
    """A stray "n/a" must not turn a column of numbers into ids."""

    def kind(value: Any) -> str:
        if isinstance(value, str):
            return "text"
        return "a list" if isinstance(value, list) else "a number"

    for value, utterance in zip(values, utterances, strict=True):
        if kind(value) != kind(values[0]):
            raise Refusal(
                f"{_place(utterance)} has {name}={value!r:.60}, but {_place(utterances[0])} has {kind(values[0])} "
                "there. Give an extra field one kind of value on every line."
            )


def _refuse_decimals_as_text(name: str, values: Sequence[str], utterances: Sequence[Utterance]) -> None:
    """Text becomes ids, which "1.5" is surely not meant for."""
    for value, utterance in zip(values, utterances, strict=True):
        if name != SPEAKER and re.fullmatch(r"\s*[-+]?\d*[.,]\d+\s*", value):
            raise Refusal(f"{_place(utterance)} has {name}={value!r}, which is text. Write it as a plain number.")


def _numbers(name: str, value: Any, utterance: Utterance) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        array = np.asarray(None)
    limit = np.finfo(np.float32).max if array.dtype.kind == "f" else np.iinfo(np.int32).max
    if array.dtype.kind not in "bif" or not (np.abs(array) <= limit).all():
        raise Refusal(
            f"{_place(utterance)} has {name}={value!r:.60}. "
            "An extra field is text, a finite number that fits in 32 bits, or a list of such numbers."
        )
    return as_device_type(array)


def _common_type(arrays: Sequence[np.ndarray]) -> np.dtype:
    kinds = {array.dtype.kind for array in arrays if array.size}
    if kinds == {"b"}:
        return np.dtype(bool)
    return np.dtype(np.float32 if "f" in kinds else np.int32)


def _inner_shape(name: str, arrays: Sequence[np.ndarray], utterances: Sequence[Utterance]) -> tuple[int, ...]:
    """That of a list's entries. Only the list's own length may vary."""
    inner = max(arrays, key=len).shape[1:]
    for array, utterance in zip(arrays, utterances, strict=True):
        if len(array) and array.shape[1:] != inner:
            raise Refusal(
                f"{_place(utterance)} has {name} of shape {array.shape}, and another line has entries of shape "
                f"{inner}. Only the first axis of an extra field may vary."
            )
    return inner


def _place(utterance: Utterance) -> str:
    return utterance.where or utterance.file
