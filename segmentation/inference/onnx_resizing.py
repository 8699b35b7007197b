"""The working resolution inside an ONNX file, which takes images and gives logits at their own size.

A traced function can't round a free size by a scale. So it reads the working size off the shape of one more input,
`WORKING`, which `compute_working_input` then replaces with operators.
"""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from segmentation.images.resolution import Resolution

WORKING = "working_size"

_LEAST_PROBABILITY = 1e-30


def resized_images(images: jax.Array, height: int, width: int) -> jax.Array:
    """As `resolution.resized_image`, of float (rows, height, width, bands)."""
    rows = jnp.einsum("yh,bhwc->bywc", _box_weights(images.shape[1], height), images)
    return jnp.einsum("bywc,xw->bycx", rows, _box_weights(images.shape[2], width)).swapaxes(2, 3)


def resized_logits(logits: jax.Array, height: int, width: int, multi_label: bool) -> jax.Array:
    """The logits of the resized probabilities, since those are what Keel resizes."""

    def log_resized(probabilities: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(_bilinear(_bilinear(probabilities, height, 1), width, 2), _LEAST_PROBABILITY))

    if multi_label:
        return log_resized(jax.nn.sigmoid(logits)) - log_resized(jax.nn.sigmoid(-logits))
    return log_resized(jax.nn.softmax(logits))


def compute_working_input(model: onnx.ModelProto, resolution: Resolution) -> None:
    """Changes `model` to make its input `WORKING` from the shape of `images`, as `Resolution.shape_of` does."""
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: object) -> str:
        name = f"{WORKING}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def number(value: float) -> str:
        return op("Constant", value=numpy_helper.from_array(np.array([value], np.float64)))

    sides = op("Cast", op("Shape", "images", start=1, end=3), to=onnx.TensorProto.DOUBLE)
    scale = number(resolution.scale)
    if resolution.max_side:
        scale = op("Min", scale, op("Div", number(resolution.max_side), op("ReduceMax", sides)))
    working = op("Max", op("Round", op("Mul", sides, scale)), number(1))
    shape = op("Cast", working, to=onnx.TensorProto.INT64)
    nodes.append(helper.make_node("ConstantOfShape", [shape], [WORKING]))

    graph = model.graph
    graph.input.remove(next(one for one in graph.input if one.name == WORKING))
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)


def _centres(before: int, after: int) -> jax.Array:
    return (jnp.arange(after, dtype=float) + 0.5) * _step(before, after)


def _step(before: int, after: int) -> jax.Array:
    return jnp.asarray(before, float) / jnp.asarray(after, float)


def _box_weights(before: int, after: int) -> jax.Array:
    """(after, before): how much of each pixel lies under a box. One that is a pixel wide interpolates linearly."""
    reach = jnp.maximum(_step(before, after), 1) / 2
    centres = _centres(before, after)[:, None]
    edges = jnp.arange(before, dtype=float)
    weights = jnp.maximum(jnp.minimum(centres + reach, edges + 1) - jnp.maximum(centres - reach, edges), 0)
    return weights / weights.sum(1, keepdims=True)


def _bilinear(x: jax.Array, size: int, axis: int) -> jax.Array:
    places = jnp.maximum(_centres(x.shape[axis], size) - 0.5, 0)
    below = jnp.floor(places)
    shares = jnp.expand_dims(places - below, tuple(range(1, x.ndim - axis)))
    first = x.take(below.astype(int), axis, mode="clip")
    second = x.take(below.astype(int) + 1, axis, mode="clip")
    return first * (1 - shares) + second * shares
