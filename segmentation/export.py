"""Writes a segmentation model for others to use: as a folder that --model reads, or as one ONNX file.

python -m segmentation.export --model=runs/deeplab --output_dir=exported [--format=onnx]
"""

import sys

from common.cli import command, config_flags

FLAGS = command.new_flags()
config_flags.define_export_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    from common.exporting import folders as exports
    from segmentation.inference import exporting

    return exports.export(FLAGS.model, FLAGS.output_dir, FLAGS.format, exporting.as_folder, exporting.as_onnx)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
