"""Parakeet with a CTC layer, as `transformers` has it.

Two of its parts are folded into their neighbours: the scale of the subsampler's output, and the bias of each
depthwise convolution, which a BatchNorm follows.
"""

import math

import numpy as np
from ml_collections import ConfigDict

from asr.audio.features import PREEMPHASIS, build_frontend
from asr.pretrained.huggingface.family import Family, Settings, require_assumed, to_keel, to_torch
from common.io.errors import Refusal
from common.layers.network import Arrays

_FIELDS = {
    "subsampling": "subsampling_factor",
    "conv_channels": "subsampling_conv_channels",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "hidden": "intermediate_size",
    "kernel_size": "conv_kernel_size",
}
_ASSUMED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "attention_bias": True,
    "convolution_bias": True,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_IN_EACH_BLOCK = {
    "norm_feed_forward1": "before.norm",
    "feed_forward1.linear1": "before.expand",
    "feed_forward1.linear2": "before.contract",
    "norm_self_att": "attention.norm",
    "self_attn.q_proj": "attention.heads.query",
    "self_attn.k_proj": "attention.heads.key",
    "self_attn.v_proj": "attention.heads.value",
    "self_attn.o_proj": "attention.heads.out",
    "self_attn.relative_k_proj": "attention.heads.distance",
    "self_attn": "attention.heads",
    "norm_conv": "convolution.norm",
    "conv.pointwise_conv1": "convolution.gated",
    "conv.depthwise_conv": "convolution",
    "conv.norm": "convolution.batch_norm",
    "conv.pointwise_conv2": "convolution.project",
    "norm_feed_forward2": "after.norm",
    "feed_forward2.linear1": "after.expand",
    "feed_forward2.linear2": "after.contract",
    "norm_out": "norm",
}
_NAMES = {
    "encoder.subsampling.layers.0": "subsampler.convs.0",
    "encoder.subsampling.layers.2": "subsampler.convs.1",
    "encoder.subsampling.layers.3": "subsampler.pointwise.0",
    "encoder.subsampling.layers.5": "subsampler.convs.2",
    "encoder.subsampling.layers.6": "subsampler.pointwise.1",
    "encoder.subsampling.linear": "subsampler.project",
    **{f"encoder.layers.#.{theirs}": f"#.{ours}" for theirs, ours in _IN_EACH_BLOCK.items()},
    "ctc_head": "output",
}
_POINTWISE = "convolution.gated.kernel", "convolution.project.kernel"  # Theirs are convolutions of one tap.


def read_config(name: str, theirs: Settings, audio: Settings, config: ConfigDict) -> None:
    encoder = theirs["encoder_config"]
    require_assumed(name, encoder, _ASSUMED)
    config.model.update({ours: encoder[field] for ours, field in _FIELDS.items()})
    config.tokens.size = theirs["vocab_size"] - 1

    rate = audio.get("sampling_rate", 16000)
    config.features.update(sample_rate=rate, mels=encoder["num_mel_bins"])
    config.features.window_ms = 1000 * audio.get("win_length", 400) / rate
    config.features.hop_ms = 1000 * audio.get("hop_length", 160) / rate
    require_assumed(name, audio, {"n_fft": build_frontend(**config.features).fft_size, "preemphasis": PREEMPHASIS})


def write_config(name: str, config: ConfigDict) -> tuple[Settings, Settings]:
    features = config.features
    if (
        features.convention != "nemo"
        or features.mels % config.model.subsampling
        or config.model.attention != "relative"
    ):
        raise Refusal(
            "transformers' Parakeet has NeMo's features, mels that its subsampling divides, and relative attention. "
            f"{name} differs. Use --format=onnx."
        )
    encoder = {field: config.model[ours] for ours, field in _FIELDS.items()}
    encoder |= {"model_type": "parakeet_encoder", "num_mel_bins": features.mels, "scale_input": False, **_ASSUMED}
    frontend = build_frontend(**features)
    audio = {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "processor_class": "ParakeetProcessor",
        "feature_size": features.mels,
        "sampling_rate": features.sample_rate,
        "win_length": frontend.window,
        "hop_length": frontend.hop,
        "n_fft": frontend.fft_size,
        "preemphasis": PREEMPHASIS,
        "return_attention_mask": True,
    }
    return {"model_type": "parakeet_ctc", "architectures": ["ParakeetForCTC"], "encoder_config": encoder}, audio


