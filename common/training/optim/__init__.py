"""The optimiser and its learning-rate schedule."""

import functools
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from common.config.pieces import Piece, use
from common.io.errors import choose
from common.layers.network import Arrays, within
from common.training.optim import complete

Stages = dict[str, optax.GradientTransformation]  # Their names are keys in a checkpoint.


class Optimizer(NamedTuple):
    """The rate is kept apart, so that it follows the run's step and the state holds no schedule."""

    direction: optax.GradientTransformation
    rate: optax.Schedule
    applies_rate: bool = False  # Whether `direction` is a complete optimiser, whose updates are added as they are.

    def update(self, grads: Arrays, state: Any, params: Arrays, step: jax.Array, loss: jax.Array) -> tuple[Any, Any]:
        """What to add to the weights, and the next state."""
        if self.applies_rate:
            return self.direction.update(grads, state, params, step=step, value=loss)
        direction, state = self.direction.update(grads, state, params)
        return optax.tree.scale(-jnp.asarray(self.rate(step), jnp.float32), direction), state


def _adamw(momentum: float, beta2: float, decay: optax.GradientTransformation) -> Stages:
    return {"moments": optax.scale_by_adam(momentum, beta2), "decay": decay}


def _sgd(momentum: float, beta2: float, decay: optax.GradientTransformation) -> Stages:
    return {"decay": decay, "moments": optax.trace(momentum)}


OPTIMIZERS = {"adamw": _adamw, "sgd": _sgd}

# The parameters of optax's optimisers that each field of config.optimizer stands for.
_OPTAX_PARAMETERS = {
    "momentum": ("momentum", "b1"),
    "beta2": ("b2",),
    "weight_decay": ("weight_decay",),
    "no_decay": ("mask", "weight_decay_mask"),
}


def run_length(config: ConfigDict, steps_per_epoch: int) -> int:
    return config.total_step or max(config.num_epoch * steps_per_epoch, config.min_step)


def make_optimizer(
    config: ConfigDict, total_steps: int, epoch_steps: int = 1, rows: float = 1, layer_rates: Mapping[str, Any] = {}
) -> Optimizer:
    """A staircase also needs the steps in an epoch, and the `rows` in a batch.

    `layer_rates` has some weights' shares of the learning rate, as `layer_decay.layer_rates` gives them.
    """
    schedule = config.schedule.to_dict()
    schedule["period"] = schedule["period"] / rows or epoch_steps
    rate = _schedule(config.learning_rate, total_steps, **schedule)
    fields = config.optimizer
    is_built_in = fields.name in OPTIMIZERS
    if is_built_in:
        decay = optax.add_decayed_weights(fields.weight_decay, mask=functools.partial(_decayed, fields.no_decay))
        stages = {"clip": _clipping(fields), **OPTIMIZERS[fields.name](fields.momentum, fields.beta2, decay)}
    elif isinstance(fields.name, Piece):
        stages = {"own": complete.following(fields.name, rate)}
    else:
        stages = {"clip": _clipping(fields), "own": complete.following(_from_optax(fields, config.seed), rate)}
    chain = optax.named_chain(*stages.items(), ("slow", _slowing(layer_rates, **config.slow)))
    return Optimizer(chain, rate, applies_rate=not is_built_in)


def idle_fields(fields: ConfigDict) -> list[str]:
    """Those of `config.optimizer` that the optimiser which it names does not read."""
    if fields.name in OPTIMIZERS:
        return []
    if isinstance(fields.name, Piece):
        return [field for field in (*_OPTAX_PARAMETERS, "clip_norm", "clip_value") if field in fields]
    taken = _named(fields.name).parameters.keys()
    return [field for field, names in _OPTAX_PARAMETERS.items() if field in fields and not taken & set(names)]


def global_norm(arrays: Arrays) -> jax.Array:
    """The norm of the norms. A sum of sums is a chain of additions, which XLA copies into every array's update."""
    return jnp.linalg.norm(jnp.array([jnp.sqrt(jnp.square(array).sum()) for array in arrays.values()]))


def _named(name: str) -> Piece:
    return use(choose({**complete.in_optax(), **OPTIMIZERS}, name, "optimizer.name"))


def _from_optax(fields: ConfigDict, seed: int) -> Piece:
    """The optimiser that `fields` names, with those of them that it has parameters for."""
    offered: dict[str, Any] = {"key": seed, "linesearch": None}  # A line search would have to run the model again.
    for field, names in _OPTAX_PARAMETERS.items():
        if field in fields:
            value = functools.partial(_decayed, fields.no_decay) if field == "no_decay" else fields[field]
            offered |= dict.fromkeys(names, value)
    piece = _named(fields.name)
    return piece.with_arguments(piece.arguments | {name: offered[name] for name in offered.keys() & piece.parameters})


def _decayed(no_decay: Sequence[str], params: Arrays) -> dict[str, bool]:
    return {name: not any(fnmatchcase(name, pattern) for pattern in no_decay) for name in params}


def _clipping(fields: ConfigDict) -> optax.GradientTransformation:
    stages = [optax.identity()]
    if fields.clip_value:
        stages.append(optax.clip(fields.clip_value))
    if fields.clip_norm:
        stages.append(_clip_by_norm(fields.clip_norm))
    return optax.chain(*stages)


def _clip_by_norm(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one multiplication, which XLA folds into the update rather than copy."""
    return optax.stateless(lambda grads, _: optax.tree.scale(limit / jnp.maximum(global_norm(grads), limit), grads))


def _slowing(layer_rates: Mapping[str, Any], layers: Sequence[str], rate: float) -> optax.GradientTransformation:
    def slow(updates: Any, _: Any) -> Arrays:
        updates = updates | {name: updates[name] * share for name, share in layer_rates.items()}
        return {name: update * rate if within(name, layers) else update for name, update in updates.items()}

    return optax.identity() if rate == 1 and not layer_rates else optax.stateless(slow)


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
