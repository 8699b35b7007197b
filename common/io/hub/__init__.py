"""Pretrained models, from disk or from the Hugging Face hub.

A hub name is `owner/name`, or `owner/name@revision` with a branch, a tag or a commit. A file in the hub's cache
is used as it is, so that a compute node needs no network.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from common.io import files, json_checks
from common.io.errors import Refusal
from common.io.hub.torch_files import read_state_dict

_INDEX = ".index.json"  # It lists the shards of a large model.
WEIGHT_FILES = "model.safetensors", "pytorch_model.bin", f"model.safetensors{_INDEX}", f"pytorch_model.bin{_INDEX}"
_TORCH_SUFFIXES = ".bin", ".pt", ".pth"
WEIGHT_SUFFIXES = ".safetensors", *_TORCH_SUFFIXES
_SETTINGS_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_RECHECK_SECONDS = 3


def is_hub_name(source: str) -> bool:
    """`owner/name` or `owner/name@revision`, unless that is on disk."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", source)
    is_file_name = source.endswith((".safetensors", "/pytorch_model.bin"))
    return bool(shaped) and not is_file_name and not Path(source).exists()


def has_cached_weights(source: str) -> bool:
    """Whether `source` is a hub name whose weights need no download."""
    return _cached_weights(source) is not None


def read_weights(source: str) -> dict[str, np.ndarray]:
    """A pretrained model's arrays, by their names in its files.

    `source` is a safetensors or PyTorch file, a folder with one of `WEIGHT_FILES`, or a hub name.
    """
    path = Path(source).expanduser()
    if path.is_file():
        folder = str(path.parent)
    else:
        folder = source
        path = _cached_weights(source) or _find_weights(source)
    if not path.name.endswith(_INDEX):
        return _read_file(path)
    arrays: dict[str, np.ndarray] = {}
    for name in _shard_names(path):
        shard = _locate(folder, name)
        if shard is None:
            raise Refusal(f"{source} lacks {name}, which its {path.name} lists. Copy it again.")
        arrays |= _read_file(shard)
    return arrays


def read_extra_weights(source: str, stem: str) -> dict[str, np.ndarray]:
    """Those of a file beside the model's own, such as an adapter's. Empty if there is none."""
    path = _locate(source, f"{stem}.safetensors") or _locate(source, f"{stem}.bin")
    return _read_file(path) if path else {}


read_safetensors = read_weights  # Its earlier name.


def read_settings(source: str, file: str) -> dict[str, Any]:
    """A JSON file that comes with the weights. Empty if there is none."""
    if Path(source).expanduser().is_file():
        # Any file may lie beside config.json. Only the folder's own model is described by it.
        if Path(source).name not in WEIGHT_FILES:
            return {}
        source = str(Path(source).parent)
    path = _locate(source, file)
    return _read_json(path) if path else {}


def _read_file(path: Path) -> dict[str, np.ndarray]:
    if path.suffix in _TORCH_SUFFIXES:
        return read_state_dict(path)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise Refusal(f"can't read {path} as safetensors: {error}. Name a whole .safetensors file.") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json_checks.parse(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"can't read {path}: {error}. Copy it again.") from error


def _shard_names(index: Path) -> list[str]:
    shards = _read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(re.fullmatch(r"\w[\w.-]*", str(name)) for name in shards.values()):
        raise Refusal(f"{index} has no weight_map that names files beside it. Copy it again.")
    return sorted({str(name) for name in shards.values()})


def _cached_weights(source: str) -> Path | None:
    if is_hub_name(source):
        for file in WEIGHT_FILES:
            cached = _from_cache(source, file)
            if isinstance(cached, str):
                return Path(cached)
    return None


def _find_weights(source: str) -> Path:
    """The first of `WEIGHT_FILES` that `source` has, downloaded if need be."""
    cached_config = _from_cache(source, "config.json") if is_hub_name(source) else None
    for file in WEIGHT_FILES:
        path = _locate(source, file)
        if path:
            break
    else:
        raise Refusal(
            f"{source} holds neither a Keel model nor a model.safetensors or pytorch_model.bin. "
            "Name a workdir, a file of weights, or a hub name, which may end in @REVISION."
        )
    if isinstance(cached_config, str) and Path(cached_config).parent != path.parent:
        # The branch has moved on. The cache now answers for its new commit, where a job offline will look for these.
        for file in _SETTINGS_FILES:
            _locate(source, file)
    return path


def _locate(source: str, file: str) -> Path | None:
    """The local path of one of the model's files, downloaded if need be. None if the model has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).exists() else None
    if not is_hub_name(source):
        raise Refusal(f"there is no model at {source}. Name a workdir, a file of weights, or a hub name.")
    cached = _from_cache(source, file)
    if isinstance(cached, str):
        return Path(cached)
    known_absent = cached is not None
    if known_absent and not _has_appeared(source, file):
        return None
    return _download(source, file)


def _split(source: str) -> tuple[str, str]:
    """The repository and the revision."""
    repository, _, revision = source.partition("@")
    return repository, revision or "main"


def _from_cache(source: str, file: str) -> object:
    """The file's path, None if the hub was never asked, or a marker if it had no such file."""
    import huggingface_hub

    repository, revision = _split(source)
    marker = None
    for cache in _caches():
        found = huggingface_hub.try_to_load_from_cache(repository, file, cache, revision)
        if isinstance(found, str):
            return found
        marker = marker or found
    return marker


def _caches() -> list[Path]:
    """The hub client's own, and Keel's if that is read-only. Downloads go to the last."""
    from huggingface_hub import constants

    usual = Path(constants.HF_HUB_CACHE)
    return [usual] if files.can_write(usual) else [usual, files.cache_dir("hub")]


def _has_appeared(source: str, file: str) -> bool:
    """Whether the hub now has a file that it once lacked.

    It makes one short try, where a download would retry for a minute on a node with no network.
    """
    import huggingface_hub

    repository, revision = _split(source)
    url = huggingface_hub.hf_hub_url(repository, file, revision=revision)
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=_RECHECK_SECONDS)
    except Exception:  # It is still absent, or the hub can't be reached.
        return False
    return True


def _download(source: str, file: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, revision = _split(source)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision, cache_dir=_caches()[-1]))
    except Exception as error:  # Which kinds depends on the hub client's HTTP library.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise Refusal(
            f"{source} is not on disk, and its {file} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}).\n  {_advice(error)}"
        ) from error


def _advice(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return "The model is gated. Accept its terms on its hub page, and set HF_TOKEN to a token of that account."
    if isinstance(error, RepositoryNotFoundError):
        return "Check the path or name. If the model is private, set HF_TOKEN to a token that may read it."
    if isinstance(error, RevisionNotFoundError):
        return "It has no such revision. After the @, name one of its branches, tags or commits."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}. Set HF_HOME to a folder that you can write, with room for the model."
    return "Check the path or name. If this machine is offline, run once with --dry_run where there is a network."
