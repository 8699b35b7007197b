"""Reads the CTC models that `transformers` saved, from a folder or the hub, and writes them for it.

`NAME:fra` is a multilingual model, such as MMS, with that language's adapters and symbols.
"""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from asr.pretrained.huggingface import parakeet, tokens, wav2vec2
from asr.pretrained.huggingface.family import Family
from asr.pretrained.recipes import RECIPES
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import BLANK, Vocabulary
from common.config.declarations import PACKAGED
from common.config.pieces import shown
from common.config.recipes import load_recipe
from common.io import hub, storage
from common.io.errors import Refusal
from common.runs import workdir
from common.runs.stored import StoredModel

FAMILIES = {"wav2vec2": wav2vec2.FAMILY, "fastconformer": parakeet.FAMILY}  # By `config.model.name`.


def is_huggingface(spec: str) -> bool:
    source, _ = _split(spec)
    path = Path(source).expanduser()
    if hub.is_hub_name(source):
        return not Path(path.parts[0]).is_dir()  # `runs/mispelt` is no reason to ask the hub.
    if path.suffix in hub.WEIGHT_SUFFIXES and not path.is_dir():
        return path.is_file()
    is_keel = (path / workdir.MODEL).exists() or (path / "checkpoints").exists()
    return not is_keel and any((path / name).is_file() for name in ("config.json", *hub.WEIGHT_FILES))


def language_of(spec: str) -> str:
    """The language that `spec` chooses of a multilingual model, or ""."""
    return _split(spec)[1] if is_huggingface(spec) else ""


def open_pretrained(spec: str, *, weights: bool = True, to_fine_tune: bool = False) -> StoredModel:
    """A model that has only been pretrained, and so has no symbols, is good for nothing but `to_fine_tune`."""
    source, language = _split(spec)
    theirs = hub.read_settings(source, "config.json")
    name, family = _family_of(source, theirs.get("model_type"))
    config = load_recipe(str(PACKAGED / Path(RECIPES[name]).name))
    config.precision = "float32"  # So that its numbers are PyTorch's on any device.

    has_ctc = any(kind.endswith("ForCTC") for kind in theirs.get("architectures") or ["ForCTC"])
    adapter = _adapter(source, language)
    if "lm_head.bias" in adapter:  # config.json has the size of the default language's.
        theirs |= {"vocab_size": len(adapter["lm_head.bias"])}
    vocabulary = tokens.read(source, theirs, language) if has_ctc or language else None
    if not (vocabulary or to_fine_tune):
        raise Refusal(
            f"{spec} has no vocab.json or tokenizer.json, or no CTC layer, so it can't transcribe. Copy that file "
            f"there, or fine-tune it: python -m asr.train --init_from_pretrained_model={spec}."
        )
    audio = hub.read_settings(source, "preprocessor_config.json")
    audio = audio or hub.read_settings(source, "processor_config.json").get("feature_extractor", {})
    try:
        family.read_config(spec, theirs, audio, config)
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(f"the config.json of {spec} is incomplete or damaged, at {error}. Copy it again.") from error

    arrays = {}
    if weights:
        saved = hub.read_weights(source) | adapter
        try:
            arrays = family.read_weights(saved, theirs, config.model)
        except (KeyError, ValueError) as error:
            raise Refusal(f"the weights of {spec} don't fit its config.json, at {error}. Copy it again.") from error
    if vocabulary is None:
        vocabulary = Vocabulary((BLANK,))
        if weights:
            arrays |= {"output.kernel": np.zeros((config.model.width, 1)), "output.bias": np.zeros(1)}
    config.tokens.kind = vocabulary.kind
    config.text.update(dataclasses.asdict(Normalizer(**config.text).sparing(vocabulary.spellings)))
    return StoredModel(spec, config, vocabulary.assets(), arrays)


def write_pretrained(model: StoredModel, vocabulary: Vocabulary, folder: Path) -> list[Path]:
    """Writes a folder for `from_pretrained`, with its processor, and returns the files."""
    config = model.config
    if config.model.name not in FAMILIES:
        raise Refusal(
            f"{model.name} is a {shown(config.model.name)} model, and transformers has only Keel's "
            f"{' and '.join(FAMILIES)}. Use --format=onnx."
        )
    family = FAMILIES[config.model.name]
    theirs, audio = family.write_config(model.name, config)
    theirs |= {"vocab_size": len(vocabulary), "pad_token_id": vocabulary.blank, "dtype": "float32"}
    settings = {"config.json": theirs, "preprocessor_config.json": audio}
    settings |= tokens.files(model.name, vocabulary, by_character=family.by_character)
    files = {name: json.dumps(values, indent=1).encode() for name, values in settings.items()}

    encoder = {name: array for name, array in model.arrays.items() if not name.startswith("speller.")}
    saved = family.write_weights(encoder, theirs, config.model)
    contiguous = {name: np.asarray(array, order="C") for name, array in saved.items()}
    files["model.safetensors"] = safetensors.numpy.save(contiguous, metadata={"format": "pt"})
    for name, contents in files.items():
        storage.write_file(folder / name, contents)
    return [folder / name for name in files]


def _split(spec: str) -> tuple[str, str]:
    """The model, and the language that follows its colon, if any."""
    found = re.fullmatch(r"(.+):(\w[\w-]*)", spec)
    if not found or Path(spec).expanduser().exists():
        return spec, ""
    return found[1], found[2]


def _family_of(source: str, kind: str | None) -> tuple[str, Family]:
    for name, family in FAMILIES.items():
        if kind in family.kinds:
            return name, family
    what = f"is a {kind} model" if kind else "has no config.json that names its kind"
    known = ", ".join(kind for family in FAMILIES.values() for kind in family.kinds)
    raise Refusal(f"{source} {what}. Name the --workdir of a run, or the folder or hub name of one of: {known}.")


def _adapter(source: str, language: str) -> dict[str, np.ndarray]:
    """The weights that are a language's own. They replace those of the model's default language."""
    if not language:
        return {}
    tokens.require_language(source, language)
    arrays = hub.read_extra_weights(source, f"adapter.{language}")
    if not arrays:
        raise Refusal(f"{source} lacks adapter.{language}.safetensors. Copy it there, or leave out :{language}.")
    return arrays
