"""Research from Python: `fit`, and a user's own terms, transforms, heads and backbones."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from flax import nnx
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import segmentation
from common import Mode, Refusal, Term, use
from common.config import recipes
from common.config.values import to_json
from common.data.batches import assemble
from common.data.examples import ExampleIndex
from common.layers.network import Network
from common.runs.stored import open_model
from configs import deeplab, deeplab_r50_cityscapes
from examples import segmentation_head_and_loss as example
from segmentation import demo, export, task, train
from tests import toy

ROOT = Path(__file__).parents[2]
COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)])

# A recipe file and a script in one. Its training pieces can be cut off at the marker.
PROGRAM = """
import sys

import numpy as np
from flax import nnx

import segmentation
from common import Term, use
from configs import deeplab


class Backbone(nnx.Module):
    def __init__(self, output_stride, *, size, rngs):
        self.channels = [size]
        self.conv = nnx.Conv(3, size, (3, 3), 4, rngs=rngs)

    def __call__(self, x, mode):
        return [self.conv(x)]


class Head(nnx.Module):
    def __init__(self, channels, classes, *, rngs):
        self.out = nnx.Linear(channels[0], classes, rngs=rngs)

    def __call__(self, features, mode):
        return self.out(features[0])


# Training only.
def marked(example, rng, value):
    return example | {"mark": value}


def mean_mark(outputs, rows):
    real = outputs.mask.any((1, 2))
    return Term(rows["mark"].sum(where=real), real.sum())


def get_config():
    config = deeplab.get_config()
    config.update(batch_size=4, total_step=2, log_every=1, devices=(0,))
    config.loader.workers = 1
    config.augment.crop_size = 16
    config.model.update(name=use(Head), backbone=use(Backbone, size=5))
    config.augment.transforms = [use(marked, value=7.0)]
    config.loss.terms.update({"mark": use(mean_mark, weight=0.1)})
    return config


if __name__ == "__main__":
    config = get_config()
    config.workdir, config.data.path = sys.argv[1:]
    run = segmentation.fit(config)
    print(run.model.predict(np.zeros((9, 7, 3), np.uint8)).shape)
"""


class Backbone(nnx.Module):
    channels = (4, 6)

    def __init__(self, output_stride, *, rngs):
        self.fine = nnx.Conv(3, 4, (3, 3), 4, rngs=rngs)
        self.coarse = nnx.Conv(4, 6, (3, 3), 2, rngs=rngs)

    def __call__(self, x, mode):
        fine = jnp.tanh(self.fine(x))
        return [fine, self.coarse(fine)]


class Head(nnx.Module):
    def __init__(self, channels, classes, *, rngs):
        self.out = nnx.Linear(channels[0], classes, rngs=rngs)

    def __call__(self, features, mode):
        return self.out(features[0])


def plain_cross_entropy(outputs, rows):
    each = optax.softmax_cross_entropy_with_integer_labels(outputs.logits, rows["mask"])
    return Term(each.sum(where=outputs.mask), outputs.mask.sum())


def weighted_features(outputs, rows):
    real = outputs.mask.any((1, 2))
    each = jnp.square(outputs.features[-1]).mean((1, 2, 3)) * rows["area"].mean((1, 2))
    return Term(each.sum(where=real), real.sum())


def run_again(outputs, rows, model, mode):
    each = jnp.square(model(rows["image"], mode) - outputs.logits).sum(-1)
    return Term(each.sum(where=outputs.mask), outputs.mask.sum())


def add_arrays(example, rng):
    return example | {
        "image": example["image"] + 300.0,
        "draw": 0 if rng.random() < 0.5 else 0.5,
        "size": example["mask"].shape,
        "area": np.ones(example["mask"].shape),
    }


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Three colours in blocks, each with a void band."""
    folder = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(0)
    for split, size in ("train", 7), ("val", 3):
        for n in range(size):
            mask = np.kron(rng.integers(0, 3, (3, 3)), np.ones((10, 10), int))[: 20 + n].astype(np.uint8)
            Image.fromarray(COLOURS[mask].astype(np.uint8)).save(folder / f"{split}{n}.png")
            mask[:3] = 255
            Image.fromarray(mask).save(folder / f"{split}{n}_mask.png")
        (folder / f"{split}.txt").write_text("".join(f"{split}{n}.png {split}{n}_mask.png\n" for n in range(size)))
    return folder


