"""Classes that overlap: their data, loss, thresholds, scores and formats."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import rasterio
import rasterio.features
import scipy.special
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score, jaccard_score, precision_score, recall_score

import segmentation
from common import Term, use
from common.data.batches import assemble
from common.data.examples import ExampleIndex
from common.io.errors import Refusal
from common.runs.checkpoint import Checkpoints
from segmentation import check, evaluate, export, predict, train
from segmentation.augment.crops import random_crop
from segmentation.images.labels import Labels
from segmentation.inference.formats import MULTI_LABEL_FORMATS
from segmentation.inference.formats.folder import OutputFolder
from segmentation.inference.strips import Prediction, Strip
from segmentation.loss.sigmoid import SigmoidObjective
from segmentation.metrics.multi_label import THRESHOLDS, ThresholdScorer
from segmentation.task import SegmentationTask
from tests.segmentation import tiny
from tests.segmentation.conftest import overlapping
from tests.segmentation.files import load, masks_of, photo, stripes, write
from tests.segmentation.metrics.test_boundary import band

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

BOXES = {"cat": (2, 3, 18, 15), "hat": (10, 8, 28, 20)}  # Left, top, right and bottom.


def box_layers(reach=0):
    layers = np.zeros((24, 32, 2), np.uint8)
    for number, (left, top, right, bottom) in enumerate(BOXES.values()):
        layers[top : bottom + reach, left : right + reach, number] = 1
    return layers


def corners(left, top, right, bottom):
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def write_shapes(folder, tool):
    write(folder / "images/1.png", photo(0))
    outlines = {name: corners(*box) for name, box in BOXES.items()}
    if tool == "labelme":
        write(folder / "labels/1.json", {"shapes": [{"label": k, "points": v.tolist()} for k, v in outlines.items()]})
    elif tool == "yolo":
        lines = [" ".join(map(str, [n, *(one / (32, 24)).ravel()])) for n, one in enumerate(outlines.values())]
        write(folder / "labels/1.txt", "\n".join(lines))
        write(folder / "data.yaml", "names: [cat, hat]")
    else:
        shapes = [{"image_id": 1, "category_id": k, "segmentation": [v.ravel().tolist()]} for k, v in outlines.items()]
        names = [{"id": name, "name": name} for name in BOXES]
        contents = {"images": [{"id": 1, "file_name": "1.png"}], "annotations": shapes, "categories": names}
        write(folder / "annotations.json", contents)


@pytest.mark.parametrize("tool", ["coco", "labelme", "yolo"])
def test_shapes_that_overlap_each_keep_their_pixels_and_an_ordinary_run_says_so(tool, tmp_path):
    write_shapes(tmp_path, tool)
    data = load(tmp_path, multi_label=True)
    assert data.labels.names == ("cat", "hat")
    assert (masks_of(data)[0] == box_layers(reach=tool != "coco")).all()  # The others fill their outlines too.
    assert "add --multi_label" in " ".join(load(tmp_path).notes)


@pytest.mark.parametrize(
    ("image", "mask", "globs"),
    [
        ("images/{n}.png", "masks/{name}/{n}.png", ()),
        ("images/train/{n}.png", "masks/train/{name}/{n}_mask.png", ()),
        ("train/images/{n}.png", "train/labels/{name}/{n}.png", ()),
        ("a/{n}.png", "b/{n}_{name}.png", ("a/*.png", "b/*_*.png")),
        ("a/train/{n}.png", "b/{name}/train/{n}.png", ("a/*/*.png", "b/*/*/*.png")),
    ],
)
def test_a_folder_or_a_star_for_each_class(image, mask, globs, tmp_path):
    for n in range(3):
        write(tmp_path / image.format(n=n), photo(n))
        for number, name in enumerate(["cat"] if n == 2 else BOXES):
            write(tmp_path / mask.format(n=n, name=name), box_layers()[..., number] * np.uint8(255))
    fields = dict(zip(["images", "masks"], globs, strict=False))
    data = load(tmp_path, multi_label=True, **fields)
    assert data.labels.names == ("cat", "hat")
    np.testing.assert_array_equal(masks_of(data), [box_layers(), box_layers(), box_layers() * [1, 0]])
    assert [finding.kind for finding in data.findings.warnings] == ["class without a mask"]
    with pytest.raises(Refusal, match="add --multi_label"):
        load(tmp_path, **fields)


def test_255_is_the_class_unless_it_lies_beside_1_and_doubt_is_refused(tmp_path):
    def read(cat, hat, **fields):
        write(tmp_path / "images/1.png", photo(0, (1, 3)))
        write(tmp_path / "masks/cat/1.png", np.uint8([cat]))
        write(tmp_path / "masks/hat/1.png", np.uint8([hat]))
        data = load(tmp_path, multi_label=True, **fields)
        data.findings.raise_refusal()
        return masks_of(data)[0][0].T.tolist()

    assert read([0, 255, 255], [255, 0, 0]) == [[0, 1, 1], [1, 0, 0]]
    assert read([0, 1, 255], [255, 0, 0]) == [[0, 1, 255], [255, 0, 0]]
    assert read([0, 128, 255], [1, 0, 0], ignore_index=128) == [[0, 255, 1], [1, 0, 0]]
    assert read([0, 90, 200], [255, 0, 0], label_map="threshold") == [[0, 0, 1], [1, 0, 0]]
    assert read([0, 1, 1], [255, 0, 0], label_map="binary") == [[0, 1, 1], [1, 0, 0]]
    with pytest.raises(Refusal, match="may mark a class or be ignored"):
        read([0, 1, 1], [255, 0, 0])
    with pytest.raises(Refusal, match=r"cat/1\.png: it has 90"):
        read([0, 90, 255], [255, 0, 0])


def test_the_check_counts_each_class_where_it_is_not_ignored(keel, class_folders):
    found = keel(check, f"--dataset_path={class_folders}", "--multi_label", "--show=1", "--json").json
    layers = np.array([overlapping(number)[1][4:] for number in range(15)])
    assert list(found["class_shares"].values()) == pytest.approx(layers.mean((0, 1, 2)))
    assert found["ignored_share"] == 4 / 64
    assert found["shown"][0]["class_pixels"] == dict(zip(["a disc", "bar"], layers[0].sum((0, 1)), strict=True))
    assert "masks/bar/0.png" in keel(check, f"--dataset_path={class_folders}", "--multi_label").out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.loss.ohem=0.7", "loss.ohem is for a softmax"),
        ("--config.loss.lovasz=1", "loss.lovasz is for a softmax"),
        ("--config.data.labelled_images=2", "can't learn from unlabelled images"),
        ("--config.data.label_map=camvid", "is for masks of class numbers"),
        ("--ignore_index=0", "--ignore_index can't be 0"),
        ("--num_classes=3", "none is the background"),
    ],
)
def test_what_makes_no_sense_is_refused(keel, class_folders, flag, message, tmp_path):
    flags = f"--dataset_path={class_folders}", f"--workdir={tmp_path}", "--multi_label"
    assert message in keel(train, *flags, flag, status=2).err


def test_masks_of_class_numbers_are_refused(tmp_path):
    write(tmp_path / "images/1.png", photo(0))
    write(tmp_path / "masks/1.png", stripes(3))
    with pytest.raises(Refusal, match="has one mask for an image"):
        load(tmp_path, multi_label=True)


def test_damaged_shapes_are_refused_for_their_cause(tmp_path):
    write(tmp_path / "1.png", photo(0))
    write(tmp_path / "1.json", {"shapes": [{"label": "cat", "shape_type": "blob", "points": [[1, 1]]}]})
    with pytest.raises(Refusal, match=r"1\.json: .*blob"):
        load(tmp_path, multi_label=True)


def test_the_loss_and_its_gradient_are_pytorchs():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((2, 3, 4, 3)).astype(np.float32)
    labels = rng.choice(np.uint8([0, 1, 255]), (2, 12, 16, 3))
    labels[0, ..., 1] = 0
    objective = SigmoidObjective(class_weights=(1.0, 2.0, 5.0), label_smoothing=0.1, dice=0.5)

    def ours(logits):
        return sum(term.weight * term.total / term.size for term in objective.terms(logits, labels, 255).values())

    coarse = torch.tensor(logits, requires_grad=True)
    fine = torch.nn.functional.interpolate(coarse.permute(0, 3, 1, 2), (12, 16), mode="bilinear").permute(0, 2, 3, 1)
    truth, labelled = torch.tensor(labels == 1).float(), torch.tensor(labels != 255)
    each = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1, 2, 5]), reduction="none")(fine, 0.9 * truth + 0.05)
    found = fine.sigmoid() * labelled
    dice = 1 - 2 * (found * truth).sum((1, 2)) / (found + truth).sum((1, 2))
    theirs = each[labelled].mean() + 0.5 * dice[truth.sum((1, 2)) > 0].mean()
    theirs.backward()
    value, gradient = jax.jit(jax.value_and_grad(ours))(logits)
    assert value == pytest.approx(theirs.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, coarse.grad, atol=1e-6)


def test_a_crop_moves_every_layer_with_the_image_and_finds_the_class_that_it_seeks():
    mask = np.zeros((60, 80, 2), np.uint8)
    mask[:40, :, 0] = 1
    mask[30:34, 70:74, 1] = 1
    example = {"image": np.dstack([mask, mask[..., 0]]) * np.uint8(200), "mask": mask}
    for seed in range(10):
        rng = np.random.default_rng(seed)
        crop = random_crop(example, rng, size=(16, 16), scales=(1, 1), focus=1, dominant=0.9)
        assert crop["mask"][..., 1].any() and (crop["image"][..., :2] == 200 * crop["mask"]).all()


def overlap_of(example, rng):
    return example | {"both": (example["mask"] == 1).all(-1)}


def squared_error(outputs, rows):
    errors = (jax.nn.sigmoid(outputs.logits) - outputs.labels) ** 2 * rows["both"][..., None]
    return Term(errors.sum(where=outputs.mask), outputs.mask.sum())


def test_users_pieces_get_the_layers_and_balance_weighs_each_class_against_its_absence(class_folders):
    config = tiny.get_config()
    config.data.update(path=str(class_folders), multi_label=True, dev_fraction=0.0)
    config.augment.transforms = [use(overlap_of)]
    config.loss.update(terms={"squared": use(squared_error)}, balance="median")
    task = SegmentationTask(config, ExampleIndex())  # It tries the term.
    rows = assemble(task.batches, 0, jax.devices()[:1]).batch.rows
    assert rows["both"].any() and (rows["both"] == (rows["mask"] == 1).all(-1)).all()
    shares = np.array([overlapping(number)[1][4:] for number in range(15)]).mean((0, 1, 2))
    assert task._objective.class_weights == pytest.approx((1 - shares) / shares)


def test_each_threshold_is_the_one_with_the_best_iou():
    rng = np.random.default_rng(0)
    truth = rng.choice(np.uint8([0, 1, 255]), (40, 50, 3))
    truth[..., 2] = 0
    probabilities = scipy.special.expit(3 * (truth == 1) + rng.normal([-3, 0, -3], 1, truth.shape)).astype(np.float32)
    scorer = ThresholdScorer(Labels(("a", "b", "absent"), multi_label=True))
    sums, _ = scorer.score(None, {"mask": truth}, {"probabilities": probabilities, "loss": 0})
    metrics = scorer.metrics(sums)
    for number, name in enumerate("ab"):
        labelled = truth[..., number] != 255
        true, own = truth[labelled, number], probabilities[labelled, number]
        scores = [jaccard_score(true, own >= threshold) for threshold in THRESHOLDS]
        assert metrics["thresholds"][name] == THRESHOLDS[np.argmax(scores)] != 0.5
        assert metrics["iou"][name] == pytest.approx(max(scores))
    assert metrics["thresholds"]["absent"] == 0.5


def test_it_learns_classes_that_overlap_and_evaluate_agrees_with_scikit_learn(keel, overlapping_run, class_folders):
    model = overlapping_run.model
    assert model.thresholds == tuple(overlapping_run.metrics["thresholds"].values())
    flags = f"--model={overlapping_run.workdir}", f"--dataset_path={class_folders}", "--devices=0"
    held_out = keel(evaluate, *flags, "--split=held_out", "--json").json
    assert held_out["iou"] == pytest.approx(overlapping_run.metrics["iou"], abs=1e-3)

    images, layers = map(np.array, zip(*map(overlapping, range(15)), strict=True))
    found = np.array(model.predict(list(images)))
    assert (found[0] == (model.probabilities(images[0]) >= model.thresholds)).all()
    assert jaccard_score(layers.all(-1).ravel(), found.all(-1).ravel()) > 0.7
    scores = model.evaluate(class_folders).metrics
    pairs = layers[:, 4:].reshape(-1, 2), found[:, 4:].reshape(-1, 2)
    for name, score in {"iou": jaccard_score, "dice": f1_score, "precision": precision_score}.items():
        assert list(scores[name].values()) == pytest.approx(score(*pairs, average=None))
    assert list(scores["recall"].values()) == pytest.approx(recall_score(*pairs, average=None))
    true, predicted = (np.array([band(one, 2) for one in masks[:, 4:, :, 1]]) for masks in (layers, found))
    assert scores["boundary_iou"]["bar"] == pytest.approx((true & predicted).sum() / (true | predicted).sum())
    assert held_out["miou"] > 0.8
    report = Path(overlapping_run.workdir, "report.html").read_text()
    assert "thresholds tuned on dev" in report and "prediction, at thresholds of 0.5" in report


def test_the_thresholds_go_with_an_export_and_into_onnx(keel, overlapping_run, tmp_path):
    workdir = shutil.copytree(overlapping_run.workdir, tmp_path / "run")
    checkpoints = Checkpoints(workdir)
    notes = checkpoints.notes(overlapping_run.best_step)
    notes["metrics"]["thresholds"] = {"bar": 0.85, "a disc": 0.15}
    checkpoints.replace_notes(overlapping_run.best_step, notes)
    keel(export, f"--model={workdir}", f"--output_dir={tmp_path / 'export'}")
    assert segmentation.load(tmp_path / "export").thresholds == (0.15, 0.85)
    keel(export, f"--model={tmp_path / 'export'}", f"--output_dir={tmp_path / 'onnx'}", "--format=onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["thresholds"]) == [0.15, 0.85]
    image = overlapping(20)[0] // 4 * 4  # So that its means of four are whole.
    (logits,) = session.run(None, {"images": image[None]})
    np.testing.assert_allclose(scipy.special.expit(logits[0]), overlapping_run.model.probabilities(image), atol=1e-4)


def test_predicted_masks_are_a_data_set_and_never_replace_a_users_own(keel, overlapping_run, class_folders, tmp_path):
    shutil.copytree(class_folders / "images", tmp_path / "images")
    flags = f"--model={overlapping_run.workdir}", "--devices=0", "--confidence"
    keel(predict, *flags, f"--output_dir={tmp_path}", tmp_path)
    assert overlapping_run.model.evaluate(tmp_path).metrics["miou"] == 1
    assert Image.open(tmp_path / "overlays/0.png").size == Image.open(tmp_path / "confidence/0.png").size == (64, 64)
    refused = keel(predict, *flags, f"--output_dir={class_folders}", class_folders / "images", status=2)
    assert "is no prediction" in refused.err


@pytest.mark.parametrize("form", MULTI_LABEL_FORMATS)
def test_every_format_keeps_the_overlaps_and_the_holes(form, tmp_path):
    noise = np.random.default_rng(0).standard_normal((60, 70, 4))
    layers = np.dstack([gaussian_filter(noise[..., n], blur) > -0.02 for n, blur in enumerate([0.5, 1.5, 6, 3])])
    missing = np.zeros((60, 70), bool)
    missing[20:30, 25:45] = True
    names = "0", "../a", "道路", "d"
    file = write(tmp_path / "images/1.png", photo(0, (60, 70)))
    out = tmp_path / "out"
    writer = MULTI_LABEL_FORMATS[form](OutputFolder(out), [file], Labels(names, multi_label=True), confidence=False)
    with writer.context():
        writer.write(Prediction(file, (60, 70), [Strip(layers, missing * np.uint8(0), missing)], photo(0, (60, 70))))
    writer.finish()
    expected = np.where(missing[..., None], 255, layers)
    if form == "png":
        folders = "0", "%2E.%2Fa", "道路", "d"
        assert (np.dstack([Image.open(out / f"masks/{one}/1.png") for one in folders]) == 255 * layers).all()
    elif form == "geotiff":
        with writer.context(), rasterio.open(out / "1.tif") as dataset:
            assert dataset.descriptions == names and dataset.nodata == 255
            assert (np.dstack(dataset.read()) == expected).all()
    elif form == "geojson":
        features = json.loads((out / "1.geojson").read_text())["features"]
        for number, name in enumerate(names):
            shapes = [one["geometry"] for one in features if one["properties"]["class"] == name]
            assert (rasterio.features.rasterize(shapes, (60, 70)) == (expected[..., number] == 1)).all()
    else:
        data = load(images=f"{tmp_path}/images/*.png", masks=f"{out}/*.json", multi_label=True)
        [found] = masks_of(data)
        assert data.labels.names == names and ((found == 255) == (expected == 255)).all()
        assert jaccard_score(expected[~missing], found[~missing], average=None).min() >= 0.99
