"""Writes a JAX function as an ONNX model, whose inputs may have free sizes.

The function is traced with symbolic shapes, and each primitive becomes ONNX operators. So a model needs no second
definition. jax2onnx does this too, but holds Orbax to a version that Keel has left behind.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper

from common.exporting.to_onnx.graph import Graph
from common.exporting.to_onnx.primitives import translate
from common.io import storage
from common.io.errors import Refusal
from common.layers.network import Weights

FILE = "model.onnx"
EXTERNAL_DATA = "model.onnx.data"  # The weights, if they are too large for the file.
_OPSET = 18
_IR_VERSION = 8
_MOST_BYTES = 2**31 - 2**26  # Of weights, in a protocol buffer of at most 2 GiB.


class Signature(NamedTuple):
    """The inputs and outputs of the ONNX model. A size that is given as a name is free."""

    inputs: Mapping[str, tuple[str, Any]]  # By name: the shape, as "batch, frames, 40", and the dtype.
    outputs: Mapping[str, str]  # By name: the shape to declare.
    constraints: Sequence[str] = ()  # On the sizes, as "frames >= 400".
    # Sizes that follow from an input's, as (that size, steps, unit): the least step that reaches it, in units.
    rounded: Mapping[str, tuple[str, Sequence[int], int]] = {}


def write_onnx(
    folder: Path, function: Callable[..., Any], weights: Weights, signature: Signature, notes: Mapping[str, Any]
) -> Path:
    """Writes `function(weights, sizes, *inputs)` as `folder/model.onnx`, and returns that path.

    `sizes` has the signature's rounded sizes by name. Each of `notes` is stored as JSON in the model's metadata.
    """
    scope = jax.export.SymbolicScope(signature.constraints)
    graph = Graph()
    inputs = {
        name: jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for name, (shape, dtype) in signature.inputs.items()
    }
    for name, array in inputs.items():
        graph.add_input(name, array)
    for name, (source, steps, unit) in signature.rounded.items():
        graph.add_rounded_size(name, source, steps, unit)
    sizes = {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in signature.rounded}

    try:
        traced = jax.make_jaxpr(lambda weights, *arrays: function(weights, sizes, *arrays))(weights, *inputs.values())
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        cause = str(error).partition("\n")[0]
        raise Refusal(
            f"the model can't be traced with free sizes: {cause}\n"
            "  docs/research.md says how to write one that can. Or use --format=safetensors."
        ) from error

    stored = [graph.constant(array, path[-1].key) for path, array in jax.tree.leaves_with_path(weights)]
    results = translate(graph, traced, [*stored, *inputs])
    outputs = []
    for (name, shape), result, array in zip(signature.outputs.items(), results, traced.out_avals, strict=True):
        graph.output(result, name)
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(array.dtype))
        dimensions = [int(text) if text.isdigit() else text for text in shape.split(", ")]
        outputs.append(helper.make_tensor_value_info(name, kind, dimensions))

    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph.finish(outputs), opset_imports=opsets, ir_version=_IR_VERSION, producer_name="keel")
    helper.set_model_props(model, {name: json.dumps(value) for name, value in notes.items()})
    save(model, folder)
    return folder / FILE


def save(model: onnx.ModelProto, folder: Path) -> None:
    """Writes `FILE`, and `EXTERNAL_DATA` if it needs that. They replace any earlier model's."""
    size = sum(
        math.prod(one.dims) * helper.tensor_dtype_to_np_dtype(one.data_type).itemsize for one in model.graph.initializer
    )
    with storage.writing(folder / FILE):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            onnx.save(model, Path(draft, FILE), save_as_external_data=size > _MOST_BYTES, location=EXTERNAL_DATA)
            for file in files_in(Path(draft))[1:]:  # onnx lets only their owner read the weights.
                shutil.copymode(Path(draft, FILE), file)
            for file in files_in(folder):
                file.unlink()
            for file in reversed(files_in(Path(draft))):  # The model comes last, so that it never lacks its weights.
                file.replace(folder / file.name)


def files_in(folder: Path) -> list[Path]:
    """Those of the ONNX model there."""
    return [folder / name for name in (FILE, EXTERNAL_DATA) if (folder / name).exists()]
