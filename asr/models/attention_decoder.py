"""An LSTM decoder with location-aware attention (Chorowski et al., 2015), for a CTC/attention hybrid.

It has the symbols of CTC, and takes the blank for both the start and the end of a text. It works in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import Dense, dropout, random_kernel
from common.layers.mode import Mode

_SHARPNESS = 2.0  # Of the attention's softmax, as in ESPnet.


class Memory(NamedTuple):
    """What is attended to, as (rows, frames, ...). All the hypotheses of a row share it."""

    keys: jax.Array
    values: jax.Array
    mask: jax.Array


class Carry(NamedTuple):
    """The state after a prefix, as (rows, hypotheses, ...)."""

    hidden: jax.Array
    cell: jax.Array
    attended: jax.Array  # The last weight of each frame.


def standardised(encoded: jax.Array) -> jax.Array:
    """Each frame at mean 0 and variance 1, which is how the attention decoder reads any encoder."""
    centred = encoded - encoded.mean(-1, jnp.float32, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)


class AttentionDecoder(nnx.Module):
    def __init__(
        self,
        inputs: int,
        symbols: int,
        *,
        width: int,
        attention_width: int,
        location_channels: int,
        location_reach: int,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.dropout = dropout
        # Symbols are the last axis of each of the three weights that has them.
        self.embedding = random_kernel(rngs, (width, symbols), 1.0)
        self.text_embedding = random_kernel(rngs, (inputs, symbols), 0.25)
        self.keys = Dense(inputs, attention_width, rngs=rngs)
        self.values = Dense(inputs, width, rngs=rngs)
        self.query = Dense(width, attention_width, bias=False, rngs=rngs)
        self.filters = random_kernel(rngs, (2 * location_reach + 1, location_channels), 1.0)
        self.location = Dense(location_channels, attention_width, bias=False, rngs=rngs)
        self.energy = random_kernel(rngs, (attention_width,), 1 / attention_width)
        self.read = Dense(width, 4 * width, rngs=rngs)  # The LSTM's gates, from the previous symbol.
        self.recur = Dense(2 * width, 4 * width, bias=False, rngs=rngs)  # And from the context and its own state.
        self.output = Dense(2 * width, symbols, rngs=rngs)

    def __call__(self, encoded: jax.Array, mask: jax.Array, previous: jax.Array, mode: Mode) -> jax.Array:
        """(rows, labels, symbols) logits of the symbol that follows each of `previous`, which is (rows, labels)."""
        memory = self.remember(encoded, mask)
        gates = self.read(dropout(self.embedding[...].T[previous], self.dropout, mode, "spelt"))

        def advance(carry: Carry, gates: jax.Array) -> tuple[Carry, jax.Array]:
            return self._advance(memory, carry, gates)

        # The energies, (labels, rows, frames, attention width), are most of what the gradient would keep.
        step = jax.checkpoint(advance, prevent_cse=False) if mode.remat else advance
        _, states = jax.lax.scan(step, self.start(memory), gates.swapaxes(0, 1)[:, :, None])
        return self.output(dropout(states[:, :, 0].swapaxes(0, 1), self.dropout, mode, "spelling"))

    def embed_text(self, labels: jax.Array) -> jax.Array:
        """A frame for each label, to stand in for those of the encoder's lower half."""
        return self.text_embedding[...].T[labels]

    def remember(self, encoded: jax.Array, mask: jax.Array) -> Memory:
        frames = standardised(jnp.where(mask[..., None], encoded, 0))
        return Memory(self.keys(frames), self.values(frames), mask)

    def start(self, memory: Memory, hypotheses: int = 1) -> Carry:
        rows, frames, width = memory.values.shape
        zeros = jnp.zeros((rows, hypotheses, width))
        return Carry(zeros, zeros, jnp.zeros((rows, hypotheses, frames)).at[..., 0].set(1))

    def step(self, memory: Memory, carry: Carry, previous: jax.Array) -> tuple[Carry, jax.Array]:
        """Reads a symbol of each hypothesis, and gives (rows, hypotheses, symbols) logits for the next."""
        carry, state = self._advance(memory, carry, self.read(self.embedding[...].T[previous]))
        return carry, self.output(state)

    def _advance(self, memory: Memory, carry: Carry, gates: jax.Array) -> tuple[Carry, jax.Array]:
        attended = self._attend(memory, carry)
        context = attended @ memory.values
        gates = gates + self.recur(jnp.concatenate([context, carry.hidden], -1))
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, -1)
        cell = jax.nn.sigmoid(forget_gate + 1) * carry.cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
        return Carry(hidden, cell, attended), jnp.concatenate([hidden, context], -1)

    def _attend(self, memory: Memory, carry: Carry) -> jax.Array:
        """(rows, hypotheses, frames) attention weights."""
        taps = len(self.filters[...])
        frames = memory.mask.shape[1]
        padded = jnp.pad(carry.attended, [(0, 0), (0, 0), (taps // 2, taps // 2)])
        nearby = jnp.stack([padded[..., tap : tap + frames] for tap in range(taps)], -1) @ self.filters[...]
        features = memory.keys[:, None] + self.query(carry.hidden)[:, :, None] + self.location(nearby)
        energies = _SHARPNESS * (jnp.tanh(features) @ self.energy[...])
        return jax.nn.softmax(jnp.where(memory.mask[:, None], energies, -1e30))
