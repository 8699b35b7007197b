"""The real train and evaluation steps, and the commands, on a few small scenes."""

import re
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from sklearn.metrics import accuracy_score, confusion_matrix, jaccard_score, precision_score, recall_score

from common.config.editing import set_field
from common.config.recipes import load_recipe
from common.data import workers
from common.data.examples import ExampleIndex
from common.hardware.devices import Hardware
from common.layers.network import Network
from common.runs.stored import open_model
from common.training.evaluation import Evaluator
from segmentation import check, evaluate, predict, train
from segmentation.data.batches import Padding, Sought, TrainingBatches
from segmentation.data.blocks import Blocks
from segmentation.datasets import Sample
from segmentation.images.labels import Labels
from segmentation.inference.predictions import overlay
from segmentation.task import SegmentationTask
from tests import toy
from tests.segmentation import tiny

TINY = {
    "batch_size": "6",
    "augment.crop_size": "48",
    "model.width": "16",
    "model.rates": "2,3",
    "model.dropout": "0.3",
}
FLAGS = [*(f"--config.{name}={value}" for name, value in TINY.items()), f"--config={tiny.__file__}"]
COLOURS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)])


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Three colours in blocks, of mixed sizes, each with a void band."""
    folder, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for split, size in ("train", 11), ("val", 5):
        for n in range(size):
            mask = np.kron(rng.integers(0, 3, (3, 3)), np.ones((20, 20), int))[: 50 + n, : 60 - n].astype(np.uint8)
            image = COLOURS[mask] + rng.integers(-30, 30, (*mask.shape, 3))
            mask[:5] = 255
            Image.fromarray(image.astype(np.uint8)).save(folder / f"{split}{n}.png")
            Image.fromarray(mask).save(folder / f"{split}{n}_mask.png")
        (folder / f"{split}.txt").write_text("".join(f"{split}{n}.png {split}{n}_mask.png\n" for n in range(size)))
    return folder


@pytest.fixture
def config(scenes):
    config = load_recipe(tiny.__file__)
    for name, value in (TINY | {"data.path": str(scenes)}).items():
        set_field(config, name, value)
    return config


@pytest.fixture(scope="module")
def run(keel, scenes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    flags = f"--dataset_path={scenes}", "--num_classes=3", "--total_step=40", "--learning_rate=0.01"
    keel(train, *FLAGS, *flags, f"--workdir={workdir}")
    return workdir


@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_scores_reaches_the_attention_layers(config, recompute):
    config.model.backbone = "dinov2"
    config.model.vit.layers = 2
    config.recompute_scores = recompute
    task = SegmentationTask(config, ExampleIndex())
    model = nnx.eval_shape(lambda: task.build_model(nnx.Rngs(0)))
    assert {layer.attention.recompute_scores for layer in model.backbone.layers} == {recompute}


@pytest.mark.parametrize("index", [0, 1])
def test_one_and_four_devices_give_the_same_loss_gradients_and_statistics(config, index, monkeypatch):
    """Batches of 6 and 5 rows, so that one of the four devices holds only padding.

    ReLU is made smooth. Otherwise rounding tips a unit that sits at zero, and moves a gradient by a percent.
    """
    monkeypatch.setattr(jax.nn, "relu", jax.nn.softplus)
    config.model.backbone = "resnet18"
    task = SegmentationTask(config, ExampleIndex())
    one, four = (jax.device_get(toy.one_step(task, config, devices, index)) for devices in (1, 4))
    assert one[0].applied and all(np.abs(gradient).max() > 0 for gradient in one[1].values())
    assert four[0].loss == pytest.approx(one[0].loss, rel=1e-5)
    toy.assert_close(four, one, 2e-3)


def test_one_and_four_devices_give_the_same_metrics(config, run):
    task = SegmentationTask(config, ExampleIndex())
    network = Network(task.build_model)
    weights = open_model(str(run), "segmentation").weights(network)
    one, four = (
        Evaluator(network, task.scorer, Hardware(jax.devices()[:devices]))(
            weights, task.dev_sets(devices)["val"]
        ).metrics
        for devices in (1, 4)
    )
    assert four.pop("loss") == pytest.approx(one.pop("loss"), rel=1e-5)
    assert four == one and one["images"] == 5


def test_an_all_ignored_batch_gives_zero(config, monkeypatch):
    task = SegmentationTask(config, ExampleIndex())
    load = task.batches.load
    monkeypatch.setattr(
        task.batches, "load", lambda *item: {"image": load(*item)["image"], "mask": np.full((48, 48), 255)}
    )
    report, gradients, _ = toy.one_step(task, config, 4)
    assert report.applied and report.loss == 0 and not any(gradient.any() for gradient in gradients.values())


def test_evaluate_scores_the_same_through_workers(keel, scenes, run, monkeypatch):
    arguments = evaluate, f"--model={run}", f"--dataset_path={scenes}", "--json"
    alone = keel(*arguments).json
    monkeypatch.setattr(workers, "suitable_count", lambda *_: 2)  # As on an accelerator.
    monkeypatch.delattr(workers, "read_here")  # Only a worker can read now.
    assert keel(*arguments).json == alone


def test_evaluate_equals_scikit_learn_on_the_predicted_files(keel, scenes, run, tmp_path):
    scores = keel(evaluate, f"--model={run}", f"--dataset_path={scenes}", "--json").json
    keel(predict, f"--model={run}", f"--output_dir={tmp_path}", *(scenes / f"val{n}.png" for n in range(5)))
    truth, predicted = [], []
    for n in range(5):
        mask, classes = (
            np.asarray(Image.open(scenes / f"val{n}_mask.png")),
            np.asarray(Image.open(tmp_path / f"val{n}.png")),
        )
        assert classes.shape == mask.shape == np.asarray(Image.open(tmp_path / f"overlays/val{n}.png")).shape[:2]
        truth += mask[mask != 255].tolist()
        predicted += classes[mask != 255].tolist()
    iou = jaccard_score(truth, predicted, average=None)
    assert list(scores["iou"].values()) == pytest.approx(iou) and scores["miou"] == pytest.approx(iou.mean())
    assert scores["pixel_accuracy"] == pytest.approx(accuracy_score(truth, predicted))
    for name, score in ("precision", precision_score), ("recall", recall_score):
        assert list(scores[name].values()) == pytest.approx(score(truth, predicted, average=None))
    assert scores["confusions"][0]["pixels"] == (confusion_matrix(truth, predicted) * (1 - np.eye(3))).max()
    assert scores["images"] == 5 and scores["miou"] == toy.metrics_lines(run, "eval")[-1]["miou"] > 0.6


def test_predict_never_overwrites_an_input_or_another_output(keel, scenes, run, tmp_path):
    assert (
        "would overwrite"
        in keel(predict, f"--model={run}", f"--output_dir={scenes}", scenes / "val0.png", status=2).err
    )
    files = scenes / "val0.png", tmp_path / "val0.jpg"
    assert "would both be written" in keel(predict, f"--model={run}", f"--output_dir={tmp_path}", *files, status=2).err


@pytest.mark.parametrize(("classes", "fresh"), [(3, False), (4, True)])
def test_fine_tuning_keeps_the_classifier_only_for_the_same_classes(config, run, classes, fresh):
    config.data.num_classes = classes
    task = SegmentationTask(config, ExampleIndex())
    start = toy.some_weights(Network(task.build_model))
    tuned, stored = task.warm_start(start, str(run)).named(), open_model(str(run), "segmentation").arrays
    for name, array in tuned.items():
        assert (array == (start.named() if fresh and "classifier" in name else stored)[name]).all()


def test_check_and_training_refuse_a_label_outside_the_classes_alike(keel, scenes, tmp_path):
    assert keel(check, f"--dataset_path={scenes}", "--json").json["usable"] == 16
    checked = keel(check, f"--dataset_path={scenes}", "--num_classes=2", "--json", status=2)
    trained = keel(train, f"--dataset_path={scenes}", "--num_classes=2", f"--workdir={tmp_path}", status=2)
    assert checked.json["refusals"][0] in trained.err and "_mask.png" in trained.err


def test_the_demo_says_what_it_is_and_what_to_run_next(keel, tmp_path):
    ran = keel(train, *FLAGS, f"--workdir={tmp_path}", "--total_step=1")
    assert "synthetic" in ran.err and "--dataset_path=" in ran.out
    assert len(list(tmp_path.glob("predictions/overlays/*.png"))) == 4


def test_the_camvid_recipe_reads_its_data_and_its_backbone(real_data):
    config = load_recipe("configs/deeplab_camvid.py")
    config.data.path = str(real_data / "camvid")
    task = SegmentationTask(config, ExampleIndex())
    assert (task.findings.usable, len(task.labels.names), task.findings.problems) == (367 + 101, 11, [])
    start = toy.some_weights(Network(task.build_model))
    for name, array in task.warm_start(start, config.init_from_pretrained_model).named().items():
        assert (array == start.named()[name]).all() == name.startswith("head.")


@pytest.mark.parametrize("batch_size", range(2, 13))
def test_the_memory_plan_never_leaves_batch_norm_one_image(config, batch_size):
    config.batch_size = batch_size
    task = SegmentationTask(config, ExampleIndex())
    parts = task.sizing.most_micro_batches
    groups = [np.bincount(np.arange(len(task.batches.plan(n).items)) % parts) for n in range(len(task.batches))]
    assert parts == 1 or np.concatenate(groups).min() == 2


def test_a_crop_that_cannot_fit_is_refused_with_one_that_does(keel, scenes, tmp_path):
    flags = *FLAGS[2:], f"--dataset_path={scenes}", f"--workdir={tmp_path}", "--devices=0", "--dry_run"
    flags += "--batch_size=2", "--config.remat", "--memory_limit=200MiB"
    refusal = keel(train, *flags, "--train_crop_size=1024", status=2).err
    assert re.search(r"1024 x 1024 pixels needs .* there is 200 MiB \(--memory_limit\)", refusal)
    keel(train, *flags, re.search(r"--train_crop_size=\d+", refusal)[0])


def test_taps_that_reach_past_the_crop_stay_at_zero(run):
    """The crop is 3 x 3 at the output stride. On a whole image, random weights there would swamp the rest."""
    arrays = open_model(str(run), "segmentation").arrays
    near, far = (arrays[f"head.aspp.branches.{n}.depthwise.kernel"].any((2, 3)) for n in (1, 2))
    assert near.all() and np.argwhere(far).tolist() == [[1, 1]]


def test_evaluate_scores_what_predict_writes_under_windows_scales_and_mirroring(keel, scenes, run, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    for n in range(5):
        shutil.copy(scenes / f"val{n}.png", tmp_path / "in/deep")
    flags, out = (f"--model={run}", "--window=48,64", "--scales=1,1.25", "--flip"), tmp_path / "in/out"
    for _ in range(2):  # The second must not take the first's results for images.
        keel(predict, *flags, f"--output_dir={out}", "--confidence", tmp_path / "in")
    errors = {}
    for n in range(5):
        mask, classes, sure = (
            np.asarray(Image.open(path))
            for path in (scenes / f"val{n}_mask.png", out / f"val{n}.png", out / f"confidence/val{n}.png")
        )
        errors[str(scenes / f"val{n}.png")] = (wrong := (mask != classes)[mask != 255]).mean()
        assert sure[mask != 255][wrong].mean() < sure[mask != 255][~wrong].mean()
    scores = keel(evaluate, *flags, f"--dataset_path={scenes}", "--json").json
    assert {one["file"]: one["error"] for one in scores["worst"]} == pytest.approx(errors)
    text = keel(evaluate, flags[0], f"--dataset_path={scenes}").out
    assert "precision" in text and "taken for" in text and "Worst images" in text
    assert (
        "--window=3 can't be used" in keel(evaluate, flags[0], f"--dataset_path={scenes}", "--window=3", status=2).err
    )


def test_an_overlay_has_a_legend_of_the_classes_in_it():
    labels = Labels(("sky", "road", "unseen"), palette=(0xFF0000, 0x00FF00, 0x0000FF))
    picture = np.asarray(
        overlay(np.zeros((90, 120, 3), np.uint8), np.arange(120) // 100 + np.zeros((90, 1), int), labels)
    )
    colours = set(map(tuple, picture[-14:].reshape(-1, 3).tolist()))
    assert {(255, 0, 0), (0, 255, 0), (255, 255, 255)} <= colours and (0, 0, 255) not in colours
    assert picture[0, 0].tolist() == [127, 0, 0]


def test_every_option_of_training_gives_the_same_step_on_one_and_four_devices(config, monkeypatch):
    monkeypatch.setattr(jax.nn, "relu", jax.nn.softplus)
    config.model.update(name="unet", backbone="dinov2", detail=4, auxiliary=0.4, output_stride=8)
    config.model.vit.update(width=8, layers=2, heads=2, hidden=8, grid=3)
    config.loss.update(balance="enet", label_smoothing=0.1, ohem=0.7, dice=0.5, lovasz=0.5)
    config.augment.update(rare=0.5, dominant=0.75, crop_width=32)
    task = SegmentationTask(config, ExampleIndex())
    one, four = (jax.device_get(toy.one_step(task, config, devices, 1)) for devices in (1, 4))
    assert one[0].terms.keys() == {"cross_entropy", "dice", "lovasz", "auxiliary"}
    assert all(np.abs(gradient).max() > 0 for gradient in one[1].values())
    toy.assert_close(four, one, 2e-3)


def test_rare_classes_are_sought_more_often():
    samples = [Sample(f"{n}.png", "", 8, 8, pixels=own) for n, own in enumerate([(900, 0, 0)] * 10 + [(1000, 100, 0)])]
    batches = TrainingBatches(
        samples, None, Padding((0, 0, 0), 255), batch_size=6, augment={"crop_size": 8, "rare": 0.5}, seed=0
    )
    items = [item for n in range(200) for item in batches.plan(n).items]
    sought = [item for item in items if isinstance(item, Sought)]
    assert len(sought) / len(items) == pytest.approx(0.5, abs=0.05)
    assert np.mean([item.focus == 1 for item in sought]) == pytest.approx(10 / 11, abs=0.04)
    assert all(item.sample is samples[-1] for item in sought if item.focus == 1)


def test_the_backbone_can_learn_slowly_and_keep_its_statistics(keel, scenes, run, tmp_path):
    flags = *FLAGS, f"--dataset_path={scenes}", f"--init_from_pretrained_model={run}", f"--workdir={tmp_path}"
    flags += "--total_step=1", "--config.optimizer.weight_decay=0", "--config.freeze_statistics=backbone"
    keel(train, *flags, "--backbone_rate=0.1", "--learning_rate=0.01", "--config.model.name=mlp")
    before, after = (open_model(str(path), "segmentation").arrays for path in (run, tmp_path))
    moved = {name: abs(after[name] - before[name]).max() for name in before if name.startswith("backbone.stem")}
    # Adam's first step is as long as the rate.
    assert list(moved.values()) == pytest.approx(
        [0 if name.endswith(("mean", "variance")) else 1e-3 for name in moved], rel=0.01
    )
    assert abs(after["head.classifier.bias"]) == pytest.approx(0.01, rel=0.01) and after["head.norm.mean"].any()


@pytest.mark.parametrize("recipe", ["deeplab_camvid", "dinov2_camvid", "deeplab_r50_cityscapes", "deeplab_cityscapes"])
def test_any_recipe_takes_a_users_own_classes(scenes, recipe):
    flags = f"--config=configs/{recipe}.py", f"--dataset_path={scenes}", "--num_classes=11"
    train.FLAGS.unparse_flags()
    train.FLAGS(["train", *flags, "--init_from_pretrained_model="])
    assert SegmentationTask(train.configure(), ExampleIndex()).labels.names == tuple(map(str, range(11)))


def test_training_scores_a_vast_image_in_blocks_as_evaluate_does(keel, config, scenes, run, monkeypatch):
    monkeypatch.setattr(Blocks, "of", lambda *_: Blocks(2000, 40, 8))
    task = SegmentationTask(config, ExampleIndex())
    network = Network(task.build_model)
    weights = open_model(str(run), "segmentation").weights(network)
    ours = Evaluator(network, task.scorer, Hardware(jax.devices()))(weights, task.dev_sets(4)["val"]).metrics
    ran = keel(evaluate, f"--model={run}", f"--dataset_path={scenes}", "--json")
    assert ours["images"] == ran.json["images_in_blocks"] == 5 and "5 images will go in blocks" in ran.err
    assert ours["iou"] == pytest.approx(ran.json["iou"], abs=1e-3)


def test_predict_does_not_take_a_folder_of_photographs_for_its_own_results(keel, scenes, run, tmp_path):
    for day in "one", "two":
        (tmp_path / day).mkdir()
        shutil.copy(scenes / "val0.png", tmp_path / day)
    assert "val0.png" in keel(predict, f"--model={run}", f"--output_dir={tmp_path / 'one'}", tmp_path, status=2).err
