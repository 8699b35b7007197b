"""Inspects a speech corpus as training would, and exits with status 2 where training would refuse.

python -m asr.check --manifest=train.jsonl [--dev_manifest=dev.jsonl] [--config=configs/ds2.py] [--show=10]
"""

import sys

from absl import flags

from asr.cli.flags import CORPUS_FLAGS
from asr.pretrained.recipes import RECIPE
from common.cli import command, launch
from common.cli.config_flags import DATA_ROOT, ConfigFlags, Short
from common.config.pieces import shown
from common.io.errors import Refusal

FLAGS = command.new_flags()
CONFIG = ConfigFlags(
    FLAGS,
    "asr",
    RECIPE,
    {
        "manifest": Short(
            "data.train_manifest", "The corpus, file or folder. It may repeat.", flags.DEFINE_multi_string
        ),
        **CORPUS_FLAGS,
        **DATA_ROOT,
    },
)
flags.DEFINE_integer("show", 3, "Show this many utterances, as training reads them.", 0, flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    config = CONFIG.read()
    if not config.data.train_manifest:
        raise Refusal("--manifest is needed: the corpus to inspect, file or folder.")
    from asr.audio.features import build_frontend
    from asr.config.conflicts import refuse_conflicts
    from asr.data import facts
    from asr.data.datasets import describe, flatten
    from asr.data.extras import survey_fields
    from asr.pretrained.sources import inherit
    from asr.task import outline_model, read_corpora
    from common.hardware import devices

    devices.start("cpu")  # Only shapes are needed, and a login node has no accelerator.
    inherit(config, CONFIG.given())
    refuse_conflicts(config)
    frontend = build_frontend(**config.features)
    outline = outline_model(config.model, frontend)
    data = read_corpora(config, frontend, outline, hold_out=False)
    first = flatten(data.train)[: FLAGS.show]
    lines = [*data.notes, *describe(data), *facts.example_lines(first)]
    if data.findings.usable:
        lines += survey_fields(config.data.extra_fields, flatten(data.train), data.vocabulary.split).describe()

    tokens = shown(config.tokens.kind)
    examples = [{"file": one.file, "text": one.text, "duration": one.duration} for one in first]
    data.findings.facts |= {"subsampling": outline.subsampling, "tokens": tokens, "shown": examples}
    frame_ms = 1000 * outline.subsampling * frontend.hop / frontend.sample_rate
    assumed = (
        f"Assumed, from {FLAGS.config}: {tokens.removesuffix('s')} tokens, subsampling by {outline.subsampling} "
        f"(a frame every {frame_ms:g} ms), and speeds up to {data.findings.facts['fastest_speed']:g}."
    )
    return launch.checked(data.findings, [assumed, *lines])


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
