"""Convolutions. x is (rows, height, width, channels), and a kernel (height, width, inputs, outputs).

Kernels have odd sides, and each side of x gets dilation * (side // 2) zeros.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

Stride = tuple[int, int]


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


def pointwise(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix` as one flat product, whose gradient needs no transposed copy of x."""
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def dense(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    if kernel.shape[:2] == (1, 1):
        return pointwise(x[:, :: stride[0], :: stride[1]], kernel[0, 0])
    return plain(x, kernel, stride, dilation)


def depthwise(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    """On CPU, XLA's grouped convolution is many times slower than a sum of shifted copies."""
    return lax.platform_dependent(
        x,
        kernel,
        cpu=lambda x, kernel: _shifted_depthwise(x, kernel, stride, dilation),
        default=lambda x, kernel: plain(x, kernel, stride, dilation),
    )


def _margins(kernel: jax.Array, dilation: int) -> list[tuple[int, int]]:
    return [(dilation * (side // 2),) * 2 for side in kernel.shape[:2]]


def _taps(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> Iterator[tuple[int, int, jax.Array]]:
    """For each place (i, j) in the kernel, the pixels that it multiplies, in the output's shape."""
    height, width = x.shape[1:3]
    padded = jnp.pad(x, [(0, 0), *_margins(kernel, dilation), (0, 0)])
    for i, j in itertools.product(*map(range, kernel.shape[:2])):
        top, left = i * dilation, j * dilation
        yield i, j, padded[:, top : top + height : stride[0], left : left + width : stride[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _shifted_depthwise(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> jax.Array:
    # The barriers stop XLA from fusing x's producer into each tap, or the taps into each consumer.
    taps = _taps(lax.optimization_barrier(x), kernel, stride, dilation)
    return lax.optimization_barrier(functools.reduce(jnp.add, (tap * kernel[i, j, 0] for i, j, tap in taps)))


def _forward(x: jax.Array, kernel: jax.Array, stride: Stride, dilation: int) -> tuple[jax.Array, tuple]:
    return _shifted_depthwise(x, kernel, stride, dilation), (x, kernel)


def _backward(stride: Stride, dilation: int, saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    x, dy = lax.optimization_barrier((x, dy))

    def row_gradient(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        taps = _taps(row[0][None], kernel, stride, dilation)
        return jnp.stack([jnp.sum(tap * row[1], (0, 1, 2)) for _, _, tap in taps])

    # XLA copies each tap before it sums it. A row at a time, the copies stay in the CPU's cache.
    d_kernel = lax.map(row_gradient, (x, dy)).sum(0).reshape(kernel.shape)
    # The input's gradient is the same convolution with the kernel flipped, once dy is spread out
    # to the places that the stride picked.
    gaps = [(0, (n - 1) % step, step - 1) for n, step in zip(x.shape[1:3], stride, strict=True)]
    spread = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    dx = _shifted_depthwise(spread, kernel[::-1, ::-1], (1, 1), dilation)
    return dx, d_kernel


_shifted_depthwise.defvjp(_forward, _backward)
