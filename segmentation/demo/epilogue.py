"""What the command prints after the demo: pictures of a few held-out scenes, and what to run next."""

from pathlib import Path

from common.hardware.devices import Hardware
from common.io.storage import local_folder
from segmentation.images.files import read_image
from segmentation.inference.predictions import prepare_folder, write_prediction
from segmentation.inference.segmenter import Segmenter

_SHOWN = 4


def show_predictions(workdir: str, demo_folder: str, hardware: Hardware) -> str:
    segmenter = Segmenter(workdir, hardware)
    folder = local_folder(workdir, "predictions")
    held_out = sorted(Path(demo_folder).glob("leftImg8bit/val/*/*.png"))
    files = [str(path) for path in held_out[:_SHOWN]]
    prepare_folder(folder, files)
    lines = ["Predictions on held-out scenes of the synthetic demo:"]
    for file in files:
        image = read_image(file)
        written = write_prediction(folder, file, image, segmenter.predict(image), segmenter.labels)
        lines.append(f"  {written['overlay']}")
    lines += [
        "This model knows only drawn scenes. To train on your own images:",
        "  python -m segmentation.train --dataset_path=YOUR_FOLDER --workdir=runs/my-images "
        "--init_from_pretrained_model=timm/resnet18.a1_in1k",
    ]
    return "\n".join(lines)
