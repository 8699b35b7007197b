"""Quantises an ONNX model to int8, and measures it beside the float32 one.

Matrix products run in int8, with each input's scale measured as it runs, so no calibration data is needed.
Convolutions keep their kernels as int8 and run in float32, since onnxruntime's fast integer ones need calibration.
Only weights are quantised: a spectrum spans too many decibels for 8 bits.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from common.exporting import folders, to_onnx
from common.exporting.to_onnx.graph import weights_in
from common.hardware.capacity import cores
from common.io import storage
from common.io.console import log
from common.io.outcome import Outcome

Run = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]  # An ONNX model's inputs by name -> its outputs.
Trial = Callable[[Run], dict[str, float]]  # Runs a model on some inputs, and returns any rates, by their usual names.


def export(model: str, folder: Path, as_onnx: folders.Writer, trial: Trial) -> Outcome:
    """Runs an `export` command that has `--quantize`."""
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        plain = Path(draft)
        as_onnx(model, plain)
        quantize(plain, folder)
        forms = {"float32": measure(plain, trial, "float32"), "int8": measure(folder, trial, "int8")}
    written = folders.outcome("onnx", folder, to_onnx.files_in(folder))
    lines = [f"{name}: {_described(figures)}" for name, figures in forms.items()]
    records = {name: {key.lower(): value for key, value in figures.items()} for name, figures in forms.items()}
    return Outcome(written.data | records, "\n".join([*lines, written.text]))


def quantize(source: Path, folder: Path) -> None:
    """From the model in the folder `source`."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(source / to_onnx.FILE)
    weights = weights_in(model.graph)
    fixed = []
    for node in model.graph.node:
        node.name = node.output[0]
        if node.op_type == "MatMul" and node.input[1] not in weights:
            fixed.append(node.name)
    with tempfile.TemporaryDirectory(dir=source) as draft:
        file = Path(draft, to_onnx.FILE)
        logging.disable(logging.WARNING)  # It advises an optimiser that would only fold constants.
        try:
            quantize_dynamic(
                model,
                file,
                nodes_to_exclude=fixed,
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                weight_type=QuantType.QInt8,
                reduce_range=True,  # Without VNNI, an x86 processor's sums of full 8-bit products overflow.
                use_external_data_format=True,
            )
        finally:
            logging.disable(logging.NOTSET)
        model = onnx.load(file)
    _shrink_kernels(model.graph)
    to_onnx.save(model, folder)


def measure(folder: Path, trial: Trial, name: str) -> dict[str, Any]:
    """The model's `bytes`, the `seconds` that the trial spent in it, and the trial's scores."""
    import onnxruntime

    log.info(f"Running the {name} model.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(folder / to_onnx.FILE, options, providers=["CPUExecutionProvider"])
    times = []

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        began = time.perf_counter()
        outputs = session.run(None, dict(inputs))
        times.append(time.perf_counter() - began)
        return outputs

    scores = trial(run)
    return {"bytes": sum(file.stat().st_size for file in to_onnx.files_in(folder)), "seconds": sum(times), **scores}


def _described(figures: Mapping[str, Any]) -> str:
    rates = [f"{name} {rate:.2%}" for name, rate in figures.items() if name not in ("bytes", "seconds")]
    return ", ".join([f"{figures['bytes'] / 1e6:,.1f} MB", f"{figures['seconds']:,.2f} s", *rates])


def _shrink_kernels(graph: onnx.GraphProto) -> None:
    """Stores each convolution's kernel as int8, with a scale for each output. A runtime expands it as it loads."""
    kernels = {node.input[1] for node in graph.node if node.op_type == "Conv"} & weights_in(graph)
    for tensor in [one for one in graph.initializer if one.name in kernels]:
        name = tensor.name
        kernel = numpy_helper.to_array(tensor)
        largest = np.abs(kernel).max(tuple(range(1, kernel.ndim)), keepdims=True)
        scale = np.maximum(largest / 127, np.finfo(np.float32).tiny)
        tensor.CopyFrom(numpy_helper.from_array(np.round(kernel / scale).astype(np.int8), f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}_scale"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}_float", f"{name}_scale"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [f"{name}_int8"], [f"{name}_float"], to=onnx.TensorProto.FLOAT))
