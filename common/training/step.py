"""The train step: a pure function that each device runs on its share of a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from common.data.batches import Batch
from common.hardware.sharding import AXIS
from common.layers.mode import Mode
from common.layers.network import Arrays, Network, Weights, within
from common.runs import averaging
from common.runs.state import AVERAGE, State
from common.task import Losses, Rows
from common.training.optim import Optimizer, global_norm

LossFunction = Callable[[Any, Rows, Mode], Losses]
Teaching = Callable[[Any, Rows, Mode], Rows]


class Report(NamedTuple):
    """What one step tells the log, pooled over the global batch."""

    loss: jax.Array
    terms: dict[str, jax.Array]  # Unweighted means.
    counts: dict[str, jax.Array]
    grad_norm: jax.Array  # Before clipping.
    learning_rate: jax.Array
    applied: jax.Array  # False if anything was not finite, and so nothing but the step changed.


def initial_state(weights: Weights, optimizer: Optimizer, ema: float = 0.0) -> State:
    """The state before step 1. With an `ema` decay, it also holds a moving average of the weights."""
    moments: Any = optimizer.direction.init(weights.params)
    if ema:
        moments = moments | {AVERAGE: averaging.moving_part(weights)}
    return State(jnp.int32(0), weights, moments)


def make_train_step(
    network: Network,
    loss: LossFunction,
    optimizer: Optimizer,
    seed: int,
    dtype: jax.typing.DTypeLike,
    remat: bool = False,
    ema: float = 0.0,
    teach: Teaching | None = None,
) -> Callable[[State, Batch], tuple[State, Report]]:
    """The step for `sharding.parallel_step`. It sees a batch's (micro-batches, rows) on one device.

    `teach(teacher, rows, mode)` runs first, with the averaged weights and no gradient, and adds its arrays to the rows.
    """

    def train_step(state: State, batch: Batch) -> tuple[State, Report]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        if teach:
            teacher = network.bind(state.averaged)
            taught = jax.lax.map(lambda part: teach(teacher, part.rows, Mode(dtype=dtype, real=part.real)), batch)
            batch = batch._replace(rows=batch.rows | taught)

        def forward(weights: Weights, part: Batch) -> tuple[Losses, Arrays]:
            model = network.bind(weights, training=True)
            losses = loss(model, part.rows, Mode(True, dtype, part.real, key, part.row_numbers, AXIS, remat))
            return losses, network.weights_of(model).stats

        (grads, value, terms, counts), stats = _gradients(forward, state.weights, batch)
        # Keel's BatchNorm has pooled its statistics already, and Flax's has not.
        stats |= {name: jax.lax.pmean(stats[name], AXIS) for name in stats if within(name, network.flax_norms)}
        updates, moments = optimizer.update(grads, state.optimizer, state.weights.params, state.step, value)
        weights = Weights(optax.apply_updates(state.weights.params, updates), stats)

        grad_norm = global_norm(grads)
        finite = jnp.isfinite(value + grad_norm + global_norm(stats))
        if optimizer.applies_rate:  # Finite gradients give finite updates only in Keel's own.
            finite &= jnp.isfinite(global_norm(updates))
        if ema:
            moments |= {AVERAGE: averaging.follow(state.optimizer[AVERAGE], weights, ema, state.step)}
        kept = optax.tree.where(finite, (weights, moments), (state.weights, state.optimizer))
        rate = jnp.asarray(optimizer.rate(state.step), jnp.float32)
        return State(state.step + 1, *kept), Report(value, terms, counts, grad_norm, rate, finite)

    return train_step


def _gradients(
    forward: Callable[[Weights, Batch], tuple[Losses, Arrays]], weights: Weights, batch: Batch
) -> tuple[tuple[Arrays, jax.Array, Arrays, Arrays], Arrays]:
    """The global batch's (gradients, loss, terms, counts), and the new statistics.

    Each device differentiates its own totals over the global sizes, and the results are summed
    afterwards. A psum of the loss inside `grad` would count each device's gradient many times.
    """

    def sizes_of(losses: Losses) -> Arrays:
        return {name: jax.lax.stop_gradient(term.size).astype(jnp.float32) for name, term in losses.terms.items()}

    def objective(params: Arrays, stats: Arrays, part: Batch, sizes: Arrays | None) -> tuple[jax.Array, tuple]:
        losses, stats = forward(Weights(params, stats), part)
        sizes = sizes or jax.lax.psum(sizes_of(losses), AXIS)
        means = {name: term.total / jnp.where(sizes[name] > 0, sizes[name], 1) for name, term in losses.terms.items()}
        value = jnp.asarray(sum(term.weight * means[name] for name, term in losses.terms.items()))
        return value, ((value, means, dict(losses.counts)), stats)

    differentiate = jax.grad(objective, has_aux=True)
    if len(batch.real) == 1:
        grads, (sums, stats) = differentiate(*weights, jax.tree.map(lambda x: x[0], batch), None)
        return _pooled((grads, *sums)), stats

    # The divisors must be known before the first gradient is added. Where they depend only on the
    # labels, as is usual, the compiler drops the network from this extra pass.
    each = jax.lax.map(lambda part: sizes_of(forward(weights, part)[0]), batch)
    sizes = jax.lax.psum(jax.tree.map(jnp.sum, each), AXIS)

    def accumulate(carry: tuple[Arrays, Arrays], part: Batch) -> tuple[tuple[Arrays, Arrays], tuple]:
        grads_so_far, stats = carry
        grads, (sums, stats) = differentiate(weights.params, stats, part, sizes)
        return (optax.tree.add(grads_so_far, grads), stats), sums

    (grads, stats), sums = jax.lax.scan(accumulate, (optax.tree.zeros_like(weights.params), weights.stats), batch)
    return _pooled((grads, *jax.tree.map(jnp.sum, sums))), stats


def _pooled(tree: Any) -> Any:
    """The sum over the devices. It skips the psum on one device, where that would still copy every gradient."""
    return tree if jax.lax.axis_size(AXIS) == 1 else jax.lax.psum(tree, AXIS)
