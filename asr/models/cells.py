"""Recurrent cells, and the scan that runs one.

Inputs are (frames, directions, rows, gates * width), already projected. The kernel is
(directions, width, gates * width), and `real` (frames, directions, rows, 1) is False in the padding.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Carry = tuple[jax.Array, ...]  # The output first.
Times = Callable[[jax.Array], jax.Array]  # Multiplies by the next of the kernel's parts.


def clipped_relu(x: jax.Array, cap: float) -> jax.Array:
    return jnp.minimum(jax.nn.relu(x), cap)


class Cell(NamedTuple):
    update: Callable[[jax.Array, Times, Carry], Carry]  # Its first product is of the last output.
    parts: tuple[int, ...]  # The gates in each product.
    carries: int = 1
    biased: bool = False  # Whether a bias follows the input's BatchNorm.
    unroll: int = 1  # Frames in each turn of the loop.

    @property
    def gates(self) -> int:
        return sum(self.parts)


def _gru(x: jax.Array, times: Times, carry: Carry) -> Carry:
    x_reset, x_keep, x_new = jnp.split(x, 3, -1)
    h_reset, h_keep, h_new = jnp.split(times(carry[0]), 3, -1)
    keep = jax.nn.sigmoid(x_keep + h_keep)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (keep * carry[0] + (1 - keep) * new,)


def _paddle_gru(x: jax.Array, times: Times, carry: Carry) -> Carry:
    """It resets before the product, and has a ReLU in place of tanh."""
    (last,) = carry
    x_gates, x_new = jnp.split(x, [2 * x.shape[-1] // 3], -1)
    write, reset = jnp.split(jax.nn.sigmoid(x_gates + times(last)), 2, -1)
    return ((1 - write) * last + write * jax.nn.relu(x_new + times(reset * last)),)


def _lstm(x: jax.Array, times: Times, carry: Carry) -> Carry:
    input_gate, forget_gate, candidate, output_gate = jnp.split(x + times(carry[0]), 4, -1)
    memory = jax.nn.sigmoid(forget_gate) * carry[1] + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(memory), memory


def _rnn(cap: float, x: jax.Array, times: Times, carry: Carry) -> Carry:
    return (clipped_relu(x + times(carry[0]), cap),)


CELLS = {
    "gru": Cell(_gru, (3,)),
    "lstm": Cell(_lstm, (4,), carries=2),
    "rnn": Cell(functools.partial(_rnn, 20), (1,)),
    "paddle_gru": Cell(_paddle_gru, (2, 1), biased=True),
    "paddle_rnn": Cell(functools.partial(_rnn, 24), (1,), biased=True),
}


def plain(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array) -> jax.Array:
    """The definition: (frames, directions, rows, width) outputs, which are zero in the padding."""
    return _forward(cell, inputs, kernel, real)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array) -> jax.Array:
    """`plain`, with the kernel's gradient as one product over all frames, and not a sum of one for each."""
    return plain(cell, inputs, kernel, real)


def resume(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array, carry: Carry) -> tuple[jax.Array, Carry]:
    """`plain`, from the `carry` that earlier frames left, and with the one that these leave."""
    parts = _parts(cell, kernel)

    def step(carry: Carry, frame: tuple) -> tuple[Carry, jax.Array]:
        real, x = frame
        remaining = iter(parts)
        carry = _update(cell, real, x, lambda operand: _product(operand, next(remaining)), carry)
        return carry, carry[0].astype(inputs.dtype)

    carry, outputs = jax.lax.scan(step, carry, (real, inputs), unroll=cell.unroll)
    return outputs, carry


def _update(cell: Cell, real: jax.Array, x: jax.Array, times: Times, carry: Carry) -> Carry:
    # Zeroing the carry in the padding lets the reverse direction start afresh at the true end.
    return tuple(jnp.where(real, part, 0) for part in cell.update(x, times, carry))


def _parts(cell: Cell, kernel: jax.Array) -> list[jax.Array]:
    if len(cell.parts) == 1:
        return [kernel]
    return jnp.split(kernel, np.cumsum(cell.parts[:-1]) * kernel.shape[1], -1)


def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _recalled(operand: jax.Array, product: jax.Array, transposed: jax.Array) -> jax.Array:
    """A product from the forward pass, which passes a gradient to its operand as if it were computed again."""
    return product


_recalled.defvjp(
    lambda _, product, transposed: (product, transposed), lambda transposed, d: (_product(d, transposed), d, None)
)


def _zeros(cell: Cell, inputs: jax.Array, kernel: jax.Array) -> Carry:
    """A carry stays in float32, or rounding would build up over the frames."""
    return (jnp.zeros((*inputs.shape[1:3], kernel.shape[1]), jnp.float32),) * cell.carries


def _forward(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array) -> tuple[jax.Array, tuple]:
    parts = _parts(cell, kernel)

    def step(carry: Carry, frame: tuple) -> tuple[Carry, tuple]:
        real, x = frame
        operands: list[jax.Array] = []
        products: list[jax.Array] = []

        def times(operand: jax.Array) -> jax.Array:
            operands.append(operand)
            products.append(_product(operand, parts[len(products)]))
            return products[-1]

        return _update(cell, real, x, times, carry), (products, carry, operands[1:])

    last, (products, carries, operands) = jax.lax.scan(
        step, _zeros(cell, inputs, kernel), (real, inputs), unroll=cell.unroll
    )
    outputs = jnp.concatenate([carries[0][1:], last[0][None]]).astype(inputs.dtype)
    return outputs, (kernel, real, inputs, products, carries, operands)


def _backward(cell: Cell, saved: tuple, d_outputs: jax.Array) -> tuple:
    kernel, real, inputs, products, carries, operands = saved
    transposed = jax.lax.optimization_barrier([part.swapaxes(1, 2) for part in _parts(cell, kernel)])  # Only once.

    def step(d_carry: Carry, frame: tuple) -> tuple[Carry, tuple]:
        d_output, real, *arguments = frame

        def update(x: jax.Array, products: list[jax.Array], carry: Carry) -> Carry:
            recalled = zip(products, transposed, strict=True)
            return _update(cell, real, x, lambda operand: _recalled(operand, *next(recalled)), carry)

        dx, d_products, d_carry = jax.vjp(update, *arguments)[1]((d_carry[0] + d_output, *d_carry[1:]))
        return d_carry, (dx, [d.astype(kernel.dtype) for d in d_products])

    frames = d_outputs, real, inputs, products, carries
    _, (d_inputs, d_products) = jax.lax.scan(
        step, _zeros(cell, inputs, kernel), frames, reverse=True, unroll=cell.unroll
    )
    pairs = zip([carries[0], *operands], d_products, strict=True)
    d_parts = [jnp.einsum("tdri,tdro->dio", operand.astype(kernel.dtype), d) for operand, d in pairs]
    return d_inputs, jnp.concatenate(d_parts, -1), None


recur.defvjp(_forward, _backward)
