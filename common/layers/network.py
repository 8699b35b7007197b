"""A model as pure functions of named arrays, which is the form that the engine works with.

NNX transforms cost Python time on each call, so a model is split once and only rebuilt in a trace.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from common.io.errors import Refusal, suggest
from common.layers import BatchNorm

Model = TypeVar("Model", bound=nnx.Module)
Arrays = dict[str, Any]  # By path in the model, such as "backbone.conv1.kernel".


class Weights(NamedTuple):
    """A model's arrays, by name."""

    params: Arrays  # Learned by gradient.
    stats: Arrays  # Updated by the forward pass, as BatchNorm's are, or frozen.

    def named(self) -> Arrays:
        return self.params | self.stats

    def replacing(self, arrays: Mapping[str, Any]) -> "Weights":
        """A copy in which `arrays` replace those of the same names. Other names are ignored."""
        params = {name: arrays.get(name, array) for name, array in self.params.items()}
        stats = {name: arrays.get(name, array) for name, array in self.stats.items()}
        return Weights(params, stats)


class Network(Generic[Model]):
    """A model's structure, without its weights. `shapes` has their shapes and dtypes."""

    def __init__(
        self, build: Callable[[nnx.Rngs], Model], freeze: Sequence[str] = (), freeze_statistics: Sequence[str] = ()
    ) -> None:
        """`freeze` names the layers that are not trained, as "backbone.stem" or "rnns.*.norm".

        In the layers of `freeze_statistics`, only BatchNorm's running statistics are frozen.
        """
        self._build = build
        self._freeze = freeze
        model = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        for path, layer in nnx.iter_modules(model):
            if isinstance(layer, BatchNorm):
                layer.frozen = within(_name(path), [*freeze, *freeze_statistics])
        self._training_graph = nnx.graphdef(model)
        self.flax_norms = _use_running_averages(model)
        self._graph, state = nnx.split(model)
        self._structure: Any = jax.tree.structure(state)
        self._names = list(_named(state))
        self.shapes = self.weights_of(model)
        _refuse_random_state(model)
        self.require_layers(freeze, "--freeze")
        self.require_layers(freeze_statistics, "config.freeze_statistics")
        if not self.shapes.params:
            raise Refusal("--freeze leaves nothing to train. Name fewer layers.")

    @property
    def size(self) -> int:
        """The number of trainable parameters."""
        return sum(math.prod(param.shape) for param in self.shapes.params.values())

    def initial_weights(self, seed: int) -> Weights:
        """Random weights as NumPy arrays, which are the same on every platform."""

        def draw(seed: jax.Array) -> Weights:
            # This generator compiles in a fraction of the time of the default one.
            return self.weights_of(self._build(nnx.Rngs(jax.random.key(seed, impl="unsafe_rbg"))))

        with jax.default_device(jax.local_devices(backend="cpu")[0]):  # Its numbers differ by platform.
            return jax.device_get(jax.jit(draw)(np.uint32(seed)))

    def bind(self, weights: Weights, *, training: bool = False) -> Model:
        """The model with these weights. Only Flax's BatchNorm heeds `training`: Keel's layers are told by `Mode`."""
        named = weights.named()
        graph = self._training_graph if training else self._graph
        return nnx.merge(graph, self._structure.unflatten(named[name] for name in self._names))

    def weights_of(self, model: nnx.Module) -> Weights:
        """The arrays of a model. Those of frozen layers count as `stats`."""
        learned = nnx.All(nnx.Param, lambda path, _: not within(_name(path), self._freeze))
        return Weights(*map(_named, nnx.state(model, learned, ...)))

    def require_layers(self, layers: Sequence[str], flag: str) -> None:
        """Refuses any of `layers` that matches nothing in the model. `flag` is where the user named them."""
        for layer in map(str, layers):
            if not any(within(name, [layer]) for name in self._names):
                depth = layer.count(".") + 1
                known = dict.fromkeys(".".join(name.split(".")[:depth]) for name in self._names)
                raise Refusal(f"{flag} names {layer!r}, which is no layer of this model. {suggest(layer, known)}")


def replace_weights(
    weights: Weights, new: Mapping[str, np.ndarray], source: str, fresh: tuple[str, ...] = ()
) -> Weights:
    """`weights` with the arrays of `new`, which must match them all, bar the prefixes in `fresh`."""
    wanted = {name: array for name, array in weights.named().items() if not name.startswith(fresh)}
    unexpected = [name for name in new if name not in wanted and not name.startswith(fresh)]
    faults = [f"it has {name}, which this model lacks" for name in unexpected]
    for name, array in wanted.items():
        if name not in new:
            faults.append(f"it lacks {name}")
        elif new[name].shape != array.shape:
            faults.append(f"its {name} is {new[name].shape}, and this model's is {array.shape}")
    if faults:
        more = f", with {len(faults) - 1} more differences" if len(faults) > 1 else ""
        raise Refusal(f"{source} doesn't fit the model: {faults[0]}{more}. Set config.model to match it.")
    return weights.replacing({name: np.asarray(new[name], array.dtype) for name, array in wanted.items()})


def within(name: str, layers: Sequence[str]) -> bool:
    """Whether the weight or layer `name` is part of any of `layers`, which may have wildcards."""
    return any(fnmatchcase(f"{name}.", f"{layer}.*") for layer in layers)


def _use_running_averages(model: nnx.Module) -> list[str]:
    """Puts each of Flax's BatchNorms in inference mode, and returns their names."""
    names = []
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.BatchNorm):
            layer.use_running_average = True
            names.append(_name(path))
    return names


def _refuse_random_state(model: nnx.Module) -> None:
    """A step's randomness comes from the seed and the step alone, or a run could not resume exactly."""
    for name in _named(nnx.state(model, nnx.RngKey)):
        raise Refusal(
            f"the model keeps a random key in {name}, as nnx.Dropout does. "
            'Use `common.layers.dropout(x, rate, mode, "name")`, or draw from `mode.row_keys("name")`.'
        )


def _named(state: Any) -> Arrays:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(state)}


def _name(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))
