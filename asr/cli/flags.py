"""The short flags that the speech commands share. One with no help of its own has that of its field."""

from typing import Any

from absl import flags

from asr.pretrained.recipes import paddle_convolutions
from common.cli.config_flags import DATA_ROOT, Flags, Old, Short, unused
from common.config.declarations import own_declarations
from common.data.findings import Findings
from common.io.console import log
from common.io.errors import Refusal

CORPUS_FLAGS = {
    "dev_manifest": Short(
        "data.dev_manifest", "A corpus to score on. Repeat it to score several.", flags.DEFINE_multi_string
    ),
    "unpaired_speech": Short("unpaired.speech", define=flags.DEFINE_multi_string),
    "unpaired_text": Short("unpaired.sentences", define=flags.DEFINE_multi_string),
    "min_duration": Short("data.min_duration"),
    "max_duration": Short("data.max_duration"),
    "allow_commands": Short("data.allow_commands", define=flags.DEFINE_bool),
    "vocab_path": Short("data.vocab_path"),
    "columns": Short("data.columns"),
    "channel": Short("data.channel"),
}


def define_manifest_flags(values: flags.FlagValues, about: str, *, required: bool = True) -> None:
    """Those of a command that reads one corpus with a trained model."""
    flags.DEFINE_multi_string("manifest", None, about, required=required, flag_values=values)
    flags.DEFINE_string("data_root", "", DATA_ROOT["data_root"].help, flag_values=values)
    declared = own_declarations("asr")
    flags.DEFINE_bool("allow_commands", False, declared["data.allow_commands"].help, flag_values=values)
    flags.DEFINE_string("columns", "", declared["data.columns"].help, flag_values=values)


def define_channel_flag(values: flags.FlagValues) -> None:
    """For a command that listens to the audio."""
    flags.DEFINE_integer("channel", -1, own_declarations("asr")["data.channel"].help, -1, flag_values=values)


def define_chunk_flag(values: flags.FlagValues) -> None:
    about = "Stream the audio, in chunks of so many milliseconds, as 640. The model must be a streaming one."
    flags.DEFINE_integer("chunk_ms", None, about, flag_values=values)


def refuse_joint_streaming(values: flags.FlagValues) -> None:
    if values.chunk_ms is not None and (values.decoder == "joint" or values.ctc_weight is not None):
        raise Refusal("a joint search needs whole clips. Leave out --chunk_ms, or --decoder=joint and --ctc_weight.")


def corpus_options(values: flags.FlagValues) -> dict[str, Any]:
    """How to read the --manifest, as keywords for `read_corpus`, `Recognizer.evaluate` and `Recognizer.references`."""
    names = "data_root", "allow_commands", "columns", "channel"
    return {name: values[name].value for name in names if name in values}


def log_findings(findings: Findings) -> None:
    """Those of a corpus that a model is scored on: each problem, and the first warning of each kind."""
    for problem in findings.problems:
        log.warning(f"{problem} Its words count as errors.")
    if findings.warnings:
        log.info("\n".join(Findings(warnings=findings.warnings).summary()))


def one_manifest(values: flags.FlagValues) -> str:
    if len(values.manifest) > 1:
        raise Refusal("--manifest is given more than once. Give each corpus a command of its own.")
    return values.manifest[0]


def _num_conv_layers(layers: int) -> dict[str, Any]:
    return {f"model.{name}": value for name, value in paddle_convolutions(layers).items()}


def _use_gru(gru: bool) -> dict[str, Any]:
    return {"model.cell": "paddle_gru" if gru else "paddle_rnn"}


def _test_off(off: bool) -> dict[str, Any]:
    return {"eval_every": 0, "eval_epochs": 0} if off else {"eval_epochs": 1}


# The flags of Paddle's DeepSpeech2 trainer that Keel doesn't have under the same name.
PADDLE_FLAGS: Flags = {
    "num_conv_layers": Old(int, _num_conv_layers, "Convolutional layers."),
    "num_rnn_layers": Short("model.rnn_layers"),
    "rnn_layer_size": Short("model.rnn_width"),
    "use_gru": Old(bool, _use_gru, "True for GRUs, and false for simple RNNs."),
    "share_rnn_weights": Short("model.share_inputs"),
    "specgram_type": Short("features.kind", "linear or mfcc."),
    "mean_std_path": Short("data.mean_std_path"),
    "augment_conf_path": Short("augment.effects", "Paddle's JSON file of audio augmentations."),
    "use_sortagrad": Short("data.sortagrad"),
    "shuffle_method": Short("data.shuffle", "instance_shuffle, batch_shuffle, batch_shuffle_clipped, or buckets."),
    "num_samples": Short("schedule.period"),
    "num_iter_print": Short("log_every"),
    "save_epoch": Short("checkpoint_epochs"),
    "test_off": Old(bool, _test_off, "Score only at the end."),
    "output_model_dir": Short("workdir", "As --workdir."),
    "is_local": unused("A cluster is detected."),
}