def tiny_config(scenes, workdir):
    config = deeplab.get_config()
    config.update(workdir=str(workdir), batch_size=7, total_step=4, log_every=1, learning_rate=0.05)
    config.data.path = str(scenes)
    config.augment.update(crop_size=24, scales=(1.0, 1.0))
    config.model.update(name=use(Head), backbone=use(Backbone))
    return config


@pytest.fixture
def config(scenes, tmp_path):
    return tiny_config(scenes, tmp_path / "run")


def with_every_piece(config):
    config.augment.transforms = [use(add_arrays)]
    config.loss.terms.update(
        {
            "plain": plain_cross_entropy,
            "features": use(weighted_features, weight=0.5),
            "again": run_again,
        }
    )
    return config


def make_task(config):
    return task.SegmentationTask(recipes.from_program(config)[0], ExampleIndex())


def line_of(code, offset=0):
    """As a refusal names it. For a class, the line of its first method."""
    function = next(filter(inspect.isfunction, vars(code).values())) if isinstance(code, type) else code
    return f"{__file__}:{function.__code__.co_firstlineno + offset}: "


def refusal_of(config):
    with pytest.raises(Refusal) as caught:
        segmentation.fit(config)
    assert not Path(config.workdir, "metrics.jsonl").exists()
    return str(caught.value)


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    config = with_every_piece(tiny_config(scenes, tmp_path_factory.mktemp("run")))
    config.update(micro_batches=2)
    config.average.ema = 0.5

    def state():
        return to_json(config), dict(os.environ), cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS

    before = state()
    first = segmentation.fit(config)
    assert segmentation.fit(config).metrics == first.metrics
    assert state() == before and Image.MAX_IMAGE_PIXELS
    return first


def test_terms_are_logged_and_weighted(run):
    lines = toy.metrics_lines(Path(run.workdir), "train")
    assert len(lines) == 4
    for line in lines:
        assert line["loss_plain"] == pytest.approx(line["loss_cross_entropy"], rel=1e-5)
        assert line["loss_again"] == pytest.approx(0, abs=1e-9) and line["loss_features"] > 0
        assert line["loss"] == pytest.approx(2 * line["loss_plain"] + 0.5 * line["loss_features"], rel=1e-5)


def test_devices_and_micro_batches_change_only_rounding(run, config):
    config.update(devices=(0,))
    config.average.ema = 0.5
    alone = segmentation.fit(with_every_piece(config))
    ours, theirs = ([line["loss"] for line in toy.metrics_lines(Path(one.workdir), "train")] for one in (alone, run))
    assert ours == pytest.approx(theirs, rel=1e-4)

    config.total_step = 5
    assert segmentation.fit(config, allow_config_change=True).step == 5
    assert [line["step"] for line in toy.metrics_lines(Path(alone.workdir), "train")] == [1, 2, 3, 4, 5]
    del config.loss.terms["features"]
    with pytest.raises(Refusal, match=r"config\.loss\.terms\.features"):
        segmentation.fit(config)


def test_a_users_head_and_backbone_export_to_onnx(keel, run, scenes, tmp_path):
    keel(export, f"--model={run.workdir}", f"--output_dir={tmp_path}", "--format=onnx")
    image = np.asarray(Image.open(scenes / "val1.png"))
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": image[None]})
    np.testing.assert_array_equal(logits[0].argmax(-1), run.model.predict(image))


