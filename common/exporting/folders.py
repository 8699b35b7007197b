"""An exported model: a folder with a workdir's `model.json` and `config.json`, and the weights as safetensors."""

import copy
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from common.config.declarations import Code, fields_of
from common.config.values import fields, pieces_in, to_json
from common.hardware import devices
from common.io import storage
from common.io.errors import Refusal
from common.io.files import claim_output
from common.io.outcome import Outcome
from common.layers.network import Arrays
from common.runs.checkpoint import FORMAT
from common.runs.stored import is_export
from common.runs.workdir import CONFIG, MODEL, WEIGHTS

Writer = Callable[[str, Path], list[Path]]  # (--model, the folder) -> the files written.


def export(model: str, output_dir: str, kind: str, as_folder: Writer, as_onnx: Writer) -> Outcome:
    """Runs an `export` command with the task's two writers. It replaces an earlier export, and no other file."""
    folder = claim_folder(output_dir, kind)
    devices.start("cpu")
    write = as_onnx if kind == "onnx" else as_folder
    return outcome(kind, folder, write(model, folder))


def claim_folder(output_dir: str, kind: str) -> Path:
    """Refuses a folder where an export in the format `kind` would replace, or be mixed with, another model's files."""
    folder = storage.open_path(output_dir)
    if not isinstance(folder, Path):
        raise Refusal(f"--output_dir={output_dir} is not on disk. Export to a folder, and copy that.")
    if kind == "safetensors":
        taken = [name for name in (MODEL, CONFIG, WEIGHTS, "decoder", "checkpoints") if (folder / name).exists()]
        if taken and not is_export(folder):
            raise Refusal(f"{folder} holds a {taken[0]} that is not an export's. Choose another --output_dir.")
    elif kind != "onnx" and folder.is_dir() and any(folder.iterdir()):
        raise Refusal(f"{folder} is not empty, and {kind} would read what is there. Choose another --output_dir.")
    claim_output(folder / MODEL, [], "--output_dir")
    return folder


def outcome(kind: str, folder: Path, files: Sequence[Path]) -> Outcome:
    """What an `export` command prints."""
    if kind == "onnx":
        text = f"Wrote {' and '.join(map(str, files))}. docs/export.md says what it takes."
    else:
        text = f"The model is --model={folder}"
    return Outcome({"format": kind, "output_dir": str(folder), "files": list(map(str, files))}, text)


def write_export(
    folder: Path, config: ConfigDict, assets: dict[str, Any], arrays: Arrays, paths: Sequence[str] = ()
) -> list[Path]:
    """Writes the folder, and returns its files. `paths` are any undeclared fields that name the user's files."""
    weights = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    record = {"format": FORMAT, "weights_sha256": hashlib.sha256(weights).hexdigest(), "assets": assets}
    # The record goes first, so that a folder which is cut short is known for an export, and for a damaged one.
    files = {
        MODEL: json.dumps(record, indent=1).encode(),
        CONFIG: json.dumps(_shareable(config, paths), indent=1).encode(),
        WEIGHTS: weights,
    }
    for name, contents in files.items():
        storage.write_file(folder / name, contents)
    return [folder / name for name in files]


def _shareable(config: ConfigDict, paths: Sequence[str]) -> dict[str, Any]:
    """The config as JSON, without the user's paths and without the pieces that only training uses."""
    config = copy.deepcopy(config)
    declared = fields_of(config)
    private = [*paths, *(name for name, field in declared.items() if field.private)]

    def replace(name: str, value: Any) -> None:
        section, _, leaf = name.rpartition(".")
        parent = config[section] if section else config
        with parent.ignore_type():
            parent[leaf] = value

    for name, field in declared.items():
        if field.code is Code.TRAINING and any(f"{one}.".startswith(f"{name}.") for one in pieces_in(config)):
            replace(name, "own" if isinstance(field.default, str) else field.default)
    for name, value in list(fields(config)):
        if name in private:
            replace(name, "" if value is None else type(value)())
    return to_json(config)
