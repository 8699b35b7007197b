"""Trains a CTC speech recogniser. With no data named, it trains on a synthetic demo.

python -m asr.train --train_manifest=train.jsonl --dev_manifest=dev.jsonl --workdir=runs/mine
"""

import sys
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from asr import demo, settings
from common import command, launch
from common.config import require
from common.console import log

if TYPE_CHECKING:
    from common.task import Task

FLAGS = command.new_flags()
CONFIG = launch.define_training_flags(
    FLAGS,
    "asr",
    settings.RECIPE,
    {
        "train_manifest": launch.Short(
            "data.train_manifest",
            "A corpus to train on, file or folder. Repeat it to mix several.",
            repeats=True,
        ),
        "train_weights": launch.Short(
            "data.train_weights", "Each corpus's share, as 3,1; by default its size."
        ),
        **settings.CORPUS_FLAGS,
    },
)


def make_task(config: ConfigDict) -> "Task":
    from asr.task import SpeechTask

    return SpeechTask(config)


def main(_: list[str]) -> command.Outcome:
    config = CONFIG.read()
    require(config, settings.RULES)
    if config.data.train_manifest:
        return launch.train(config, FLAGS, make_task)
    log.info("No --train_manifest, so this is the demo: synthetic speech from text-to-speech voices.")
    config.data.update(
        train_manifest=(str(demo.TRAIN),), dev_manifest=config.data.dev_manifest or (str(demo.DEV),)
    )
    return launch.train(config, FLAGS, make_task, epilogue=demo.epilogue)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
