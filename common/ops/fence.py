"""Keeps XLA from mixing a computation with those around it.

On a CPU, XLA drops `lax.optimization_barrier` before it fuses and schedules. A fence is a branch that is always
taken, which it can't see through: the inputs are ready before it, and its scratch space is free after it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def fenced(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, of which the first must hold floats. It is for code that isn't differentiated."""
    function = jax.jit(function)  # So that its shapes and its body share one trace.
    shapes, value = function.eval_shape(*arguments), jax.tree.leaves(arguments)[0].ravel()[0]
    never = (value > 1) & (value < 0)
    return lax.cond(never, lambda *_: jax.tree.map(jnp.zeros_like, shapes), function, *arguments)


def rematerialised(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.checkpoint(function)(*arguments)`. On a CPU, XLA would undo that, and keep the first pass's values."""

    def pull_back(arguments: tuple, cotangents: Any) -> tuple:
        return jax.vjp(function, *arguments)[1](cotangents)

    behind_fence = jax.custom_vjp(lambda *arguments: function(*arguments))
    behind_fence.defvjp(lambda *arguments: (function(*arguments), arguments), lambda *saved: fenced(pull_back, *saved))
    return lax.platform_dependent(*arguments, cpu=behind_fence, default=jax.checkpoint(function))
