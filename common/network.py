"""A model as pure functions of named arrays, which is the form that the engine works with.

NNX transforms cost Python time on each call, so a model is split once and only rebuilt in a trace.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from common.errors import Refusal

Model = TypeVar("Model", bound=nnx.Module)
Arrays = dict[str, Any]  # By path in the model, such as "backbone.conv1.kernel".


class Weights(NamedTuple):
    params: Arrays  # Learned by gradient.
    stats: Arrays  # Updated by the forward pass, as BatchNorm's are.

    def named(self) -> Arrays:
        return self.params | self.stats


class Network(Generic[Model]):
    def __init__(self, build: Callable[[nnx.Rngs], Model]) -> None:
        self._build = build
        model = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, state = nnx.split(model)
        self._structure: Any = jax.tree.structure(state)
        self._names = list(_named(state))
        self.shapes = self.weights_of(model)

    @property
    def size(self) -> int:
        """The number of trainable parameters."""
        return sum(math.prod(param.shape) for param in self.shapes.params.values())

    def initial_weights(self, seed: int) -> Weights:
        def draw(seed: jax.Array) -> Weights:
            # This generator compiles in a fraction of the time of the default one.
            return self.weights_of(self._build(nnx.Rngs(jax.random.key(seed, impl="unsafe_rbg"))))

        with jax.default_device(jax.local_devices(backend="cpu")[0]):  # Its numbers differ by platform.
            return jax.device_get(jax.jit(draw)(np.uint32(seed)))

    def bind(self, weights: Weights) -> Model:
        """The model with these weights."""
        named = weights.named()
        return nnx.merge(self._graph, self._structure.unflatten(named[name] for name in self._names))

    @staticmethod
    def weights_of(model: nnx.Module) -> Weights:
        return Weights(*map(_named, nnx.state(model, nnx.Param, ...)))


def replace_weights(
    weights: Weights, new: Mapping[str, np.ndarray], source: str, fresh: tuple[str, ...] = ()
) -> Weights:
    """`weights` with the arrays of `new`, which must match them all, bar the prefixes in `fresh`."""
    wanted = {name: array for name, array in weights.named().items() if not name.startswith(fresh)}
    faults = [
        f"it has {name}, which this model lacks" for name in new if name not in wanted and not name.startswith(fresh)
    ]
    for name, array in wanted.items():
        if name not in new:
            faults.append(f"it lacks {name}")
        elif new[name].shape != array.shape:
            faults.append(f"its {name} is {new[name].shape}, and this model's is {array.shape}")
    if faults:
        more = f", with {len(faults) - 1} more differences" if len(faults) > 1 else ""
        raise Refusal(f"{source} doesn't fit the model: {faults[0]}{more}. Set config.model to match it.")
    taken = {name: np.asarray(new[name], array.dtype) for name, array in wanted.items()}
    return Weights(*({name: taken.get(name, array) for name, array in part.items()} for part in weights))


def _named(state: Any) -> Arrays:
    return {".".join(map(str, path)): variable.get_value() for path, variable in nnx.to_flat_state(state)}
