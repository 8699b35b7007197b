"""Layer-wise learning-rate decay: the nearer a layer is to the input, the more slowly it learns."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from flax import nnx

from common.io.errors import Refusal, suggest
from common.layers import Repeated
from common.layers.network import Network, within

_FIELD = "config.layer_decay.layers"


def layer_rates(network: Network, rate: float, layers: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """For each weight of `layers`, its share of the learning rate: `rate` in the last, `rate ** 2` in the one before.

    `layers` run from the input on, and are by default the model's `layer_order`. Each item of a list counts as a layer.
    So does each block of a `Repeated`, whose stacked weights get a share for each slice.
    """
    if rate == 1:
        return {}
    model = network.bind(network.shapes)
    layers = layers or getattr(model, "layer_order", ())
    if not layers:
        raise Refusal(f"config.layer_decay.rate needs this model's layers. Name them in {_FIELD}, from the input on.")
    modules = {".".join(map(str, path)): module for path, module in nnx.iter_modules(model) if path}
    in_order = [part for layer in layers for part in _parts(str(layer), modules)]

    rates = {}
    depth = 0  # Of the layers between this one and the output.
    for layer in reversed(in_order):
        module = modules[layer]
        blocks = module.count if isinstance(module, Repeated) else 1
        shares = (rate ** np.arange(depth + blocks, depth, -1)).astype(np.float32)
        depth += blocks
        for name, like in network.shapes.params.items():
            if not within(name, [layer]):
                continue
            if name in rates:
                raise Refusal(f"{_FIELD} takes in {name} twice. Name each layer once.")
            rates[name] = shares.reshape(-1, *[1] * (like.ndim - 1)) if blocks > 1 else shares[0]
    return rates


def _parts(layer: str, modules: Mapping[str, nnx.Module]) -> Iterator[str]:
    """The layer itself, or the items of a list, however deeply lists are nested."""
    if layer not in modules:
        known = [name for name in modules if name.count(".") <= layer.count(".")]
        raise Refusal(f"{_FIELD} names {layer!r}, which is no layer of this model. {suggest(layer, known)}")
    module = modules[layer]
    if not isinstance(module, nnx.List):
        yield layer
        return
    for number in range(len(module)):
        if f"{layer}.{number}" in modules:  # A list may hold functions too.
            yield from _parts(f"{layer}.{number}", modules)
