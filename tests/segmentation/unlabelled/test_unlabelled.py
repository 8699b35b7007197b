"""Unlabelled images: their checks, their views, the loss against NumPy, and whole runs of a model of a few weights."""

import json
import shutil

import cv2
import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import segmentation
from common import Refusal, use
from common.data import batches
from common.data.examples import ExampleIndex
from common.hardware.devices import Hardware
from common.layers import BatchNorm, Dense, dropout
from common.layers.network import Network
from common.runs.state import AVERAGE
from common.runs.stored import open_model
from common.training.health import Health
from common.training.program import Program
from configs import deeplab
from segmentation import check
from segmentation.augment.strong import hue_shift
from segmentation.task import SegmentationTask
from segmentation.unlabelled.watch import log_pixels
from tests import toy
from tests.segmentation.files import geotiff, load, photo, stripes, write

SIDE = 16
COLOURS = np.array([(200, 60, 60), (60, 200, 60), (60, 60, 200)])


class HalfSize(nnx.Module):
    """Its features are every second pixel."""

    def __init__(self, output_stride, *, bands=3, rngs):
        self.channels = (bands,)

    def __call__(self, x, mode):
        return [x[:, ::2, ::2]]


class Linear(nnx.Module):
    def __init__(self, channels, classes, *, dropout, rngs):
        self.classifier = Dense(channels[0], classes, rngs=rngs)
        self.rate = dropout

    def __call__(self, features, mode):
        return self.classifier(dropout(features[0], self.rate, mode, "head"))


