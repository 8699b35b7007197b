"""Compiles every recipe, family and option for real accelerators, on a machine with none, and prints a table.

    PYTHONPATH=.compilers/cuda:.compilers/tpu python -m benchmarks.matrix [--only=REGEX] [--jobs=2]

Each row is a trainer's own command with --target, on made-up data of the recipe's sizes, without pretrained weights.
LoRA needs a model to start from, and is given one of zeros.
"""

import copy
import json
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from absl import flags
from ml_collections import ConfigDict
from PIL import Image

from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from benchmarks import made_up
from common.cli import command
from common.config.declarations import PACKAGED
from common.config.editing import set_field
from common.config.recipes import load_recipe
from common.exporting.folders import write_export
from common.hardware import deviceless
from common.hardware.targets import parse_target
from common.io.console import log
from common.io.errors import CRASHED, DONE
from common.runs.stored import StoredModel
from segmentation.images.labels import Labels
from segmentation.inference import segmenter

FLAGS = command.new_flags()
flags.DEFINE_string("only", "", "Compile only the rows whose names match this regular expression.", flag_values=FLAGS)
flags.DEFINE_integer("jobs", 1, "Rows to compile at once.", lower_bound=1, flag_values=FLAGS)

PRECISIONS = "bfloat16", "float32"
FAMILIES = {
    "ds2": "ds2.py",
    "conformer": "conformer.py",
    "wav2vec2": "wav2vec2.py",
    "hybrid": "semi_an4.py:pseudo",
    "resnet": "deeplab.py",
    "xception": "deeplab_cityscapes.py",
    "dinov2": "dinov2_camvid.py",
}
ODD_SIZES = {"asr": "batch_size=19 data.max_duration=7.77", "segmentation": "batch_size=5 augment.crop_size=333"}
SHORT_OF_MEMORY = "remat=true micro_batches=2"
WAVLM = "model.relative_buckets=320"
MMS = "model.conv_norm=layer model.conv_bias=true model.norm_first=true model.adapter_width=16"
OPTIONS = [
    ("ds2.py", "l4", "model.cell=rnn deterministic=true"),
    ("ds2.py", "a100", "model.cell=paddle_gru"),
    ("conformer.py", "h200", "hybrid.attention=0.3"),
    ("conformer.py:streaming", "l4x8", f"{SHORT_OF_MEMORY} model.attention=relative"),
    ("conformer.py:streaming", "v5ex4", ""),
    ("ds2.py:streaming", "v5ex4", ""),
    ("wav2vec2.py", "a100-80gb", "model.conv_norm=layer model.conv_bias=true model.norm_first=true freeze="),
    ("wav2vec2.py", "a100", WAVLM),
    ("wav2vec2.py", "a100", MMS),
    ("wav2vec2.py", "v5ex4", f"{WAVLM} {MMS}"),
    ("parakeet.py", "l4", "lora.rank=8"),
    ("parakeet.py", "v5ex4", "lora.rank=8"),
    ("semi_an4.py", "l4", "unpaired.distance=gaussian_kl"),
    ("semi_an4.py:pseudo", "l4", "hybrid.attention=0"),
    ("deeplab.py", "l4", "model.norm=gn loss.ohem=0.7 loss.label_smoothing=0.1 loss.balance=median"),
    ("deeplab.py", "h100x16", "model.name=mlp model.auxiliary=0.4 loss.dice=1 loss.lovasz=1"),
    ("deeplab.py", "t4", "model.name=unet model.backbone=resnet34 deterministic=true"),
    ("dinov2_camvid.py", "a100", "model.name=deeplabv3plus freeze="),
    ("dinov2_camvid.py", "l4", "lora.rank=8 freeze="),
    ("semi_camvid.py", "h100x8", f"{SHORT_OF_MEMORY} batch_size=16 layer_decay.rate=0.8 sharding=weights"),
    ("semi_camvid.py", "v5ex4", ""),
    ("deeplab.py", "l4", "data.labelled_images=4 layer_decay.rate=0.9"),
    ("conformer.py", "l4x8", "sharding=optimizer average.ema=0.999"),
    ("wav2vec2.py", "l4x8", "sharding=weights"),
]


class Row(NamedTuple):
    recipe: str
    target: str
    precision: str
    changes: str = ""  # Fields, as name=value with spaces between.

    def __str__(self) -> str:
        return " ".join(filter(None, self))


def recipes() -> list[str]:
    """Every packaged recipe, and each of its variants."""
    from configs import base

    names = []
    for path in sorted(PACKAGED.glob("*.py")):
        if path.stem in ("__init__", "base"):
            continue
        with mock.patch.object(base, "with_variant", wraps=base.with_variant) as offered:
            load_recipe(str(path))
        # A recipe that has variants offers them last, after those of the recipe that it derives from.
        variants = offered.call_args.kwargs if "with_variant(" in path.read_text() else {}
        names += [path.name, *(f"{path.name}:{variant}" for variant in variants)]
    return names


