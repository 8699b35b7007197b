"""Runs a user's transforms on a crop, and finds the arrays that they add to it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from common.config.pieces import Piece
from common.data.plans import Row
from common.data.transforms import Example, apply_transforms, as_device_type
from segmentation.images.settings import one_opencv_thread

_PAIR = "image", "mask"
_PROBES = 8  # For each shape, so that a transform's random branches are met before step 1.


@dataclasses.dataclass(frozen=True)
class OwnTransforms:
    """Those of `config.augment.transforms`."""

    pieces: Sequence[Piece]
    classes: int  # The labels that a mask may hold: 2 if it has a layer for each class.
    ignore_index: int
    crop: tuple[int, int] = (0, 0)
    # After each piece, the arrays added so far, as zeros of their shape on a full crop. `probed` finds them.
    blanks: Sequence[Row] = ()

    @property
    def added(self) -> Row:
        """For a batch's blank row. So an array that a smaller image leaves short is padded with zeros."""
        return self.blanks[-1]

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        is_full = example["mask"].shape[:2] == self.crop
        result = example
        for piece, blanks, result in zip(self.pieces, self.blanks, self._run(example, rng), strict=True):
            _require_like(piece, _added(result), blanks, is_full)
        return result

    def probed(
        self, examples: Sequence[Example], crop: tuple[int, int], smaller: Sequence[tuple[int, int]] = ()
    ) -> "OwnTransforms":
        """With the `blanks` that trying the pieces on `examples` shows, cut to `crop` and to the `smaller` shapes."""
        rng = np.random.default_rng(0)
        examples = [examples[number % len(examples)] for number in range(_PROBES)]
        trials = [[_added(result) for result in self._run(_with_shape(one, crop), rng)] for one in examples]
        blanks = [_blanks_for(piece, [trial[number] for trial in trials]) for number, piece in enumerate(self.pieces)]
        probed = dataclasses.replace(self, crop=crop, blanks=blanks)
        for shape in smaller:
            for example in examples:
                probed(_with_shape(example, shape), rng)
        return probed

    def _run(self, example: Example, rng: np.random.Generator) -> list[Example]:
        """The example after each piece."""
        results = []

        def accept(piece: Piece, before: Example, after: Example) -> Example:
            self._require_pair(piece, before, after)
            results.append(after)
            return after

        with one_opencv_thread:
            apply_transforms(self.pieces, example, rng, accept)
        return results

    def _require_pair(self, piece: Piece, before: Example, after: Example) -> None:
        for name in _PAIR:
            if after[name].shape != before[name].shape:
                raise piece.mistake(
                    f"changed the shape of {name!r} from {before[name].shape} to {after[name].shape}. "
                    "It runs on the crop, whose size it must keep. config.augment.crop_size sets that."
                )
        mask = after["mask"]
        stray = mask[((mask < 0) | (mask >= self.classes)) & (mask != self.ignore_index)]
        if stray.size:
            raise piece.mistake(
                f"returned a mask with the label {stray[0]}, outside 0..{self.classes - 1} and not the ignore label "
                f"{self.ignore_index}. Leave ignored pixels as they are, and resample a mask by nearest neighbour."
            )


def _added(example: Example) -> Row:
    return {name: array for name, array in example.items() if name not in _PAIR}


def _with_shape(example: Example, shape: tuple[int, int]) -> Example:
    """Cut to `shape`, or repeated to fill it."""
    height, width = example["mask"].shape[:2]
    pixels = np.ix_(np.arange(shape[0]) % height, np.arange(shape[1]) % width)
    return {name: example[name][pixels] for name in _PAIR}


def _blanks_for(piece: Piece, trials: list[Row]) -> Row:
    blanks = {}
    for name, first in trials[0].items():
        # A value such as `0 if ... else 0.5` is an integer on some examples.
        dtype = np.result_type(*(trial[name].dtype for trial in trials if name in trial))
        blanks[name] = as_device_type(np.zeros(first.shape, dtype))
    for trial in trials:
        _require_like(piece, trial, blanks, is_full=True)
    return blanks


def _require_like(piece: Piece, added: Row, blanks: Row, is_full: bool) -> None:
    """On an image that is smaller than the crop, an array may be smaller too."""
    if added.keys() != blanks.keys():
        name = min(added.keys() ^ blanks.keys())
        raise piece.mistake(f"adds {name!r} to some examples and not to others. Add it to every one.")
    for name, array in added.items():
        blank = blanks[name]
        fits = array.ndim == blank.ndim and all(np.less_equal(array.shape, blank.shape))
        if not fits or (is_full and array.shape != blank.shape):
            raise piece.mistake(
                f"gives {name!r} the shape {array.shape} on one example, and {blank.shape} on another. "
                "Keep it to one shape, or to that of the image."
            )
        if not np.can_cast(array.dtype, blank.dtype, "same_kind"):
            raise piece.mistake(
                f"gives {name!r} the type {array.dtype} on one example, and {blank.dtype} on another. Keep it to one."
            )