def test_each_images_scores_equal_scikit_learns(run, scenes):
    scores = run.model.evaluate(scenes)
    assert scores.metrics["miou"] == run.metrics["miou"]
    assert json.loads(json.dumps(scores.examples)) == scores.examples
    assert [one["file"] for one in scores.examples] == [str(scenes / f"val{n}.png") for n in range(3)]
    for one in scores.examples:
        mask = np.asarray(Image.open(one["mask"]))
        pair = mask[mask != 255], run.model.predict(one["file"])[mask != 255]
        assert one["pixel_accuracy"] == pytest.approx(accuracy_score(*pair))
        assert one["miou"] == pytest.approx(jaccard_score(*pair, average="macro"))
    evaluation, findings = scores
    assert evaluation.metrics["each_image"] == scores.examples and not findings.problems


@pytest.mark.parametrize(("classes", "fresh"), [(3, False), (4, True)])
def test_fine_tuning_keeps_a_users_head_only_for_the_same_classes(run, config, classes, fresh):
    config.data.num_classes = classes
    tuning = make_task(config)
    start = toy.some_weights(Network(tuning.build_model))
    stored = open_model(run.workdir, "segmentation").arrays
    for name, array in tuning.warm_start(start, run.workdir).named().items():
        np.testing.assert_array_equal(array, (start.named() if fresh and name.startswith("head") else stored)[name])


def test_added_arrays_reach_the_rows_padded_and_change_no_other_draw(config):
    plain = assemble(make_task(config).batches, 0, jax.devices()[:1]).batch.rows
    config.augment.transforms = [add_arrays]
    batches = make_task(config).batches
    rows = assemble(batches, 0, jax.devices()[:1]).batch.rows
    np.testing.assert_array_equal(rows["mask"], plain["mask"])
    heights = [min(sample.height, 24) for sample in batches.plan(0).items]
    assert rows["size"][0, 0].tolist() == [[height, 24] for height in heights] and min(heights) < 24
    np.testing.assert_array_equal(rows["area"][0, 0, :, :, 0], np.arange(24) < np.array(heights)[:, None])
    assert set(rows["draw"].ravel()) == {0, 0.5} and rows["area"].dtype == np.float32
    assert rows["image"].dtype == np.uint8 and (rows["image"][rows["area"] == 1] == 255).all()
    assert batches.shrink(batches.largest, 0.5)["area"].shape == (16, 16)


def halved(example, rng):
    return {name: array[::2] for name, array in example.items()}


def turned(example, rng):  # It keeps the shape of a square crop, but not that of a smaller image.
    return {name: np.rot90(array) for name, array in example.items()}


def shifted(example, rng):
    return example | {"mask": example["mask"] + 1}


def sometimes(example, rng):
    return example | {"flag": 1} if rng.random() < 0.5 else example


def ragged(example, rng):
    return example | {"some": np.ones(rng.integers(1, 9))}


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (halved, "changed the shape of 'image'"),
        (turned, "from (20, 24, 3) to (24, 20, 3)"),
        (shifted, "outside 0..2"),
        (sometimes, "to some examples and not to others"),
        (ragged, "Keep it to one shape"),
    ],
)
def test_a_transforms_mistake_names_its_line(config, transform, cause):
    config.augment.transforms = [transform]
    message = refusal_of(config)
    assert message.startswith(line_of(transform)) and cause in message


def misspelt_output(outputs, rows):
    return Term(outputs.logit.sum(), 1)


def misspelt_key(outputs, rows):
    return Term(rows["masks"].sum(), 1)


def squared(outputs, rows):  # Its value is finite, but not its gradient.
    each = optax.softmax_cross_entropy_with_integer_labels(outputs.logits, rows["mask"])
    return Term(jnp.square(each).sum(where=outputs.mask), outputs.mask.sum())


