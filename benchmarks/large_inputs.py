"""The peak memory of `transcribe` on long audio, or of `predict` on a vast image, each made from a small source.

    python -m benchmarks.large_inputs --model=runs/conformer_an4 --manifest=an4/etc/an4_test.fileids --minutes=6,60
    python -m benchmarks.large_inputs --model=runs/deeplab_camvid --image=one.jpg --megapixels=50

The audio is the corpus's clips end to end, over and over. Words lost or doubled at a join would show as deletions and
insertions beyond those of the same clips heard one by one.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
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


def measured(module: str, *arguments: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Runs a command. Returns its results, and its time and peak memory."""
    line = [sys.executable, "-m", module, f"--model={FLAGS.model}", "--json", *arguments]
    began = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert process.stdout
        results = json.load(process.stdout)["results"]
        peak = 1024 * os.wait4(process.pid, 0)[2].ru_maxrss
    return results, {"seconds": round(time.perf_counter() - began), "peak": format_size(peak)}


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
    from PIL import Image

    tile = Image.open(FLAGS.image)
    side = math.ceil(1000 * megapixels**0.5)
    image = Image.new("RGB", (side, side))
    for corner in itertools.product(range(0, side, tile.width), range(0, side, tile.height)):
        image.paste(tile, corner)
    path = f"{folder}/vast.jpg"
    image.save(path)
    return measured("segmentation.predict", f"--output_dir={folder}/out", "--confidence", path)[1]


def main(_: list[str]) -> command.Outcome:
    run, sizes = (vast_image, FLAGS.megapixels) if FLAGS.image else (long_audio, FLAGS.minutes)
    with tempfile.TemporaryDirectory() as folder:
        data = {size: run(float(size), folder) for size in sizes}
    return command.Outcome(data, "\n".join(f"{size}: {figures}" for size, figures in data.items()))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
