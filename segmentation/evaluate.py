"""Scores a segmentation model on one split of a data set, at each image's full size.

python -m segmentation.evaluate --model=runs/deeplab --dataset_path=data/cityscapes --split=val
python -m segmentation.evaluate --model=runs/deeplab --dataset_path=data/mine --window=512 --scales=0.75,1,1.25 --flip
"""

import sys
from typing import Any

from absl import flags

from common.cli import command
from common.cli import config_flags as settings
from common.io.console import count, log
from segmentation.cli.flags import define_inference_flags, set_inference

FLAGS = command.new_flags()
settings.define_model_flags(FLAGS)
flags.DEFINE_string("dataset_path", None, "The data set's folder.", required=True, flag_values=FLAGS)
flags.DEFINE_string("split", "val", "The split to score.", flag_values=FLAGS)
flags.DEFINE_string("label_map", "auto", "How these masks store the model's classes.", flag_values=FLAGS)
flags.DEFINE_string("data_root", "", settings.DATA_ROOT["data_root"].help, flag_values=FLAGS)
flags.DEFINE_string("submission_dir", "", "Write here the PNGs that the Cityscapes server takes.", flag_values=FLAGS)
flags.DEFINE_integer("worst", 5, "List this many of the worst images.", lower_bound=0, flag_values=FLAGS)
define_inference_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    from segmentation.inference.segmenter import Segmenter

    segmenter = Segmenter(FLAGS.model, settings.start_hardware(FLAGS))
    set_inference(segmenter.config, FLAGS)
    source = FLAGS.dataset_path, FLAGS.split, FLAGS.data_root, FLAGS.label_map
    data: dict[str, Any] = {"model": segmenter.name, "inference": str(segmenter.inference)}
    lines = []
    if FLAGS.submission_dir:
        data["submitted"], scores = segmenter.submit(FLAGS.submission_dir, *source)
        lines.append(f"Wrote {count(data['submitted'], 'prediction')} in {FLAGS.submission_dir}")
    else:
        scores = segmenter.evaluate(*source)
    if not scores:
        data |= {"miou": None, "iou": {}, "pixel_accuracy": None, "images": data["submitted"]}
        return command.Outcome(data, f"{lines[0]}. The split has no labels, so it has no scores.")
    result, findings = scores
    for problem in findings.problems:
        log.warning(f"{problem} It is not in the score.")
    data |= {**result.metrics, "problems": findings.to_json()["problems"]}
    data["worst"] = sorted((one for one in data.pop("each_image") if one["error"]), key=lambda one: -one["error"])[
        : FLAGS.worst
    ]
    lines = [*_table(data, "class", ""), *_table(data, "category", "category_"), *_mistakes(data), *lines]
    headline = f"mIoU {data['miou']:.2%}, pixel accuracy {data['pixel_accuracy']:.2%}"
    return command.Outcome(data, "\n".join([*lines, f"{headline} on {count(data['images'], 'image')}"]))


def _mistakes(data: dict[str, Any]) -> list[str]:
    confusions = [
        "  {true} taken for {predicted}: {pixels:,} pixels, {share:.1%} of it".format(**one)
        for one in data["confusions"]
    ]
    worst = [f"  {one['error']:6.1%}  {one['file']}" for one in data["worst"]]
    parts = ("Commonest confusions:", confusions), ("Worst images, by their wrong pixels:", worst)
    return [line for title, lines in parts if lines for line in (title, *lines, "")]


def _table(metrics: dict[str, Any], title: str, prefix: str) -> list[str]:
    """A line for each class or category, if the metrics have them."""
    keys = {
        heading: heading.lower()
        for heading in ("IoU", "iIoU", "precision", "recall")
        if prefix + heading.lower() in metrics
    }
    if not keys:
        return []
    rows = [(name, [metrics[prefix + key].get(name) for key in keys.values()]) for name in metrics[f"{prefix}iou"]]
    rows.append(("mean", [metrics.get(f"{prefix}m{key}") for key in keys.values()]))
    cells = [[title, *keys], *([name, *("-" if s is None else f"{s:.2%}" for s in scores)] for name, scores in rows)]
    width = max(len(row[0]) for row in cells)
    return [*(name.ljust(width) + "".join(cell.rjust(11) for cell in rest) for name, *rest in cells), ""]


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
