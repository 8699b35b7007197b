"""The optimiser and its learning-rate schedule, from optax."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from common.errors import choose
from common.network import Arrays


class Optimizer(NamedTuple):
    """The rate is kept apart, so that it follows the run's step and the state holds no schedule."""

    direction: optax.GradientTransformation
    rate: optax.Schedule


def run_length(config: ConfigDict, steps_per_epoch: int) -> int:
    return config.total_step or max(config.num_epoch * steps_per_epoch, config.min_step)


def make_optimizer(config: ConfigDict, total_steps: int) -> Optimizer:
    return Optimizer(_direction(**config.optimizer), _schedule(config.learning_rate, total_steps, **config.schedule))


def _direction(
    name: str, momentum: float, beta2: float, weight_decay: float, clip_norm: float
) -> optax.GradientTransformation:
    clip = _clip(clip_norm) if clip_norm else optax.identity()
    decay = optax.add_decayed_weights(weight_decay, mask=_kernels)
    stages = {
        "adamw": dict(moments=optax.scale_by_adam(momentum, beta2), decay=decay),
        "sgd": dict(decay=decay, moments=optax.trace(momentum)),
    }
    return optax.named_chain(("clip", clip), *choose(stages, name, "optimizer.name").items())


def _clip(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one multiplication, which XLA folds into the update rather than copy."""
    return optax.stateless(lambda grads, _: optax.tree.scale(limit / jnp.maximum(optax.tree.norm(grads), limit), grads))


def _kernels(params: Arrays) -> dict[str, bool]:
    return {name: name.endswith("kernel") for name in params}


def _schedule(peak: float, steps: int, name: str, warmup: float, final: float, power: float) -> optax.Schedule:
    climb = int(warmup * steps)
    decays = {
        "cosine": optax.cosine_decay_schedule(peak, steps - climb, final),
        "polynomial": optax.polynomial_schedule(peak, final * peak, power, steps - climb),
        "constant": optax.constant_schedule(peak),
    }
    # It starts above zero, so that no step is wasted.
    rise = optax.linear_schedule(peak / (climb + 1), peak, max(climb, 1))
    return optax.join_schedules([rise, choose(decays, name, "schedule.name")], [climb])
