"""The short flags and the limits of the segmentation config's fields."""

from typing import Any

from absl import flags
from ml_collections import ConfigDict

from common.cli.config_flags import Flags, Old, Short, unused
from common.config.declarations import rules_of
from common.config.editing import require, set_field
from common.io.errors import Refusal

RECIPE = "configs/deeplab.py"

DATASET_FLAGS = {
    "dataset_path": Short("data.path", "The data set's folder. Its layout is detected."),
    "num_classes": Short("data.num_classes", "The masks hold 0 to this less one; by default it is worked out."),
    "ignore_index": Short("data.ignore_index", "The label of pixels that count for nothing; by default 255."),
}

# Those of Paddle's DeepLabv3+ trainer that Keel doesn't have under the same name.
PADDLE_FLAGS: Flags = {
    "base_lr": Short("learning_rate", "As --learning_rate."),
    "init_weights_path": Short("init_from_pretrained_model", "As --init_from_pretrained_model."),
    "save_weights_path": Short("workdir", "As --workdir."),
    "load_logit_layer": Short("load_classifier", "False starts a pretrained model's classifier afresh."),
    "norm_type": Short("model.norm", "bn or gn."),
    "enable_ce": Short("kpis", "End with the `kpis` lines. The seed is always fixed.", flags.DEFINE_bool),
    "parallel": Old(bool, lambda use: {} if use else {"devices": "0"}, "Every device is used unless this is False."),
    "memory_optimize": unused("The memory plan always makes a step fit."),
    "use_py_reader": unused("Batches are always read ahead."),
}


_INFERENCE: dict[str, tuple[Any, str]] = {
    "window": (flags.DEFINE_string, "Slide a window of this side, or height,width. 0 slides none."),
    "overlap": (flags.DEFINE_string, "The share of a window that the next one covers too."),
    "scales": (flags.DEFINE_string, "Average over the image at these scales, as 0.75,1,1.25."),
    "flip": (flags.DEFINE_bool, "Average with the mirrored image too."),
}


def define_inference_flags(values: flags.FlagValues) -> None:
    for name, (define, about) in _INFERENCE.items():
        define(name, None, f"{about} By default as in the model's config.inference.", flag_values=values)


def set_inference(config: ConfigDict, values: flags.FlagValues) -> None:
    for name in _INFERENCE:
        if (value := values[name].value) is not None:
            try:
                set_field(config, field := f"inference.{name}", "" if (name, value) == ("window", "0") else value)
                require(config, {one: rule for one, rule in rules_of(config).items() if one == field})
            except Refusal as refusal:
                raise Refusal(f"--{name}={value} can't be used: {refusal}") from refusal