def rows() -> Iterator[Row]:
    for recipe in recipes():
        # A global batch of hundreds is meant for a whole node.
        target = "h100x8" if recipe.startswith("conformer_librispeech") else "h100"
        yield from (Row(recipe, target, precision) for precision in PRECISIONS)
    for recipe in FAMILIES.values():
        odd = ODD_SIZES[load_recipe(f"configs/{recipe}").task]
        yield Row(recipe, "h100x8", "bfloat16", f"{odd} {SHORT_OF_MEMORY}")
        yield Row(recipe, "t4", "float32", odd)  # It has no bfloat16.
        yield Row(recipe, "v5ex4", "bfloat16")
    for recipe, target, changes in OPTIONS:
        yield Row(recipe, target, "bfloat16", changes)


def command_of(row: Row, folder: Path) -> list[str]:
    """The row's training command, with the data that it names written in `folder`."""
    config = load_recipe(f"configs/{row.recipe}")
    changes = [f"precision={row.precision}", *row.changes.split()]
    for change in changes:
        set_field(config, *change.split("="))
    source = blank_model(folder / "source", config) if config.lora.rank else ""
    changes.append(f"init_from_pretrained_model={source}")
    data = made_up.speech(folder, config) if config.task == "asr" else made_up.images(folder, config)
    if config.data.get("labelled_images"):  # The made-up set may have too few for any to be left over.
        (folder / "unlabelled").mkdir()
        Image.new("RGB", (480, 360)).save(folder / "unlabelled" / "black.png")
        data.append(f"--unlabelled={folder / 'unlabelled'}")
    fields = [f"--config.{change}" for change in changes]
    return [f"{config.task}.train", f"--config=configs/{row.recipe}", f"--target={row.target}", *fields, *data]


def blank_model(folder: Path, config: ConfigDict) -> Path:
    """Writes an export of the config's model, with weights of zero."""
    config = copy.deepcopy(config)
    config.lora.rank = 0
    if config.task == "asr":
        config.tokens.kind = "characters"
        assets = Vocabulary.from_texts([" ".join(string.ascii_lowercase)]).assets()
        shapes = recognizer.restore(StoredModel("", config, assets, {}))[-1].shapes
    else:
        assets = {"labels": Labels(("one", "other")).to_json()}
        shapes = segmenter.restore(StoredModel("", config, assets, {}))[-1].shapes
    zeros = {name: np.zeros(like.shape, like.dtype) for name, like in shapes.named().items()}
    folder.mkdir()
    write_export(folder, config, assets, zeros)
    return folder


def compile_row(row: Row) -> dict[str, Any]:
    result: dict[str, Any] = row._asdict()
    if not deviceless.has_compiler(parse_target(row.target).chip):
        return result | {"error": "its compiler is not installed"}
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, "step.hlo")
        arguments = [*command_of(row, Path(folder)), f"--hlo_file={module}", "--json"]
        began = time.monotonic()
        ran = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
        result["seconds"] = round(time.monotonic() - began)
        if ran.returncode:
            said = json.loads(ran.stdout)["error"] if ran.stdout else ran.stderr.strip().rpartition("\n")[2]
            return result | {"error": f"status {ran.returncode}: {said.partition(chr(10))[0]}"}
        convolutions = module.read_text().count('custom_call_target="__cudnn$conv')
    return result | json.loads(ran.stdout)["target"] | {"cudnn_convolutions": convolutions}


def as_line(result: dict[str, Any]) -> str:
    cells = [result[name] for name in ("recipe", "changes", "target", "precision")]
    if "error" in result:
        return f"| {' | '.join(cells)} | NOT COMPILED: {result['error']} | | | |"
    plan = ["remat"] if result["remat"] else []
    if result["micro_batches"] > 1:
        plan.append(f"{result['micro_batches']} micro-batches")
    if result["sharding"] != "none":
        plan.append(f"sharded {result['sharding']}")
    cells += [f"{result['peak_bytes'] / 1e9:.2f}", ", ".join(plan)]
    cells += [f"{result[name]:,}" if "launches" in result else "" for name in ("launches", "cudnn_convolutions")]
    return f"| {' | '.join(cells)} |"


def main(_: list[str]) -> command.Outcome:
    chosen = [row for row in rows() if re.search(FLAGS.only, str(row))]
    results = []
    with ThreadPoolExecutor(FLAGS.jobs) as pool:
        for result in pool.map(compile_row, chosen):
            results.append(result)
            log.info(f"{len(results)}/{len(chosen)} in {result.get('seconds', 0)} s {as_line(result)}")
    failures = sum("error" in result for result in results)
    lines = [
        "| recipe | changes | target | precision | peak, GB | plan | launches | cuDNN convolutions |",
        "|---|---|---|---|---|---|---|---|",
        *map(as_line, results),
        "",
        f"{len(results) - failures} of {len(results)} compiled.",
    ]
    return command.Outcome({"rows": results}, "\n".join(lines), CRASHED if failures else DONE)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
