"""Cheap operations that a GPU computes again for their gradient, since their intermediate values would fill it."""

from collections.abc import Callable

import jax

from common.ops.shapes import by_platform


def recomputed_on_gpu(function: Callable[..., jax.Array], x: jax.Array, *others: jax.Array) -> jax.Array:
    """`function(x, *others)`, which must change no state. On a GPU, only its inputs are kept for the gradient."""
    return by_platform(x, cuda=lambda: jax.checkpoint(function)(x, *others), default=lambda: function(x, *others))
