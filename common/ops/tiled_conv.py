"""Dense convolution on a CPU, as matrix products over tiles.

XLA's own has a slow kernel gradient, and takes gigabytes of scratch space that the memory plan can't see.
Here a stride is first folded into the channels. Tiles of x and the kernel then go through a scheme of
`bilinear`, which leaves one product over the channels for each of the scheme's multiplications.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from common.ops.bilinear import Scheme, best_scheme
from common.ops.fence import fenced

Pair = tuple[int, int]


class Frame(NamedTuple):
    """Where a convolution of stride 1 looks."""

    before: Pair  # Zeros above and to the left of x.
    size: Pair  # Of the output.
    dilation: int


def convolve(x: jax.Array, kernel: jax.Array, stride: Pair, dilation: int) -> jax.Array:
    """As `conv.plain`."""
    height, width = (-(-n // step) for n, step in zip(x.shape[1:3], stride, strict=True))
    top, left = (dilation * (side // 2) for side in kernel.shape[:2])
    if stride != (1, 1):
        kernel = lax.pad(kernel, jnp.zeros((), kernel.dtype), [(0, 0, dilation - 1)] * 2 + [(0, 0, 0)] * 2)
        # Zeros before the kernel bring its centre to the start of a stride.
        kernel = jnp.pad(kernel, [(-top % stride[0], 0), (-left % stride[1], 0), (0, 0), (0, 0)])
        x, kernel = _fold(x, stride), jnp.moveaxis(_fold(jnp.moveaxis(kernel, -1, 0), stride), 0, -1)
        top, left, dilation = -(-top // stride[0]), -(-left // stride[1]), 1
    return _correlate(x, kernel, Frame((top, left), (height, width), dilation))


def _fold(x: jax.Array, stride: Pair) -> jax.Array:
    """Makes each block of stride[0] x stride[1] pixels one pixel, with all their channels."""
    (rows, height, width, channels), (down, across) = x.shape, stride
    x = jnp.pad(x, [(0, 0), (0, -height % down), (0, -width % across), (0, 0)])
    x = x.reshape(rows, -(-height // down), down, -(-width // across), across * channels).swapaxes(2, 3)
    return x.reshape(*x.shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _correlate(x: jax.Array, kernel: jax.Array, frame: Frame) -> jax.Array:
    return fenced(functools.partial(_forward, frame), x, kernel)


def _forward(frame: Frame, x: jax.Array, kernel: jax.Array) -> jax.Array:
    schemes = _schemes(kernel, frame)
    products = _signal(x, schemes, frame) @ _transform([s.kernel for s in schemes], kernel)
    return _output(products, schemes, len(x), frame)


def _backward(frame: Frame, x: jax.Array, kernel: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """dx is dy correlated with the kernel turned round. The kernel's gradient shares dy's tiles with it."""
    top, left = (frame.dilation * (side - 1) - zeros for side, zeros in zip(kernel.shape, frame.before, strict=False))
    back = Frame((top, left), (x.shape[1], x.shape[2]), frame.dilation)
    schemes = _schemes(kernel, back)
    signal, turned = _signal(dy, schemes, back), [s.kernel[:, ::-1] for s in schemes]
    dx = _output(jnp.einsum("abto,abio->abti", signal, _transform(turned, kernel)), schemes, len(x), back)
    steps = [s.outputs for s in schemes]
    tiles = _transform([s.output for s in schemes], _tiles(x, steps, steps, back._replace(before=(0, 0))))
    return dx, _transform([matrix.T for matrix in turned], jnp.einsum("abti,abto->abio", tiles, signal))


_correlate.defvjp(
    lambda x, kernel, frame: (_correlate(x, kernel, frame), (x, kernel)),
    lambda frame, saved, dy: fenced(functools.partial(_backward, frame), *saved, dy),
)


def _schemes(kernel: jax.Array, frame: Frame) -> list[Scheme]:
    return [best_scheme(side, -(-n // frame.dilation)) for side, n in zip(kernel.shape[:2], frame.size, strict=True)]


def _signal(x: jax.Array, schemes: list[Scheme], frame: Frame) -> jax.Array:
    tiles = _tiles(x, [s.signal.shape[1] for s in schemes], [s.outputs for s in schemes], frame)
    return _transform([s.signal for s in schemes], tiles)


def _transform(matrices: Sequence[np.ndarray], x: jax.Array) -> jax.Array:
    """Applies one matrix along each of the first two axes, and moves no axis."""
    down, across = matrices
    if down.size * across.size <= 36**2:  # One pass over x is then cheaper than two.
        y = jnp.asarray(np.kron(down, across), x.dtype) @ x.reshape(x.shape[0] * x.shape[1], -1)
    else:
        y = (jnp.asarray(down, x.dtype) @ x.reshape(len(x), -1)).reshape(len(down), x.shape[1], -1)
        y = jnp.broadcast_to(jnp.asarray(across, x.dtype), (len(down), *across.shape)) @ y
    return y.reshape(len(down), len(across), *x.shape[2:])


def _places(side: int, step: int, axis: int, frame: Frame) -> np.ndarray:
    """(side, tiles): where along one axis of x each tile's values lie. A dilation interleaves the tiles."""
    span = step * frame.dilation
    starts = (np.arange(0, frame.size[axis], span)[:, None] + np.arange(frame.dilation)).ravel()
    return frame.dilation * np.arange(side)[:, None] + starts - frame.before[axis]


def _tiles(x: jax.Array, sides: Sequence[int], steps: Sequence[int], frame: Frame) -> jax.Array:
    """(sides[0], sides[1], tiles, channels)."""
    down, across = (_places(sides[axis], steps[axis], axis, frame) for axis in (0, 1))
    tiles = _pixels(x, np.arange(len(x))[:, None, None], down[:, None, None, :, None], across[:, None, None, :])
    return tiles.reshape(*sides, -1, x.shape[-1])


def _output(products: jax.Array, schemes: list[Scheme], rows: int, frame: Frame) -> jax.Array:
    tiles = _transform([s.output.T for s in schemes], products)
    (down, across, _, channels), d = tiles.shape, frame.dilation
    height, width = -(-frame.size[0] // (down * d)), -(-frame.size[1] // (across * d))
    y = tiles.reshape(down, across, rows, height, d, width, d, channels).transpose(2, 3, 0, 4, 5, 1, 6, 7)
    return y.reshape(rows, height * down * d, width * across * d, channels)[:, : frame.size[0], : frame.size[1]]


def _pixels(x: jax.Array, row: np.ndarray, down: np.ndarray, across: np.ndarray) -> jax.Array:
    """x[row, down, across], and zeros outside x."""
    _, height, width, channels = x.shape
    inside = jnp.logical_and((down >= 0) & (down < height), (across >= 0) & (across < width))
    index = jnp.add(jnp.add(row * height, down.clip(0, height - 1)) * width, across.clip(0, width - 1))
    pixels = x.reshape(-1, channels).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(inside[..., None], pixels, 0)
