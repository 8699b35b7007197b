"""Segments images, or folders of them. It writes O/<stem>.png of class ids, and a picture in O/overlays/.

python -m segmentation.predict --model=runs/deeplab --output_dir=O one.jpg two.png more/
"""

import sys
from pathlib import Path

from absl import flags

from common.cli import command, config_flags, launch
from common.io.console import Progress
from common.io.errors import BadFile, Refusal
from common.io.files import expand_folders, walk
from segmentation.cli.flags import define_bands_flag, define_inference_flags, set_bands, set_inference

FLAGS = command.new_flags()
config_flags.define_model_flags(FLAGS)
flags.DEFINE_string("output_dir", None, "The folder for the predictions.", required=True, flag_values=FLAGS)
flags.DEFINE_bool(
    "confidence", False, "Also write O/confidence/<stem>.png, in which 255 is certain.", flag_values=FLAGS
)
define_bands_flag(FLAGS)
define_inference_flags(FLAGS)


def main(arguments: list[str]) -> command.Outcome:
    if not arguments:
        raise Refusal("name one or more images or folders to segment.")
    from segmentation.images.files import SUFFIXES
    from segmentation.inference.predictions import is_result, prepare_folder, write_prediction
    from segmentation.inference.segmenter import Segmenter

    folder = Path(FLAGS.output_dir).expanduser()

    def images_in(source: Path) -> list[str]:
        return [file for file in walk(source) if file.lower().endswith(SUFFIXES) and not is_result(folder, Path(file))]

    files = expand_folders(arguments, images_in, "images")
    segmenter = Segmenter(FLAGS.model, config_flags.start_hardware(FLAGS))
    set_inference(segmenter.config, FLAGS)
    set_bands(segmenter, FLAGS)
    prepare_folder(folder, files, confidence=FLAGS.confidence)
    results = []
    lines = []
    faults = []
    with Progress("image", len(files)) as progress:
        for file in files:
            try:
                scene = segmenter.read(file)
            except BadFile as fault:
                results.append({"file": file, "error": fault.reason})
                faults.append(fault)
            else:
                classes, confidence = segmenter.classify(scene)
                image = segmenter.bands.preview(scene.pixels)
                wanted_confidence = confidence if FLAGS.confidence else None
                written = write_prediction(folder, file, image, classes, segmenter.labels, wanted_confidence)
                results.append(written)
                lines.append(f"{file}\t{written['mask']}")
            progress.advance()
    return launch.each_file({"results": results, "classes": segmenter.labels.names}, lines, faults)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
