"""Sizes that are left free, as they are while a model is traced for export."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_ON_NUMBERS: dict[str, Any] = vars(operator) | {"max": max, "min": min}


def is_free(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def by_platform(x: jax.Array, *, default: Callable[[], Any], **tuned: Callable[[], Any]) -> Any:
    """Runs the form `tuned` for this platform, `cpu` or `cuda`. Those need the shape of x, so a free one gets none."""
    return default() if is_free(*x.shape) else jax.lax.platform_dependent(**tuned, default=default)


def every(x: jax.Array, *steps: int) -> jax.Array:
    """`x[:, ::steps[0], ::steps[1]]`, with a free size written just as a convolution of that stride writes it."""
    return jax.lax.slice(x, (0,) * x.ndim, x.shape, (1, *steps) + (1,) * (x.ndim - 1 - len(steps)))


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
