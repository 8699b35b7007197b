"""Convolutions. x is (rows, height, width, channels), and a kernel (height, width, inputs, outputs).

Kernels have odd sides, and each side of x gets dilation * (side // 2) zeros.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from common.ops import tiled_conv
from common.ops.fence import fenced
from common.ops.shapes import by_platform, every

Stride = tuple[int, int]

_FEW_INPUTS = 32  # To one output. With so few, XLA's convolution is the faster.


def plain(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """The definition, dense or depthwise according to the kernel's inputs."""
    return lax.conv_general_dilated(
        x,
        kernel,
        stride,
        _margins(kernel, dilation),
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


@jax.jit  # So that layers of one shape are traced once.
def pointwise(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix`. On a CPU it is one flat product, whose gradient needs no transposed copy of x."""
    return by_platform(x, cpu=lambda: _flat_product(x, matrix), default=lambda: x @ matrix)


def dense(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    if kernel.shape[:2] == (1, 1):
        # As products, these abort XLA's CUDA compiler where it fuses them with their neighbours.
        return _on_cpu(_strided_product, x, kernel, stride, dilation)
    if kernel[..., 0].size <= _FEW_INPUTS:
        return plain(x, kernel, stride, dilation)
    return _on_cpu(tiled_conv.convolve, x, kernel, stride, dilation)


def depthwise(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """On CPU, XLA's grouped convolution is many times slower than a sum of shifted copies."""
    return _on_cpu(_shifted_depthwise, x, kernel, stride, dilation)


def grouped_1d(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """x is (rows, time, channels), and the kernel (size, channels / groups, channels), centred on tap size // 2.

    On CPU it takes one group at a time, for the same reason.
    """
    size, each, channels = kernel.shape

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        margins, layout = [(size // 2, (size - 1) // 2)], ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, kernel, [1], margins, None, None, layout, x.shape[-1] // each)

    def in_turn(x: jax.Array, kernel: jax.Array) -> jax.Array:
        groups = [jnp.moveaxis(array.reshape(*array.shape[:2], -1, each), 2, 0) for array in (x, kernel)]
        return jnp.moveaxis(lax.map(lambda group: convolve(*group), groups), 0, 2).reshape(*x.shape[:2], channels)

    return by_platform(x, cpu=lambda: in_turn(x, kernel), default=lambda: convolve(x, kernel))


@functools.partial(jax.jit, static_argnums=(0, 3, 4))  # So that layers of one shape are traced once.
def _on_cpu(
    tuned: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int
) -> jax.Array:
    def in_float32() -> jax.Array:  # The tuned forms have many steps, each of which would round.
        return tuned(x.astype(jnp.float32), kernel.astype(jnp.float32), stride, dilation).astype(x.dtype)

    return by_platform(x, cpu=in_float32, default=lambda: plain(x, kernel, stride, dilation))


def _flat_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def _strided_product(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    return _flat_product(every(x, *stride), kernel[0, 0])


def _margins(kernel: jax.Array, dilation: int) -> list[tuple[int, int]]:
    return [(dilation * (side // 2),) * 2 for side in kernel.shape[:2]]


def _pad(x: jax.Array, kernel: jax.Array, dilation: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), *_margins(kernel, dilation), (0, 0)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _shifted_depthwise(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    def shifted_sum(padded: jax.Array, kernel: jax.Array) -> jax.Array:
        def term(i: int, j: int) -> jax.Array:
            top, left = i * dilation, j * dilation
            return padded[:, top : top + height : stride[0], left : left + width : stride[1]] * kernel[i, j, 0]

        return functools.reduce(jnp.add, itertools.starmap(term, np.ndindex(kernel.shape[:2])))

    height, width = x.shape[1:3]
    return fenced(shifted_sum, _pad(x, kernel, dilation), kernel)


def _kernel_gradient(x: jax.Array, kernel: jax.Array, dy: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """Adds up a line of pixels at a time, which stays in the cache. XLA's own sum would copy x for each tap."""
    padded, (down, across), (rows, _, width, channels) = _pad(x, kernel, dilation), kernel.shape[:2], dy.shape

    def add_line(line: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        lines = lax.dynamic_slice_in_dim(padded, line * stride[0], (down - 1) * dilation + 1, 1)[:, ::dilation]
        gradient = lax.dynamic_slice_in_dim(dy, line, 1, 1)
        return [sums[j] + lines[:, :, j * dilation :: stride[1]][:, :, :width] * gradient for j in range(across)]

    sums = lax.fori_loop(0, dy.shape[1], add_line, [jnp.zeros((rows, down, width, channels), dy.dtype)] * across)
    return jnp.stack([total.sum((0, 2)) for total in sums], 1).reshape(kernel.shape)


def _backward(stride: Stride, dilation: int, saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    # The input's gradient is the same convolution with the kernel flipped, once dy is spread out
    # to the places that the stride picked.
    gaps = [(0, (n - 1) % step, step - 1) for n, step in zip(x.shape[1:3], stride, strict=True)]
    spread = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    dx = _shifted_depthwise(spread, kernel[::-1, ::-1], (1, 1), dilation)
    return dx, _kernel_gradient(x, kernel, dy, stride, dilation)


_shifted_depthwise.defvjp(lambda x, kernel, *shape: (_shifted_depthwise(x, kernel, *shape), (x, kernel)), _backward)
