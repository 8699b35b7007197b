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
from common.ops.recompute import costly
from common.ops.shapes import by_platform, every

Stride = tuple[int, int]

_FEW_INPUTS = 32  # To one output. With so few, XLA's convolution is the faster.


def plain(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """XLA's convolution, which defines the others. It is depthwise if the kernel has one input channel."""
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
    """An ordinary convolution, in which every output channel sees every input channel."""
    if kernel.shape[:2] == (1, 1):
        # As products, these abort XLA's CUDA compiler where it fuses them with their neighbours.
        return _tuned_on_cpu(_strided_product, x, kernel, stride, dilation)
    if kernel[..., 0].size <= _FEW_INPUTS:
        return plain(x, kernel, stride, dilation)
    return _tuned_on_cpu(tiled_conv.convolve, x, kernel, stride, dilation)


def depthwise(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """A depthwise convolution. On a CPU it sums shifted copies, which is many times faster than XLA's own."""
    return _tuned_on_cpu(_shifted_depthwise, x, kernel, stride, dilation)


def grouped_1d(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A grouped 1-D convolution of x, which is (rows, time, channels).

    The kernel is (size, channels / groups, channels), centred on tap size // 2. On a CPU it takes one group at a time,
    since XLA's grouped convolution is slow there.
    """
    size, group_channels, channels = kernel.shape

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        margins = [(size // 2, (size - 1) // 2)]
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, kernel, [1], margins, None, None, layout, x.shape[-1] // group_channels)

    def group_by_group(x: jax.Array, kernel: jax.Array) -> jax.Array:
        groups = [jnp.moveaxis(array.reshape(*array.shape[:2], -1, group_channels), 2, 0) for array in (x, kernel)]
        outputs = lax.map(lambda group: convolve(*group), groups)
        return jnp.moveaxis(outputs, 0, 2).reshape(*x.shape[:2], channels)

    return by_platform(x, cpu=lambda: group_by_group(x, kernel), default=lambda: convolve(x, kernel))


@functools.partial(jax.jit, static_argnums=(0, 3, 4))  # So that layers of one shape are traced once.
def _tuned_on_cpu(
    tuned: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int
) -> jax.Array:
    """`tuned` on a CPU, and `plain` on any other platform."""

    def in_float32() -> jax.Array:  # The tuned forms have many steps, each of which would round.
        return costly(tuned(x.astype(jnp.float32), kernel.astype(jnp.float32), stride, dilation).astype(x.dtype))

    return by_platform(x, cpu=in_float32, default=lambda: plain(x, kernel, stride, dilation))


def _flat_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def _strided_product(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    return _flat_product(every(x, *stride), kernel[0, 0])


def _margins(kernel: jax.Array, dilation: int) -> list[tuple[int, int]]:
    """The zeros before and after x, along its height and its width."""
    return [(dilation * (side // 2),) * 2 for side in kernel.shape[:2]]


def _pad(x: jax.Array, kernel: jax.Array, dilation: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), *_margins(kernel, dilation), (0, 0)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _shifted_depthwise(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    def shifted_sum(kernel: jax.Array, padded: jax.Array) -> jax.Array:
        def term(i: int, j: int) -> jax.Array:
            top = i * dilation
            left = j * dilation
            return padded[:, top : top + height : stride[0], left : left + width : stride[1]] * kernel[i, j, 0]

        return functools.reduce(jnp.add, itertools.starmap(term, np.ndindex(kernel.shape[:2])))

    height, width = x.shape[1:3]
    return fenced(shifted_sum, kernel, _pad(x, kernel, dilation))


def _kernel_gradient(x: jax.Array, kernel: jax.Array, dy: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """The gradient of a depthwise kernel.

    It adds up a line of pixels at a time, which stays in the cache. XLA's own sum would copy x for each tap.
    """
    padded = _pad(x, kernel, dilation)
    kernel_height, kernel_width = kernel.shape[:2]
    rows, _, width, channels = dy.shape

    def add_line(line: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        lines = lax.dynamic_slice_in_dim(padded, line * stride[0], (kernel_height - 1) * dilation + 1, 1)[:, ::dilation]
        gradient = lax.dynamic_slice_in_dim(dy, line, 1, 1)
        return [sums[j] + lines[:, :, j * dilation :: stride[1]][:, :, :width] * gradient for j in range(kernel_width)]

    zeros = jnp.zeros((rows, kernel_height, width, channels), dy.dtype)
    sums = lax.fori_loop(0, dy.shape[1], add_line, [zeros] * kernel_width)
    return jnp.stack([total.sum((0, 2)) for total in sums], 1).reshape(kernel.shape)


def _forward(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> tuple[jax.Array, tuple]:
    return _shifted_depthwise(x, kernel, stride, dilation), (x, kernel)


def _backward(stride: Stride, dilation: int, saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    # The input's gradient is the same convolution with the kernel flipped, once dy is spread out
    # to the places that the stride picked.
    gaps = [(0, (n - 1) % step, step - 1) for n, step in zip(x.shape[1:3], stride, strict=True)]
    spread = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    dx = _shifted_depthwise(spread, kernel[::-1, ::-1], (1, 1), dilation)
    return dx, _kernel_gradient(x, kernel, dy, stride, dilation)


_shifted_depthwise.defvjp(_forward, _backward)
