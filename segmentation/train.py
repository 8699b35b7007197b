"""Trains a segmentation model. With no data named, it trains on a synthetic demo.

python -m segmentation.train --dataset_path=data/mine --num_classes=5 --workdir=runs/mine
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from common.cli import command, launch
from common.cli.config_flags import Short, define_training_flags
from common.config.declarations import rules_of
from common.config.editing import require
from common.io.console import log
from common.io.errors import Refusal
from segmentation.cli import flags as settings

if TYPE_CHECKING:
    from common.data.examples import ExampleIndex
    from common.hardware.devices import Hardware
    from common.task import Task

DEMO_STEPS = 300  # Drawn scenes need fewer than photographs do.

FLAGS = command.new_flags()
CONFIG = define_training_flags(
    FLAGS,
    "segmentation",
    settings.RECIPE,
    {
        **settings.DATASET_FLAGS,
        "train_crop_size": Short("augment.crop_size", "The side of a square training crop."),
        "backbone_rate": Short("slow.rate", "The backbone's learning rate, as a share of the head's."),
        **settings.PADDLE_FLAGS,
    },
)


def make_task(config: ConfigDict, index: "ExampleIndex") -> "Task":
    from segmentation.task import SegmentationTask

    return SegmentationTask(config, index)


def configure() -> ConfigDict:
    config = CONFIG.read()
    if not config.data.path:
        from segmentation.demo import make_demo

        log.info("No --dataset_path, so this is the demo: synthetic street scenes in the Cityscapes layout.")
        config.data.path = str(make_demo())
        if not CONFIG.gives_length():
            config.total_step = DEMO_STEPS
    from segmentation.pretrained import sources as pretrained

    given = CONFIG.given()
    if "augment.crop_size" in given and "augment.crop_width" not in given:
        config.augment.crop_width = 0
    pretrained.inherit(config, given)
    try:
        require(config, rules_of(config))
    except Refusal as refusal:
        raise Refusal(f"the config.json that this run follows is damaged: {refusal} Restore it.") from refusal
    return config


def epilogue(config: ConfigDict, hardware: "Hardware") -> str:
    """After the demo: pictures of a few held-out scenes, and what to run next."""
    from segmentation.demo import is_demo

    if not is_demo(config.data.path):
        return ""
    from common.io.storage import local_folder
    from segmentation.images.files import read_image
    from segmentation.inference.predictions import prepare_folder, write_prediction
    from segmentation.inference.segmenter import Segmenter

    segmenter = Segmenter(config.workdir, hardware)
    folder = local_folder(config.workdir, "predictions")
    files = [str(path) for path in sorted(Path(config.data.path).glob("leftImg8bit/val/*/*.png"))[:4]]
    prepare_folder(folder, files)
    lines = ["Predictions on held-out scenes of the synthetic demo:"]
    for file in files:
        image = read_image(file)
        written = write_prediction(folder, file, image, segmenter.predict(image), segmenter.labels)
        lines.append(f"  {written['overlay']}")
    lines += [
        "This model knows only drawn scenes. To train on your own images:",
        "  python -m segmentation.train --dataset_path=YOUR_FOLDER --workdir=runs/my-images "
        "--init_from_pretrained_model=timm/resnet18.a1_in1k",
    ]
    return "\n".join(lines)


def main(_: list[str]) -> command.Outcome:
    return launch.train(FLAGS, configure, make_task, epilogue)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
