"""A speech model as an exported folder, as an ONNX file, and as a folder for `transformers`."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from asr import models
from asr.decoding import stored
from asr.inference.graph_features import features_of
from asr.inference.recognizer import restore
from asr.pretrained import huggingface
from asr.pretrained.sources import model_folder, open_model, vocabulary_of
from common.exporting import folders as exports
from common.exporting.to_onnx import Signature, files_in, write_onnx
from common.io.console import log
from common.layers.mode import Mode
from common.layers.network import Weights
from common.runs.stored import StoredModel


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


def as_transformers(spec: str, folder: Path) -> list[Path]:
    model = open_model(spec)
    model = model._replace(arrays=model.weights(restore(model)[1]).named())
    _note_what_is_left_out(spec, model)
    return huggingface.write_pretrained(model, vocabulary_of(model), folder)


def as_onnx(spec: str, folder: Path, audio_input: bool = False) -> list[Path]:
    """With `audio_input`, the file takes samples, and computes its features."""
    model = open_model(spec)
    frontend, network = restore(model)
    _note_what_is_left_out(spec, model)

    def emit(weights: Weights, _: Any, inputs: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        features, lengths = features_of(frontend, inputs, lengths) if audio_input else (inputs, lengths)
        encoder = network.bind(weights)
        return jax.nn.log_softmax(encoder(features, lengths, Mode())), models.emitted(encoder, lengths)

    signature = Signature(
        inputs={"features": (f"batch, frames, {frontend.bins}", np.float32), "lengths": ("batch", np.int32)},
        outputs={"log_probs": f"batch, output_frames, {len(model.assets['symbols'])}", "output_lengths": "batch"},
        constraints=[f"frames >= {models.margin_of(network.bind(network.shapes)) + 1}"],
    )
    if audio_input:
        inputs = {"audio": ("batch, samples", np.float32), "lengths": ("batch", np.int32)}
        signature = signature._replace(inputs=inputs, constraints=())
    notes = {"features": model.config.features.to_dict(), **model.assets}
    write_onnx(folder, emit, model.weights(network), signature, notes)
    return files_in(folder)


def _note_what_is_left_out(spec: str, model: StoredModel) -> None:
    home = model_folder(spec)
    if model.config.hybrid.attention or (home and (home / stored.FOLDER).exists()):
        log.info("Note: the export gives CTC's outputs. It has no attention decoder and no language model.")
