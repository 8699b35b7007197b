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
    folder = storage.open_path(output_dir)
    if not isinstance(folder, Path):
        raise Refusal(f"--output_dir={output_dir} is not on disk. Export to a folder, and copy that.")
    taken = [name for name in (MODEL, CONFIG, WEIGHTS, "decoder", "checkpoints") if (folder / name).exists()]
    if kind != "onnx" and taken and not is_export(folder):
        raise Refusal(f"{folder} holds a {taken[0]} that is not an export's. Choose another --output_dir.")
    claim_output(folder / MODEL, [], "--output_dir")
    devices.start("cpu")
    if kind == "onnx":
        files = [str(file) for file in as_onnx(model, folder)]
        text = f"Wrote {files[0]}. docs/export.md says what it takes."
    else:
        files = [str(file) for file in as_folder(model, folder)]
        text = f"The model is --model={folder}"
    return Outcome({"format": kind, "output_dir": str(folder), "files": files}, text)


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
