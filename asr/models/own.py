"""Checks a user's own encoder before the step is compiled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.encoder import Encoder, emitted, runs_in_halves, within
from common.config.pieces import Piece
from common.layers.mode import Mode

_ROWS = 3


def check_encoder(
    piece: Piece, build: Callable[[nnx.Rngs], Encoder], frames: int, bins: int, symbols: int, *, needs_halves: bool
) -> None:
    """`frames` is a padded length of the run. Intermediate CTC and an attention decoder are what `needs_halves`."""

    def run() -> jax.Array:
        model = build(nnx.Rngs(0))
        kind = type(model)
        has_halves = kind.lower is not Encoder.lower and kind.upper is not Encoder.upper
        if not has_halves and needs_halves:
            raise piece.mistake("must define `lower` and `upper`, for intermediate CTC or an attention decoder.")
        if not has_halves and runs_in_halves(model):
            raise piece.mistake("must define `lower` and `upper`, or else `__call__(self, features, frames, mode)`.")
        if has_halves and kind.readout is Encoder.readout and not hasattr(model, "output"):
            raise piece.mistake("must set `self.output`, the layer that gives the logits, or define `readout`.")
        # An odd length shows a model that rounds down.
        for length in frames, frames + 1:
            _check_shapes(piece, model, jnp.zeros((_ROWS, length, bins)), symbols, has_halves)
        return _masks_agree(model, frames, bins) if has_halves else jnp.array(True)

    if not jax.jit(run)():  # The compiler drops all but the mask.
        raise piece.mistake(
            "returned a mask from `lower` that is not True for just each row's frames over self.subsampling, rounded "
            "up. Return `asr.within(-(-frames // self.subsampling), x.shape[1])`."
        )


def require_subsampling(piece: Piece, model: Encoder) -> None:
    if type(model.subsampling) is not int or model.subsampling < 1:
        raise piece.mistake(f"has subsampling={model.subsampling!r}. Set it to a whole number, 1 or more.")


def _masks_agree(model: Encoder, frames: int, bins: int) -> jax.Array:
    """Whether the model's mask marks the frames that CTC will read, at three lengths in a row."""
    lengths = jnp.maximum(frames - jnp.arange(_ROWS), 1)
    _, mask = model.lower(jnp.zeros((_ROWS, frames, bins)), lengths, Mode())
    return (mask == within(emitted(model, lengths), mask.shape[1])).all()


def _check_shapes(piece: Piece, model: Encoder, features: jax.Array, symbols: int, has_halves: bool) -> None:
    rows, length, _ = features.shape
    lengths = jnp.full(rows, length)
    expected = (rows, emitted(model, length))

    def require(what: str, array: Any, shape: tuple[int, ...], axes: str) -> None:
        found = array.shape if isinstance(array, jax.Array) else type(array).__name__
        if found != shape:
            raise piece.mistake(
                f"returned {found} as {what}, for features of shape {features.shape}. It must be {shape}: {axes}, "
                f"where the frames are the input's over self.subsampling={model.subsampling}, rounded up."
            )

    if has_halves:
        result = model.lower(features, lengths, Mode())
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], jax.Array)):
            raise piece.mistake("must return (hidden frames, mask) from `lower`.")
        middle, mask = result
        require("the hidden frames of `lower`", middle, (*expected, middle.shape[-1]), "(rows, frames, width)")
        require("the mask of `lower`", mask, expected, "(rows, frames)")
    require("its logits", model(features, lengths, Mode()), (*expected, symbols), "(rows, frames, symbols)")
