"""Segments images. It writes O/<stem>.png of class ids, and a picture in O/overlays/.

python -m segmentation.predict --model=runs/deeplab --output_dir=O one.jpg two.png
"""

import sys
from pathlib import Path

from absl import flags

from common import command, launch, settings
from common.errors import BadFile, Refusal

FLAGS = command.new_flags()
settings.define_model_flags(FLAGS)
flags.DEFINE_string("output_dir", None, "The folder for the predictions.", required=True, flag_values=FLAGS)


def main(files: list[str]) -> command.Outcome:
    if not files:
        raise Refusal("name one or more images to segment.")
    from segmentation.images import read_image
    from segmentation.predictions import prepare_folder, write_prediction
    from segmentation.segmenter import Segmenter

    segmenter, folder = (
        Segmenter(FLAGS.model, settings.start_hardware(FLAGS)),
        Path(FLAGS.output_dir).expanduser(),
    )
    prepare_folder(folder, files)
    results, lines, faults = [], [], []
    for file in files:
        try:
            image = read_image(file)
        except BadFile as fault:
            results.append({"file": file, "error": fault.reason})
            faults.append(fault)
        else:
            results.append(write_prediction(folder, file, image, segmenter.predict(image), segmenter.labels))
            lines.append(f"{file}\t{results[-1]['mask']}")
    return launch.each_file({"results": results, "classes": segmenter.labels.names}, lines, faults)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
