"""The short flags and the limits of the segmentation config's fields."""

from common.config import BELOW_ONE, NOT_NEGATIVE, POSITIVE, Rule
from common.settings import Short

RECIPE = "configs/deeplab.py"

DATASET_FLAGS = {
    "dataset_path": Short("data.path", "The data set's folder. Its layout is detected."),
    "num_classes": Short("data.num_classes", "The masks hold 0 to this less one; by default it is worked out."),
    "ignore_index": Short("data.ignore_index", "The label of pixels that count for nothing; by default 255."),
}

RULES: dict[str, Rule] = {
    "data.num_classes": (lambda classes: classes == 0 or classes > 1, "2 or more, counting the background"),
    "data.ignore_index": (lambda label: abs(label) < 2**31, "a 32-bit integer"),
    "augment.crop_size": NOT_NEGATIVE,
    "augment.scales": (
        lambda scales: len(scales) == 2 and 0 < scales[0] <= scales[1],
        "(least, most), above 0",
    ),
    "augment.colour": BELOW_ONE,
    "model.output_stride": (lambda stride: stride in (8, 16, 32), "8, 16 or 32"),
    "model.width": POSITIVE,
    "model.rates": (lambda rates: all(rate > 0 for rate in rates), "dilations above 0"),
    "model.dropout": BELOW_ONE,
    "model.pixel_mean": (
        lambda rgb: len(rgb) == 3 and 0 <= min(rgb) <= max(rgb) <= 1,
        "three numbers from 0 to 1",
    ),
    "model.pixel_std": (lambda rgb: len(rgb) == 3 and min(rgb) > 0, "three numbers above 0"),
}
