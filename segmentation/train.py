"""Trains a segmentation model. With no data named, it trains on a synthetic demo.

python -m segmentation.train --dataset_path=data/mine --num_classes=5 --workdir=runs/mine
"""

import sys
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from common.cli import command, launch
from common.cli.config_flags import Short, define_training_flags
from segmentation.cli.flags import DATASET_FLAGS, PADDLE_FLAGS, RECIPE

if TYPE_CHECKING:
    from common.data.examples import ExampleIndex
    from common.hardware.devices import Hardware
    from common.task import Task

FLAGS = command.new_flags()
CONFIG = define_training_flags(
    FLAGS,
    "segmentation",
    RECIPE,
    {
        **DATASET_FLAGS,
        "train_crop_size": Short("augment.crop_size"),
        "backbone_rate": Short("slow.rate", "The backbone's learning rate, as a share of the head's."),
        **PADDLE_FLAGS,
    },
)


def make_task(config: ConfigDict, index: "ExampleIndex") -> "Task":
    from segmentation.task import SegmentationTask

    return SegmentationTask(config, index)


def configure() -> ConfigDict:
    config = CONFIG.read()
    from segmentation import task

    task.configure(config, CONFIG.given(), FLAGS.target)
    return config


def epilogue(config: ConfigDict, hardware: "Hardware") -> str:
    from segmentation.demo import is_demo
    from segmentation.demo.epilogue import show_predictions

    return show_predictions(config.workdir, config.data.path, hardware) if is_demo(config.data.path) else ""


def main(_: list[str]) -> command.Outcome:
    from segmentation.images.settings import one_opencv_thread

    with one_opencv_thread:
        return launch.train(FLAGS, configure, make_task, epilogue)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
