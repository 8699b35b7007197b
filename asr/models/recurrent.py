"""Bidirectional recurrent layers."""

import jax
import jax.numpy as jnp
from flax import nnx

from asr.models.cells import Cell, recur
from common.layers import BatchNorm, Dense, random_kernel
from common.layers.mode import Mode
from common.ops.shapes import by_platform

_GPU_UNROLL = 8


class Bidirectional(nnx.Module):
    """Both directions in one scan. The input's projection, with its BatchNorm, is done before it."""

    def __init__(self, inputs: int, width: int, cell: Cell, *, shared: bool = False, rngs: nnx.Rngs) -> None:
        """With `shared`, the directions have one projection between them."""
        self.cell = cell
        self.shared = shared
        projected = (1 if shared else 2) * cell.gates * width
        self.project = Dense(inputs, projected, bias=False, rngs=rngs)
        self.norm = BatchNorm(projected)
        self.bias = nnx.Param(jnp.zeros(2 * cell.gates * width)) if cell.biased else None
        self.kernel = random_kernel(rngs, (2, width, cell.gates * width), 1 / (3 * width))

    def __call__(self, x: jax.Array, mask: jax.Array, mode: Mode) -> jax.Array:
        """(rows, frames, inputs) -> (rows, frames, 2 * width), forward first; zero outside the mask."""
        projected = self.norm(self.project(x), mode, mask)
        if self.shared:
            projected = jnp.tile(projected, 2)
        if self.bias is not None:
            projected += self.bias[...].astype(x.dtype)
        return scan_both_ways(self.cell, projected, self.kernel[...].astype(x.dtype), mask)


def scan_both_ways(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    """projected is (rows, frames, 2 * gates * width), and kernel is (2, width, gates * width)."""
    arguments = cell, projected, kernel, mask
    return by_platform(projected, cuda=lambda: _unrolled(*arguments), default=lambda: _both_ways(*arguments))


def _unrolled(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    """On a GPU the host drives each turn of a loop, and a turn's bookkeeping takes more kernels than its arithmetic."""
    frames = mask.shape[1]
    # With frames left over from the last turn, the scan would copy all that it keeps for the gradient.
    to_whole_turns = [(0, 0), (0, -frames % _GPU_UNROLL)]
    projected = jnp.pad(projected, [*to_whole_turns, (0, 0)])
    mask = jnp.pad(mask, to_whole_turns)
    return _both_ways(cell._replace(unroll=_GPU_UNROLL), projected, kernel, mask)[:, :frames]


def _both_ways(cell: Cell, projected: jax.Array, kernel: jax.Array, mask: jax.Array) -> jax.Array:
    forward, reverse = jnp.split(projected.swapaxes(0, 1), 2, -1)
    real = mask.T[..., None]
    inputs = jnp.stack([forward, jnp.flip(reverse, 0)], 1)
    real = jnp.stack([real, jnp.flip(real, 0)], 1)
    outputs = recur(cell, inputs, kernel, real)
    return jnp.concatenate([outputs[:, 0], jnp.flip(outputs[:, 1], 0)], -1).swapaxes(0, 1)
