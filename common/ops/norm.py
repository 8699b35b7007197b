"""Batch normalisation in training, over the masked positions of all devices."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Moments(NamedTuple):
    """A batch's statistics, pooled over the devices."""

    mean: jax.Array  # (channels,)
    variance: jax.Array  # (channels,), biased.
    positions: jax.Array  # How many values each channel had.


def plain(
    x: jax.Array, scale: jax.Array, bias: jax.Array, mask: jax.Array, epsilon: float, axis: str | None
) -> tuple[jax.Array, Moments]:
    """The definition. x is (..., channels), and `mask` covers its leading axes."""
    weight = _weight(x, mask)
    count = _pool(weight.sum() * (x[..., 0].size // weight.size), axis)
    # Two passes, because the mean square less the squared mean can round below zero.
    mean = _pool(_total(x, mask), axis) / jnp.maximum(count, 1)
    variance = _pool(_total(jnp.square(x - mean), mask), axis) / jnp.maximum(count, 1)
    y = (x - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias
    return (y * weight).astype(x.dtype), Moments(mean, variance, count)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, mask: jax.Array, epsilon: float, axis: str | None
) -> tuple[jax.Array, Moments]:
    """`plain`, with a gradient in closed form that keeps only x. The moments carry no gradient."""
    return plain(x, scale, bias, mask, epsilon, axis)


def _weight(x: jax.Array, mask: jax.Array) -> jax.Array:
    """The mask as floats, shaped to broadcast against x."""
    return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)).astype(jnp.float32)


def _total(x: jax.Array, mask: jax.Array) -> jax.Array:
    """The masked sum for each channel. The mask comes after the sum over the other axes, which spares a pass."""
    partial = x.reshape(mask.size, -1, x.shape[-1]).sum(1, dtype=jnp.float32)
    return jnp.where(mask.reshape(-1, 1), partial, 0).sum(0)


def _pool(x: jax.Array, axis: str | None) -> jax.Array:
    return x if axis is None else lax.psum(x, axis)


def _forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, mask: jax.Array, epsilon: float, axis: str | None
) -> tuple[tuple[jax.Array, Moments], tuple]:
    y, moments = plain(x, scale, bias, mask, epsilon, axis)
    return (y, moments), (x, scale, mask, moments)


def _backward(epsilon: float, axis: str | None, saved: tuple, cotangents: tuple) -> tuple:
    x, scale, mask, (mean, variance, count) = saved
    weight = _weight(x, mask)
    inverse_std = lax.rsqrt(variance + epsilon)
    dy = cotangents[0]
    centred = x - mean
    d_bias = _total(dy, mask)
    d_scale = _total(dy * centred, mask) * inverse_std
    # The statistics span all devices, so x needs the pooled sums. The engine pools d_scale and d_bias.
    shift, stretch = _pool(jnp.stack([d_bias, d_scale * inverse_std]), axis) / jnp.maximum(count, 1)
    dx = (dy - shift - centred * stretch) * (scale * inverse_std) * weight
    return dx.astype(x.dtype), d_scale, d_bias, None


batch_norm.defvjp(_forward, _backward)
