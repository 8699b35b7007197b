"""Recurrent layers, in both directions or in one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.cells import Carry, Cell, recur, resume
from common.layers import BatchNorm, Dense, random_kernel
from common.layers.mode import Mode
from common.ops.shapes import by_platform

Scan = Callable[[Cell, jax.Array, jax.Array, jax.Array], jax.Array]

_GPU_UNROLL = 8


class Recurrent(nnx.Module):
    """The input's projection, with its BatchNorm, is done before the scan."""

    directions: int

    def __init__(self, inputs: int, width: int, cell: Cell, *, shared: bool = False, rngs: nnx.Rngs) -> None:
        """With `shared`, the directions have one projection between them."""
        self.cell = cell
        self.shared = shared
        projected = (1 if shared else self.directions) * cell.gates * width
        self.project = Dense(inputs, projected, bias=False, rngs=rngs)
        self.norm = BatchNorm(projected)
        self.bias = nnx.Param(jnp.zeros(self.directions * cell.gates * width)) if cell.biased else None
        self.kernel = random_kernel(rngs, (self.directions, width, cell.gates * width), 1 / (3 * width))

    def projected(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, directions * gates * width)"""
        projected = self.norm(self.project(x), mode, mask)
        if self.shared:
            projected = jnp.tile(projected, self.directions)
        if self.bias is not None:
            projected += self.bias[...].astype(x.dtype)
        return projected


class Bidirectional(Recurrent):
    """Both directions in one scan."""

    directions = 2

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, inputs) -> (rows, frames, 2 * width), forward first; zero outside the mask."""
        return scan_both_ways(self.cell, self.projected(x, mask, mode), self.kernel[...].astype(x.dtype), mask)


class Unidirectional(Recurrent):
    directions = 1

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, inputs) -> (rows, frames, width); zero outside the mask."""
        return _tuned(_forwards, self.cell, self.projected(x, mask, mode), self.kernel[...].astype(x.dtype), mask)

    def step(self, x: jax.Array, mask: jax.Array, carry: Carry, mode: Mode) -> tuple[jax.Array, Carry]:
        """The same for one chunk, from the last one's `carry`, whose parts are (rows, width)."""
        inputs, real = _time_first(self.projected(x, mask, mode), mask)
        arguments = inputs, self.kernel[...].astype(x.dtype), real, tuple(part[None] for part in carry)
        outputs, carry = by_platform(
            inputs,
            cuda=lambda: resume(self.cell._replace(unroll=_GPU_UNROLL), *arguments),
            default=lambda: resume(self.cell, *arguments),
        )
        return outputs[:, 0].swapaxes(0, 1), tuple(part[0] for part in carry)


def scan_both_ways(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    """projected is (rows, frames, 2 * gates * width), and kernel is (2, width, gates * width)."""
    return _tuned(_both_ways, cell, projected, kernel, mask)


def _tuned(scan: Scan, cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    arguments = cell, projected, kernel, mask
    return by_platform(projected, cuda=lambda: _unrolled(scan, *arguments), default=lambda: scan(*arguments))


def _unrolled(scan: Scan, cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    """On a GPU the host drives each turn of a loop, and a turn's bookkeeping takes more kernels than its arithmetic."""
    frames = mask.shape[1]
    # With frames left over from the last turn, the scan would copy all that it keeps for the gradient.
    to_whole_turns = [(0, 0), (0, -frames % _GPU_UNROLL)]
    projected = jnp.pad(projected, [*to_whole_turns, (0, 0)])
    mask = jnp.pad(mask, to_whole_turns)
    return scan(cell._replace(unroll=_GPU_UNROLL), projected, kernel, mask)[:, :frames]


def _both_ways(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    forward, reverse = jnp.split(projected.swapaxes(0, 1), 2, -1)
    real = mask.T[..., None]
    inputs = jnp.stack([forward, jnp.flip(reverse, 0)], 1)
    real = jnp.stack([real, jnp.flip(real, 0)], 1)
    outputs = recur(cell, inputs, kernel, real)
    return jnp.concatenate([outputs[:, 0], jnp.flip(outputs[:, 1], 0)], -1).swapaxes(0, 1)


def _forwards(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    inputs, real = _time_first(projected, mask)
    return recur(cell, inputs, kernel, real)[:, 0].swapaxes(0, 1)


def _time_first(projected: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As the cells take them, with one direction."""
    return projected.swapaxes(0, 1)[:, None], mask.T[:, None, :, None]
