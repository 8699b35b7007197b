"""Pretrained models, from disk or from the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from common.errors import Refusal

_FILE = "model.safetensors"


def is_hub_name(source: str) -> bool:
    """`owner/name`, unless that is on disk."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(".safetensors")
    return bool(shaped) and not Path(source).exists()


def has_cached_weights(source: str) -> bool:
    import huggingface_hub

    return is_hub_name(source) and isinstance(huggingface_hub.try_to_load_from_cache(source, _FILE), str)


def read_safetensors(source: str) -> dict[str, np.ndarray]:
    """`source` is a safetensors file, a folder with a model.safetensors, or a hub name."""
    path = Path(source).expanduser()
    if not path.is_file():
        found = _locate(source, _FILE)
        if found is None:
            raise Refusal(
                f"{source} holds neither a Keel model nor a {_FILE}, and no other weights can be read. "
                "Name a workdir, a safetensors file, or a hub name."
            )
        path = found
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise Refusal(f"can't read {path} as safetensors: {error}. Name a whole .safetensors file.") from error


def read_settings(source: str, file: str) -> dict[str, Any]:
    """A JSON file that comes with the weights. Empty if there is none."""
    if Path(source).expanduser().is_file():
        # Any file may lie beside config.json. Only the folder's own model is described by it.
        if Path(source).name != _FILE:
            return {}
        source = str(Path(source).parent)
    if (path := _locate(source, file)) is None:
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"can't read {path} as JSON: {error}. Copy it again.") from error
    if not isinstance(settings, dict):
        raise Refusal(f"{path} holds no JSON object. Copy it again.")
    return settings


def _locate(source: str, file: str) -> Path | None:
    if (folder := Path(source).expanduser()).is_dir():
        return folder / file if (folder / file).exists() else None
    if not is_hub_name(source):
        raise Refusal(f"there is no model at {source}. Name a workdir, a safetensors file, or a hub name.")
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    # The cache comes first, so that a compute node with no network does not wait for one.
    if cached := huggingface_hub.try_to_load_from_cache(source, file):
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(source, file))
    except Exception as error:  # Which kinds depends on the hub client's HTTP library.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise Refusal(
            f"{source} is not on disk, and its {file} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}).\n"
            "  Check the path or name. If this machine is offline, run once with --dry_run where there is a network."
        ) from error
