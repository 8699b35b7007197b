"""Runs a user's `config.augment.transforms` on a clip, and finds before step 1 what they add to it.

A transform is `transform(example, rng)`. The example has:

    samples         (samples,) float32, mono. It may change them, and their number.
    labels          (labels,) int32: the transcript's symbols. It may change them, or drop some.
    sample_rate, file, text
    frames          The frames of features that the samples will give.
    output_frames   The frames of logits that those will give.

and the extra fields. Untranscribed audio has no labels and no extra fields, and what is added to it is dropped.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr.audio.features import Frontend
from asr.data.extras import LABELS, RESERVED, Layout
from asr.models.encoder import output_frames
from asr.text.vocabulary import Vocabulary
from common.config.pieces import Piece
from common.data.plans import Row
from common.data.transforms import Example, apply_transforms
from common.io.errors import Refusal

_READ_ONLY = ("sample_rate", "file", "text", "frames", "output_frames")
_LENGTHS = ("frames", "output_frames", "samples", LABELS)  # What an axis of an extra array may follow.


class Transformed(NamedTuple):
    example: Example
    authors: dict[str, Piece]  # For each array, the last transform that added it or changed its shape.


@dataclasses.dataclass(frozen=True)
class Transforms:
    pieces: tuple[Piece, ...]
    frontend: Frontend
    vocabulary: Vocabulary
    subsampling: int = 1  # These two are the encoder's.
    margin: int = 0
    max_stretch: float = 1.0  # These two are fields of `config.augment`.
    max_added_seconds: float = 0.0
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)  # Of the arrays that reach the rows.

    def room(self, frames: Any) -> Any:
        """The frames to plan for a clip, or an array of clips, that the transforms may lengthen."""
        if (self.max_stretch, self.max_added_seconds) == (1, 0):
            return frames
        return np.ceil(frames * self.max_stretch + self._added_frames).astype(int)

    def without_room(self, frames: float) -> float:
        """Undoes `room`."""
        return (frames - self._added_frames) / self.max_stretch

    def run(self, example: Example, rng: np.random.Generator) -> Transformed:
        """`example` needs none of the lengths."""
        authors = {}

        def accept(piece: Piece, before: Example, after: Example) -> Example:
            self._check(piece, before, after)
            for name, value in after.items():
                if name not in before or np.shape(value) != np.shape(before[name]):
                    authors[name] = piece
            return self._measured(after)

        first = self._measured(example)
        transformed = Transformed(apply_transforms(self.pieces, first, rng, accept), authors)
        self._require_room(first, transformed)
        return transformed

    def blank(self, frames: int, labels: int) -> Row:
        """The extra arrays of a padding row."""
        lengths = self._padded_lengths(frames, labels)
        return {
            name: np.broadcast_to(layout.dtype.type(0), layout.shape(lengths)) for name, layout in self.layouts.items()
        }

    def extra_arrays(self, transformed: Transformed, frames: int) -> Row:
        """Those that reach the row of a clip whose features were cut to `frames`, as rounding may need."""
        example, authors = transformed
        lengths = _lengths(example)
        kept = self._padded_lengths(frames, lengths[LABELS])
        for name in example.keys() - RESERVED - self.layouts.keys():
            raise _only_sometimes(authors[name], name)
        arrays = {}
        for name, layout in self.layouts.items():
            if name not in example:
                raise Refusal(f"config.augment.transforms add {name!r} to only some examples. Add it to every one.")
            array = example[name]
            is_safe = np.can_cast(array.dtype, layout.dtype, "same_kind")
            if array.size == 0 == math.prod(layout.shape(lengths)):  # An empty list has no inner shape.
                continue
            if array.shape != layout.shape(lengths) or not is_safe:
                author = authors.get(name) or authors.get(LABELS) or self.pieces[-1]
                raise author.mistake(
                    f"left {name!r} as {array.dtype} of shape {array.shape} for {example['file']}, where the rows "
                    f"have {layout.dtype} of shape {layout.shape(lengths)}. Keep to one type, and to one size or "
                    f"one entry for each of the example's {' or '.join(_LENGTHS)}."
                )
            arrays[name] = array[(*map(slice, layout.shape(kept)), ...)]
        return arrays

    def probed(self, results: Iterable[Transformed]) -> "Transforms":
        """With the layouts of the arrays that the transforms added to clips of different lengths."""
        seen: dict[str, list[_Seen]] = {}
        authors: dict[str, Piece] = {}
        examples = 0
        for example, own_authors in results:
            examples += 1
            authors |= own_authors
            for name in sorted(example.keys() - RESERVED):
                if name in own_authors or name not in self.layouts or name in seen:
                    seen.setdefault(name, []).append(_Seen(example[name].dtype, example[name].shape, _lengths(example)))
        layouts = dict(self.layouts)
        for name, arrays in seen.items():
            if len(arrays) == examples:
                layouts[name] = _layout(authors[name], name, arrays)
            elif name not in layouts:
                raise _only_sometimes(authors[name], name)
        return dataclasses.replace(self, layouts=layouts)

    @property
    def _added_frames(self) -> float:
        return self.max_added_seconds * self.frontend.sample_rate / self.frontend.hop

    def _output_frames(self, frames: int) -> int:
        return max(output_frames(frames - self.margin, self.subsampling), 0)

    def _measured(self, example: Example) -> Example:
        frames = self.frontend.frames(len(example["samples"]) / self.frontend.sample_rate)
        lengths = {"frames": frames, "output_frames": self._output_frames(frames)}
        return example | lengths | {"sample_rate": self.frontend.sample_rate}

    def _padded_lengths(self, frames: int, labels: int) -> dict[str, int]:
        hop = self.frontend.hop
        samples = frames if hop == 1 else frames * hop + self.frontend.window
        return {"frames": frames, "output_frames": self._output_frames(frames), "samples": samples, LABELS: labels}

    def _check(self, piece: Piece, before: Example, after: Example) -> None:
        for name in _READ_ONLY:
            if not np.array_equal(before[name], after[name]):
                raise piece.mistake(f"changed {name!r}, which is only there to be read. Change 'samples' or 'labels'.")
        for name in after.keys() & RESERVED - before.keys():
            raise piece.mistake(
                f"added {name!r}, which Keel's rows have already. Choose another name. "
                "A transform runs on 'samples', before there are features."
            )
        if not len(after["samples"]):
            raise piece.mistake(f"left no samples of {before['file']}. Keep at least one.")
        labels = after[LABELS]
        if len(labels) > len(before[LABELS]):
            raise piece.mistake("made 'labels' longer, and a batch has room only for the transcript's own.")
        if ((labels < 0) | (labels >= len(self.vocabulary)) | (labels == self.vocabulary.blank)).any():
            raise piece.mistake(f"returned 'labels' that are CTC's blank, or not below {len(self.vocabulary)}.")

    def _require_room(self, first: Example, transformed: Transformed) -> None:
        rate = self.frontend.sample_rate
        before = len(first["samples"])
        after = len(transformed.example["samples"])
        # A hop more is allowed for rounding, and then cut off.
        if after > before * self.max_stretch + self.max_added_seconds * rate + self.frontend.hop:
            raise transformed.authors["samples"].mistake(
                f"made a clip of {before / rate:.2f} s last {after / rate:.2f} s, and batches are sized ahead. Say "
                f"how much longer any clip can get: as a factor, config.augment.max_stretch (now {self.max_stretch:g}"
                f"), or in seconds, config.augment.max_added_seconds (now {self.max_added_seconds:g})."
            )


class _Seen(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    lengths: dict[str, int]  # Of its example.


def probe_draws(clips: Sequence[Any], run: Callable[[Any, np.random.Generator], Transformed]) -> Iterator[Transformed]:
    """Each clip several times, since a transform may do something only now and then."""
    for draw in range(max(64, len(clips))):
        yield run(clips[draw % len(clips)], np.random.default_rng(draw))


def _lengths(example: Example) -> dict[str, int]:
    counted = {name: len(example[name]) for name in ("samples", LABELS)}
    return counted | {name: example[name] for name in ("frames", "output_frames")}


def _layout(author: Piece, name: str, arrays: Sequence[_Seen]) -> Layout:
    first = arrays[0]
    axes = [_axis(arrays, number) for number in range(len(first.shape))]
    if None in axes or any(len(array.shape) != len(first.shape) for array in arrays):
        other = next(array for array in arrays if array.shape != first.shape)
        raise author.mistake(
            f"gave {name!r} the shape {first.shape} for an example with {first.lengths}, and {other.shape} for one "
            f"with {other.lengths}. Keel can pad an axis that follows one of those lengths, as they are after the "
            "last transform. Pad any other to a fixed size yourself."
        )
    dtypes = {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes)
    if dtype.itemsize > 4 and len(dtypes) > 1:
        dtype = np.dtype(np.float32)
    return Layout(dtype, tuple(axis for axis in axes if axis is not None))


def _axis(arrays: Sequence[_Seen], number: int) -> int | str | None:
    """The length that it follows, or its fixed size, or None if it has neither."""
    sizes = [array.shape[number] if number < len(array.shape) else -1 for array in arrays]
    is_fixed = len(set(sizes)) == 1
    for length in _LENGTHS:
        follows = sizes == [array.lengths[length] for array in arrays]
        # Where every transcript is as long, a small fixed size may equal that by chance.
        if follows and not (is_fixed and length == LABELS):
            return length
    return sizes[0] if is_fixed else None


def _only_sometimes(author: Piece, name: str) -> Refusal:
    return author.mistake(f"adds {name!r} to only some examples. Add it to every one, with zeros where it has no use.")
