"""Writes a speech model for others to use: as a folder that --model reads, as ONNX, or for transformers.

python -m asr.export --model=runs/ds2 --output_dir=exported [--format=transformers]
python -m asr.export --model=runs/ds2 --output_dir=onnx --format=onnx --audio_input [--quantize=int8 --manifest=M]
"""

import functools
import sys

from absl import flags

from asr.cli.flags import corpus_options, define_channel_flag, define_manifest_flags, one_manifest
from common.cli import command
from common.cli.config_flags import define_export_flags, require_flag
from common.io.errors import require_extra

FLAGS = command.new_flags()
define_export_flags(FLAGS, transformers="a folder for from_pretrained")
flags.DEFINE_bool("audio_input", False, "The ONNX model takes samples, and computes its features.", flag_values=FLAGS)
define_manifest_flags(FLAGS, "With --quantize, a corpus to score both forms on.", required=False)
define_channel_flag(FLAGS)


def main(_: list[str]) -> command.Outcome:
    require_flag(FLAGS, "format", "onnx", "audio_input", "quantize")
    require_flag(FLAGS, "quantize", "int8", "manifest")
    from asr.inference import exporting
    from common.exporting import folders

    as_onnx = functools.partial(exporting.as_onnx, audio_input=FLAGS.audio_input)
    if FLAGS.quantize:
        return _quantized(as_onnx)
    as_folder = exporting.as_transformers if FLAGS.format == "transformers" else exporting.as_folder
    return folders.export(FLAGS.model, FLAGS.output_dir, FLAGS.format, as_folder, as_onnx)


def _quantized(as_onnx: functools.partial) -> command.Outcome:
    require_extra("onnxruntime", "quantize", "--quantize")
    from asr.inference.onnx_trial import OnnxTrial
    from common.exporting import folders, quantizing

    folder = folders.claim_folder(FLAGS.output_dir, FLAGS.format)
    trial = OnnxTrial(FLAGS.model, FLAGS.audio_input)
    if FLAGS.manifest:
        trial.use_corpus(one_manifest(FLAGS), **corpus_options(FLAGS))
    return quantizing.export(FLAGS.model, folder, as_onnx, trial)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
