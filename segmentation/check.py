"""Inspects a segmentation data set as training would, and exits with status 2 where it would refuse.

python -m segmentation.check --dataset_path=data/mine [--num_classes=5] [--unlabelled=more] [--show=10]
python -m segmentation.check --images='photos/*.tif' --masks='labels/*_gt.png'
"""

import sys

from absl import flags

from common.cli import command, launch
from common.cli.config_flags import DATA_ROOT, ConfigFlags
from common.io.errors import Refusal
from segmentation.cli.flags import DATASET_FLAGS, RECIPE

FLAGS = command.new_flags()
CONFIG = ConfigFlags(FLAGS, "segmentation", RECIPE, DATASET_FLAGS | DATA_ROOT)
flags.DEFINE_integer("show", 3, "Show this many examples as training reads them.", lower_bound=0, flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    config = CONFIG.read()
    if not (config.data.path or config.data.images or config.data.masks):
        raise Refusal("--dataset_path is needed, or else --images and --masks: the data set to inspect.")
    from segmentation.data.overview import describe_shown
    from segmentation.data.splits import describe, load_data

    data = load_data(config.data, hold_out=False)
    shown = [data.read.shown(sample) for sample in (data.train + data.dev)[: FLAGS.show]]
    data.findings.facts["shown"] = shown
    return launch.checked(data.findings, [*data.notes, *describe(data), *describe_shown(shown)])


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
