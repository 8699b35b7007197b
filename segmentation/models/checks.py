"""Holds a user's backbone or head to its interface. The checks run while a step is traced, so they cost it nothing."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from common.config.pieces import Piece
from common.ops import upsample


def require_channels(piece: Piece, backbone: Any) -> None:
    try:
        is_valid = len(backbone.channels) > 0 and all(count > 0 for count in backbone.channels)
    except (AttributeError, TypeError):
        is_valid = False
    if not is_valid:
        raise piece.mistake("needs `channels`, those of each feature map that it returns, as `channels = (64, 128)`.")


def require_call(piece: Piece, module: Any, inputs: Sequence[Any], wanted: str, **options: Any) -> None:
    try:
        inspect.signature(module).bind(*inputs, **options)
    except TypeError as error:
        raise piece.mistake(f"can't be called: {error}. Give it `__call__{wanted}`.") from error


def require_features(piece: Piece, features: Any, image_shape: Sequence[int], channels: Sequence[int]) -> None:
    if not isinstance(features, list | tuple):
        raise piece.mistake("must return a list of feature maps, even if it has only one.")
    if len(features) != len(channels):
        raise piece.mistake(f"returned a list of {len(features)}, but its `channels` are {tuple(channels)}.")
    for number, (one, count) in enumerate(zip(features, channels, strict=True)):
        require_map(piece, f"features[{number}]", one, image_shape, count)
    heights = [one.shape[1] for one in features]
    if _are_known(heights) and any(first < second for first, second in itertools.pairwise(heights)):
        raise piece.mistake(f"returned features of heights {heights}. Order them from fine to coarse.")


def require_channels_last(piece: Piece, what: str, array: Any, rows: int, channels: int) -> None:
    if not isinstance(array, jax.Array):
        raise piece.mistake(f"must return {what} as an array, and returned {type(array).__name__}.")
    if array.ndim != 4 or array.shape[0] != rows or array.shape[3] != channels:
        raise piece.mistake(
            f"returned {what} of shape {array.shape}, where (rows, height, width, {channels}) is needed, "
            f"with rows={rows}."
        )


def require_map(piece: Piece, what: str, array: Any, image_shape: Sequence[int], channels: int) -> None:
    """`array` must be a map of `channels` over the images, at a stride that upsampling can undo."""
    rows, height, width, _ = image_shape
    require_channels_last(piece, what, array, rows, channels)
    sides = array.shape[1:3]
    if not _are_known([height, width, *sides]):
        return
    if 0 not in sides:
        down, across = upsample.factors(sides, (height, width))
        if sides == (-(-height // down), -(-width // across)):
            return
    raise piece.mistake(
        f"returned {what} of shape {array.shape} for images of shape {tuple(image_shape)}, so they would not line up. "
        'Stride by powers of two and round sides up, as padding="SAME" does.'
    )


def _are_known(sizes: Sequence[Any]) -> bool:
    """In an export to ONNX they are symbols."""
    return all(isinstance(size, int) for size in sizes)