def by_image(outputs, rows):
    return Term((outputs.logits[..., 0].sum((1, 2)) / outputs.mask.sum((1, 2))).sum(), len(outputs.mask))


@pytest.mark.parametrize(
    ("term", "offset", "cause"),
    [
        (misspelt_output, 1, "Did you mean logits?"),
        (misspelt_key, 1, "KeyError: 'masks'"),
        (squared, 0, "Index by outputs.labels"),
        (by_image, 0, "a row with no labelled pixel"),
    ],
)
def test_a_terms_mistake_names_its_line(config, term, offset, cause):
    config.loss.terms.update({"mine": term})
    message = refusal_of(config)
    assert message.startswith(line_of(term, offset)) and cause in message


def test_full_size_logits_are_made_only_for_a_term_that_reads_them(config):
    def makes_them(terms):
        config.loss.terms.update(terms)
        training = make_task(config)
        network = Network(training.build_model)
        rows = {"image": jnp.zeros((2, 24, 24, 3), jnp.uint8), "mask": jnp.zeros((2, 24, 24), int)}
        rows["area"] = jnp.ones((2, 24, 24))
        traced = jax.make_jaxpr(lambda weights: training.loss(network.bind(weights), rows, Mode()))(network.shapes)
        return "f32[2,24,24,5]" in str(traced)

    config.data.num_classes = 5
    config.augment.transforms = [add_arrays]
    assert makes_them({"mine": plain_cross_entropy}) and not makes_them({"mine": weighted_features})


def test_a_users_term_can_replace_the_cross_entropy(config):
    config.loss.cross_entropy = 0.0
    with pytest.raises(Refusal, match="nothing replaces it"):
        make_task(config)
    config.loss.terms = {"mine": use(plain_cross_entropy, weight=0.5)}
    training = make_task(config)
    rows = {"image": jnp.zeros((1, 8, 8, 3), jnp.uint8), "mask": jnp.zeros((1, 8, 8), int)}
    terms = training.loss(training.build_model(nnx.Rngs(0)), rows, Mode()).terms
    assert {name: term.weight for name, term in terms.items()} == {"cross_entropy": 0, "mine": 0.5}


def test_the_manuals_backbone_takes_keels_head(config):
    exec(toy.manual_code("docs/research.md", "class Plain"), globals() | {"config": config})
    config.model.name = "unet"
    build = make_task(config).build_model
    logits = jax.eval_shape(lambda: build(nnx.Rngs(0))(jnp.zeros((1, 33, 47, 3)), Mode()))
    assert logits.shape[:3] == (1, 33, 47)


class ChannelsFirst(Head):
    def __call__(self, features, mode):
        return self.out(features[0]).transpose(0, 3, 1, 2)


class Trimmed(Head):
    def __call__(self, features, mode):
        return self.out(features[0])[:, 1:-1, 1:-1]


class NoMode(Head):
    def __call__(self, features):
        return self.out(features[0])


class OneArray(Backbone):
    def __call__(self, x, mode):
        return self.fine(x)


class WrongChannels(Backbone):
    def __call__(self, x, mode):
        return [self.fine(x), self.fine(x)]


@pytest.mark.parametrize(
    ("field", "kind", "cause"),
    [
        ("name", ChannelsFirst, "(rows, height, width, 3) is needed"),
        ("name", Trimmed, "would not line up"),
        ("name", NoMode, "__call__(self, features, mode)"),
        ("backbone", OneArray, "must return a list"),
        ("backbone", WrongChannels, "features[1]"),
    ],
)
def test_a_heads_or_backbones_mistake_names_its_line(config, field, kind, cause):
    config.model[field] = use(kind)
    message = refusal_of(config)
    assert message.startswith(line_of(kind)) and cause in message


