"""Cheap operations that are computed again for their gradient, since keeping their values would cost more."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from common.ops.shapes import by_platform

_COSTLY = "dot_general", "conv_general_dilated", "reduce_sum", "reduce_max", "psum", "name"


def recomputed_on_gpu(function: Callable[..., jax.Array], x: jax.Array, *others: jax.Array) -> jax.Array:
    """`function(x, *others)`, which must change no state. On a GPU, only its inputs are kept for the gradient."""
    return by_platform(x, cuda=lambda: jax.checkpoint(function)(x, *others), default=lambda: function(x, *others))


def keeping_costly_values(body: Callable[..., Any]) -> Callable[..., Any]:
    """A scan's `body`, which keeps for its gradient only products, sums and what is marked `costly`.

    A scan copies each value that it keeps into a stack and out again. On a CPU that takes longer than elementwise work.
    """
    return jax.checkpoint(body, prevent_cse=False, policy=lambda primitive, *_, **__: primitive.name in _COSTLY)


def costly(x: jax.Array) -> jax.Array:
    """Marks x as worth keeping, for `keeping_costly_values`."""
    return checkpoint_name(x, "costly")
