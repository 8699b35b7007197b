"""Reads a wav2vec 2.0 model that `transformers` saved, from a folder or the hub."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from asr.text.normalizer import Normalizer
from asr.text.vocabulary import BLANK, Vocabulary
from common.config.declarations import PACKAGED
from common.config.recipes import load_recipe
from common.io import hub
from common.io.errors import Refusal
from common.layers.network import Arrays
from common.runs import workdir
from common.runs.stored import StoredModel

_FIELDS = {
    "conv_bias": "conv_bias",
    "conv_norm": "feat_extract_norm",
    "position_size": "num_conv_pos_embeddings",
    "position_groups": "num_conv_pos_embedding_groups",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "hidden": "intermediate_size",
    "norm_first": "do_stable_layer_norm",
    "epsilon": "layer_norm_eps",
}
_ASSUMED = {"hidden_act": "gelu", "feat_extract_activation": "gelu", "add_adapter": False, "adapter_attn_dim": None}
_PRETRAINING = "masked_spec_embed", "quantizer.", "project_q.", "project_hid."
_RENAMES = {
    r"^feature_extractor\.conv_layers(\.\d+)\.(layer_)?": r"extractor.layers\1.",
    r"^feature_projection\.layer_norm": "projection.layers.0",
    r"^feature_projection\.projection": "projection.layers.1",
    r"^encoder\.pos_conv_embed\.conv": "positions",
    r"^encoder\.layer_norm": "norm",
    r"^encoder\.": "",
    "final_layer_norm": "mlp_norm",
    "layer_norm": "attention_norm",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    r"feed_forward\.intermediate_dense": "expand",
    r"feed_forward\.output_dense": "contract",
    "^lm_head": "output",
    r"parametrizations\.weight\.original0": "weight_g",
    r"parametrizations\.weight\.original1": "weight_v",
}


def is_huggingface(spec: str) -> bool:
    path = Path(spec).expanduser()
    if hub.is_hub_name(spec):
        return not Path(path.parts[0]).is_dir()  # `runs/mispelt` is no reason to ask the hub.
    if path.suffix in hub.WEIGHT_SUFFIXES and not path.is_dir():
        return path.is_file()
    is_keel = (path / workdir.MODEL).exists() or (path / "checkpoints").exists()
    return not is_keel and any((path / name).is_file() for name in ("config.json", *hub.WEIGHT_FILES))


def open_wav2vec2(spec: str, *, weights: bool = True, to_fine_tune: bool = False) -> StoredModel:
    """A model that has only been pretrained, and so has no symbols, is good for nothing but `to_fine_tune`."""
    theirs = hub.read_settings(spec, "config.json")
    config = load_recipe(str(PACKAGED / "wav2vec2.py"))
    config.precision = "float32"  # So that its numbers are PyTorch's on any device.
    vocabulary = _vocabulary(spec, theirs) if _is_supported(spec, theirs) else None
    if not (vocabulary or to_fine_tune):
        raise Refusal(
            f"{spec} has no vocab.json or no CTC layer, so it can't transcribe. Copy its vocab.json there, "
            f"or fine-tune it: python -m asr.train --init_from_pretrained_model={spec}."
        )
    audio = hub.read_settings(spec, "preprocessor_config.json")
    audio = audio or hub.read_settings(spec, "processor_config.json").get("feature_extractor", {})
    try:
        config.model.update({ours: theirs[name] for ours, name in _FIELDS.items()})
        shapes = tuple(zip(theirs["conv_dim"], theirs["conv_kernel"], theirs["conv_stride"], strict=True))
        config.model.convolutions = shapes
        rate = audio.get("sampling_rate", 16000)
        # A frame's receptive field, in samples.
        reach = 1 + sum((size - 1) * int(np.prod(theirs["conv_stride"][:n])) for n, (_, size, _) in enumerate(shapes))
        kind = "waveform" if audio.get("do_normalize", True) else "raw"
        config.features.update(kind=kind, sample_rate=rate, window_ms=1000 * reach / rate)
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(f"the config.json of {spec} is incomplete or damaged, at {error}. Copy it again.") from error
    arrays = _convert(hub.read_weights(spec)) if weights else {}
    if vocabulary is None:
        vocabulary = Vocabulary((BLANK,))
        if weights:
            arrays |= {"output.kernel": np.zeros((config.model.width, 1)), "output.bias": np.zeros(1)}
    config.text.update(dataclasses.asdict(Normalizer().sparing(vocabulary.symbols)))
    return StoredModel(spec, config, vocabulary.assets(), arrays)


def _is_supported(spec: str, theirs: dict[str, Any]) -> bool:
    """Whether it has a CTC layer. It refuses any other model than the one that Keel builds."""
    kind = theirs.get("model_type")
    if kind != "wav2vec2":
        what = f"is a {kind} model" if kind else "has no config.json that names its kind"
        raise Refusal(f"{spec} {what}. Name a wav2vec2 model's folder or hub name, or the --workdir of a run.")
    for name, value in _ASSUMED.items():
        if theirs.get(name, value) != value:
            raise Refusal(f"{spec} has {name}={theirs[name]}, and Keel builds only {value}. Choose another model.")
    return "Wav2Vec2ForCTC" in (theirs.get("architectures") or ["Wav2Vec2ForCTC"])


def _vocabulary(spec: str, theirs: dict[str, Any]) -> Vocabulary | None:
    places = hub.read_settings(spec, "vocab.json")
    if not places:
        return None
    size = theirs.get("vocab_size", len(places))
    blank = theirs.get("pad_token_id") or 0
    if not all(type(place) is int and 0 <= place < size for place in [*places.values(), blank]):
        raise Refusal(f"the vocab.json of {spec} doesn't number the model's {size} outputs. Use the model's own.")
    space = hub.read_settings(spec, "tokenizer_config.json").get("word_delimiter_token") or "|"
    space = space.get("content") if isinstance(space, dict) else space
    symbols = {place: " " if symbol == space else symbol for symbol, place in places.items()} | {blank: BLANK}
    return Vocabulary(tuple(symbols.get(place, f"<{place}>") for place in range(size)), blank)


def _convert(saved: dict[str, np.ndarray]) -> Arrays:
    """To Keel's names and layouts."""
    named = {}
    for name, array in saved.items():
        name = name.removeprefix("wav2vec2.")
        if not name.startswith(_PRETRAINING):
            for old, new in _RENAMES.items():
                name = re.sub(old, new, name)
            named[name] = np.asarray(array, np.float32)
    if {"positions.weight_g", "positions.weight_v"} <= named.keys():  # The weight norm is folded in.
        length = named.pop("positions.weight_g")
        direction = named.pop("positions.weight_v")
        named["positions.weight"] = length * direction / np.sqrt(np.square(direction).sum((0, 1), keepdims=True))
    arrays = {}
    for name, array in named.items():
        layer, _, leaf = name.rpartition(".")
        if leaf == "weight":  # PyTorch has (outputs, inputs, taps).
            leaf = "scale" if array.ndim == 1 else "kernel"
            array = array.T
            if layer.endswith(".conv"):
                array = array.reshape(-1, array.shape[-1])
        arrays[f"{layer}.{leaf}"] = array
    return arrays
