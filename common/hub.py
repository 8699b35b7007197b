"""Pretrained weights, from disk or from the Hugging Face hub."""

import re
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from common.errors import Refusal

_FILE = "model.safetensors"


def read_safetensors(source: str) -> dict[str, np.ndarray]:
    """`source` is a safetensors file, a folder with a model.safetensors, or a hub name."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _FILE
        if not path.exists():
            raise Refusal(
                f"{source} holds neither a Keel model nor a {_FILE}, and no other weights can be read. "
                "Name a workdir, a safetensors file, or a hub name."
            )
    elif not path.exists():
        path = _download(source)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise Refusal(f"can't read {path} as safetensors: {error}. Name a whole .safetensors file.") from error


def _download(name: str) -> Path:
    import huggingface_hub

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.endswith(".safetensors"):
        raise Refusal(f"there is no model at {name}. Name a workdir, a safetensors file, or a hub name.")
    # The cache comes first, so that a compute node with no network does not wait for one.
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, _FILE), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(name, _FILE))
    except Exception as error:  # Which kinds depends on the hub client's HTTP library.
        raise Refusal(
            f"{name} is not on disk, and its {_FILE} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}).\n"
            "  Check the path or name. If this machine is offline, run once with --dry_run where there is a network."
        ) from error
