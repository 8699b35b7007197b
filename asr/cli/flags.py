"""The short flags and the limits of the speech config's fields."""

from collections.abc import Callable
from typing import Any

from absl import flags

from asr.data.shuffling import ORDERS
from common.cli.config_flags import DATA_ROOT, Flags, Old, Short, unused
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
