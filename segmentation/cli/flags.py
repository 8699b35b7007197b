"""The short flags and the limits of the segmentation config's fields."""

from typing import Any

from absl import flags
from ml_collections import ConfigDict

from common.cli.config_flags import Flags, Old, Short, unused
from common.config.values import (
    BELOW_ONE,
    MOST_LAYERS,
    MOST_WIDTH,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Rule,
    require,
    set_field,
    up_to,
)
from common.io.errors import Refusal
from segmentation.loss.balance import BALANCES

RECIPE = "configs/deeplab.py"
MAX_WINDOW = 4096  # Pixels a side. A smaller image is padded to the window.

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

RULES: dict[str, Rule] = {
    "data.num_classes": (lambda classes: classes == 0 or classes > 1, "2 or more, counting the background"),
    "data.ignore_index": (lambda label: abs(label) < 2**31, "a 32-bit integer"),
    **dict.fromkeys(["augment.crop_size", "augment.crop_width", "model.auxiliary", "model.detail"], NOT_NEGATIVE),
    **dict.fromkeys(["augment.dominant", "augment.rare", "loss.ohem", "loss.ohem_keep"], SHARE),
    **dict.fromkeys(["loss.dice", "loss.lovasz"], NOT_NEGATIVE),
    **dict.fromkeys(["loss.label_smoothing", "inference.overlap"], BELOW_ONE),
    **{f"model.vit.{name}": POSITIVE for name in ("heads", "epsilon")},
    **dict.fromkeys(["model.width", "model.vit.width", "model.vit.hidden"], up_to(MOST_WIDTH)),
    **dict.fromkeys(["model.vit.patch", "model.vit.grid"], up_to(1000)),
    "model.vit.layers": up_to(MOST_LAYERS),
    "model.zoom": (lambda zoom: 0.1 <= zoom <= 8, "from 0.1 to 8"),
    "loss.class_weights": (
        lambda w: not w or (0 <= min(w) <= max(w) < 1e6 and any(w)),
        "numbers, 0 or more and not all 0",
    ),
    "loss.balance": (lambda name: name in ("", *BALANCES), f"{', '.join(BALANCES)} or nothing"),
    "inference.window": (
        lambda sides: len(sides) < 3 and all(type(side) is int and 16 <= side <= MAX_WINDOW for side in sides),
        f"a side, or height,width, of 16 pixels or more and at most {MAX_WINDOW:,}",
    ),
    "inference.scales": (lambda scales: 0.1 <= min(scales) <= max(scales) <= 4, "one or more from 0.1 to 4"),
    "augment.scales": (
        lambda scales: len(scales) >= 2 and scales[0] > 0 and list(scales) == sorted(scales),
        "(least, most), above 0, or more in rising order",
    ),
    "augment.colour": BELOW_ONE,
    "model.output_stride": (lambda stride: stride in (8, 16, 32), "8, 16 or 32"),
    "model.norm": (lambda norm: norm in ("bn", "gn"), "bn or gn"),
    "model.rates": (lambda rates: all(0 < rate <= 1000 for rate in rates), "dilations above 0 and at most 1,000"),
    "model.dropout": BELOW_ONE,
    "model.pixel_mean": (
        lambda rgb: len(rgb) == 3 and 0 <= min(rgb) <= max(rgb) <= 1,
        "three numbers from 0 to 1",
    ),
    "model.pixel_std": (lambda rgb: len(rgb) == 3 and min(rgb) > 0, "three numbers above 0"),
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
                require(config, {field: RULES[field]} if field in RULES else {})
            except Refusal as refusal:
                raise Refusal(f"--{name}={value} can't be used: {refusal}") from refusal
