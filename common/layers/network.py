"""A model as pure functions of named arrays, which is the form that the engine works with.

NNX transforms cost Python time on each call, so a model is split once and only rebuilt in a trace.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from common.io.errors import Refusal, suggest
from common.layers import BatchNorm
from common.layers.lora import DOWN, WRAPPED, Lora, add_adapters, is_adapter, task_layers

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

    def only(self, names: Collection[str]) -> Arrays:
        return {name: array for name, array in self.named().items() if name in names}

    def without(self, names: Collection[str]) -> "Weights":
        return Weights(*({name: array for name, array in part.items() if name not in names} for part in self))

    def adding(self, frozen: Arrays) -> "Weights":
        return Weights(self.params, self.stats | frozen)


class Network(Generic[Model]):
    """A model's structure, without its weights. `shapes` has their shapes and dtypes."""

    def __init__(
        self,
        build: Callable[[nnx.Rngs], Model],
        freeze: Sequence[str] = (),
        freeze_statistics: Sequence[str] = (),
        lora: Lora | None = None,
    ) -> None:
        """`freeze` names the layers that are not trained, as "backbone.stem" or "rnns.*.norm".

        In the layers of `freeze_statistics`, only BatchNorm's running statistics are frozen.
        With `lora`, all is frozen but the adapters and the layers that are trained whole.
        """
        self._build = build
        self._freeze = freeze
        self.lora = lora
        model = nnx.eval_shape(lambda: self._model(nnx.Rngs(0)))
        self._whole = self._whole_layers(model)
        for path, layer in nnx.iter_modules(model):
            if isinstance(layer, BatchNorm):
                layer.frozen = not self._learns(_name(path)) or within(_name(path), freeze_statistics)
        self._training_graph = nnx.graphdef(model)
        self.flax_norms = _use_running_averages(model)
        self._graph, state = nnx.split(model)
        self._structure: Any = jax.tree.structure(state)
        self._names = list(_named(state))
        self.shapes = self.weights_of(model)
        self.frozen = frozenset(_named(nnx.state(model, nnx.Param)).keys() - self.shapes.params.keys())
        self.base = self.frozen if lora else frozenset()  # What a workdir stores once, and not in each checkpoint.
        self.adapted = [name.removesuffix(DOWN) for name in self._names if name.endswith(DOWN)]
        _refuse_random_state(model)
        self.require_layers(freeze, "--freeze")
        self.require_layers(freeze_statistics, "config.freeze_statistics")
        if lora:
            self._require_adapters(lora)
        if not self.shapes.params:
            raise Refusal("--freeze leaves nothing to train. Name fewer layers.")

    @property
    def size(self) -> int:
        """The number of trainable parameters."""
        return sum(math.prod(param.shape) for param in self.shapes.params.values())

    def initial_weights(self, seed: int, leaving_out: Collection[str] = ()) -> Weights:
        """Random weights as NumPy arrays, which are the same on every platform."""

        def draw(seed: jax.Array) -> Weights:
            # This generator compiles in a fraction of the time of the default one.
            model = self._model(nnx.Rngs(jax.random.key(seed, impl="unsafe_rbg")))
            return self.weights_of(model).without(leaving_out)

        with jax.default_device(jax.local_devices(backend="cpu")[0]):  # Its numbers differ by platform.
            return jax.device_get(jax.jit(draw)(np.uint32(seed)))

    def bind(self, weights: Weights, *, training: bool = False) -> Model:
        """The model with these weights. Only Flax's BatchNorm heeds `training`: Keel's layers are told by `Mode`."""
        named = weights.named()
        graph = self._training_graph if training else self._graph
        return nnx.merge(graph, self._structure.unflatten(named[name] for name in self._names))

    def weights_of(self, model: nnx.Module) -> Weights:
        """The arrays of a model. Those of frozen layers count as `stats`."""
        learned = nnx.All(nnx.Param, lambda path, _: self._learns(_name(path)))
        return Weights(*map(_named, nnx.state(model, learned, ...)))

    def merged(self) -> "Network[Model]":
        """The network of the model as it is opened, which has any adapters merged into its kernels."""
        return Network(self._build) if self.lora else self

    def require_layers(self, layers: Sequence[str], flag: str) -> None:
        """Refuses any of `layers` that matches nothing in the model. `flag` is where the user named them."""
        for layer in map(str, layers):
            if not any(within(name, [layer]) for name in self._names):
                depth = layer.count(".") + 1
                known = dict.fromkeys(".".join(name.split(".")[:depth]) for name in self._names)
                raise Refusal(f"{flag} names {layer!r}, which is no layer of this model. {suggest(layer, known)}")

    def _model(self, rngs: nnx.Rngs) -> Model:
        model = self._build(rngs)
        if self.lora:
            wanted = self.lora.layers or ["*"]
            spared = [*self._freeze, *self._whole_layers(model)]
            add_adapters(model, self.lora, lambda name: within(name, wanted) and not within(name, spared), rngs)
        return model

    def _whole_layers(self, model: Model) -> list[str]:
        """Those whose own weights learn, unless they are in `freeze`."""
        return [*task_layers(model), *self.lora.whole] if self.lora else ["*"]

    def _learns(self, name: str) -> bool:
        return (is_adapter(name) or within(name, self._whole)) and not within(name, self._freeze)

    def _require_adapters(self, lora: Lora) -> None:
        self.require_layers(lora.layers, "config.lora.layers")
        self.require_layers(lora.whole, "config.lora.whole")
        rule = "Adapters go on Dense and nnx.Linear layers that are neither in --freeze nor trained whole."
        for layer in lora.layers:
            if not any(within(f"{name}.kernel", [layer]) for name in self.adapted):
                raise Refusal(
                    f"config.lora.layers names {layer!r}, which has nothing to adapt. Leave it out.\n  {rule}"
                )
        if not self.adapted:
            raise Refusal(f"this model has nothing to adapt. Set --config.lora.rank=0, or freeze less.\n  {rule}")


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
    return ".".join(str(part) for part in path if part != WRAPPED)
