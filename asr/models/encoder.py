"""What every acoustic model has in common."""

from typing import Any, TypeVar

import jax
from flax import nnx

from asr.models.attention_decoder import Speller
from common.io.errors import Refusal
from common.layers import Dense
from common.layers.mode import Mode

Frames = TypeVar("Frames", bound=Any)


class Encoder(nnx.Module):
    """Two halves and a readout, so that a loss can look between them. Hidden frames are (rows, frames, width)."""

    subsampling: int  # It emits one frame for each so many that it is given, rounding up,
    margin: int = 0  # after it has left out this many.
    width: int  # Of the hidden frames.
    output: Dense  # The last layer.
    speller: Speller | None = None  # A hybrid's attention decoder, which `build_model` adds.

    def __call__(self, features: jax.Array, frames: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, bins) with each row's true length -> (rows, frames / subsampling, symbols) logits."""
        return self.encode(features, frames, mode)[0]

    def encode(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The logits, the hidden frames that they were read from, and their mask."""
        x, mask = self.lower(features, frames, mode)
        return self.readout(x := self.upper(x, mask, mode), mask, mode), x, mask

    def lower(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        """The hidden frames halfway up, and their mask, which is False for padding."""
        raise _without_halves(self)

    def upper(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        raise _without_halves(self)

    def readout(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """Logits, from either half."""
        return self.output(x)


def _without_halves(model: Encoder) -> Refusal:
    return Refusal(f"{type(model).__name__} must define `lower` and `upper`. docs/code.md has an example.")


def output_frames(frames: Frames, subsampling: int) -> Frames:
    return -(-frames // subsampling)


def emitted(model: Any, frames: Frames) -> Frames:
    """The frames of logits that `model` gives for so many of features."""
    return output_frames(frames - getattr(model, "margin", 0), model.subsampling)
