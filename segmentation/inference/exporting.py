"""A segmentation model as an exported folder, and as an ONNX file."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from common.data.batches import padded_size
from common.exporting import folders as exports
from common.exporting.to_onnx import Signature, files_in, save, write_onnx
from common.io.console import log
from common.layers.mode import Mode
from common.layers.network import Weights
from segmentation.images.bands import VAST, Bands
from segmentation.images.resolution import Resolution
from segmentation.inference import onnx_resizing
from segmentation.inference.predictor import Inference
from segmentation.inference.segmenter import restore
from segmentation.metrics.iou import answerable
from segmentation.pretrained.validation import open_model

_UNIT = 16  # Every padded side is a multiple of it.
_SIDES = sorted({padded_size(side) for side in range(_UNIT, 2**16 + 1, _UNIT)})


def as_folder(spec: str, folder: Path) -> list[Path]:
    model = open_model(spec)
    _, _, network = restore(model)
    weights = model.weights(network)
    return exports.write_export(folder, model.config, model.assets, weights.named())


def as_onnx(spec: str, folder: Path) -> list[Path]:
    model = open_model(spec)
    labels, padding, network = restore(model)
    bands = Bands.from_stored(model.config.data, model.assets)
    inference = Inference(**model.config.inference)
    if not inference.is_plain:
        log.info(f"Note: the file sees an image whole and once, where this model's own way is {inference}.")
    resolution = Resolution(**model.config.resolution)

    def padded_logits(weights: Weights, units: Mapping[str, Any], pixels: jax.Array) -> jax.Array:
        """It pads as Keel does, since a network's answer depends on what lies beyond the edge."""
        rows, height, width, _ = pixels.shape
        margins = [(0, 0), (0, _UNIT * units["down"] - height), (0, _UNIT * units["across"] - width)]
        inside = jnp.pad(jnp.ones((rows, height, width)), margins) > 0
        padded = jnp.where(inside[..., None], jnp.pad(pixels, [*margins, (0, 0)]), padding.image((1, 1)))
        logits = network.bind(weights)(padded, Mode(), inside)
        return answerable_logits(jax.lax.slice(logits, (0, 0, 0, 0), (rows, height, width, len(labels.names))))

    def answerable_logits(logits: jax.Array) -> jax.Array:
        return logits if labels.multi_label else answerable(logits, labels.ignore_index)

    def forward(weights: Weights, units: Mapping[str, Any], images: jax.Array, *working: jax.Array) -> jax.Array:
        pixels = _picked(images, bands) if bands.form else images.astype(float)
        if not working:
            return padded_logits(weights, units, pixels)
        logits = padded_logits(weights, units, onnx_resizing.resized_images(pixels, *working[0].shape))
        _, height, width, _ = images.shape
        return answerable_logits(onnx_resizing.resized_logits(logits, height, width, labels.multi_label))

    signature = _signature(bands, len(labels.names), resizes=not resolution.is_own)
    notes = {"classes": labels.names} | bands.assets()
    if labels.multi_label:
        notes["thresholds"] = model.assets["thresholds"]
    if resolution.is_own:
        write_onnx(folder, forward, model.weights(network), signature, notes)
        return files_in(folder)
    notes["resolution"] = dataclasses.asdict(resolution)
    with tempfile.TemporaryDirectory() as draft:
        written = onnx.load(write_onnx(Path(draft), forward, model.weights(network), signature, notes))
    onnx_resizing.compute_working_input(written, resolution)
    save(written, folder)
    return files_in(folder)


def _signature(bands: Bands, classes: int, resizes: bool) -> Signature:
    channels, dtype = (bands.form.bands, np.float32) if bands.form else (3, np.uint8)
    inputs: dict[str, tuple[str, Any]] = {"images": (f"batch, height, width, {channels}", dtype)}
    height, width = ("working_height", "working_width") if resizes else ("height", "width")
    if resizes:
        inputs[onnx_resizing.WORKING] = f"{height}, {width}", np.float32
    return Signature(
        inputs=inputs,
        outputs={"logits": f"batch, height, width, {classes}"},
        constraints=[f"{_UNIT}*down >= {height}", f"{_UNIT}*across >= {width}", "down >= 4", "across >= 4"],
        rounded={"down": (height, _SIDES, _UNIT), "across": (width, _SIDES, _UNIT)},
    )


def _picked(images: jax.Array, bands: Bands) -> jax.Array:
    """What `Bands.from_array` does: the model's bands, with their means where a pixel has no data."""
    if bands.picked:
        images = jnp.concatenate([jax.lax.slice_in_dim(images, band - 1, band, axis=3) for band in bands.picked], 3)
    missing = _any(~(abs(images) < VAST))
    for value in bands.no_data:
        marked = images == value
        missing |= ~_any(~marked) if bands.needs_every_band(value) else _any(marked)
    return jnp.where(missing, np.array(bands.mean, np.float32), images)


def _any(marks: jax.Array) -> jax.Array:
    """Over the bands. ONNX reduces no booleans."""
    return marks.astype(float).max(3, keepdims=True) > 0
