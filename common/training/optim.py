"""The optimiser and its learning-rate schedule, from optax."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from common.io.errors import choose
from common.layers.network import Arrays, within


class Optimizer(NamedTuple):
    """The rate is kept apart, so that it follows the run's step and the state holds no schedule."""

    direction: optax.GradientTransformation
    rate: optax.Schedule


def run_length(config: ConfigDict, steps_per_epoch: int) -> int:
    return config.total_step or max(config.num_epoch * steps_per_epoch, config.min_step)


def make_optimizer(config: ConfigDict, total_steps: int, epoch_steps: int = 1, rows: float = 1) -> Optimizer:
    """A staircase also needs the steps in an epoch, and the `rows` in a batch."""
    schedule = config.schedule.to_dict()
    schedule["period"] = schedule["period"] / rows or epoch_steps
    rate = _schedule(config.learning_rate, total_steps, **schedule)
    return Optimizer(_direction(**config.optimizer, slow=_slowing(**config.slow)), rate)


def global_norm(arrays: Arrays) -> jax.Array:
    """The norm of the norms. A sum of sums is a chain of additions, which XLA copies into every array's update."""
    return jnp.linalg.norm(jnp.array([jnp.sqrt(jnp.square(array).sum()) for array in arrays.values()]))


def _direction(
    name: str,
    momentum: float,
    beta2: float,
    weight_decay: float,
    no_decay: Sequence[str],
    clip_norm: float,
    clip_value: float,
    slow: optax.GradientTransformation,
) -> optax.GradientTransformation:
    def decayed(params: Arrays) -> dict[str, bool]:
        return {name: not any(fnmatchcase(name, pattern) for pattern in no_decay) for name in params}

    clips = [clip(limit) for clip, limit in [(optax.clip, clip_value), (_clip, clip_norm)] if limit]
    decay = optax.add_decayed_weights(weight_decay, mask=decayed)
    stages = {
        "adamw": dict(moments=optax.scale_by_adam(momentum, beta2), decay=decay),
        "sgd": dict(decay=decay, moments=optax.trace(momentum)),
    }
    return optax.named_chain(
        ("clip", optax.chain(optax.identity(), *clips)), *choose(stages, name, "optimizer.name").items(), ("slow", slow)
    )


def _slowing(layers: Sequence[str], rate: float) -> optax.GradientTransformation:
    return (
        optax.stateless(
            lambda steps, _: {name: step * rate if within(name, layers) else step for name, step in steps.items()}
        )
        if rate != 1
        else optax.identity()
    )


def _clip(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one multiplication, which XLA folds into the update rather than copy."""
    return optax.stateless(lambda grads, _: optax.tree.scale(limit / jnp.maximum(global_norm(grads), limit), grads))


def _schedule(
    peak: float, steps: int, name: str, warmup: float, final: float, power: float, factor: float, period: float
) -> optax.Schedule:
    climb = int(warmup * steps)
    decays = {
        "cosine": optax.cosine_decay_schedule(peak, steps - climb, final),
        "polynomial": optax.polynomial_schedule(peak, final * peak, power, steps - climb),
        # The nudge keeps a step that ends a fractional period exactly from rounding down.
        "staircase": lambda step: peak * factor ** jnp.floor((step + 1e-3) / period),
        "constant": optax.constant_schedule(peak),
    }
    # It starts above zero, so that no step is wasted.
    rise = optax.linear_schedule(peak / (climb + 1), peak, max(climb, 1))
    return optax.join_schedules([rise, choose(decays, name, "schedule.name")], [climb])
