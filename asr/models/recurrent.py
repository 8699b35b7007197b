"""Bidirectional recurrent layers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from common.layers import BatchNorm, Dense, random_kernel
from common.mode import Mode

Carry = tuple[jax.Array, ...]  # The output first.


def clipped_relu(x: jax.Array) -> jax.Array:
    return jnp.minimum(jax.nn.relu(x), 20)


class Cell(NamedTuple):
    gates: int
    carries: int
    update: Callable[[jax.Array, jax.Array, Carry], Carry]  # (from the input, from the last output, carry)


def _gru(x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = jnp.split(x, 3, -1), jnp.split(h, 3, -1)
    keep = jax.nn.sigmoid(x_keep + h_keep)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (keep * carry[0] + (1 - keep) * new,)


def _lstm(x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    write, keep, new, read = jnp.split(x + h, 4, -1)
    memory = jax.nn.sigmoid(keep) * carry[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
    return jax.nn.sigmoid(read) * jnp.tanh(memory), memory


def _rnn(x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    return (clipped_relu(x + h),)


CELLS = {"gru": Cell(3, 1, _gru), "lstm": Cell(4, 2, _lstm), "rnn": Cell(1, 1, _rnn)}


class Bidirectional(nnx.Module):
    """Both directions in one scan. The input's projection, with its BatchNorm, is done before it."""

    def __init__(self, inputs: int, width: int, cell: Cell, *, rngs: nnx.Rngs) -> None:
        self.cell = cell
        self.project = Dense(inputs, 2 * cell.gates * width, bias=False, rngs=rngs)
        self.norm = BatchNorm(2 * cell.gates * width)
        self.kernel = random_kernel(rngs, (2, width, cell.gates * width), 1 / (3 * width))

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, inputs) -> (rows, frames, 2 * width), forward first; zero outside the mask."""
        projected = self.norm(self.project(x), mode, mask)
        return scan_both_ways(self.cell, projected, self.kernel[...].astype(x.dtype), mask)


def scan_both_ways(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    """projected is (rows, frames, 2 * gates * width), and kernel is (2, width, gates * width)."""

    def step(carry: Carry, frame: tuple[jax.Array, jax.Array]) -> tuple[Carry, jax.Array]:
        x, real = frame
        h = jnp.matmul(carry[0].astype(x.dtype), kernel, preferred_element_type=jnp.float32)
        # Zeroing the carry in the padding lets the reverse direction start afresh at the true end.
        carry = tuple(jnp.where(real, part, 0) for part in cell.update(x, h, carry))
        return carry, carry[0].astype(x.dtype)

    forward, reverse = jnp.split(projected.swapaxes(0, 1), 2, -1)
    real = mask.T[..., None]
    # The carry stays in float32, or rounding would build up over the frames.
    zeros = jnp.zeros((2, len(mask), kernel.shape[1]), jnp.float32)
    frames = jnp.stack([forward, reverse[::-1]], 1), jnp.stack([real, real[::-1]], 1)
    _, outputs = jax.lax.scan(step, (zeros,) * cell.carries, frames)
    return jnp.concatenate([outputs[:, 0], outputs[::-1, 1]], -1).swapaxes(0, 1)