class Normalised(Linear):
    def __init__(self, channels, classes, *, dropout, rngs):
        super().__init__(channels, classes, dropout=dropout, rngs=rngs)
        self.norm = BatchNorm(channels[0])

    def __call__(self, features, mode):
        return super().__call__([self.norm(features[0], mode)], mode)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Blocks of three colours. The training masks are scribbles, and some unlabelled images are smaller than a crop."""
    folder = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(0)
    for split, size in ("train", 5), ("val", 2), ("unlabelled", 12):
        for n in range(size):
            mask = np.kron(rng.integers(0, 3, (3, 3)), np.ones((8, 8), np.uint8)).astype(np.uint8)
            image = (COLOURS[mask] + rng.integers(-50, 50, (*mask.shape, 3))).astype(np.uint8)
            if split == "unlabelled":
                write(folder / f"unlabelled/{n}.png", image[: 10 + n])
                continue
            if split == "train":
                mask[np.arange(len(mask)) % 8 != 4] = 255
            write(folder / f"set/images/{split}/{n}.png", image)
            write(folder / f"set/masks/{split}/{n}.png", mask)
    return folder


def recipe(folder, head=Linear, **unlabelled):
    config = deeplab.get_config()
    config.update(batch_size=5, total_step=8)
    config.data.update(path=str(folder / "set"), unlabelled=str(folder / "unlabelled"), num_classes=3)
    config.model.update(name=use(head), backbone=use(HalfSize), dropout=0.2)
    config.augment.crop_size = SIDE
    config.average.ema = 0.9
    config.unlabelled.update({"confidence": 0.6, "burn_in": 0} | unlabelled)
    return config


def rows_of(config, index=0):
    task = SegmentationTask(config, ExampleIndex())
    return jax.tree.map(lambda x: x[0, 0], batches.assemble(task.batches, index, jax.devices()[:1]).batch.rows)


def one_step(config, devices):
    """The report, the gradients, the new statistics, and the (student's, teacher's) weights before the step."""
    config.optimizer.update(name="sgd", clip_norm=0.0, weight_decay=0.0)  # Its trace is then the gradient.
    task = SegmentationTask(config, ExampleIndex())
    program = Program(task, config, Hardware(jax.devices()[:devices]))
    student = toy.some_weights(Network(task.build_model))
    state = jax.device_get(program.initial_state(student))
    teacher = {name: array[..., ::-1] * 1.5 for name, array in state.optimizer[AVERAGE].items()}
    state.optimizer[AVERAGE] = teacher
    batch = batches.assemble(task.batches, 0, jax.devices()[:devices], config.micro_batches).placed
    state, report = jax.device_get(program.train_step(False)(program.layout.place(state), batch))
    return report, state.optimizer["moments"].trace, state.weights.stats, (student.params, teacher)


def test_the_term_and_its_gradient_equal_numpys(scenes):
    config = recipe(scenes, weight=0.7, cutmix=1.0)
    config.model.dropout = 0.0
    report, grads, _, (student, teacher) = one_step(config, 1)
    rows = rows_of(config)

    def log_probs(weights, image):
        x = (image[::2, ::2] / 255 - config.model.pixel_mean) / config.model.pixel_std
        logits = x @ weights["head.classifier.kernel"] + weights["head.classifier.bias"]
        return log_softmax(cv2.resize(logits, (SIDE, SIDE)), -1)

    total = size = 0
    pseudo_slope = np.zeros(3)
    confident = np.zeros(3, int)
    for row, view in np.ndindex(5, 2):
        taught = [log_probs(teacher, image) for image in rows["weak_images"][row]]
        learned = log_probs(student, rows["strong_images"][row, view])
        for pixel in np.ndindex(SIDE, SIDE):
            source = 1 - view if rows["strong_pasted"][row, view][pixel] else view
            if not rows["weak_has_data"][row, source][pixel]:
                continue
            size += 1
            label = taught[source][pixel].argmax()
            if np.exp(taught[source][pixel][label]) >= 0.6:
                total -= learned[pixel][label]
                pseudo_slope += np.exp(learned[pixel]) - np.eye(3)[label]
                confident[label] += 1
    assert 0 < confident.sum() < size < 10 * SIDE**2
    assert report.counts["confident_pixels"].tolist() == confident.tolist()
    assert report.counts["unlabelled_pixels"] == size
    assert report.terms["pseudo"] == pytest.approx(total / size, rel=1e-5)

    scribbled = rows["mask"] != 255
    labelled = np.array([log_probs(student, image) for image in rows["image"]])[scribbled]
    truth = np.eye(3)[rows["mask"][scribbled]]
    assert report.counts["labelled_pixels"].tolist() == truth.sum(0).tolist()
    assert report.loss == pytest.approx(-(labelled * truth).sum(1).mean() + 0.7 * total / size, rel=1e-5)
    slope = (np.exp(labelled) - truth).mean(0) + 0.7 * pseudo_slope / size
    np.testing.assert_allclose(grads["head.classifier.bias"], slope, atol=1e-5)


def test_devices_and_micro_batches_change_only_rounding(scenes):
    """Five rows, so that there is padding, and with dropout."""
    config = recipe(scenes)
    whole = one_step(config, 1)
    config.micro_batches = 2
    toy.assert_close(one_step(config, 4)[:2], whole[:2])


def test_batch_norm_pools_the_devices_and_keeps_the_statistics_of_the_labelled_crops(scenes):
    config = recipe(scenes, Normalised)
    one = one_step(config, 1)
    toy.assert_close(one_step(config, 4)[:3], one[:3])
    before = toy.some_weights(Network(SegmentationTask(config, ExampleIndex()).build_model)).stats["head.norm.mean"]
    seen = (rows_of(config)["image"][:, ::2, ::2] / 255 - config.model.pixel_mean) / config.model.pixel_std
    np.testing.assert_allclose(one[2]["head.norm.mean"], 0.9 * before + 0.1 * seen.mean((0, 1, 2)), atol=1e-5)


def test_a_strong_view_has_the_pixels_of_the_weak_view_that_labels_it(scenes):
    rows = rows_of(recipe(scenes, colour=0.0, hue=0.0, grey=0.0, blur=0.0, cutmix=1.0))
    for weak, strong, pasted in zip(rows["weak_images"], rows["strong_images"], rows["strong_pasted"], strict=True):
        for view, box in enumerate(pasted):
            assert 0 < box.mean() < 0.5
            assert np.array_equal(strong[view][box], weak[1 - view][box])
            assert np.array_equal(strong[view][~box], weak[view][~box])


def test_the_labelled_crops_are_those_of_a_supervised_run(scenes):
    supervised = rows_of(recipe(scenes, weight=0.0), 3)
    semi = rows_of(recipe(scenes), 3)
    assert supervised.keys() == {"image", "mask"}
    assert all(np.array_equal(semi[name], supervised[name]) for name in supervised)


def test_the_burn_in_is_a_supervised_run(scenes):
    config = recipe(scenes, burn_in=3)
    np.testing.assert_equal(rows_of(config, 2), rows_of(recipe(scenes, weight=0.0), 2))
    np.testing.assert_equal(rows_of(config, 3), rows_of(recipe(scenes), 3))


def test_a_run_that_ends_within_the_burn_in_is_warned_of(scenes, caplog):
    rows_of(recipe(scenes, burn_in=7))
    assert "burn_in" not in caplog.text
    rows_of(recipe(scenes, burn_in=8))
    assert "ends at step 8, within config.unlabelled.burn_in=8" in caplog.text


def test_a_subclasss_own_counts_are_logged(scenes):
    task = SegmentationTask(recipe(scenes, weight=0.0), ExampleIndex())
    assert task.log_counts({"empty": 3}).fields == {"empty": 3}


def test_a_third_of_a_turn_of_hue_swaps_the_primaries():
    class Most:
        def uniform(self, low, high):
            return high

    image = photo(0)
    assert np.array_equal(hue_shift({"image": image}, Most(), most=1 / 3)["image"], np.roll(image, 1, -1))


def test_other_bands_keep_their_units_and_pixels_with_no_data_are_left_out(tmp_path):
    rng = np.random.default_rng(0)
    for name in "set/images/a", "set/images/b", "unlabelled/a", "unlabelled/empty":
        bands = rng.normal(3000, 100, (SIDE, SIDE, 5)).astype(np.float32)
        bands[: SIDE if "empty" in name else 4] = -9999
        geotiff(tmp_path / f"{name}.tif", bands, no_data=-9999)
    for name in "ab":
        write(tmp_path / f"set/masks/{name}.png", stripes(3, (SIDE, SIDE)))
    write(tmp_path / "unlabelled/rgb.png", photo(0))
    config = recipe(tmp_path, blur=1.0, cutmix=0.0)
    config.augment.scales = (1.0, 1.0)
    with pytest.raises(Refusal, match=r"(?s)2 of 3 examples in .*unlabelled.*other bands.*image without data"):
        rows_of(config)
    config.data.max_unusable = 0.7
    rows = rows_of(config)
    assert not rows["weak_has_data"][:, :, :4].any() and rows["weak_has_data"][:, :, 4:].all()
    assert np.array_equal(rows["strong_images"][:, :, :4], rows["weak_images"][:, :, :4])
    assert 10 < np.abs(rows["strong_images"] - rows["weak_images"]).mean() < 200


def invert(example, rng):
    return example | {"image": 255 - example["image"]}


def halve(example, rng):
    return example | {"image": example["image"][::2]}


def test_a_users_strong_transform_reaches_only_the_student(scenes):
    plain = rows_of(recipe(scenes, cutmix=0.0))
    own = rows_of(recipe(scenes, cutmix=0.0, transforms=[use(invert)]))
    has_data = plain["weak_has_data"]
    assert np.array_equal(own["weak_images"], plain["weak_images"])
    assert np.array_equal(own["strong_images"][has_data], 255 - plain["strong_images"][has_data])
    with pytest.raises(Refusal, match="must move no pixel"):  # At the first step, and not after the burn-in.
        rows_of(recipe(scenes, transforms=[use(halve)], burn_in=3))


def test_the_memory_plan_shrinks_every_view(scenes):
    config = recipe(scenes)
    config.augment.crop_size = 64
    sizing = SegmentationTask(config, ExampleIndex()).sizing
    config.augment.crop_size = 32
    wanted = SegmentationTask(config, ExampleIndex()).sizing.largest
    assert jax.tree.map(np.shape, sizing.shrink(sizing.largest, 0.25)) == jax.tree.map(np.shape, wanted)


def test_check_finds_broken_files_masks_and_dev_images(keel, scenes, tmp_path):
    shutil.copytree(scenes / "unlabelled", tmp_path, dirs_exist_ok=True)
    shutil.copy(scenes / "set/images/val/1.png", tmp_path / "copy.png")
    flags = f"--dataset_path={scenes}/set", "--json"
    write(tmp_path / "deep/broken.jpg", "no image")
    found = keel(check, *flags, f"--unlabelled={tmp_path}").json
    assert found["unlabelled_images"] == 13
    assert [one["file"] for one in found["problems"]] == [f"{tmp_path}/deep/broken.jpg"]
    assert [one["file"] for one in found["warnings"] if "overlap" in one["kind"]] == [f"{tmp_path}/copy.png"]
    assert "7 x mask among the unlabelled images" in keel(check, *flags, f"--unlabelled={scenes}/set", status=2).err
    assert "is no folder" in keel(check, *flags, f"--unlabelled={tmp_path}/none", status=2).err


def test_labelled_images_keeps_some_masks_and_counts_no_image_twice(scenes):
    data = load(scenes / "set", labelled_images=2)
    assert len(data.train) == 2
    assert sorted(one.image for one in data.train + data.unlabelled) == [
        one.image for one in load(scenes / "set").train
    ]
    both = load(scenes / "set", labelled_images=2, unlabelled=str(scenes / "set/images/train"))
    assert both.train == data.train and len(both.unlabelled) == 5


@pytest.mark.parametrize(
    ("confident", "labelled", "warns"),
    [
        ([9000, 1, 0], [50, 30, 20], True),
        ([9000, 1, 0], [995, 5, 0], True),
        ([9000, 30, 0], [995, 5, 0], False),  # The class truly is that rare.
        ([900, 0, 0], [50, 30, 20], False),  # The teacher is still unsure of most pixels.
        ([0, 0, 0], [0, 0, 0], False),
    ],
)
def test_a_collapse_is_told_from_a_rare_class_and_from_a_slow_start(confident, labelled, warns, caplog):
    counts = {
        "confident_pixels": np.array(confident),
        "labelled_pixels": np.array(labelled),
        "unlabelled_pixels": 10000,
    }
    logged = log_pixels(counts, ["road", "car", "sky"])
    assert logged.fields["confident_share"] == sum(confident) / 10000
    health = Health(1)
    for _ in range(3):
        health.observe_line(logged.warning, last=False)
    assert caplog.text.count("are 'road'") == warns


def test_a_run_learns_from_scribbles_and_resumes_exactly(scenes, tmp_path):
    def train(name, steps):
        config = recipe(scenes, burn_in=6)
        config.update(workdir=str(tmp_path / name), total_step=steps, learning_rate=0.1, log_every=4, devices=(0,))
        config.update(checkpoint_every=5, keep_checkpoints=9)
        config.average.ema = deeplab.get_config().average.ema  # The run must turn it on.
        run = segmentation.fit(config)
        lines = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        fields = "step", "loss_pseudo", "confident_share", "pseudo_commonest_share"
        return run, [[line.get(name) for name in fields] for line in lines if line["split"] == "train"]

    run, lines = train("whole", 24)
    assert run.metrics["miou"] > 0.7
    assert lines[0] == [4, None, None, None]
    assert 0 < lines[1][2] < lines[-1][2] <= 1

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for step in 15, 20, 24:  # Step 10 is halfway between two lines of the log.
        shutil.rmtree(tmp_path / f"resumed/checkpoints/{step}")
    assert train("resumed", 24)[1] == lines
    whole, resumed = (open_model(str(tmp_path / name), "segmentation").arrays for name in ("whole", "resumed"))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


def test_pseudo_labels_need_a_teacher(scenes):
    config = recipe(scenes)
    config.average.ema = 0.0
    with pytest.raises(Refusal, match=r"--config\.average\.ema=0\.99, or --config\.unlabelled\.weight=0"):
        SegmentationTask(config, ExampleIndex())
