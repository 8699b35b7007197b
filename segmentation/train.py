"""Trains a segmentation model. With no data named, it trains on a synthetic demo.

python -m segmentation.train --dataset_path=data/mine --num_classes=5 --workdir=runs/mine
"""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from common import command, launch
from common.config import require
from common.console import log
from segmentation import settings

if TYPE_CHECKING:
    from common.devices import Hardware
    from common.task import Task

FLAGS = command.new_flags()
CONFIG = launch.define_training_flags(
    FLAGS,
    "segmentation",
    settings.RECIPE,
    settings.DATASET_FLAGS
    | {"train_crop_size": launch.Short("augment.crop_size", "The side of a training crop.")},
)


def make_task(config: ConfigDict) -> "Task":
    from segmentation.task import SegmentationTask

    return SegmentationTask(config)


def demo_epilogue(scenes: Path, workdir: str, hardware: "Hardware") -> str:
    """Draws what the trained model sees in a few held-out scenes, and says what to run next."""
    from segmentation.images import read_image
    from segmentation.predictions import prepare_folder, write_prediction
    from segmentation.segmenter import Segmenter

    segmenter, folder = Segmenter(workdir, hardware), Path(workdir).expanduser() / "predictions"
    files = [str(path) for path in sorted(scenes.glob("leftImg8bit/val/*/*.png"))[:4]]
    prepare_folder(folder, files)
    lines = ["Predictions on held-out scenes of the synthetic demo:"]
    for file in files:
        image = read_image(file)
        lines.append(
            f"  {write_prediction(folder, file, image, segmenter.predict(image), segmenter.labels)['overlay']}"
        )
    return "\n".join(
        [
            *lines,
            "This model knows only drawn scenes. To train on your own images:",
            "  python -m segmentation.train --dataset_path=YOUR_FOLDER --workdir=runs/my-images "
            "--init_from_pretrained_model=timm/resnet18.a1_in1k",
        ]
    )


def main(_: list[str]) -> command.Outcome:
    config = CONFIG.read()
    require(config, settings.RULES)
    if config.data.path:
        return launch.train(config, FLAGS, make_task)
    from segmentation.demo import make_demo

    log.info("No --dataset_path, so this is the demo: synthetic street scenes in the Cityscapes layout.")
    scenes = make_demo()
    config.data.path = str(scenes)
    return launch.train(config, FLAGS, make_task, epilogue=functools.partial(demo_epilogue, scenes))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
