"""Inspects a segmentation data set as training would, and exits with status 2 where it would refuse.

python -m segmentation.check --dataset_path=data/mine [--num_classes=5]
"""

import sys

from common.cli import command, launch
from common.cli.config_flags import DATA_ROOT, ConfigFlags
from common.io.errors import Refusal
from segmentation.cli.flags import DATASET_FLAGS, RECIPE

FLAGS = command.new_flags()
CONFIG = ConfigFlags(FLAGS, "segmentation", RECIPE, DATASET_FLAGS | DATA_ROOT)


def main(_: list[str]) -> command.Outcome:
    config = CONFIG.read()
    if not config.data.path:
        raise Refusal("--dataset_path is needed: the folder of the data set to inspect.")
    from segmentation.data.splits import describe, load_data

    data = load_data(config.data, hold_out=False)
    return launch.checked(data.findings, [*data.notes, *describe(data)])


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
