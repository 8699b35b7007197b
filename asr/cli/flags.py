"""The short flags and the limits of the speech config's fields."""

from collections.abc import Callable
from typing import Any

from absl import flags

from asr.data.shuffling import ORDERS
from asr.text.vocabulary import SPLITS
from common.cli.config_flags import DATA_ROOT, Flags, Old, Short, unused
from common.config.values import BELOW_ONE, MOST_LAYERS, MOST_WIDTH, NOT_NEGATIVE, POSITIVE, SHARE, Rule, up_to, zero_to
from common.io.errors import Refusal

RECIPE = "configs/ds2.py"
RECIPES = {"deepspeech2": RECIPE, "conformer": "configs/conformer.py", "wav2vec2": "configs/wav2vec2.py"}

CORPUS_FLAGS = {
    "dev_manifest": Short(
        "data.dev_manifest", "A corpus to score on. Repeat it to score several.", flags.DEFINE_multi_string
    ),
    "unpaired_speech": Short(
        "unpaired.speech", "Audio with no transcripts: a folder, list or manifest.", flags.DEFINE_multi_string
    ),
    "unpaired_text": Short("unpaired.sentences", "Text with no audio: one sentence a line.", flags.DEFINE_multi_string),
    "min_duration": Short("data.min_duration", "Leave out training clips under this many seconds."),
    "max_duration": Short("data.max_duration", "Leave out training clips over this many seconds."),
    "allow_commands": Short("data.allow_commands", "Run the commands in a Kaldi wav.scp.", flags.DEFINE_bool),
    "vocab_path": Short("data.vocab_path", "The symbols, one a line; by default those of the training text."),
}


def define_manifest_flags(values: flags.FlagValues, about: str, *, required: bool = True) -> None:
    """Those of a command that reads one corpus with a trained model."""
    flags.DEFINE_multi_string("manifest", None, about, required=required, flag_values=values)
    flags.DEFINE_string("data_root", "", DATA_ROOT["data_root"].help, flag_values=values)
    flags.DEFINE_bool("allow_commands", False, CORPUS_FLAGS["allow_commands"].help, flag_values=values)


def one_manifest(values: flags.FlagValues) -> str:
    if len(values.manifest) > 1:
        raise Refusal("--manifest is given more than once. Give each corpus a command of its own.")
    return values.manifest[0]


def paddle_convolutions(layers: int) -> dict[str, Any]:
    """The fields of `config.model` for this many of Paddle's."""
    if not 1 <= layers <= 100:
        raise Refusal(f"--num_conv_layers must be from 1 to 100, not {layers}.")
    later = layers - 1
    return {"conv_kernels": ((11, 41), *[(11, 21)] * later), "conv_strides": ((3, 2), *[(1, 2)] * later)}


# Those of Paddle's DeepSpeech2 trainer that Keel doesn't have under the same name.
PADDLE_FLAGS: Flags = {
    "num_conv_layers": Old(
        int, lambda n: {f"model.{name}": value for name, value in paddle_convolutions(n).items()}, "Convolutions."
    ),
    "num_rnn_layers": Short("model.rnn_layers", "Recurrent layers."),
    "rnn_layer_size": Short("model.rnn_width", "The width of each recurrent direction."),
    "use_gru": Old(bool, lambda gru: {"model.cell": "paddle_gru" if gru else "paddle_rnn"}, "Or simple RNNs."),
    "share_rnn_weights": Short("model.share_inputs", "One input projection for a simple RNN's two directions."),
    "specgram_type": Short("features.kind", "linear or mfcc."),
    "mean_std_path": Short("data.mean_std_path", "The features' statistics; by default they are measured."),
    "augment_conf_path": Short("augment.effects", "A JSON file of changes to the audio."),
    "use_sortagrad": Short("data.sortagrad", "Run the first epoch shortest first."),
    "shuffle_method": Short("data.shuffle", f"{', '.join(ORDERS)}, or buckets."),
    "num_samples": Short("schedule.period", "The examples between two falls of the learning rate."),
    "num_iter_print": Short("log_every", "The steps between two lines of the log."),
    "save_epoch": Short("checkpoint_epochs", "The epochs between two checkpoints."),
    "test_off": Old(
        bool, lambda off: {"eval_every": 0, "eval_epochs": 0} if off else {"eval_epochs": 1}, "Score only at the end."
    ),
    "output_model_dir": Short("workdir", "As --workdir."),
    "is_local": unused("A cluster is detected."),
}

# Fields that other settings can leave with nothing to do: when, and why.
IDLE: dict[str, tuple[Callable[[Any], bool], str]] = {
    "model.share_inputs": (lambda c: c.model.share_inputs and "rnn" not in c.model.cell, "Only a simple RNN shares."),
    "data.sortagrad": (lambda c: c.data.sortagrad and c.init_from_pretrained_model, "Pretrained weights turn it off."),
    "schedule.period": (lambda c: c.schedule.name != "staircase", "The schedule is not a staircase."),
}

