"""The short flags and the limits of the segmentation config's fields."""

from absl import flags

from common.config import BELOW_ONE, NOT_NEGATIVE, POSITIVE, Rule
from common.settings import Flags, Old, Short, unused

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

RULES: dict[str, Rule] = {
    "data.num_classes": (lambda classes: classes == 0 or classes > 1, "2 or more, counting the background"),
    "data.ignore_index": (lambda label: abs(label) < 2**31, "a 32-bit integer"),
    "augment.crop_size": NOT_NEGATIVE,
    "augment.scales": (
        lambda scales: len(scales) >= 2 and scales[0] > 0 and list(scales) == sorted(scales),
        "(least, most), above 0, or more in rising order",
    ),
    "augment.colour": BELOW_ONE,
    "model.output_stride": (lambda stride: stride in (8, 16, 32), "8, 16 or 32"),
    "model.norm": (lambda norm: norm in ("bn", "gn"), "bn or gn"),
    "model.width": POSITIVE,
    "model.rates": (lambda rates: all(rate > 0 for rate in rates), "dilations above 0"),
    "model.dropout": BELOW_ONE,
    "model.pixel_mean": (
        lambda rgb: len(rgb) == 3 and 0 <= min(rgb) <= max(rgb) <= 1,
        "three numbers from 0 to 1",
    ),
    "model.pixel_std": (lambda rgb: len(rgb) == 3 and min(rgb) > 0, "three numbers above 0"),
}
