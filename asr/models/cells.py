"""Recurrent cells, and the scan that runs one.

Inputs are (frames, directions, rows, gates * width), already projected. The kernel is
(directions, width, gates * width), and `real` (frames, directions, rows, 1) is False in the padding.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

Carry = tuple[jax.Array, ...]  # The output first.


def clipped_relu(x: jax.Array) -> jax.Array:
    return jnp.minimum(jax.nn.relu(x), 20)


class Cell(NamedTuple):
    gates: int
    carries: int
    update: Callable[[jax.Array, jax.Array, Carry], Carry]  # (from the input, from the last output, carry)


def _gru(x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = jnp.split(x, 3, -1), jnp.split(h, 3, -1)
    keep = jax.nn.sigmoid(x_keep + h_keep)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (keep * carry[0] + (1 - keep) * new,)


def _lstm(x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    write, keep, new, read = jnp.split(x + h, 4, -1)
    memory = jax.nn.sigmoid(keep) * carry[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
    return jax.nn.sigmoid(read) * jnp.tanh(memory), memory


def _rnn(x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    return (clipped_relu(x + h),)


CELLS = {"gru": Cell(3, 1, _gru), "lstm": Cell(4, 2, _lstm), "rnn": Cell(1, 1, _rnn)}


def plain(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array) -> jax.Array:
    """The definition: (frames, directions, rows, width) outputs, which are zero in the padding."""
    return _forward(cell, inputs, kernel, real)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array) -> jax.Array:
    """`plain`, with the kernel's gradient as one product over all frames, and not a sum of one for each."""
    return plain(cell, inputs, kernel, real)


def _update(cell: Cell, real: jax.Array, x: jax.Array, h: jax.Array, carry: Carry) -> Carry:
    # Zeroing the carry in the padding lets the reverse direction start afresh at the true end.
    return tuple(jnp.where(real, part, 0) for part in cell.update(x, h, carry))


def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


def _zeros(cell: Cell, inputs: jax.Array, kernel: jax.Array) -> Carry:
    """A carry stays in float32, or rounding would build up over the frames."""
    return (jnp.zeros((*inputs.shape[1:3], kernel.shape[1]), jnp.float32),) * cell.carries


def _forward(cell: Cell, inputs: jax.Array, kernel: jax.Array, real: jax.Array) -> tuple[jax.Array, tuple]:
    def step(carry: Carry, frame: tuple) -> tuple[Carry, tuple]:
        (real, x), h = frame, _product(carry[0], kernel)
        return _update(cell, real, x, h, carry), (h, carry)

    last, (recurrent, carries) = jax.lax.scan(step, _zeros(cell, inputs, kernel), (real, inputs))
    outputs = jnp.concatenate([carries[0][1:], last[0][None]]).astype(inputs.dtype)
    return outputs, (kernel, real, inputs, recurrent, carries)


def _backward(cell: Cell, saved: tuple, d_outputs: jax.Array) -> tuple:
    kernel, real, inputs, recurrent, carries = saved
    turned = jax.lax.optimization_barrier(kernel.swapaxes(1, 2))  # Once, and not in every step.

    def step(d_carry: Carry, frame: tuple) -> tuple[Carry, tuple]:
        d_output, real, *operands = frame
        _, pull_back = jax.vjp(functools.partial(_update, cell, real), *operands)
        dx, dh, d_carry = pull_back((d_carry[0] + d_output, *d_carry[1:]))
        return (d_carry[0] + _product(dh, turned), *d_carry[1:]), (dx, dh.astype(kernel.dtype))

    frames = d_outputs, real, inputs, recurrent, carries
    _, (d_inputs, d_recurrent) = jax.lax.scan(step, _zeros(cell, inputs, kernel), frames, reverse=True)
    return d_inputs, jnp.einsum("tdri,tdro->dio", carries[0].astype(kernel.dtype), d_recurrent), None


recur.defvjp(_forward, _backward)
