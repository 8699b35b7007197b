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
    """`function(*arguments)` behind a fence. It can't be differentiated.

    The first argument must hold floats, and must not start with padding: XLA would know that value, and drop the fence.
    """
    function = jax.jit(function)  # So that its shapes and its body share one trace.
    shapes = function.eval_shape(*arguments)
    value = jax.tree.leaves(arguments)[0].ravel()[0]
    never = (value > 1) & (value < 0)  # Always false, though XLA can't tell.
    return lax.cond(never, lambda *_: jax.tree.map(jnp.zeros_like, shapes), function, *arguments)


def rematerialised(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.checkpoint(function)(*arguments)`. On a CPU, XLA would undo that, and keep the first pass's values."""

    def pull_back(arguments: tuple, cotangents: Any) -> tuple:
        _, vjp = jax.vjp(function, *arguments)
        return vjp(cotangents)

    def forward(*arguments: Any) -> tuple[Any, tuple]:
        return function(*arguments), arguments

    def backward(arguments: tuple, cotangents: Any) -> tuple:
        return fenced(pull_back, arguments, cotangents)

    behind_fence = jax.custom_vjp(lambda *arguments: function(*arguments))
    behind_fence.defvjp(forward, backward)
    return lax.platform_dependent(*arguments, cpu=behind_fence, default=jax.checkpoint(function))
