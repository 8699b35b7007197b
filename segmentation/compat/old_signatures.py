"""Released functions that took the whole config, and now take its `data` section."""

from ml_collections import ConfigDict

from segmentation.data import splits
from segmentation.images.labels import Labels


def load_data(config: ConfigDict, *, hold_out: bool = True) -> splits.SceneData:
    count_pixels = bool(config.loss.balance or config.augment.rare)
    return splits.load_data(config.data, hold_out=hold_out, count_pixels=count_pixels)


def load_split(config: ConfigDict, split: str, labels: Labels, label_map: str = "auto") -> splits.Split:
    return splits.load_split(config.data, split, labels, label_map)


def list_images(config: ConfigDict, split: str) -> tuple[list[str], list[str]]:
    return splits.list_images(config.data, split)
