"""Segments images, or folders of them. By default it writes O/<stem>.png of class ids, and a picture in O/overlays/.

python -m segmentation.predict --model=runs/deeplab --output_dir=O one.jpg two.png more/
python -m segmentation.predict --model=runs/fields --output_dir=O --format=geotiff mosaic.tif
python -m segmentation.predict --model=runs/deeplab --output_dir=O --format=labelme --rank unlabelled/
"""

import sys
from pathlib import Path
from typing import Any

from absl import flags

from common.cli import command, config_flags, launch
from common.io.console import Progress
from common.io.errors import BadFile, Refusal, suggest
from common.io.files import expand_folders, walk
from segmentation.cli.flags import define_bands_flag, define_inference_flags, set_bands, set_inference

FLAGS = command.new_flags()
config_flags.define_model_flags(FLAGS)
flags.DEFINE_string("output_dir", None, "The folder for the predictions.", required=True, flag_values=FLAGS)
flags.DEFINE_string("format", "png", "One of png, geotiff, geojson, coco and labelme.", flag_values=FLAGS)
flags.DEFINE_bool(
    "confidence", False, "Also write O/confidence/<stem>.png, or .tif, in which 255 is certain.", flag_values=FLAGS
)
flags.DEFINE_bool("rank", False, "List the images by doubt, the highest first, and in O/doubt.csv.", flag_values=FLAGS)
define_bands_flag(FLAGS)
define_inference_flags(FLAGS)


def main(arguments: list[str]) -> command.Outcome:
    if not arguments:
        raise Refusal("name one or more images or folders to segment.")
    from segmentation.images.files import SUFFIXES
    from segmentation.inference.doubt import RANKING, write_ranking
    from segmentation.inference.formats import FORMATS, MULTI_LABEL_FORMATS
    from segmentation.inference.formats.folder import OutputFolder
    from segmentation.inference.predictions import is_result
    from segmentation.inference.segmenter import Segmenter

    if FLAGS.format not in FORMATS:
        raise Refusal(f"--format can't be {FLAGS.format!r}. {suggest(FLAGS.format, FORMATS)}")
    folder = OutputFolder(Path(FLAGS.output_dir).expanduser())

    def images_in(source: Path) -> list[str]:
        images = [Path(file) for file in walk(source) if file.lower().endswith(SUFFIXES)]
        return [str(image) for image in images if not (is_result(folder.path, image) or folder.wrote(image))]

    files = expand_folders(arguments, images_in, "images")
    segmenter = Segmenter(FLAGS.model, config_flags.start_hardware(FLAGS))
    set_inference(segmenter.config, FLAGS)
    set_bands(segmenter, FLAGS)
    if FLAGS.rank:
        folder.claim([RANKING])
    formats = MULTI_LABEL_FORMATS if segmenter.labels.multi_label else FORMATS
    writer = formats[FLAGS.format](folder, files, segmenter.labels, FLAGS.confidence)
    results: list[dict[str, Any]] = []
    faults = []
    with Progress("image", len(files)) as progress:
        for file in files:
            try:
                doubt = writer.add(segmenter, file)
            except BadFile as fault:
                results.append({"file": file, "error": fault.reason})
                faults.append(fault)
            else:
                results.append({"file": file, **writer.paths(file), **({"doubt": doubt} if FLAGS.rank else {})})
            progress.advance()
    writer.finish()
    data = {"results": results, "classes": segmenter.labels.names}
    if not FLAGS.rank:
        return launch.each_file(data, [f"{one['file']}\t{one['mask']}" for one in results if "mask" in one], faults)
    ranked = write_ranking(folder, results)
    lines = [f"{one['file']}\t{one['mask']}\t{one['doubt']:.4f}" for one in ranked]
    return launch.each_file(data | {"ranking": [one["file"] for one in ranked]}, lines, faults)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
