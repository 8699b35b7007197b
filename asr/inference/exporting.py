"""A speech model as an exported folder, and as an ONNX file."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from asr import models
from asr.decoding import stored
from asr.inference.recognizer import restore
from asr.pretrained.sources import model_folder, open_model
from common.exporting import folders as exports
from common.exporting.to_onnx import Signature, write_onnx
from common.io.console import log
from common.layers.mode import Mode
from common.layers.network import Weights


def as_folder(spec: str, folder: Path) -> list[Path]:
    model = open_model(spec)
    home = model_folder(spec)
    search = home and stored.read_search(home / stored.FOLDER)
    weights = model.weights(restore(model)[1])
    files = exports.write_export(folder, model.config, model.assets, weights.named())
    if search:
        stored.write_search(folder / stored.FOLDER, search, {})
        return [*files, folder / stored.FOLDER]
    shutil.rmtree(folder / stored.FOLDER, ignore_errors=True)  # That of an earlier export is another model's.
    return files


def as_onnx(spec: str, folder: Path) -> list[Path]:
    model = open_model(spec)
    home = model_folder(spec)
    frontend, network = restore(model)
    if model.config.hybrid.attention or (home and (home / stored.FOLDER).exists()):
        log.info("Note: the file gives CTC's log-probabilities. It has no attention decoder and no language model.")

    def emit(weights: Weights, _: Any, features: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        encoder = network.bind(weights)
        return jax.nn.log_softmax(encoder(features, lengths, Mode())), models.emitted(encoder, lengths)

    signature = Signature(
        inputs={"features": (f"batch, frames, {frontend.bins}", np.float32), "lengths": ("batch", np.int32)},
        outputs={"log_probs": f"batch, output_frames, {len(model.assets['symbols'])}", "output_lengths": "batch"},
        constraints=[f"frames >= {models.margin_of(network.bind(network.shapes)) + 1}"],
    )
    notes = {"features": model.config.features.to_dict(), **model.assets}
    return [write_onnx(folder, emit, model.weights(network), signature, notes)]
