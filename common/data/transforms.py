"""Runs the transforms of `config.augment.transforms` on an example, and checks what each returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from common.config.pieces import Piece

Example = dict[str, Any]

_DEVICE_TYPES = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32, "complex128": np.complex64}


def apply_transforms(
    transforms: Sequence[Piece],
    example: Example,
    rng: np.random.Generator,
    accept: Callable[[Piece, Example, Example], Example] = lambda transform, before, after: after,
) -> Example:
    """Each has a random generator of its own, so adding one leaves every other draw as it was.

    `accept` makes the task's own checks of each result, and returns what the next transform gets.
    """
    for transform, own_rng in zip(transforms, rng.spawn(len(transforms)), strict=True):
        example = accept(transform, example, _apply(transform, example, own_rng))
    return example


def _apply(transform: Piece, example: Example, rng: np.random.Generator) -> Example:
    """An array that it changes is cast back to its dtype, and a value that it adds becomes an array."""
    # It may write in place, and the arrays may be views of a cache.
    given = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in example.items()}
    result = transform(given, rng)
    if not isinstance(result, Mapping):
        raise transform.mistake(f"must return the example, a dict, and returned {type(result).__name__}.")
    lost = [name for name in example if name not in result]
    if lost:
        raise transform.mistake(f"returned an example without {lost[0]!r}. Return `example | {{...}}`.")
    checked = dict(result)
    for name, value in result.items():
        if name not in example:
            checked[name] = as_device_type(_numbers(transform, name, value))
        elif isinstance(example[name], np.ndarray):
            checked[name] = _cast(transform, name, _numbers(transform, name, value), example[name])
    return checked


def as_device_type(value: Any) -> np.ndarray:
    """As an array of at most 32 bits a number, which is what JAX would make of it."""
    array = np.asarray(value)
    return array.astype(_DEVICE_TYPES.get(array.dtype.name, array.dtype), copy=False)


def _numbers(transform: Piece, name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        finite = np.isfinite(array).all()
    except (TypeError, ValueError) as error:
        raise transform.mistake(f"returned {name}={value!r:.60}, which is no array of numbers.") from error
    if not finite:
        raise transform.mistake(f"returned NaN or infinity in {name!r}.")
    return array


def _cast(transform: Piece, name: str, array: np.ndarray, before: np.ndarray) -> np.ndarray:
    if array.ndim != before.ndim:
        raise transform.mistake(f"changed the shape of {name!r} from {before.shape} to {array.shape}. Keep its axes.")
    if array.dtype != before.dtype and before.dtype.kind in "iu":
        limits = np.iinfo(before.dtype)  # A plain cast would wrap a bright pixel round to black.
        array = np.clip(np.rint(array.astype(np.float64)), limits.min, limits.max)
    with np.errstate(over="ignore"):
        return _numbers(transform, name, array.astype(before.dtype, copy=False))
