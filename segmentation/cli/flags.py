"""The short flags for the segmentation config's fields."""

from typing import TYPE_CHECKING, Any

from absl import flags
from ml_collections import ConfigDict

from common.cli.config_flags import DATA_ROOT, Flags, Old, Short, unused
from common.config.declarations import declared, rules_of
from common.config.editing import parse_as, require, set_field
from common.io.errors import Refusal

if TYPE_CHECKING:
    from segmentation.inference.segmenter import Segmenter

RECIPE = "configs/deeplab.py"

DATASET_FLAGS = {
    "dataset_path": Short("data.path"),
    "images": Short("data.images"),
    "masks": Short("data.masks"),
    "unlabelled": Short("data.unlabelled"),
    "bands": Short("data.bands"),
    "multi_label": Short("data.multi_label", define=flags.DEFINE_bool),
    "num_classes": Short("data.num_classes"),
    "ignore_index": Short("data.ignore_index"),
}

# Those of Paddle's DeepLabv3+ trainer that Keel doesn't have under the same name.
PADDLE_FLAGS: Flags = {
    "base_lr": Short("learning_rate", "As --learning_rate."),
    "init_weights_path": Short("init_from_pretrained_model", "As --init_from_pretrained_model."),
    "save_weights_path": Short("workdir", "As --workdir."),
    "load_logit_layer": Short("load_classifier"),
    "norm_type": Short("model.norm"),
    "enable_ce": Short("kpis", "End with the `kpis` lines. The seed is always fixed.", flags.DEFINE_bool),
    "parallel": Old(bool, lambda use: {} if use else {"devices": "0"}, "Every device is used unless this is False."),
    "memory_optimize": unused("The memory plan always makes a step fit."),
    "use_py_reader": unused("Batches are always read ahead."),
}

# Each sets the field of that name in config.inference.
_INFERENCE: dict[str, Any] = {
    "window": flags.DEFINE_string,
    "overlap": flags.DEFINE_string,
    "scales": flags.DEFINE_string,
    "flip": flags.DEFINE_bool,
}


def define_split_flags(values: flags.FlagValues) -> None:
    """For a command that scores a trained model."""
    declarations = declared("segmentation")
    flags.DEFINE_string("dataset_path", "", "The data set's folder.", flag_values=values)
    for name in "images", "masks":
        flags.DEFINE_string(name, "", declarations[f"data.{name}"].help, flag_values=values)
    flags.DEFINE_string("split", "val", "The split to score.", flag_values=values)
    flags.DEFINE_string("label_map", "auto", "How these masks store the model's classes.", flag_values=values)
    flags.DEFINE_string("data_root", "", DATA_ROOT["data_root"].help, flag_values=values)


def define_bands_flag(values: flags.FlagValues) -> None:
    about = "Where these files have the model's bands, counted from 1, as 4,3,2. By default as in training."
    flags.DEFINE_string("bands", "", about, flag_values=values)


def set_bands(segmenter: "Segmenter", values: flags.FlagValues) -> None:
    if values.bands:
        segmenter.bands = segmenter.bands.picking(parse_as(values.bands, (3, 2, 1), "--bands"))


def define_inference_flags(values: flags.FlagValues) -> None:
    declarations = declared("segmentation")
    for name, define in _INFERENCE.items():
        about = declarations[f"inference.{name}"].help
        define(name, None, f"{about} By default as in the model's config.inference.", flag_values=values)


def set_inference(config: ConfigDict, values: flags.FlagValues) -> None:
    rules = rules_of(config)
    for name in _INFERENCE:
        value = values[name].value
        if value is None:
            continue
        field = f"inference.{name}"
        turns_window_off = name == "window" and value == "0"
        try:
            set_field(config, field, "" if turns_window_off else value)
            if field in rules:
                require(config, {field: rules[field]})
        except Refusal as refusal:
            raise Refusal(f"--{name}={value} can't be used: {refusal}") from refusal
