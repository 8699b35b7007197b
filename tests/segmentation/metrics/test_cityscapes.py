"""Paddle's command line, and the benchmark's scores and submissions, on a small tree laid out as the download is."""

import shutil

import numpy as np
import pytest
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from cityscapesscripts.helpers.labels import id2label
from PIL import Image

from common.data.examples import ExampleIndex
from common.io.hub import read_safetensors
from common.layers.network import Network
from common.runs.stored import open_model
from configs import deeplab
from segmentation import evaluate, train
from segmentation.augment.crops import augment
from segmentation.task import SegmentationTask
from tests.segmentation import tiny
from tests.toy import metrics_lines

REPORTED = """--base_lr=0.05 --batch_size=4 --enable_ce --load_logit_layer=True --memory_optimize=True --norm_type=gn
--num_classes=19 --parallel=False --profile=False --total_step=60 --train_crop_size=49 --use_gpu=True
--use_py_reader=True"""
SMALL = f"--config={tiny.__file__}:cityscapes", "--config.model.width=32", "--config.model.rates=2"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Blocks of every label, with instances of several sizes and some crowds. The test masks are all void."""
    root, rng = tmp_path_factory.mktemp("cityscapes"), np.random.default_rng(0)
    colours = rng.integers(0, 256, (34, 3), np.uint8)
    for split, size in ("train", 8), ("val", 4), ("test", 2):
        for n in range(size):
            ids = rng.choice([*range(34), *[7, 21, 24, 25, 26, 27] * 6], (4, 5))
            instances = np.where((ids >= 24) & (rng.random(ids.shape) < 0.8), 1000 * ids + rng.integers(0, 2), ids)
            ids, instances = (np.kron(blocks, np.ones((15, 15), int)) for blocks in (ids, instances))
            files = {
                "leftImg8bit": colours[ids],
                "gtFine_labelIds": np.uint8(ids * (split != "test")),
                "gtFine_instanceIds": np.uint16(instances * (split != "test")),
            }
            if split != "test":
                files["gtFine_labelTrainIds"] = np.uint8([id2label[n].trainId for n in range(34)])[ids]
            for kind, pixels in files.items():
                folder = root / kind.partition("_")[0] / split / "ulm"
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / f"ulm_{n:06}_000019_{kind}.png")
    return root


@pytest.fixture(scope="module")
def run(keel, tree, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    ran = keel(train, *SMALL, *REPORTED.split(), f"--dataset_path={tree}", f"--save_weights_path={workdir}")
    assert "1 CPU device" in ran.err and "--use_py_reader=True changes nothing" in ran.err
    kpis = dict(line.split("\t")[1:] for line in ran.out.splitlines() if line.startswith("kpis\t"))
    assert float(kpis.pop("train_loss_card1")) == metrics_lines(workdir, "train")[-1]["loss"]
    assert list(kpis) == ["each_pass_duration_card1"]
    return workdir


def test_scores_equal_the_official_scorers_on_the_submission(keel, tree, run, tmp_path, monkeypatch):
    flags = f"--model={run}", f"--dataset_path={tree}", f"--submission_dir={tmp_path / 'S'}"
    ours = keel(evaluate, *flags, "--json").json
    for name, value in ("quiet", True), ("exportFile", str(tmp_path / "out.json")):
        monkeypatch.setattr(official.args, name, value)
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)  # The scorer uses this name, which NumPy 2.4 dropped.
    truths = sorted(map(str, tree.glob("gtFine/val/*/*labelIds.png")))
    theirs = official.evaluateImgLists(sorted(map(str, (tmp_path / "S").iterdir())), truths, official.args)
    for kind, prefix, plural in ("class", "", "Classes"), ("category", "category_", "Categories"):
        for score, inst in ("iou", ""), ("iiou", "Inst"):
            expected = {name: value for name, value in theirs[f"{kind}{inst}Scores"].items() if not np.isnan(value)}
            assert {n: v for n, v in ours[prefix + score].items() if v is not None} == pytest.approx(expected, abs=1e-6)
            assert ours[f"{prefix}m{score}"] == pytest.approx(theirs[f"averageScore{inst}{plural}"], abs=1e-6)
            assert 0.02 < ours[f"{prefix}m{score}"] < 0.98
    assert "iIoU" in keel(evaluate, *flags).out


def test_there_is_no_iiou_without_every_instance_file(keel, tree, run, tmp_path):
    shutil.copytree(tree, tmp_path / "tree")
    (gone := next(tmp_path.glob("tree/gtFine/val/*/*instanceIds.png"))).unlink()
    ran = keel(evaluate, f"--model={run}", f"--dataset_path={tmp_path / 'tree'}", "--json")
    assert "category_iou" in ran.json and "iiou" not in ran.json and gone.name in ran.err


@pytest.mark.parametrize("removed", [None, "gtFine/test", "gtFine"])
def test_the_test_split_is_submitted_without_labels(keel, tree, run, tmp_path, removed):
    shutil.copytree(tree, tmp_path / "tree")
    if removed:
        shutil.rmtree(tmp_path / "tree" / removed)
    flags = f"--model={run}", f"--dataset_path={tmp_path / 'tree'}", "--split=test", "--json"
    result = keel(evaluate, *flags, f"--submission_dir={tmp_path / 'S'}").json
    files = sorted((tmp_path / "S").rglob("*"))
    assert [file.name for file in files] == [f"ulm_{n:06}_000019_leftImg8bit.png" for n in range(2)]
    ids = np.stack([Image.open(file) for file in files])
    assert ids.shape == (2, 60, 75) and not any(id2label[n].ignoreInEval for n in np.unique(ids))
    assert result["miou"] is None and result["submitted"] == 2


def test_a_submission_never_joins_or_replaces_other_files(keel, tree, run, tmp_path):
    flags = f"--model={run}", f"--dataset_path={tree}", "--split=test"
    images = tree / "leftImg8bit/test/ulm"
    assert "would overwrite" in keel(evaluate, *flags, f"--submission_dir={images}", status=2).err
    for folder in tree, shutil.copytree(images, tmp_path / "copy"):
        assert "no part of this submission" in keel(evaluate, *flags, f"--submission_dir={folder}", status=2).err


def test_load_logit_layer_false_starts_only_the_classifier_afresh(keel, tree, run, tmp_path):
    flags = *SMALL, *REPORTED.split(), f"--dataset_path={tree}", f"--save_weights_path={tmp_path}"
    keel(train, *flags, f"--init_weights_path={run}", "--load_logit_layer=False", "--total_step=1", "--base_lr=1e-9")
    before, after = (open_model(str(workdir), "segmentation").arrays for workdir in (run, tmp_path))
    changed = {name for name in before if not np.allclose(before[name], after[name], atol=1e-6)}
    assert changed == {"head.classifier.kernel", "head.classifier.bias"}


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("gtFine", "holds neither a Keel model"),
        ("missing", "there is no model at"),
        ("leftImg8bit/val/ulm/ulm_000000_000019_leftImg8bit.png", "as safetensors"),
    ],
)
def test_weights_that_cannot_be_loaded_are_refused(keel, tree, tmp_path, name, why):
    flags = *SMALL, f"--dataset_path={tree}", f"--workdir={tmp_path}", f"--init_weights_path={tree / name}"
    error = keel(train, *flags, "--train_crop_size=49", "--json", status=2).json["error"]
    assert why in error and str(tree / name) in error


def test_group_norm_takes_timms_kernels_and_scales(tree, real_data):
    config = deeplab.get_config()
    config.data.path, config.model.norm = str(tree), "gn"
    task, source = SegmentationTask(config, ExampleIndex()), "timm/resnet18.a1_in1k"
    weights = task.warm_start(Network(task.build_model).shapes, source)
    np.testing.assert_array_equal(weights.params["backbone.stem.bn1.scale"], read_safetensors(source)["bn1.weight"])


def test_half_the_scales_shrink_and_half_enlarge_evenly():
    image, rng = np.zeros((100, 1, 3), np.uint8), np.random.default_rng(0)
    options = dict(scales=(0.5, 1, 4), flip=False, colour=0)
    heights = [len(augment(image, image[..., 0], (400, 4), rng, **options)[1]) for _ in range(2000)]
    assert np.histogram(heights, [50, 75, 100, 250, 400])[0] == pytest.approx([500] * 4, rel=0.15)
