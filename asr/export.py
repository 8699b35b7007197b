"""Writes a speech model for others to use: as a folder that --model reads, or as one ONNX file.

python -m asr.export --model=runs/ds2 --output_dir=exported [--format=onnx]
"""

import sys

from common.cli import command
from common.cli.config_flags import define_export_flags

FLAGS = command.new_flags()
define_export_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    from asr.inference import exporting
    from common.exporting import folders

    return folders.export(FLAGS.model, FLAGS.output_dir, FLAGS.format, exporting.as_folder, exporting.as_onnx)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
