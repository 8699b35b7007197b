"""wav2vec 2.0, XLS-R, MMS, HuBERT and WavLM, as `transformers` has them."""

import math

import numpy as np
from ml_collections import ConfigDict

from asr.pretrained.huggingface.family import Family, Settings, require_assumed, to_keel, to_torch
from common.io.errors import Refusal
from common.layers.network import Arrays

_CLASSES = {"wav2vec2": "Wav2Vec2ForCTC", "hubert": "HubertForCTC", "wavlm": "WavLMForCTC"}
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
_CONVOLUTIONS = "conv_dim", "conv_kernel", "conv_stride"
_ASSUMED = {"hidden_act": "gelu", "feat_extract_activation": "gelu", "add_adapter": False, "conv_pos_batch_norm": False}
_PRETRAINING = "masked_spec_embed", "quantizer.", "project_q.", "project_hid."
_IN_EACH_LAYER = {
    "attention.q_proj": "attention.query",
    "attention.k_proj": "attention.key",
    "attention.v_proj": "attention.value",
    "attention.out_proj": "attention.out",
    "attention.gru_rel_pos_linear": "gate.project",
    "attention.gru_rel_pos_const": "gate.gain",
    "layer_norm": "attention_norm",
    "feed_forward.intermediate_dense": "expand",
    "feed_forward.output_dense": "contract",
    "final_layer_norm": "mlp_norm",
    "adapter_layer.norm": "adapter.norm",
    "adapter_layer.linear_1": "adapter.contract",
    "adapter_layer.linear_2": "adapter.expand",
}
_NAMES = {
    "feature_extractor.conv_layers.#.conv": "extractor.layers.#.conv",
    "feature_extractor.conv_layers.#.layer_norm": "extractor.layers.#.norm",
    "feature_projection.layer_norm": "projection.layers.0",
    "feature_projection.projection": "projection.layers.1",
    "encoder.pos_conv_embed.conv.parametrizations.weight.original0": "positions.weight_g",
    "encoder.pos_conv_embed.conv.parametrizations.weight.original1": "positions.weight_v",
    "encoder.pos_conv_embed.conv": "positions",
    "encoder.layer_norm": "norm",
    "encoder.layers.0.attention.rel_attn_embed.weight": "distances.embedding",
    **{f"encoder.layers.#.{theirs}": f"layers.#.{ours}" for theirs, ours in _IN_EACH_LAYER.items()},
    "lm_head": "output",
}


def read_config(name: str, theirs: Settings, audio: Settings, config: ConfigDict) -> None:
    require_assumed(name, theirs, _ASSUMED)
    model = config.model
    model.update({ours: theirs[field] for ours, field in _FIELDS.items()})
    model.convolutions = tuple(zip(*(theirs[field] for field in _CONVOLUTIONS), strict=True))
    if theirs["model_type"] == "hubert":
        model.projection_norm = theirs.get("feat_proj_layer_norm", True)
    if theirs["model_type"] == "wavlm":
        model.update(relative_buckets=theirs["num_buckets"], relative_distance=theirs["max_bucket_distance"])
    elif model.norm_first:  # Their other layers pass over this option.
        model.adapter_width = theirs.get("adapter_attn_dim") or 0

    rate = audio.get("sampling_rate", 16000)
    strides = theirs["conv_stride"]
    reach = 1 + sum((size - 1) * math.prod(strides[:n]) for n, size in enumerate(theirs["conv_kernel"]))  # In samples.
    kind = "waveform" if audio.get("do_normalize", True) else "raw"
    config.features.update(kind=kind, sample_rate=rate, window_ms=1000 * reach / rate)


def write_config(name: str, config: ConfigDict) -> tuple[Settings, Settings]:
    model = config.model
    theirs = {field: model[ours] for ours, field in _FIELDS.items()}
    theirs |= dict(zip(_CONVOLUTIONS, zip(*model.convolutions, strict=True), strict=True))
    theirs["mask_time_prob"] = 0.0  # Keel keeps no embedding for masked frames.
    kind = "wav2vec2"  # A HuBERT that has the norm is the same network.
    if not model.projection_norm:
        kind = "hubert"
        theirs["feat_proj_layer_norm"] = False
    if model.relative_buckets:
        kind = "wavlm"
        theirs |= {"num_buckets": model.relative_buckets, "max_bucket_distance": model.relative_distance}
    if model.adapter_width:
        theirs["adapter_attn_dim"] = model.adapter_width
    misplaced_adapters = model.adapter_width and (kind == "wavlm" or not model.norm_first)
    if misplaced_adapters or (kind == "wavlm" and not model.projection_norm):
        raise Refusal(f"no class of transformers has all the options of {name}'s config.model. Use --format=onnx.")

    audio = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "processor_class": "Wav2Vec2Processor",
        "feature_size": 1,
        "sampling_rate": config.features.sample_rate,
        "do_normalize": config.features.kind == "waveform",
        "return_attention_mask": True,
    }
    return theirs | {"model_type": kind, "architectures": [_CLASSES[kind]]}, audio


def read_weights(saved: Arrays, theirs: Settings, model: ConfigDict) -> Arrays:
    bare = {name.removeprefix(f"{theirs['model_type']}."): array for name, array in saved.items()}
    arrays = to_keel({name: array for name, array in bare.items() if not name.startswith(_PRETRAINING)}, _NAMES)
    if {"positions.weight_g", "positions.weight_v"} <= arrays.keys():  # The weight norm is folded in.
        length = arrays.pop("positions.weight_g")
        direction = arrays.pop("positions.weight_v")
        arrays["positions.kernel"] = (length * direction / _lengths(direction)).T
    for name, array in arrays.items():
        if name.endswith(".conv.kernel"):
            arrays[name] = array.reshape(-1, array.shape[-1])
        if name.endswith(".gate.gain"):
            arrays[name] = array.ravel()
    return arrays


def write_weights(arrays: Arrays, theirs: Settings, model: ConfigDict) -> Arrays:
    arrays = dict(arrays)
    direction = arrays.pop("positions.kernel").T
    arrays |= {"positions.weight_g": _lengths(direction), "positions.weight_v": direction}
    for number, (channels, size, _) in enumerate(model.convolutions):
        name = f"extractor.layers.{number}.conv.kernel"
        arrays[name] = arrays[name].reshape(size, -1, channels)
    for name, array in arrays.items():
        if name.endswith(".gate.gain"):
            arrays[name] = array.reshape(1, -1, 1, 1)
    saved = to_torch(arrays, _NAMES)
    prefix = f"{theirs['model_type']}."
    return {name if name.startswith("lm_head") else prefix + name: array for name, array in saved.items()}


def _lengths(kernel: np.ndarray) -> np.ndarray:
    """Of each tap of an (outputs, inputs, taps) kernel."""
    return np.sqrt(np.square(kernel).sum((0, 1), keepdims=True))


FAMILY = Family(tuple(_CLASSES), True, read_config, write_config, read_weights, write_weights)
