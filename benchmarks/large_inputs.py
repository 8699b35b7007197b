"""The peak memory of `transcribe` on long audio, or of `predict` on a vast image, each made from a small source.

    python -m benchmarks.large_inputs --model=runs/conformer_an4 --manifest=an4/etc/an4_test.fileids --minutes=6,60
    python -m benchmarks.large_inputs --model=runs/deeplab_camvid --image=one.jpg --megapixels=50
    python -m benchmarks.large_inputs --model=tiny --image=one.jpg --megapixels=400 --format=geotiff

The audio is the corpus's clips end to end, over and over. Words lost or doubled at a join would show as deletions and
insertions beyond those of the same clips heard one by one.

For a map format the image is a GeoTIFF. `tiny` is a segmenter with random weights that costs little time a pixel.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import flags

from common.cli import command
from common.hardware.capacity import format_size

FLAGS = command.new_flags()
flags.DEFINE_string("model", None, "Of either task.", required=True, flag_values=FLAGS)
flags.DEFINE_string("manifest", "", "The clips to join.", flag_values=FLAGS)
flags.DEFINE_list("minutes", "6,60", "The lengths to try.", flag_values=FLAGS)
flags.DEFINE_string("image", "", "The picture to tile.", flag_values=FLAGS)
flags.DEFINE_list("megapixels", "50", "The sizes to try.", flag_values=FLAGS)
flags.DEFINE_string("format", "png", "What `predict` writes.", flag_values=FLAGS)


def measured(module: str, *arguments: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Runs a command. Returns its results, and its time and peak memory."""
    line = [sys.executable, "-m", module, f"--model={FLAGS.model}", "--json", *arguments]
    began = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert process.stdout
        results = json.load(process.stdout)["results"]
        usage = os.wait4(process.pid, 0)[2]
    times = {"seconds": round(time.perf_counter() - began), "cpu_seconds": round(usage.ru_utime + usage.ru_stime)}
    return results, times | {"peak": format_size(1024 * usage.ru_maxrss)}


def long_audio(minutes: float, folder: str) -> dict[str, Any]:
    import jiwer
    import soundfile

    from asr.corpus import read_corpus
    from asr.text.normalizer import Normalizer

    used = []
    path = f"{folder}/long.wav"
    with soundfile.SoundFile(path, "w", 16000, 1) as sound:
        for utterance in itertools.cycle(read_corpus(FLAGS.manifest)):
            if sound.frames >= minutes * 60 * 16000:
                break
            sound.write(utterance.read(16000))
            used.append(utterance)
    (whole,), cost = measured("asr.transcribe", path)
    alone = {one["file"]: one["text"] for one in measured("asr.transcribe", *{one.file for one in used})[0]}
    normalize = Normalizer()
    reference = normalize(" ".join(one.text for one in used))
    for name, text in ("joined", whole["text"]), ("alone", " ".join(alone[one.file] for one in used)):
        errors = jiwer.process_words(reference, normalize(text))
        cost[name] = {kind: getattr(errors, kind) for kind in ("substitutions", "insertions", "deletions")}
    return {"words": len(reference.split()), **cost}


def vast_image(megapixels: float, folder: str) -> dict[str, Any]:
    side = math.ceil(1000 * megapixels**0.5)
    path = (write_geotiff if FLAGS.format in ("geotiff", "geojson") else write_jpeg)(side, folder)
    arguments = f"--output_dir={folder}/out-{side}", f"--format={FLAGS.format}", "--confidence", path
    return measured("segmentation.predict", *arguments)[1]


def write_jpeg(side: int, folder: str) -> str:
    from PIL import Image

    tile = Image.open(FLAGS.image)
    image = Image.new("RGB", (side, side))
    for corner in itertools.product(range(0, side, tile.width), range(0, side, tile.height)):
        image.paste(tile, corner)
    path = f"{folder}/vast.jpg"
    image.save(path)
    return path


def write_geotiff(side: int, folder: str) -> str:
    """In compressed tiles, a row of pictures at a time."""
    import numpy as np
    import rasterio
    from PIL import Image

    from segmentation.images.geo import using_gdal

    tile = np.asarray(Image.open(FLAGS.image).convert("RGB").resize((768, 512))).transpose(2, 0, 1)
    row = np.tile(tile, math.ceil(side / 768))[..., :side]
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000), "nodata": 0}
    layout = {"tiled": True, "compress": "zstd", "zstd_level": 1, "bigtiff": "if_safer"}
    path = f"{folder}/vast.tif"
    with using_gdal(), rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **place, **layout) as raster:
        for top in range(0, side, 512):
            raster.write(row[:, : side - top], window=((top, min(top + 512, side)), (0, side)))
    return path


def tiny_segmenter(folder: str) -> str:
    """One transformer layer of width 16 on patches of 64 pixels, and three classes."""
    from common.exporting.folders import write_export
    from common.runs.stored import StoredModel
    from configs import deeplab
    from segmentation.images.labels import Labels
    from segmentation.inference.segmenter import restore

    config = deeplab.get_config()
    config.model.update(name="mlp", backbone="dinov2", width=8)
    config.model.vit.update(width=16, layers=1, heads=2, hidden=16, patch=64, grid=16)
    assets = {"labels": Labels(("field", "forest", "water")).to_json()}
    _, _, network = restore(StoredModel("", config, assets, {}))
    export = Path(folder, "tiny")
    export.mkdir()
    write_export(export, config, assets, network.initial_weights(0).named())
    return str(export)


def main(_: list[str]) -> command.Outcome:
    run, sizes = (vast_image, FLAGS.megapixels) if FLAGS.image else (long_audio, FLAGS.minutes)
    with tempfile.TemporaryDirectory() as folder:
        if FLAGS.model == "tiny":
            FLAGS["model"].value = tiny_segmenter(folder)
        data = {size: run(float(size), folder) for size in sizes}
    return command.Outcome(data, "\n".join(f"{size}: {figures}" for size, figures in data.items()))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
