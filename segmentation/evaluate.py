"""Scores a segmentation model on one split of a data set, at each image's full size.

python -m segmentation.evaluate --model=runs/deeplab --dataset_path=data/cityscapes --split=val
python -m segmentation.evaluate --model=runs/deeplab --dataset_path=data/mine --window=512 --scales=0.75,1,1.25 --flip
"""

import sys

from absl import flags

from common.cli import command, config_flags
from common.io.console import count
from common.io.errors import Refusal
from segmentation.cli.evaluation import scored, unscored
from segmentation.cli.flags import (
    define_bands_flag,
    define_inference_flags,
    define_split_flags,
    set_bands,
    set_inference,
)

FLAGS = command.new_flags()
config_flags.define_model_flags(FLAGS)
define_split_flags(FLAGS)
flags.DEFINE_string("submission_dir", "", "Write here the PNGs that the Cityscapes server takes.", flag_values=FLAGS)
flags.DEFINE_integer("worst", 5, "List this many of the worst images.", lower_bound=0, flag_values=FLAGS)
define_bands_flag(FLAGS)
define_inference_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    if not (FLAGS.dataset_path or FLAGS.images or FLAGS.masks):
        raise Refusal("--dataset_path is needed, or else --images and --masks: the data set to score.")
    from segmentation.inference.segmenter import Segmenter

    segmenter = Segmenter(FLAGS.model, config_flags.start_hardware(FLAGS))
    set_inference(segmenter.config, FLAGS)
    set_bands(segmenter, FLAGS)
    globs = {"images": FLAGS.images, "masks": FLAGS.masks}
    source = FLAGS.dataset_path, FLAGS.split, FLAGS.data_root, FLAGS.label_map
    data = {"model": segmenter.name, "inference": str(segmenter.inference)}
    if not FLAGS.submission_dir:
        return scored(data, segmenter.evaluate(*source, **globs), FLAGS.worst)
    submitted, scores = segmenter.submit(FLAGS.submission_dir, *source, **globs)
    note = f"Wrote {count(submitted, 'prediction')} in {FLAGS.submission_dir}"
    if scores is None:
        return unscored(data, submitted, note)
    return scored(data | {"submitted": submitted}, scores, FLAGS.worst, [note])


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
