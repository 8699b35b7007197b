"""Scores a segmentation model on one split of a data set, at each image's full size.

python -m segmentation.evaluate --model=runs/deeplab --dataset_path=data/cityscapes --split=val
"""

import sys

from absl import flags

from common import command, settings
from common.console import count, log

FLAGS = command.new_flags()
settings.define_model_flags(FLAGS)
flags.DEFINE_string("dataset_path", None, "The data set's folder.", required=True, flag_values=FLAGS)
flags.DEFINE_string("split", "val", "The split to score.", flag_values=FLAGS)
flags.DEFINE_string("label_map", "auto", "How these masks store the model's classes.", flag_values=FLAGS)
flags.DEFINE_string("data_root", "", settings.DATA_ROOT["data_root"].help, flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    from segmentation.segmenter import Segmenter

    segmenter = Segmenter(FLAGS.model, settings.start_hardware(FLAGS))
    result, findings = segmenter.evaluate(FLAGS.dataset_path, FLAGS.split, FLAGS.data_root, FLAGS.label_map)
    for problem in findings.problems:
        log.warning(f"{problem} It is not in the score.")
    metrics, width = result.metrics, max(map(len, segmenter.labels.names))
    lines = [f"{name:<{width}}  {'-' if iou is None else f'{iou:.2%}':>7}" for name, iou in metrics["iou"].items()]
    headline = f"mIoU {metrics['miou']:.2%}, pixel accuracy {metrics['pixel_accuracy']:.2%}"
    lines.append(f"{headline} on {count(metrics['images'], 'image')}")
    data = {**metrics, "model": segmenter.name, "problems": findings.to_json()["problems"]}
    return command.Outcome(data, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
