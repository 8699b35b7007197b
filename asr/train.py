"""Trains a CTC speech recogniser. With no data named, it trains on a synthetic demo.

python -m asr.train --train_manifest=train.jsonl --dev_manifest=dev.jsonl --workdir=runs/mine
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags
from ml_collections import ConfigDict

from asr import demo
from asr.cli import flags as settings
from common.cli import command, launch
from common.cli.config_flags import Short, define_training_flags
from common.io.console import log

if TYPE_CHECKING:
    from common.data.examples import ExampleIndex
    from common.hardware.devices import Hardware
    from common.task import Task

_TEACHER_DECAY = 0.99

FLAGS = command.new_flags()
CONFIG = define_training_flags(
    FLAGS,
    "asr",
    settings.RECIPE,
    {
        "train_manifest": Short(
            "data.train_manifest",
            "A corpus to train on, file or folder. Repeat it to mix several.",
            flags.DEFINE_multi_string,
        ),
        "train_weights": Short("data.train_weights", "Each corpus's share, as 3,1; by default its size."),
        **settings.CORPUS_FLAGS,
        **settings.PADDLE_FLAGS,
    },
)


def make_task(config: ConfigDict, index: "ExampleIndex") -> "Task":
    from asr.task import SpeechTask

    return SpeechTask(config, index)


def configure() -> ConfigDict:
    config = CONFIG.read()
    from asr.augment import effects
    from asr.data.unpaired import lacks_teacher
    from asr.pretrained import sources as pretrained

    if config.init_from_pretrained_model and not FLAGS["config"].present:
        # The default workdir follows the recipe, so a run that resumes may be in any recipe's.
        others = [] if "workdir" in CONFIG.given() else [f"runs/{Path(one).stem}" for one in settings.RECIPES.values()]
        source = pretrained.origin(config, others)
        recipe = settings.RECIPES.get(source.config.model.name if source else "", settings.RECIPE)
        config = config if recipe == settings.RECIPE else CONFIG.read(recipe)
    if not config.data.train_manifest:
        log.info("No --train_manifest, so this is the demo: synthetic speech from text-to-speech voices.")
        config.data.train_manifest = (str(demo.TRAIN),)
        config.data.dev_manifest = config.data.dev_manifest or (str(demo.DEV),)
    config.augment.effects = config.augment.effects and effects.inline_effects(config.augment.effects)
    pretrained.inherit(config, given := CONFIG.given())
    if lacks_teacher(config) and "average.ema" not in given:
        log.info(f"Note: the teacher of pseudo-labels is a moving average, so config.average.ema is {_TEACHER_DECAY}.")
        config.average.ema = _TEACHER_DECAY
    for field, (idle, why) in settings.IDLE.items():
        if field in given and idle(config):
            log.info(f"Note: {given[field].flag} changes nothing. {why}")
    return config


def epilogue(config: ConfigDict, hardware: "Hardware") -> str:
    return demo.epilogue(config.workdir, hardware) if config.data.train_manifest == (str(demo.TRAIN),) else ""


def main(_: list[str]) -> command.Outcome:
    return launch.train(FLAGS, configure, make_task, epilogue)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
