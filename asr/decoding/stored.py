"""The decoder that is kept with a model: `decoder/decoder.json`, beside copies of the files that it names."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from asr.decoding.options import LM_WORDS, WEIGHTS, Joint, Search
from common.io import json_checks, storage
from common.io.errors import Refusal
from common.io.files import cache_dir, claim_output

FOLDER = "decoder"
RECORD = "decoder.json"
REPLACES_JOINT = "a stored decoder takes the place of this hybrid's joint search. Compare it with --decoder=joint."
_FORMAT = 1
_FILES = {"lm": "arpa", "lexicon": "txt"}  # The fields of a search that name a file, with its suffix.


def choose_joint(
    choice: str, model_folder: storage.AnyPath | None, changes: dict[str, Any], own: Joint | None
) -> Joint | None:
    """The joint search, if that is what `--decoder` and the other flags mean. `own` is the model's."""
    ctc_flags = changes.keys() - {"beam", "ctc_weight"}
    if choice != "joint" and "ctc_weight" not in changes:
        has_stored = model_folder and (model_folder / FOLDER / RECORD).exists()
        if own is None or choice != "auto" or ctc_flags or has_stored:
            return None
        return dataclasses.replace(own, **changes)
    if own is None:
        raise Refusal(
            "a joint search needs an attention decoder, and this model has none. "
            "Leave out --decoder=joint and --ctc_weight."
        )
    if ctc_flags or choice not in ("auto", "joint"):
        flag = f"--{min(ctc_flags)}" if ctc_flags else f"--decoder={choice}"
        raise Refusal(f"{flag} is for a search of CTC alone. Leave it out, or else --decoder=joint and --ctc_weight.")
    return dataclasses.replace(own, **changes)


def choose_search(choice: str, model_folder: storage.AnyPath | None, changes: dict[str, Any]) -> Search | None:
    """What `--decoder` means, with the `changes` of the other flags. None is greedy decoding."""
    if choice == "greedy":
        if changes:
            raise Refusal(f"--{next(iter(changes))} is for a beam search. Leave it out, or leave out --decoder=greedy.")
        return None
    if choice == "auto":
        search = read_search(model_folder / FOLDER) if model_folder else None
        if search is None and not changes:
            return None
    elif choice == "beam":
        search = None
    else:
        search = read_search(storage.open_path(choice))
        if search is None:
            raise Refusal(
                f"--decoder={choice} names no folder with a {RECORD}. Use auto, greedy, beam, joint or such a folder."
            )
    search = dataclasses.replace(search or Search(), **changes)
    lm_flags = changes.keys() & set(WEIGHTS)
    if lm_flags and not search.lm:
        raise Refusal(f"--{min(lm_flags)} needs a language model. Name one with --lm.")
    return search


def read_search(folder: storage.AnyPath) -> Search | None:
    """None if `folder` holds no decoder."""
    record = _read_record(folder)
    if record is None:
        return None
    try:
        fields = dict(record["search"])
        for name in _FILES:
            if fields[name] not in ("", LM_WORDS):
                fields[name] = str(_on_disk(folder / fields[name]))
        fields["hotwords"] = tuple(fields["hotwords"])
        return Search(**fields)
    except (OSError, ValueError, Refusal) as error:
        raise _damaged(folder, error) from error


def read_notes(folder: storage.AnyPath) -> dict[str, Any] | None:
    """What was stored beside the settings, or None if there is no decoder."""
    return (_read_record(folder) or {}).get("notes")


def claim(folder: storage.AnyPath) -> None:
    """Refuses a place that can't be written, before any time is spent."""
    if isinstance(folder, Path):
        claim_output(folder / RECORD, [], "--output_dir")


def write_search(folder: storage.AnyPath, search: Search, notes: dict[str, Any]) -> None:
    """A file is named after its contents, so the old decoder is whole until the new record replaces it."""
    fields = dataclasses.asdict(search)
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        old = _files_named(folder)
        for name in _FILES:
            if fields[name] not in ("", LM_WORDS):
                fields[name] = _store_file(folder, name, _read_source(fields[name]))
        record = {"format": _FORMAT, "search": fields, "notes": notes}
        storage.write_file(folder / RECORD, json.dumps(record, indent=1).encode())
        for file in old - _files_named(folder):
            storage.remove_file(folder / file)


def store_lm(folder: storage.AnyPath, data: bytes) -> Path:
    """Stores a language model ahead of the record that will name it. Returns its path, or that of a local copy."""
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return _on_disk(folder / _store_file(folder, "lm", data))


def _store_file(folder: storage.AnyPath, kind: str, data: bytes) -> str:
    name = f"{kind}-{hashlib.sha256(data).hexdigest()[:12]}.{_FILES[kind]}"
    if data.startswith(b"\x1f\x8b"):  # gzip's magic number.
        name += ".gz"
    storage.write_file(folder / name, data)
    return name


def _read_source(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}. Put it back, then run the same command.") from error


def _files_named(folder: storage.AnyPath) -> set[str]:
    """The files that `write_search` stored for the present record. Any other is the user's, and is never removed."""
    try:
        fields = (_read_record(folder) or {})["search"]
        return {fields[name] for name in _FILES if fields[name].startswith(f"{name}-") and "/" not in fields[name]}
    except (Refusal, KeyError):
        return set()


def _read_record(folder: storage.AnyPath) -> dict[str, Any] | None:
    try:
        record = json_checks.parse((folder / RECORD).read_bytes())
        json_checks.require_like(record, {"format": 0})
        if record["format"] != _FORMAT:
            raise Refusal(f"{folder} has format {record['format']}, and this Keel reads {_FORMAT}. Upgrade Keel.")
        _check(record)
        return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, json_checks.Invalid) as error:
        raise _damaged(folder, error) from error


def _check(record: dict[str, Any]) -> None:
    json_checks.require_like(record, {"search": {"lm": "", "lexicon": "", "hotwords": []}})
    json_checks.require_like_where_given(record, {"notes": {}})
    json_checks.require_arguments(record["search"], Search, "search")


def _damaged(folder: storage.AnyPath, error: Exception) -> Refusal:
    return Refusal(f"the decoder in {folder} is damaged ({error}). Remove it and tune again, or add --decoder=greedy.")


def _on_disk(path: storage.AnyPath) -> Path:
    """Itself, or for a file in a bucket a cached copy."""
    if isinstance(path, Path):
        return path
    copy = cache_dir("decoders") / path.name
    if not copy.exists():
        storage.write_file(copy, path.read_bytes())
    return copy
