"""Low-rank adapters (LoRA; Hu et al., 2021): a frozen kernel W acts as W + A @ B * alpha / rank."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from common.layers import Dense, Repeated, random_kernel
from common.ops import conv
from common.ops.recompute import costly

# How the names of an adapter's weights end. They lie beside the `kernel` of their layer.
DOWN = ".lora_a"  # (..., inputs, rank)
UP = ".lora_b"  # (..., rank, outputs)
WRAPPED = "lora_base"  # It is left out of names, so that a weight has the same one with and without an adapter.

_LINEAR = Dense, nnx.Linear  # Not their subclasses, which may do anything with the product.


class Lora(NamedTuple):
    """The fields of `config.lora`."""

    rank: int
    alpha: float
    layers: Sequence[str] = ()
    whole: Sequence[str] = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Adapted(nnx.Module):
    """A linear layer with an adapter. The two stay apart, so that no gradient has the kernel's size."""

    def __init__(self, layer: Dense | nnx.Linear, lora: Lora, *, rngs: nnx.Rngs) -> None:
        *stacked, inputs, outputs = layer.kernel.shape
        self.lora_base = layer
        self.lora_a = random_kernel(rngs, (*stacked, inputs, lora.rank), 1 / (3 * inputs))
        self.lora_b = nnx.Param(jnp.zeros((*stacked, lora.rank, outputs)))
        self.scale = lora.scale

    def __call__(self, x: jax.Array) -> jax.Array:
        # The gradient then needs only the kernel itself, and keeps no copy of it in the type of x.
        y = jax.checkpoint(lambda x: self.lora_base(x))(x)
        narrow = conv.pointwise(x.astype(y.dtype), self.lora_a[...].astype(y.dtype)) * self.scale
        return costly(y + conv.pointwise(narrow, self.lora_b[...].astype(y.dtype)))  # Or both terms would be kept.

    @property
    def kernel(self) -> jax.Array:
        """The merged one, for a model that reads it rather than call the layer."""
        return self.lora_base.kernel[...] + self.lora_a[...] @ self.lora_b[...] * self.scale

    def __getattr__(self, name: str) -> Any:
        """The layer's other attributes, such as `bias`."""
        if name.startswith(("_", "lora_")):
            raise AttributeError(name)
        return getattr(self.lora_base, name)


def task_layers(model: nnx.Module) -> Sequence[str]:
    """The layers that belong to the task and not to pretraining, and so are trained whole.

    A model may list them as `task_layers`. Otherwise they are all but its `backbone`, or else its `output`.
    """
    if hasattr(model, "task_layers"):
        return model.task_layers
    if hasattr(model, "backbone"):
        return [str(name) for name in nnx.state(model) if name != "backbone"]
    return ["output"]


def add_adapters(model: nnx.Module, lora: Lora, is_wanted: Callable[[str], bool], rngs: nnx.Rngs) -> None:
    """Adapts each linear layer whose kernel's name `is_wanted`, in place.

    One that is tied to another is left alone, since merging its adapter would change both.
    """
    modules = list(nnx.iter_modules(model))
    uses = collections.Counter(id(value) for _, module in modules for value in vars(module).values())
    for path, parent in modules:
        if isinstance(parent, Repeated):
            parent.frozen = True
        for name, layer in list(vars(parent).items()):
            can_adapt = type(layer) in _LINEAR and uses[id(layer)] == uses[id(layer.kernel)] == 1
            if can_adapt and is_wanted(".".join(map(str, (*path, name, "kernel")))):
                setattr(parent, name, Adapted(layer, lora, rngs=rngs))


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def merge(arrays: dict[str, Any], scale: float) -> None:
    """Adds each adapter to its kernel, and removes it. It works in place, so that memory holds one model."""
    for layer in [name.removesuffix(DOWN) for name in arrays if name.endswith(DOWN)]:
        kernel = arrays[f"{layer}.kernel"]
        merged = arrays.pop(layer + DOWN) @ (arrays.pop(layer + UP) * scale)
        merged += kernel
        arrays[f"{layer}.kernel"] = np.asarray(merged, kernel.dtype)


def mean_adapters(each: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Adapters whose product is the mean of these models' products. Their rank is the sum of the ranks."""
    mean = {}
    for name in filter(is_adapter, each[0]):
        factors = [adapters[name] for adapters in each]
        mean[name] = np.concatenate(factors, -1) if name.endswith(DOWN) else np.concatenate(factors, -2) / len(each)
    return mean