def test_keels_heads_take_a_users_backbone_and_a_users_head_may_ask_for_strides(config):
    class Strided(Head):
        def __init__(self, channels, classes, *, strides, width, rngs):
            super().__init__(channels, classes, rngs=rngs)
            self.given = tuple(channels), tuple(strides), width

    with config.model.ignore_type():
        config.model.update(name="unet", detail=2, width=8)
    images = jnp.zeros((2, 21, 30, 3))
    build = make_task(config).build_model
    assert jax.eval_shape(lambda: build(nnx.Rngs(0))(images, Mode())).shape == (2, 21, 30, 3)
    config.model.name = use(Strided, width=3)
    build = make_task(config).build_model
    assert nnx.eval_shape(lambda: build(nnx.Rngs(0))).head.given == ((2, 4, 4, 6), (2, 4, 4, 8), 3)


@pytest.mark.parametrize("length", [{}, {"num_epoch": 2}])
def test_fit_and_the_command_reach_the_same_config(monkeypatch, length):
    monkeypatch.setattr(demo, "make_demo", lambda: Path("drawn"))
    config = deeplab_r50_cityscapes.get_config()
    config.update(init_from_pretrained_model="", **length)
    config.augment.crop_size = 64
    config, given = recipes.from_program(config)
    task.configure(config, given)

    flags = ["--config=configs/deeplab_r50_cityscapes.py", "--init_from_pretrained_model=", "--train_crop_size=64"]
    train.FLAGS.unparse_flags()
    train.FLAGS(["train", *flags, *(f"--{name}={value}" for name, value in length.items())])
    assert to_json(train.configure()) == to_json(config)
    assert (config.data.path, config.augment.crop_width, config.total_step) == ("drawn", 0, 0 if length else 300)


def test_a_scripts_pieces_run_in_workers_and_its_model_opens_without_the_training_ones(keel, scenes, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    command = [sys.executable, script, tmp_path / "run", scenes]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert ran.stdout == "(9, 7)\n", ran.stderr
    assert [line["loss_mark"] for line in toy.metrics_lines(tmp_path / "run", "train")] == [7, 7]

    script.write_text(PROGRAM.partition("# Training only.")[0])
    keel(export, f"--model={tmp_path / 'run'}", f"--output_dir={tmp_path / 'export'}")
    assert "mark" not in (tmp_path / "export/config.json").read_text()
    trained = toy.metrics_lines(tmp_path / "run", "eval")[-1]
    assert segmentation.load(tmp_path / "export").evaluate(scenes).metrics["miou"] == trained["miou"]


def test_a_recipes_pieces_run_in_workers_and_flags_reach_their_arguments(keel, scenes, tmp_path):
    recipe = tmp_path / "recipe.py"
    recipe.write_text(PROGRAM)
    flags = "--config.loss.terms.mark.weight=0.3", "--config.augment.transforms.0.value=2"
    keel(train, f"--config={recipe}", f"--dataset_path={scenes}", f"--workdir={tmp_path / 'run'}", *flags)
    line = toy.metrics_lines(tmp_path / "run", "train")[0]
    assert line["loss"] == pytest.approx(line["loss_cross_entropy"] + 0.3 * 2)


def test_the_example(scenes, tmp_path, capsys):
    config = example.get_config()
    config.update(workdir=str(tmp_path), total_step=2, log_every=1, batch_size=7, devices=(0,))
    config.data.path = str(scenes)
    config.model.update(backbone=use(Backbone), width=4)
    example.main(config)
    assert f"The worst image is {scenes}" in capsys.readouterr().out
    line = toy.metrics_lines(tmp_path, "train")[0]
    assert 0 < line["loss_focal"] < line["loss_cross_entropy"]


def test_sharded_weights_change_only_rounding(config, tmp_path):
    config.total_step = 2
    plain = segmentation.fit(config)
    config.update(workdir=str(tmp_path / "sharded"), sharding="weights")
    assert segmentation.fit(config).metrics["loss"] == pytest.approx(plain.metrics["loss"], rel=1e-4)
