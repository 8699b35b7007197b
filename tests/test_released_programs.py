"""Programs written for 6178b23 still run. They use its import paths and its Task, and must not be updated."""

# ruff: noqa: I001  # The sorter takes a module that is no longer on disk for a third party's.
from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import numpy as np
from flax import nnx

from asr.models import build_model
from common import command, launch, settings
from common.config import load_recipe
from common.findings import Findings
from common.layers import Dense
from common.mode import Mode
from common.stored import open_model
from common.task import Losses, Plan, Term
from configs import deeplab
from segmentation import models

LINE_RECIPE = """
from configs import base

def get_config():
    config = base.get_config()
    config.update(task="line", batch_size=8, total_step=60, learning_rate=0.2)
    config.model = dict(name="line")
    return config
"""

MIXER_RECIPE = """
from asr.loss import within
from asr.models import Encoder
from common.layers import Dense
from configs import ds2

class Mixer(Encoder):
    subsampling = 1

    def __init__(self, *, bins, symbols, width, rngs):
        self.width = width
        self.hidden = Dense(bins, width, rngs=rngs)
        self.output = Dense(width, symbols, rngs=rngs)

    def lower(self, features, frames, mode):
        return self.hidden(features), within(frames, features.shape[1])

    def upper(self, x, mask, mode):
        return x

def get_config():
    config = ds2.get_config()
    with config.unlocked():
        config.model = dict(name=Mixer, width=4)
    return config
"""


class Points:
    """One batch of eight points on the line y = 2x - 1. It is its own Sizing."""

    global_batch = "8"
    most_micro_batches = 1

    def __init__(self):
        self.largest = {"x": np.zeros(1, np.float32), "y": np.zeros(1, np.float32)}
        self.shapes = [Plan((), 8, self.largest)]

    def __len__(self):
        return 1

    def plan(self, index):
        return Plan([SimpleNamespace(file=f"x={x}", x=x) for x in np.linspace(-1, 1, 8)], 8, self.largest)

    def load(self, item, rng):
        return {"x": np.float32([item.x]), "y": np.float32([2 * item.x - 1])}


class ErrorScorer:
    goal = "error"
    higher_is_better = False

    def infer(self, model, rows, mode):
        return {"y": model(rows["x"])}

    def score(self, item, row, output):
        return {"error": float(abs(output["y"] - row["y"])[0]), "points": 1}, ""

    def metrics(self, totals):
        return {"error": totals["error"] / totals["points"]}

    def headline(self, metrics):
        return f"error {metrics['error']:.3f}"

    def collapse(self, metrics):
        return ""


class LineTask:
    """It has no base class, and only one of the optional members."""

    def __init__(self, config, index):
        self.batches = Points()
        self.sizing = self.batches
        self.scorer = ErrorScorer()
        self.findings = Findings(usable=8)
        self.summary = []
        self.assets = {}

    def build_model(self, rngs):
        return Dense(1, 1, rngs=rngs)

    def loss(self, model, rows, mode):
        errors = jnp.square(model(rows["x"]) - rows["y"])[:, 0]
        return Losses({"square": Term(errors.sum(where=mode.real), mode.real.sum())})

    def dev_sets(self, devices, share=1.0):
        return {"dev": self.batches}

    def finish(self, hardware):
        return command.Outcome({"finished_by_task": True}, "")


def test_a_task_of_the_release_trains(keel, tmp_path):
    recipe = tmp_path / "line.py"
    recipe.write_text(LINE_RECIPE)
    values = command.new_flags()
    config_flags = settings.define_training_flags(values, "line", str(recipe), {}, {})
    program = SimpleNamespace(
        __name__="line", FLAGS=values, main=lambda _: launch.train(values, config_flags.read, LineTask)
    )

    result = keel(program, f"--workdir={tmp_path / 'run'}", "--json").json

    assert result["step"] == 60 and result["error"] < 0.1 and result["finished_by_task"]
    weights = open_model(str(tmp_path / "run"), "line").arrays
    np.testing.assert_allclose([weights["kernel"].item(), weights["bias"].item()], [2, -1], atol=0.1)


def test_a_recipe_of_the_release_builds_its_own_model(tmp_path):
    recipe = tmp_path / "released_mixer.py"
    recipe.write_text(MIXER_RECIPE)
    config = load_recipe(str(recipe))

    model = build_model(**config.model, bins=2, symbols=5, rngs=nnx.Rngs(0))
    logits, _, mask = model.encode(jnp.ones((2, 3, 2)), jnp.array([3, 1]), Mode())

    assert logits.shape == (2, 3, 5)
    assert mask.tolist() == [[True, True, True], [True, False, False]]


def test_a_constant_can_be_patched_under_its_old_name():
    from asr.audio import files

    usual = files.MAX_SECONDS
    with mock.patch("asr.audio.MAX_SECONDS", 5):
        assert files.MAX_SECONDS == 5
    assert usual == files.MAX_SECONDS


def test_a_backbone_with_a_global_view_is_told_of_padding_by_position():
    told = []

    class Global(nnx.Module):
        channels, global_view = (3,), True

        def __init__(self, output_stride, *, rngs):
            pass

        def __call__(self, x, mode, valid):
            told.append(valid)
            return [x]

    with mock.patch.dict(models.BACKBONES, mine=Global):
        fields = dict(deeplab.get_config().model, name="mlp", backbone="mine", width=2)
        model = models.SegmentationModel(**fields, classes=2, rngs=nnx.Rngs(0))
    inside = np.ones((1, 4, 4), bool)
    model(np.zeros((1, 4, 4, 3)), Mode(), inside)
    assert told[-1] is inside
