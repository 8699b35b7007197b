"""What every acoustic model has in common."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.attention_decoder import AttentionDecoder
from common.io.errors import Refusal
from common.layers import Dense
from common.layers.mode import Mode

Frames = TypeVar("Frames", bound=Any)


class Encoder(nnx.Module):
    """An acoustic model. For `config.model.name = use(MyEncoder, ...)`, subclass this.

    `__init__` is given `bins`, `symbols` and `rngs` by name. It sets `output` and `width`, and `subsampling` if that
    is not 1. The model is two halves, `lower` and `upper`, so that a loss can read the middle layer. One that defines
    only `__call__` trains with CTC too, but not with intermediate CTC or an attention decoder.
    """

    subsampling: int = 1  # Input frames for each output frame, rounding up.
    margin: int = 0  # Input frames that convolutions without padding lose, before the subsampling.
    width: int  # Of the hidden frames.
    output: Dense  # The last layer. Fine-tuning moves its columns to fit another vocabulary.
    speller: AttentionDecoder | None = None  # The stored weights of the attention decoder are under this name.
    task_layers = "output", "speller"  # LoRA trains these whole.

    def __call__(self, features: jax.Array, frames: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, bins) with each row's true length -> (rows, frames / subsampling, symbols) logits."""
        return self.encode(features, frames, mode)[0]

    @property
    def attention_decoder(self) -> AttentionDecoder:
        """A hybrid's, which `build_model` adds."""
        assert self.speller is not None, "only a hybrid has an attention decoder"
        return self.speller

    def encode(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The logits, the hidden frames that they were read from, and their mask."""
        middle, mask = self.lower(features, frames, mode)
        last = self.upper(middle, mask, mode)
        return self.readout(last, mask, mode), last, mask

    def lower(self, features: jax.Array, frames: jax.Array, mode: Mode) -> tuple[jax.Array, jax.Array]:
        """The middle layer, as (rows, frames / subsampling, width), and its mask, which is False for padding."""
        raise _without_halves(self)

    def upper(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """From the middle layer to the last, which has the same shape."""
        raise _without_halves(self)

    def readout(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """Logits, from either half."""
        return self.output(x)


def runs_in_halves(model: Any) -> bool:
    """Whether calling it is just `lower`, `upper` and `readout`, so that a loss may call those instead."""
    kind = type(model)
    return isinstance(model, Encoder) and kind.__call__ is Encoder.__call__ and kind.encode is Encoder.encode


def within(lengths: jax.Array, size: int) -> jax.Array:
    """(rows, size): True before each row's length."""
    return jnp.arange(size) < lengths[:, None]


def output_frames(frames: Frames, subsampling: int) -> Frames:
    return -(-frames // subsampling)


def emitted(model: Any, frames: Frames) -> Frames:
    """The frames of logits that `model` gives for so many of features."""
    return output_frames(frames - margin_of(model), model.subsampling)


def margin_of(model: Any) -> int:
    return getattr(model, "margin", 0)  # `FILE.py:Class` may name any module that has a `subsampling`.


def _without_halves(model: Encoder) -> Refusal:
    return Refusal(f"{type(model).__name__} must define `lower` and `upper`. docs/research.md has an example.")