def read_weights(saved: Arrays, theirs: Settings, model: ConfigDict) -> Arrays:
    arrays = to_keel({name: one for name, one in saved.items() if not name.endswith("num_batches_tracked")}, _NAMES)
    scale = math.sqrt(model.width) if theirs["encoder_config"].get("scale_input", True) else 1
    _read_subsampler(arrays, model, scale)
    if "output.kernel" in arrays:
        arrays["output.kernel"] = arrays["output.kernel"][0]

    for half, numbers in _halves(model).items():
        blocks = [_read_block(_take(arrays, f"{number}.")) for number in numbers]
        for name in set().union(*blocks):
            arrays[f"{half}.blocks.{name}"] = np.stack([block[name] for block in blocks])
    return arrays


def write_weights(arrays: Arrays, theirs: Settings, model: ConfigDict) -> Arrays:
    arrays = dict(arrays)
    _write_subsampler(arrays, model)
    arrays["output.kernel"] = arrays["output.kernel"][None]

    for half, numbers in _halves(model).items():
        stacked = _take(arrays, f"{half}.blocks.")
        for place, number in enumerate(numbers):
            block = _write_block({name: stack[place] for name, stack in stacked.items()})
            arrays |= {f"{number}.{name}": array for name, array in block.items()}
    return to_torch(arrays, _NAMES)


def _read_subsampler(arrays: Arrays, model: ConfigDict, scale: float) -> None:
    convs = [f"subsampler.convs.{number}" for number in range(model.subsampling.bit_length() - 1)]
    arrays["subsampler.bias"] = np.stack([arrays.pop(f"{conv}.bias") for conv in convs])
    for conv in convs:
        arrays[f"{conv}.kernel"] = arrays[f"{conv}.kernel"].swapaxes(0, 1)
    for number in range(len(convs) - 1):
        arrays[f"subsampler.pointwise.{number}.kernel"] = arrays[f"subsampler.pointwise.{number}.kernel"][0, 0]
    # They flatten (channels, frequencies), and Keel (frequencies, channels).
    kernel = arrays["subsampler.project.kernel"].reshape(model.conv_channels, -1, model.width)
    arrays["subsampler.project.kernel"] = scale * kernel.swapaxes(0, 1).reshape(-1, model.width)
    arrays["subsampler.project.bias"] = scale * arrays["subsampler.project.bias"]


def _write_subsampler(arrays: Arrays, model: ConfigDict) -> None:
    biases = arrays.pop("subsampler.bias")
    for number, bias in enumerate(biases):
        conv = f"subsampler.convs.{number}"
        arrays |= {f"{conv}.kernel": arrays[f"{conv}.kernel"].swapaxes(0, 1), f"{conv}.bias": bias}
    for number in range(len(biases) - 1):
        arrays[f"subsampler.pointwise.{number}.kernel"] = arrays[f"subsampler.pointwise.{number}.kernel"][None, None]
    kernel = arrays["subsampler.project.kernel"].reshape(-1, model.conv_channels, model.width)
    arrays["subsampler.project.kernel"] = kernel.swapaxes(0, 1).reshape(-1, model.width)


def _read_block(block: Arrays) -> Arrays:
    for name in _POINTWISE:
        block[name] = block[name][0]
    block["convolution.kernel"] = block["convolution.kernel"][:, None]
    block["convolution.batch_norm.mean"] = block["convolution.batch_norm.mean"] - block.pop("convolution.bias")
    biases = [block.pop("attention.heads.bias_u"), block.pop("attention.heads.bias_v")]
    block["attention.heads.bias"] = np.stack(biases)[:, :, None]
    # Their sines and cosines alternate. Keel has the cosines first.
    distance = block["attention.heads.distance.kernel"]
    block["attention.heads.distance.kernel"] = np.concatenate([distance[1::2], distance[::2]])
    return block


def _write_block(block: Arrays) -> Arrays:
    for name in _POINTWISE:
        block[name] = block[name][None]
    block["convolution.kernel"] = block["convolution.kernel"][:, 0]
    block["convolution.bias"] = np.zeros_like(block["convolution.batch_norm.mean"])
    block["convolution.batch_norm.num_batches_tracked"] = np.array(0, np.int64)
    biases = block.pop("attention.heads.bias")[:, :, 0]
    block |= {"attention.heads.bias_u": biases[0], "attention.heads.bias_v": biases[1]}
    cosines, sines = np.split(block["attention.heads.distance.kernel"], 2)
    block["attention.heads.distance.kernel"] = np.stack([sines, cosines], 1).reshape(-1, sines.shape[1])
    return block


def _halves(model: ConfigDict) -> dict[str, range]:
    """The blocks that each half of the Conformer stacks."""
    return {"first": range(model.layers // 2), "second": range(model.layers // 2, model.layers)}


def _take(arrays: Arrays, prefix: str) -> Arrays:
    """Removes the arrays whose names start so, and returns them without the prefix."""
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}


FAMILY = Family(("parakeet_ctc",), False, read_config, write_config, read_weights, write_weights)
