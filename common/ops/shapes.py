"""Free sizes: the symbolic dimensions that an array has while a model is traced for export."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_ON_NUMBERS: dict[str, Any] = vars(operator) | {"max": max, "min": min}


def is_free(*sizes: Any) -> bool:
    """Whether any of the sizes is symbolic."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def by_platform(x: jax.Array, *, default: Callable[[], Any], **tuned: Callable[[], Any]) -> Any:
    """Calls the function that `tuned` has for this platform, `cpu` or `cuda`, or else `default`.

    Tuned forms need the shape of x, so an x with free sizes always gets `default`.
    """
    return default() if is_free(*x.shape) else jax.lax.platform_dependent(**tuned, default=default)


def every(x: jax.Array, *steps: int) -> jax.Array:
    """`x[:, ::steps[0], ::steps[1]]`, with a free size written just as a convolution of that stride writes it."""
    starts = (0,) * x.ndim
    other_axes = x.ndim - 1 - len(steps)
    strides = (1, *steps) + (1,) * other_axes
    return jax.lax.slice(x, starts, x.shape, strides)


def evaluate(
    size: Any, variable: Callable[[str], Any], number: Callable[[int], Any], functions: Mapping[str, Any]
) -> Any:
    """Works out a size from JAX's text for it, with `functions` add, sub, mul, pow, floordiv, mod, max and min."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(constant)):
                return number(constant)
            case ast.Name(name):
                return variable(name)
            case ast.UnaryOp(ast.USub(), operand):
                return functions["sub"](number(0), value(operand))
            case ast.BinOp(left, sign, right):
                return functions[_OPERATORS[type(sign)]](value(left), value(right))
            case ast.Call(ast.Name(name), arguments):
                return functions[name](*map(value, arguments))
        raise ValueError(f"can't read the size {size}")

    return value(ast.parse(str(size).replace("^", "**"), mode="eval").body)


def typical(size: Any) -> int:
    """The size, with each variable at a large power of two. Strides can be read off such sizes."""
    return evaluate(size, lambda _: 1024, int, _ON_NUMBERS) if is_free(size) else size
