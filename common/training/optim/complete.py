"""Runs a complete optax optimiser, one that applies the learning rate itself, inside the engine's step."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from common.config.pieces import Piece, blaming
from common.io.errors import Refusal


def in_optax() -> dict[str, Callable[..., Any]]:
    """The optimisers of optax and optax.contrib that need nothing but a learning rate."""
    members = vars(optax.contrib) | vars(optax)
    return {name: member for name, member in members.items() if _is_optimizer(name, member)}


def following(piece: Piece, rate: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    """The optimiser `piece(learning_rate)`. Its `update` takes the run's `step`, and the loss as `value`.

    A skipped step leaves the optimiser's own count behind the run's, so its schedule is shifted to make up for that.
    """
    if "learning_rate" in piece.arguments:
        raise piece.mistake("is given a learning_rate, but gets the run's schedule. Set config.learning_rate instead.")

    def init(params: Any) -> dict[str, Any]:
        with _failing(piece):
            state = _build(piece, rate, step=0, skipped=0).init(params)
        return {"applied": jnp.int32(0), "state": _storable(state)}

    def update(grads: Any, state: Any, params: Any = None, **given: Any) -> tuple[Any, Any]:
        step = given["step"]
        with _failing(piece):
            optimizer = _build(piece, rate, step, skipped=step - state["applied"])
            like = jax.eval_shape(optimizer.init, params)
            updates, inner = optimizer.update(grads, _usable(state["state"], like), params, value=given["value"])
        if _shapes(updates) != _shapes(params) or _shapes(inner) != _shapes(like):
            raise piece.mistake("must give updates with the shapes of the weights, and keep those of its state.")
        inner = jax.tree.map(lambda new, old: new.astype(old.dtype), _storable(inner), state["state"])
        return updates, {"applied": state["applied"] + 1, "state": inner}

    return optax.GradientTransformationExtraArgs(init, update)


def _is_optimizer(name: str, member: Any) -> bool:
    if name.startswith(("_", "scale_")) or not (inspect.isfunction(member) or isinstance(member, functools.partial)):
        return False
    parameters = list(inspect.signature(member).parameters.values())
    if not parameters or not parameters[0].name.endswith("learning_rate"):
        return False
    return all(one.default is not one.empty for one in parameters[1:])


def _build(piece: Piece, rate: optax.Schedule, step: Any, skipped: Any) -> optax.GradientTransformationExtraArgs:
    """One whose annotation takes only a number, as optax.sm3's does, is given the rate of this step."""
    first = next(iter(piece.parameters.values()), None)
    takes_number = first is not None and first.annotation in (float, "float", jax.typing.ArrayLike)
    optimizer = piece(rate(step) if takes_number else lambda count: rate(count + skipped))
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
        raise piece.mistake(f"must return an optax optimiser, and returned {type(optimizer).__name__}.")
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    return optax.with_extra_args_support(optimizer)


@contextlib.contextmanager
def _failing(piece: Piece) -> Iterator[None]:
    """An optimiser's functions run long after the user's own has returned, so a traceback may not name it."""
    try:
        with blaming([piece]):
            yield
    except Refusal:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise piece.mistake(f"can't be the optimiser: {type(error).__name__}: {cause}") from error


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _storable(state: Any) -> Any:
    """A checkpoint holds plain arrays, and so no random key."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, arrays)


def _usable(state: Any, like: Any) -> Any:
    def restore(leaf: Any, shape: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=shape.dtype) if _is_key(shape) else leaf

    return jax.tree.map(restore, state, like)


def _shapes(tree: Any) -> tuple:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
