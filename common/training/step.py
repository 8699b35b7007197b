"""The train step: a pure function that each device runs on its share of a batch."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from common.data.batches import Batch
from common.hardware.sharding import AXIS, Shards
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Arrays, Network, Weights, within
from common.runs import averaging
from common.runs.state import AVERAGE, State
from common.task import Losses, Rows
from common.training.memory.layout import Layout
from common.training.optim import Optimizer, global_norm

LossFunction = Callable[[Any, Rows, Mode], Losses]
Teaching = Callable[[Any, Rows, Mode], Rows]
Forward = Callable[[Weights, Batch], tuple[Losses, Arrays]]  # It also returns the new statistics.
Pooled = tuple[Arrays, jax.Array, Arrays, Arrays]  # The global batch's gradients, loss, terms and counts.

# With sharded weights, the backward pass does these again. Their results would be whole copies of the weights.
_NOT_KEPT = "all_gather", "convert_element_type", "reshape", "transpose"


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
    layout: Layout | None = None,
) -> Callable[[State, Batch], tuple[State, Report]]:
    """The step for `sharding.parallel_step`. It sees a batch's (micro-batches, rows) on one device.

    `teach(teacher, rows, mode)` runs first, with the averaged weights and no gradient, and adds its arrays to the rows.

    If the `layout` has shards, the step is for its own `parallel_step`. Only the gradients are then taken device by
    device. The update is written for whole arrays and divided by XLA, so it is right for any optimiser.
    """
    shards = layout.shards if layout else None
    platform = layout.devices[0].platform if layout else ""
    shards_weights = bool(layout and layout.level == "weights")

    def gradients(inputs: tuple[jax.Array, Weights, Weights | None], batch: Batch) -> tuple[Pooled, Arrays]:
        step, weights, averaged = inputs
        key = jax.random.fold_in(jax.random.key(seed), step)
        if teach and averaged:
            teacher = network.bind(shards.gather(averaged, network.shapes) if shards else averaged)
            taught = jax.lax.map(lambda part: teach(teacher, part.rows, Mode(dtype=dtype, real=part.real)), batch)
            batch = batch._replace(rows=batch.rows | taught)

        def forward(weights: Weights, part: Batch) -> tuple[Losses, Arrays]:
            model = network.bind(weights, training=True)
            losses = loss(model, part.rows, Mode(True, dtype, part.real, key, part.row_numbers, AXIS, remat, platform))
            return losses, network.weights_of(model).stats

        if not shards:
            unpooled, stats = _gradients(forward, weights, network.frozen, batch)
            return _pooled(unpooled), _pooled_statistics(stats, network)
        if shards_weights:
            with _refusing_side_effects():
                (grads, *sums), stats = _gradients(_gathering(forward, network, shards), weights, network.frozen, batch)
        else:
            (grads, *sums), stats = _gradients(forward, weights, network.frozen, batch, shards.sum_to_shards)
            stats = _pooled_statistics(stats, network)
        return (shards.sum_rest(grads, network.shapes.params), *_pooled(sums)), stats

    def train_step(state: State, batch: Batch) -> tuple[State, Report]:
        inputs = state.step, state.weights, state.averaged if teach else None
        differentiate = gradients
        if layout and shards:
            placed = layout.shardings(state)
            spread = shards.of(state.weights)
            given = placed.step, placed.weights, spread if teach else None
            returned = (spread.params, *[shards.everywhere] * 3), placed.weights.without(network.frozen).stats
            differentiate = shards.on_each_device(gradients, given, returned)
            # Each device updates only its own shard of the weights, even if it holds them all.
            params = jax.lax.with_sharding_constraint(state.weights.params, spread.params)
            state = state._replace(weights=state.weights._replace(params=params))

        (grads, value, terms, counts), stats = differentiate(inputs, batch)
        updates, moments = optimizer.update(grads, state.optimizer, state.weights.params, state.step, value)
        weights = Weights(optax.apply_updates(state.weights.params, updates), stats)

        grad_norm = global_norm(grads)
        finite = jnp.isfinite(value + grad_norm + global_norm(stats))
        if optimizer.applies_rate:  # Finite gradients give finite updates only in Keel's own.
            finite &= jnp.isfinite(global_norm(updates))
        if ema:
            moments |= {AVERAGE: averaging.follow(state.optimizer[AVERAGE], weights, ema, state.step)}
        before = state.weights.without(network.frozen), state.optimizer
        weights, moments = optax.tree.where(finite, (weights, moments), before)
        weights = weights.adding(state.weights.only(network.frozen))  # They stay in the buffers that they came in.
        rate = jnp.asarray(optimizer.rate(state.step), jnp.float32)
        return State(state.step + 1, weights, moments), Report(value, terms, counts, grad_norm, rate, finite)

    return train_step


def _gathering(forward: Forward, network: Network, shards: Shards) -> Forward:
    """`forward` for sharded weights. Each is gathered for the forward pass, dropped, and gathered for the backward."""

    def gathered(weights: Weights, part: Batch) -> tuple[Losses, Arrays]:
        whole = shards.gather(weights, network.shapes)
        losses, stats = forward(whole, part)
        changed = {name: array for name, array in stats.items() if array is not whole.stats[name]}
        like = {name: network.shapes.stats[name] for name in changed}
        return losses, shards.own(_pooled_statistics(changed, network), like)

    def run(weights: Weights, part: Batch) -> tuple[Losses, Arrays]:
        losses, changed = jax.checkpoint(gathered, policy=_is_kept)(weights, part)
        return losses, weights.stats | changed

    return run


@contextlib.contextmanager
def _refusing_side_effects() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        if "Effects not supported" not in str(error):
            raise
        raise Refusal(
            "with sharding=weights, the model and the loss can have no side effect, such as an io_callback.\n"
            "  Use jax.debug.callback, or --config.sharding=optimizer with enough devices."
        ) from error


def _is_kept(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in _NOT_KEPT


def _pooled_statistics(stats: Arrays, network: Network) -> Arrays:
    """Keel's BatchNorm has pooled its statistics already, and Flax's has not."""
    return stats | {name: jax.lax.pmean(stats[name], AXIS) for name in stats if within(name, network.flax_norms)}


def _gradients(
    forward: Forward,
    weights: Weights,
    frozen: Collection[str],
    batch: Batch,
    reduce: Callable[[Arrays], Arrays] = lambda grads: grads,
) -> tuple[tuple, Arrays]:
    """This device's share of the global batch's (gradients, loss, terms, counts), and the new statistics.

    Those leave out the `frozen` weights. `reduce` is applied to each micro-batch's gradients before they are added up.

    Each device differentiates its own totals over the global sizes, and the results are summed
    afterwards. A psum of the loss inside `grad` would count each device's gradient many times.
    """

    def sizes_of(losses: Losses) -> Arrays:
        return {name: jax.lax.stop_gradient(term.size).astype(jnp.float32) for name, term in losses.terms.items()}

    def objective(params: Arrays, stats: Arrays, part: Batch, sizes: Arrays | None) -> tuple[jax.Array, tuple]:
        losses, stats = forward(Weights(params, weights.stats | stats), part)
        stats = {name: array for name, array in stats.items() if name not in frozen}
        sizes = sizes or jax.lax.psum(sizes_of(losses), AXIS)
        means = {name: term.total / jnp.where(sizes[name] > 0, sizes[name], 1) for name, term in losses.terms.items()}
        value = jnp.asarray(sum(term.weight * means[name] for name, term in losses.terms.items()))
        return value, ((value, means, dict(losses.counts)), stats)

    differentiate = jax.grad(objective, has_aux=True)
    changing = weights.without(frozen)
    if len(batch.real) == 1:
        grads, (sums, stats) = differentiate(*changing, jax.tree.map(lambda x: x[0], batch), None)
        return (reduce(grads), *sums), stats

    # The divisors must be known before the first gradient is added. Where they depend only on the
    # labels, as is usual, the compiler drops the network from this extra pass.
    each = jax.lax.map(lambda part: sizes_of(forward(weights, part)[0]), batch)
    sizes = jax.lax.psum(jax.tree.map(jnp.sum, each), AXIS)

    def accumulate(carry: tuple[Arrays, Arrays], part: Batch) -> tuple[tuple[Arrays, Arrays], tuple]:
        grads_so_far, stats = carry
        grads, (sums, stats) = differentiate(weights.params, stats, part, sizes)
        return (optax.tree.add(grads_so_far, reduce(grads)), stats), sums

    zeros = optax.tree.zeros_like(jax.eval_shape(reduce, weights.params))
    (grads, stats), sums = jax.lax.scan(accumulate, (zeros, changing.stats), batch)
    return (grads, *jax.tree.map(lambda x: x.sum(0), sums)), stats


def _pooled(tree: Any) -> Any:
    """The sum over the devices. It skips the psum on one device, where that would still copy every gradient."""
    return tree if jax.lax.axis_size(AXIS) == 1 else jax.lax.psum(tree, AXIS)
