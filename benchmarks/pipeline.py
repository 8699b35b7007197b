"""Times the input pipeline alone, and measures how much of a speech batch is padding.

    python -m benchmarks.pipeline [--workers=0,1,2] [--lengths=train-clean-5.lengths.jsonl]

Speech is 12 s FLAC clips of noise, and scenes are 2048 x 1024 PNGs, enlarged from the demo's with noise added
so that they compress as photographs do. Both go through the `:large` recipes' augmentation.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from ml_collections import ConfigDict

from common.cli import command
from common.data.examples import ExampleIndex
from configs import deeplab, ds2

FLAGS = command.new_flags()
flags.DEFINE_list("workers", "0,1,2", "The numbers of worker processes to try.", flag_values=FLAGS)
flags.DEFINE_string("lengths", "", "JSON lines of `duration` and `text`, to measure padding on.", flag_values=FLAGS)

_FILES = 16
_SECONDS = 12
_BATCHES = 20


def speech(folder: Path, rng: np.random.Generator) -> tuple[Any, ConfigDict]:
    import soundfile

    from asr.task import SpeechTask

    for n in range(4 * _FILES):
        soundfile.write(folder / f"{n}.flac", 0.05 * rng.standard_normal(16000 * _SECONDS), 16000)
        (folder / f"{n}.txt").write_text("the quick brown fox " * 9)
    config = ds2.get_config("large")
    config.data.update(train_manifest=(str(folder),), dev_manifest=(str(folder),))
    return SpeechTask(config, ExampleIndex()).batches, config


def scenes(folder: Path, rng: np.random.Generator) -> tuple[Any, ConfigDict]:
    from PIL import Image

    from segmentation.demo import make_demo
    from segmentation.task import SegmentationTask

    for n, file in enumerate(sorted(make_demo().glob("leftImg8bit/train/*/*.png"))[:_FILES]):
        image = np.asarray(Image.open(file).resize((2048, 1024)))
        Image.fromarray(np.uint8(np.clip(image + rng.normal(0, 1.5, image.shape), 0, 255))).save(folder / f"{n}.png")
        Image.fromarray(image[..., 0] // 32).save(folder / f"{n}_mask.png")
    for split in "train", "val":
        (folder / f"{split}.txt").write_text("".join(f"{n}.png {n}_mask.png\n" for n in range(_FILES)))
    config = deeplab.get_config("large")
    config.data.update(path=str(folder), num_classes=8)
    return SegmentationTask(config, ExampleIndex()).batches, config


def examples_a_second(batches: Any, config: ConfigDict, workers: int) -> float:
    import jax

    from common.data.batches import stream

    options = config.loader.to_dict() | {"workers": workers, "threads": config.loader.threads if workers else 1}
    with stream(batches, range(2 * _BATCHES), jax.devices()[:1], **options) as loader:
        next(loader)
        began = time.perf_counter()
        examples = sum(len(next(loader).plan.items) for _ in range(_BATCHES))
        return examples / (time.perf_counter() - began)


def padding(lengths: Path) -> dict[str, Any]:
    """Over the default recipe's second epoch, with speed perturbation. Rows that only fill a batch count too."""
    from asr.audio.features import build_frontend
    from asr.corpus import Utterance
    from asr.data.batches import TrainingBatches
    from asr.text.vocabulary import Vocabulary

    config = ds2.get_config()
    records = map(json.loads, lengths.read_text().splitlines())
    clips = [Utterance("", record["text"], record["duration"]) for record in records]
    options = dict(batch_size=config.batch_size, buckets=config.data.buckets, augment=config.augment.to_dict())
    frontend = build_frontend(**config.features)
    vocabulary = Vocabulary.from_texts(clip.text for clip in clips)
    batches = TrainingBatches([clips], frontend, vocabulary, weights=(), sortagrad=True, seed=0, **options)
    plans = [batches.plan(len(batches) + place) for place in range(len(batches))]
    real = sum(clip.frames for plan in plans for clip in plan.items)
    shapes = [(plan.rows, len(plan.blank["features"])) for plan in plans]
    return {"padded_share": 1 - real / sum(rows * frames for rows, frames in shapes), "shapes": len(set(shapes))}


def main(_: list[str]) -> command.Outcome:
    data: dict[str, Any] = padding(Path(FLAGS.lengths)) if FLAGS.lengths else {}
    for name, make, each in ("audio_seconds", speech, _SECONDS), ("crops", scenes, 1):
        with tempfile.TemporaryDirectory() as folder:
            batches, config = make(Path(folder), np.random.default_rng(0))
            rates = {n: round(each * examples_a_second(batches, config, int(n)), 1) for n in FLAGS.workers}
        data[f"{name}_a_second_by_workers"] = rates
    return command.Outcome(data, "\n".join(f"{name.replace('_', ' ')}: {value}" for name, value in data.items()))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
