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
    """The geometry of a convolution of stride 1."""

    before: Pair  # Zeros above and to the left of x.
    size: Pair  # Of the output.
    dilation: int


def convolve(x: jax.Array, kernel: jax.Array, stride: Pair, dilation: int) -> jax.Array:
    """The same result as `conv.plain`."""
    height, width = (-(-n // step) for n, step in zip(x.shape[1:3], stride, strict=True))
    top, left = (dilation * (side // 2) for side in kernel.shape[:2])
    if stride != (1, 1):
        kernel = lax.pad(kernel, jnp.zeros((), kernel.dtype), [(0, 0, dilation - 1)] * 2 + [(0, 0, 0)] * 2)
        # Zeros before the kernel bring its centre to the start of a stride.
        kernel = jnp.pad(kernel, [(-top % stride[0], 0), (-left % stride[1], 0), (0, 0), (0, 0)])
        x = _fold(x, stride)
        kernel = jnp.moveaxis(_fold(jnp.moveaxis(kernel, -1, 0), stride), 0, -1)
        top = -(-top // stride[0])
        left = -(-left // stride[1])
        dilation = 1
    return _correlate(x, kernel, Frame((top, left), (height, width), dilation))


def _fold(x: jax.Array, stride: Pair) -> jax.Array:
    """Space to depth: makes each block of stride[0] x stride[1] pixels one pixel, with all their channels."""
    rows, height, width, channels = x.shape
    down, across = stride
    x = jnp.pad(x, [(0, 0), (0, -height % down), (0, -width % across), (0, 0)])
    x = x.reshape(rows, -(-height // down), down, -(-width // across), across * channels).swapaxes(2, 3)
    return x.reshape(*x.shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _correlate(x: jax.Array, kernel: jax.Array, frame: Frame) -> jax.Array:
    return fenced(functools.partial(_forward, frame), x, kernel)


def _forward(frame: Frame, x: jax.Array, kernel: jax.Array) -> jax.Array:
    schemes = _schemes(kernel, frame)
    products = _signal(x, schemes, frame) @ _transform([scheme.kernel for scheme in schemes], kernel)
    return _output(products, schemes, len(x), frame)


def _backward(frame: Frame, x: jax.Array, kernel: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """dx is dy correlated with the flipped kernel. The kernel's gradient shares dy's tiles with it."""
    top, left = (frame.dilation * (side - 1) - zeros for side, zeros in zip(kernel.shape, frame.before, strict=False))
    back = Frame((top, left), (x.shape[1], x.shape[2]), frame.dilation)
    schemes = _schemes(kernel, back)
    signal = _signal(dy, schemes, back)
    flipped = [scheme.kernel[:, ::-1] for scheme in schemes]
    dx = _output(jnp.einsum("abto,abio->abti", signal, _transform(flipped, kernel)), schemes, len(x), back)
    steps = [scheme.outputs for scheme in schemes]
    tiles = _transform([scheme.output for scheme in schemes], _tiles(x, steps, steps, back._replace(before=(0, 0))))
    return dx, _transform([matrix.T for matrix in flipped], jnp.einsum("abti,abto->abio", tiles, signal))


_correlate.defvjp(
    lambda x, kernel, frame: (_correlate(x, kernel, frame), (x, kernel)),
    lambda frame, saved, dy: fenced(functools.partial(_backward, frame), *saved, dy),
)


def _schemes(kernel: jax.Array, frame: Frame) -> list[Scheme]:
    """The schemes for the height and for the width."""
    return [best_scheme(side, -(-n // frame.dilation)) for side, n in zip(kernel.shape[:2], frame.size, strict=True)]


def _signal(x: jax.Array, schemes: list[Scheme], frame: Frame) -> jax.Array:
    """The tiles of x, transformed: (products down, products across, tiles, channels)."""
    tiles = _tiles(x, [scheme.signal.shape[1] for scheme in schemes], [scheme.outputs for scheme in schemes], frame)
    return _transform([scheme.signal for scheme in schemes], tiles)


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
    """Cuts x into tiles of `sides`, which start `steps` apart: (sides[0], sides[1], tiles, channels)."""
    down, across = (_places(sides[axis], steps[axis], axis, frame) for axis in (0, 1))
    tiles = _pixels(x, np.arange(len(x))[:, None, None], down[:, None, None, :, None], across[:, None, None, :])
    return tiles.reshape(*sides, -1, x.shape[-1])


def _output(products: jax.Array, schemes: list[Scheme], rows: int, frame: Frame) -> jax.Array:
    """Transforms the products back into tiles, and joins those into (rows, height, width, channels)."""
    tiles = _transform([scheme.output.T for scheme in schemes], products)
    down, across, _, channels = tiles.shape
    dilation = frame.dilation
    tiles_down = -(-frame.size[0] // (down * dilation))
    tiles_across = -(-frame.size[1] // (across * dilation))
    y = tiles.reshape(down, across, rows, tiles_down, dilation, tiles_across, dilation, channels)
    y = y.transpose(2, 3, 0, 4, 5, 1, 6, 7)
    y = y.reshape(rows, tiles_down * down * dilation, tiles_across * across * dilation, channels)
    return y[:, : frame.size[0], : frame.size[1]]


def _pixels(x: jax.Array, row: np.ndarray, down: np.ndarray, across: np.ndarray) -> jax.Array:
    """x[row, down, across], and zeros outside x."""
    _, height, width, channels = x.shape
    inside = jnp.logical_and((down >= 0) & (down < height), (across >= 0) & (across < width))
    index = jnp.add(jnp.add(row * height, down.clip(0, height - 1)) * width, across.clip(0, width - 1))
    pixels = x.reshape(-1, channels).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(inside[..., None], pixels, 0)