_PATHS: Rule = (lambda paths: all(path and isinstance(path, str) for path in paths), "paths, such as ./2024")


def _pairs(value: Any, odd: bool = False) -> bool:
    return all(len(pair) == 2 and all(0 < n <= 1000 and (n % 2 or not odd) for n in pair) for pair in value)


RULES: dict[str, Rule] = {
    "data.max_duration": POSITIVE,
    "features.sample_rate": up_to(1_000_000),
    **dict.fromkeys(["features.window_ms", "features.hop_ms", "features.mels"], zero_to(2000)),
    **dict.fromkeys(["model.rnn_layers", "model.layers"], up_to(MOST_LAYERS)),
    **dict.fromkeys(["model.conv_channels", "model.rnn_width", "model.width", "model.hidden"], up_to(MOST_WIDTH)),
    **dict.fromkeys(["augment.frequency_masks", "augment.time_masks"], zero_to(1000)),
    "augment.time_width": NOT_NEGATIVE,
    **dict.fromkeys(["data.train_manifest", "data.dev_manifest", "unpaired.speech", "unpaired.sentences"], _PATHS),
    **dict.fromkeys(["data.min_duration", "data.batch_seconds"], NOT_NEGATIVE),
    "data.buckets": zero_to(1000),
    "data.train_weights": (lambda weights: all(0 < w < 1e12 for w in weights), "numbers above 0"),
    "augment.frequency_width": SHARE,
    "augment.speeds": (lambda speeds: 0.25 <= min(speeds) <= max(speeds) <= 4, "one or more from 0.25 to 4"),
    "model.conv_kernels": (lambda pairs: _pairs(pairs, odd=True), "(time, frequency) pairs of odd sizes under 1,000"),
    "model.conv_strides": (_pairs, "(time, frequency) pairs above 0 and at most 1,000"),
    "model.conv_cap": POSITIVE,
    "model.dense_width": NOT_NEGATIVE,
    "data.bucket_frames": (lambda edges: all(type(n) is int and n > 0 for n in edges), "whole numbers above 0"),
    "data.shuffle": (lambda name: name in ("buckets", *ORDERS), f"buckets, {', '.join(ORDERS)}"),
    "tokens.kind": (lambda kind: kind in SPLITS, " or ".join(SPLITS)),
    "loss_per": (lambda unit: unit in ("label", "utterance", "paddle"), "label, utterance or paddle"),
    **dict.fromkeys(["augment.noise_probability", "augment.impulse_probability"], SHARE),
    "augment.noise_snr": (lambda snr: len(snr) == 2 and -200 <= snr[0] <= snr[1] <= 200, "(least, most) in dB"),
    **dict.fromkeys(["model.dropout", "loss.inter_ctc"], BELOW_ONE),
    **dict.fromkeys(["model.heads", "model.epsilon"], POSITIVE),
    **dict.fromkeys(["model.position_size", "model.position_groups", "tokens.size"], POSITIVE),
    "model.subsampling": (lambda factor: factor in (2, 4, 8), "2, 4 or 8"),
    "model.kernel_size": (lambda size: size > 0 and size % 2, "odd, and above 0"),
    "model.conv_norm": (lambda norm: norm in ("group", "layer"), "group or layer"),
    "model.convolutions": (
        lambda shapes: shapes and all(len(shape) == 3 and min(shape) > 0 and shape[2] <= 1000 for shape in shapes),
        "(channels, size, stride) for each layer, above 0 and with a stride of at most 1,000",
    ),
    **dict.fromkeys(["loss.consistency", "decoder.lm_weight"], NOT_NEGATIVE),
    **dict.fromkeys(["decoder.order", "decoder.beam"], POSITIVE),
    "decoder.window_seconds": (lambda seconds: 2 <= seconds <= 1e12, "2 or more, and finite"),
    **dict.fromkeys(["hybrid.attention", "hybrid.label_smoothing", "hybrid.dropout"], BELOW_ONE),
    **dict.fromkeys(["hybrid.width", "hybrid.attention_width", "hybrid.location_channels"], POSITIVE),
    **dict.fromkeys(
        ["hybrid.location_reach", "unpaired.maskings", "unpaired.text", "unpaired.domain", "unpaired.pseudo"],
        NOT_NEGATIVE,
    ),
    **dict.fromkeys(["unpaired.start", "unpaired.text_masks"], BELOW_ONE),
    **dict.fromkeys(["unpaired.max_labels", "unpaired.beam", "decoder.joint.beam"], POSITIVE),
    **dict.fromkeys(["unpaired.confidence", "unpaired.ctc_weight", "decoder.joint.ctc_weight"], SHARE),
    **dict.fromkeys(["unpaired.paired_share", "decoder.joint.max_length"], (lambda x: 0 < x <= 1, "above 0, up to 1")),
    "unpaired.distance": (lambda name: name in ("mmd", "gaussian_kl"), "mmd or gaussian_kl"),
}
