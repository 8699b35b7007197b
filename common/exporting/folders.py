"""An exported model: a folder with a workdir's `model.json` and `config.json`, and the weights as safetensors."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from common.cli.command import Outcome
from common.config.values import fields
from common.hardware import devices
from common.io import storage
from common.io.errors import Refusal
from common.io.files import claim_output
from common.layers.network import Arrays
from common.runs.checkpoint import FORMAT
from common.runs.workdir import CONFIG, MODEL, WEIGHTS, read_json, read_model_file

Writer = Callable[[str, Path], list[Path]]  # (--model, the folder) -> the files written.

_OF_THE_RUN = "workdir", "init_from_pretrained_model", "data.root", "wandb.project"


def is_export(folder: storage.AnyPath) -> bool:
    return (folder / MODEL).is_file() and "weights_sha256" in read_model_file(folder)


def export(model: str, output_dir: str, kind: str, as_folder: Writer, as_onnx: Writer) -> Outcome:
    """What both tasks' commands do. An earlier export is replaced, and no other file is."""
    if not isinstance(folder := storage.open_path(output_dir), Path):
        raise Refusal(f"--output_dir={output_dir} is not on disk. Export to a folder, and copy that.")
    taken = [name for name in (MODEL, CONFIG, WEIGHTS, "decoder", "checkpoints") if (folder / name).exists()]
    if kind != "onnx" and taken and not is_export(folder):
        raise Refusal(f"{folder} holds a {taken[0]} that is not an export's. Choose another --output_dir.")
    claim_output(folder / MODEL, [], "--output_dir")
    devices.start("cpu")
    files = list(map(str, (as_onnx if kind == "onnx" else as_folder)(model, folder)))
    text = (
        f"Wrote {files[0]}. docs/export.md says what it takes." if kind == "onnx" else f"The model is --model={folder}"
    )
    return Outcome({"format": kind, "output_dir": str(folder), "files": files}, text)


def write_export(
    folder: Path, config: ConfigDict, assets: dict[str, Any], arrays: Arrays, paths: Sequence[str]
) -> list[Path]:
    """`paths` are the fields that name the user's files. They are emptied, since an export is for others."""
    config, values = ConfigDict(config.to_dict()), dict(fields(config))
    config.update_from_flattened_dict({name: type(values[name])() for name in (*_OF_THE_RUN, *paths) if name in values})
    weights = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    record = {"format": FORMAT, "weights_sha256": hashlib.sha256(weights).hexdigest(), "assets": assets}
    # The record goes first, so that a folder which is cut short is known for an export, and for a damaged one.
    files = {MODEL: json.dumps(record, indent=1).encode(), CONFIG: json.dumps(config.to_dict(), indent=1).encode()}
    for name, contents in (files | {WEIGHTS: weights}).items():
        storage.write_file(folder / name, contents)
    return [folder / name for name in (*files, WEIGHTS)]


def read_weights(folder: storage.AnyPath) -> Arrays:
    try:
        contents = (folder / WEIGHTS).read_bytes()
    except OSError as error:
        raise Refusal(f"can't read {folder / WEIGHTS}: {error.strerror}. Copy or export the model again.") from error
    if hashlib.sha256(contents).hexdigest() != read_json(folder / MODEL)["weights_sha256"]:
        raise Refusal(f"{folder / WEIGHTS} is damaged, or is another model's. Copy or export the model again.")
    try:
        return safetensors.numpy.load(contents)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:  # The last two: a type that NumPy lacks.
        raise Refusal(f"can't read {folder / WEIGHTS} as safetensors: {error}. Export the model again.") from error
