"""Inspects a speech corpus as training would, and exits with status 2 where training would refuse.

python -m asr.check --manifest=train.jsonl [--dev_manifest=dev.jsonl] [--config=configs/ds2.py]
"""

import sys

from absl import flags

from asr.cli import flags as settings
from common.cli import command, launch
from common.cli.config_flags import DATA_ROOT, ConfigFlags, Short
from common.io.errors import Refusal

FLAGS = command.new_flags()
CONFIG = ConfigFlags(
    FLAGS,
    "asr",
    settings.RECIPE,
    {
        "manifest": Short(
            "data.train_manifest", "The corpus, file or folder. It may repeat.", flags.DEFINE_multi_string
        ),
        **settings.CORPUS_FLAGS,
        **DATA_ROOT,
    },
)


def main(_: list[str]) -> command.Outcome:
    config = CONFIG.read()
    if not config.data.train_manifest:
        raise Refusal("--manifest is needed: the corpus to inspect, file or folder.")
    from asr.audio.features import build_frontend
    from asr.data.datasets import describe
    from asr.pretrained.sources import inherit
    from asr.task import check_data, model_subsampling, refuse_conflicts
    from common.hardware import devices

    devices.start("cpu")  # Only shapes are needed, and a login node has no accelerator.
    inherit(config, CONFIG.given())
    refuse_conflicts(config)
    data, subsampling = check_data(config, hold_out=False), model_subsampling(config)
    data.findings.facts |= {"subsampling": subsampling, "tokens": config.tokens.kind}
    frontend, speed = build_frontend(**config.features), data.findings.facts["fastest_speed"]
    assumed = (
        f"Assumed, from {FLAGS.config}: {config.tokens.kind.removesuffix('s')} tokens, subsampling by {subsampling} "
        f"(a frame every {1000 * subsampling * frontend.hop / frontend.sample_rate:g} ms), and speeds up to {speed:g}."
    )
    return launch.checked(data.findings, [assumed, *data.notes, *describe(data)])


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
