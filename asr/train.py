"""Trains a CTC speech recogniser. With no data named, it trains on a synthetic demo.

python -m asr.train --train_manifest=train.jsonl --dev_manifest=dev.jsonl --workdir=runs/mine
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags
from ml_collections import ConfigDict

from asr import demo
from asr.cli.flags import CORPUS_FLAGS, PADDLE_FLAGS
from asr.pretrained.recipes import RECIPE, RECIPES
from common.cli import command, launch
from common.cli.config_flags import Short, define_training_flags

if TYPE_CHECKING:
    from common.data.examples import ExampleIndex
    from common.hardware.devices import Hardware
    from common.task import Task
    from common.training.fit import MakeTask

FLAGS = command.new_flags()
CONFIG = define_training_flags(
    FLAGS,
    "asr",
    RECIPE,
    {
        "train_manifest": Short(
            "data.train_manifest",
            "A corpus to train on, file or folder. Repeat it to mix several.",
            flags.DEFINE_multi_string,
        ),
        "train_weights": Short("data.train_weights"),
        **CORPUS_FLAGS,
        **PADDLE_FLAGS,
    },
)


def read_flags() -> tuple[ConfigDict, "MakeTask"]:
    """The complete config, and how to make its task. With no --config, a pretrained model chooses the recipe."""
    config = CONFIG.read()
    from asr.pretrained import sources as pretrained
    from asr.task import Setup

    origin = None
    if config.init_from_pretrained_model and not FLAGS["config"].present:
        # The default workdir follows the recipe, so a run that resumes may be in any recipe's.
        names = [Path(one.replace(".py:", "-")).stem for one in RECIPES.values()]
        workdirs = [] if "workdir" in CONFIG.given() else [f"runs/{name}" for name in names]
        origin = pretrained.origin(config, workdirs)
        recipe = RECIPES.get(origin.config.model.name, RECIPE) if origin else RECIPE
        if recipe != RECIPE:
            config = CONFIG.read(recipe)
    setup = Setup(origin)
    setup.configure(config, CONFIG.given())
    return config, setup.make_task


def epilogue(config: ConfigDict, hardware: "Hardware") -> str:
    if config.data.train_manifest != (str(demo.TRAIN),):
        return ""
    return demo.epilogue(config.workdir, hardware)


def main(_: list[str]) -> command.Outcome:
    make_task: MakeTask

    def configure() -> ConfigDict:  # It is called once the processes of a cluster have met.
        nonlocal make_task
        config, make_task = read_flags()
        return config

    def build_task(config: ConfigDict, index: "ExampleIndex") -> "Task":
        return make_task(config, index)

    return launch.train(FLAGS, configure, build_task, epilogue)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
