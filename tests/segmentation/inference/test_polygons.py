"""COCO and LabelMe files, read back by Keel's readers, and COCO's by pycocotools too."""

import csv
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from scipy.ndimage import gaussian_filter
from sklearn.metrics import jaccard_score

import segmentation
from segmentation import evaluate, predict
from segmentation.images.labels import Labels
from segmentation.inference.formats import FORMATS
from segmentation.inference.formats.folder import OutputFolder
from segmentation.inference.strips import Prediction, Strip
from tests.segmentation.files import geotiff, load, masks_of, photo, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

COLOURS = np.eye(3, dtype=np.uint8) * 200


def blobs(seed, shape, blur, classes=3):
    noise = np.random.default_rng(seed).standard_normal((*shape, classes))
    return gaussian_filter(noise, (blur, blur, 0)).argmax(-1)


def rings(side=41):
    return (np.hypot(*np.mgrid[:side, :side] - side // 2) // 2 % 3).astype(int)


def corner():
    mask = np.zeros((9, 9), int)
    mask[0, 0] = 1
    return mask


def written(form, masks, names, folder):
    """Writes the masks as predictions, in which 255 is no data. Returns the fields that read them back."""
    files = [write(folder / f"photos/{n}.png", photo(n, mask.shape)) for n, mask in enumerate(masks)]
    writer = FORMATS[form](OutputFolder(folder / "out"), files, Labels(names), confidence=False)
    for file, mask in zip(files, masks, strict=True):
        writer.write(Prediction(file, mask.shape, [Strip(mask, np.zeros_like(mask), mask == 255)]))
    writer.finish()
    return dict(images=f"{folder}/photos/*.png", masks=f"{folder}/out/*.json")


@pytest.mark.parametrize("form", ["coco", "labelme"])
@pytest.mark.parametrize("names", [("background", "道路", "1, car"), ("0", "1", "2")])
def test_specks_threads_and_holes_within_holes_come_back(form, names, tmp_path):
    masks = [blobs(seed, (40, 50), blur) for seed, blur in enumerate([0, 0, 0.6, 1, 2, 4])]
    masks += [rings(), corner(), np.zeros((5, 5), int), np.full((1, 7), 2), np.indices((8, 8)).sum(0) % 2]
    masks.append(np.where(blobs(9, (41, 41), 2) == 0, 255, rings()))
    data = load(**written(form, masks, names, tmp_path))
    assert data.labels.names == ("background", *names[1:])
    samples = data.train + data.dev
    assert len(samples) == len(masks)
    for sample, found in zip(samples, masks_of(data), strict=True):
        mask = masks[int(sample.image.rpartition("/")[2].removesuffix(".png"))]
        assert jaccard_score(mask.ravel(), found.ravel(), labels=np.unique(mask), average=None).min() >= 0.99


@pytest.mark.parametrize("form", ["coco", "labelme"])
def test_a_large_outline_has_few_points_and_a_small_one_stays_exact(form, tmp_path):
    mask = (np.hypot(*np.mgrid[:400, :400] - 200) < 180).astype(int)
    mask[5:12, 5:12] = 2 * np.tri(7, dtype=int)
    [found] = masks_of(load(**written(form, [mask], ("background", "pond", "boat"), tmp_path)))
    scores = jaccard_score(mask.ravel(), found.ravel(), average=None)
    assert scores.min() >= 0.99 and scores[2] == 1
    if form == "coco":
        points = (
            len(json.loads((tmp_path / "out/annotations.json").read_text())["annotations"][0]["segmentation"][0]) / 2
        )
    else:
        points = len(json.loads((tmp_path / "out/0.json").read_text())["shapes"][0]["points"])
    assert points < 100  # Its steps have over 800.


@pytest.mark.parametrize("form", ["coco", "labelme"])
def test_gaps_between_simplified_shapes_never_swell_a_small_first_class(form, tmp_path):
    mask = 1 + (np.hypot(*np.mgrid[:400, :400]) < 300)
    mask[-9:, -9:] = 0
    [found] = masks_of(load(**written(form, [mask], ("sky", "road", "car"), tmp_path)))
    assert jaccard_score(mask.ravel(), np.maximum(found - 1, 0).ravel(), average=None).min() >= 0.99
    if form == "labelme":  # Where an earlier shape reaches under a later one, there is no gap.
        shapes = json.loads((tmp_path / "out/0.json").read_text())["shapes"]
        assert found.all() and sum(len(shape["points"]) for shape in shapes) < 100


def test_each_coco_annotation_has_its_own_holes_area_and_box(tmp_path):
    mask = np.hstack([rings(), blobs(0, (41, 41), 0)])
    written("coco", [mask], ("sky", "road", "car"), tmp_path)
    coco = COCO(tmp_path / "out/annotations.json")
    covered = np.zeros(mask.shape, int)
    for annotation in coco.anns.values():
        own = coco.annToMask(annotation) > 0
        rows, columns = np.nonzero(own)
        assert (mask[own] == annotation["category_id"]).all() and annotation["area"] == own.sum()
        assert annotation["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        covered += own
    assert (covered == 1).all() and [one["name"] for one in coco.cats.values()] == ["sky", "road", "car"]


@pytest.mark.parametrize(("form", "result"), [("coco", "annotations.json"), ("labelme", "a.json")])
def test_the_model_scores_its_own_polygons_and_never_overwrites_a_correction(
    keel, tiny_model, by_colour, form, result, tmp_path
):
    write(tmp_path / "a.png", COLOURS[blobs(0, (60, 80), 5)])
    geotiff(tmp_path / "b.tif", COLOURS[rings()] * (blobs(1, (41, 41), 3) > 0)[..., None], 0)
    command = predict, f"--model={tiny_model}", f"--output_dir={tmp_path}", f"--format={form}", tmp_path
    keel(*command)
    keel(*command)
    flags = f"--model={tiny_model}", f"--dataset_path={tmp_path}", "--split=all", "--flip", "--json"
    scores = keel(evaluate, *flags).json
    assert scores["images"] == 2 and min(scores["iou"].values()) >= 0.99

    corrected = (tmp_path / result).read_text().replace("road", "car")
    (tmp_path / result).write_text(corrected)
    assert f"{result} was changed after it was predicted" in keel(*command, status=2).err
    (tmp_path / ".keel-predictions").unlink()
    assert "is no prediction, and would be overwritten" in keel(*command, status=2).err
    assert (tmp_path / result).read_text() == corrected


def test_images_are_ranked_by_their_doubt_where_they_have_data(keel, tiny_model, by_colour, tmp_path):
    for name, colour in ("sure", (253, 0, 0)), ("lost", (9, 9, 9)), ("=torn", (99, 99, 0)):
        pixels = np.full((8, 8, 3), colour, np.uint8)
        pixels[: 6 * (name == "sure")] = 0
        geotiff(tmp_path / f"{name}.tif", pixels, 0)
    write(tmp_path / "broken.png", "no image")
    flags = f"--model={tiny_model}", f"--output_dir={tmp_path / 'out'}", "--rank", "--json", tmp_path
    ranking = keel(predict, *flags, status=2).json["ranking"]
    assert ranking == [f"{tmp_path}/{name}.tif" for name in ("lost", "=torn", "sure")]
    rows = list(csv.DictReader((tmp_path / "out/doubt.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == ranking
    assert [float(row["doubt"]) for row in rows] == pytest.approx([2 / 3, 101 / 201, 2 / 256], abs=0.002)


def test_a_real_networks_probabilities_are_what_it_predicts_from(tiny_model):
    model = segmentation.load(tiny_model)
    probabilities = model.probabilities(photo(0))
    classes, confidence = model.predict_with_confidence(photo(0))
    assert probabilities.shape == (24, 32, 3) and probabilities.dtype == np.float32
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-6)
    assert (probabilities.argmax(-1) == classes).all() and abs(255 * probabilities.max(-1) - confidence).max() < 0.51
