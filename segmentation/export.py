"""Writes a segmentation model for others to use: as a folder that --model reads, or as ONNX.

python -m segmentation.export --model=runs/deeplab --output_dir=exported [--format=onnx]
python -m segmentation.export --model=runs/deeplab --output_dir=int8 --format=onnx --quantize=int8 [--dataset_path=D]
"""

import sys

from common.cli import command, config_flags
from common.io.errors import require_extra
from segmentation.cli.flags import define_split_flags

FLAGS = command.new_flags()
config_flags.define_export_flags(FLAGS)
define_split_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    config_flags.require_flag(FLAGS, "format", "onnx", "quantize")
    config_flags.require_flag(FLAGS, "quantize", "int8", "dataset_path", "images", "masks")
    from common.exporting import folders
    from segmentation.inference import exporting

    if not FLAGS.quantize:
        return folders.export(FLAGS.model, FLAGS.output_dir, FLAGS.format, exporting.as_folder, exporting.as_onnx)
    require_extra("onnxruntime", "quantize", "--quantize")
    from common.exporting import quantizing
    from segmentation.inference.onnx_trial import OnnxTrial

    folder = folders.claim_folder(FLAGS.output_dir, FLAGS.format)
    trial = OnnxTrial(FLAGS.model)
    if FLAGS.dataset_path or FLAGS.images or FLAGS.masks:
        trial.use_split(FLAGS.dataset_path, FLAGS.split, FLAGS.data_root, FLAGS.label_map, FLAGS.images, FLAGS.masks)
    return quantizing.export(FLAGS.model, folder, exporting.as_onnx, trial)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
