"""COCO, LabelMe and YOLO, and one data set written in every form."""

import base64
import io
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image

from common.io.errors import Refusal
from segmentation.data.splits import load_split
from segmentation.images.labels import Labels
from tests.segmentation.files import geotiff, load, masks_of, photo, settings, write

rle = pytest.importorskip("pycocotools.mask")
COCO = pytest.importorskip("pycocotools.coco").COCO
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # Of pycocotools.

HEIGHT = 24
WIDTH = 32
NAMES = ("background", "leaf", "stem")
TRIANGLE = [2, 2, 20, 3, 9, 18]


def coco_file(annotations, images=("1.png",), categories=((7, "leaf"), (30, "stem"))):
    return {
        "images": [{"id": n, "file_name": name, "height": HEIGHT, "width": WIDTH} for n, name in enumerate(images)],
        "annotations": [{"id": n, "image_id": 0, "category_id": 7} | one for n, one in enumerate(annotations)],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }


def run_lengths(inside, compressed):
    if compressed:
        return {"size": [HEIGHT, WIDTH], "counts": rle.encode(np.asfortranarray(inside, np.uint8))["counts"].decode()}
    changes = np.flatnonzero(np.diff(inside.T.ravel(), prepend=False))
    return {"size": [HEIGHT, WIDTH], "counts": np.diff([0, *changes, inside.size]).tolist()}


@hypothesis_settings(max_examples=20)
@given(st.integers(0, 2**31))
def test_coco_masks_equal_pycocotools(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    annotations = []
    for kind in rng.integers(3, size=6):
        outlines = [rng.uniform(-3, 34, 2 * rng.integers(3, 8)).tolist() for _ in range(rng.integers(1, 3))]
        segmentation = run_lengths(rng.random((HEIGHT, WIDTH)) < 0.1, kind == 2) if kind else outlines
        annotations.append({"segmentation": segmentation, "category_id": int(rng.choice([7, 30]))})
    folder = tmp_path_factory.mktemp("coco")
    write(folder / "1.png", photo(0))
    reference = COCO(write(folder / "export.json", coco_file(annotations)))
    expected = np.zeros((HEIGHT, WIDTH))
    for annotation in reference.loadAnns(reference.getAnnIds()):
        expected[reference.annToMask(annotation) > 0] = 1 + (annotation["category_id"] == 30)
    data = load(folder)
    assert data.labels.names == NAMES
    np.testing.assert_array_equal(masks_of(data)[0], expected)


def mask_of(boxes):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number, left, top, right, bottom in boxes:
        mask[top : bottom + 1, left : right + 1] = number
    return mask


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def as_masks(folder, examples):
    for split, name, image, boxes in examples:
        write(folder / f"{split}/images/{name}.png", image)
        write(folder / f"{split}/masks/{name}.png", mask_of(boxes))
    write(folder / "classes.txt", "\n".join(NAMES))


def as_colours_in_a_list(folder, examples):
    for split, name, image, boxes in examples:
        write(folder / f"{split}/{name}.bmp", image)
        write(
            folder / f"{split}/{name} c.png", np.array([(0, 0, 0), (0, 200, 0), (90, 0, 9)], np.uint8)[mask_of(boxes)]
        )
        with (folder / f"{split}.csv").open("a") as file:
            file.write(f"{split}/{name}.bmp;{split}/{name} c.png\n")
    write(folder / "class_dict.csv", "name,r,g,b\nbackground,0,0,0\nleaf,0,200,0\nstem,90,0,9")


def as_tiffs_by_globs(folder, examples):
    for split, name, image, boxes in examples:
        geotiff(folder / f"x/{split}/{name}.tif", image, planarconfig="separate", compression="lzw")
        write(folder / f"y/{split}/gt-{name}.tif", mask_of(boxes).astype(np.float32))
    write(folder / "id2label.json", dict(enumerate(NAMES)))
    return {"images": "x/*/*.tif", "masks": "y/*/gt-*.tif"}


def as_coco(folder, examples, image="{}2017/{}.png", file="annotations/instances_{}2017.json", prefix=""):
    for split in "train", "val":
        own = [example for example in examples if example[0] == split]
        annotations = []
        for image_id, (_, name, pixels, boxes) in enumerate(own):
            write(folder / image.format(split, name), pixels)
            for number, left, top, right, bottom in boxes:  # COCO's points are the corners of pixels.
                outline = np.ravel(corners(left, top, right + 1, bottom + 1)).tolist()
                annotations.append(
                    {"image_id": image_id, "category_id": [7, 30][number - 1], "segmentation": [outline]}
                )
        contents = coco_file(annotations, [f"{prefix}{name}.png" for _, name, _, _ in own])
        parent = [{"id": 0, "name": "plants"}]
        contents["categories"] = [one | {"supercategory": "plants"} for one in contents["categories"][::-1]] + parent
        write(folder / file.format(split), contents)


def as_roboflow_coco(folder, examples):
    as_coco(folder, examples, "{}/{}.png", "{}/_annotations.coco.json")


def as_coco_by_globs(folder, examples):
    as_coco(folder, examples, "p/{}/{}.png", "j/{}.json", prefix="C:\\Users\\me\\")
    return {"images": "p/*/*.png", "masks": "j/*.json"}


def as_labelme(folder, examples, image="{}/{}.png", file="{}/{}.json"):
    for split, name, pixels, boxes in examples:
        shapes = []
        for number, *box in boxes:
            polygon = {"points": corners(*box)}
            rectangle = {"points": corners(*box)[3::-2], "shape_type": "rectangle"}
            shapes.append({"label": NAMES[number]} | (polygon if box[0] % 2 else rectangle))
        write(folder / image.format(split, name), pixels)
        write(folder / file.format(split, name), {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH})


def as_labelme_apart(folder, examples):
    as_labelme(folder, examples, "images/{}/{}.png", "annotations/{}/{}.json")


def as_yolo(folder, examples):
    for split, name, image, boxes in examples:
        lines = []
        for number, *box in boxes:
            lines.append(f"{number - 1} " + " ".join(f"{x / WIDTH:.6f} {y / HEIGHT:.6f}" for x, y in corners(*box)))
        write(folder / f"images/{split}2017/{name}.png", image)
        if lines:
            write(folder / f"labels/{split}2017/{name}.txt", "\r\n".join(lines))
    write(folder / "data.yaml", "names:\n  0: leaf\n  1: stem\n")


FORMS = [as_masks, as_colours_in_a_list, as_tiffs_by_globs, as_coco, as_roboflow_coco, as_coco_by_globs]
FORMS += [as_labelme, as_labelme_apart, as_yolo]
BOX = st.tuples(st.integers(1, 2), st.integers(0, 15), st.integers(0, 11), st.integers(16, 31), st.integers(12, 23))


@pytest.mark.parametrize("form", FORMS)
@hypothesis_settings(max_examples=6)
@given(
    names=st.lists(st.sampled_from(["1", "10", "a b", "é.v2", "道"]), min_size=2, max_size=3, unique=True),
    boxes=st.lists(st.lists(BOX, max_size=3), min_size=2, max_size=2),
)
def test_one_data_set_gives_the_same_examples_in_every_form(tmp_path_factory, form, names, boxes):
    """Its val split has a name that train has too."""
    both = [(1, 0, 0, 4, 4), (2, 9, 9, 20, 20)]
    examples = [
        ("train", name, photo(n), own) for n, (name, own) in enumerate(zip(names, [both, *boxes], strict=False))
    ]
    examples.append(("val", names[0], photo(9), both[1:]))
    folder = tmp_path_factory.mktemp("forms")
    data = load(folder, **form(folder, examples) or {})
    assert (data.labels.names, data.findings.problems, len(data.dev)) == (NAMES, [], 1)
    read = {image.tobytes(): mask.tolist() for image, mask in map(data.read, data.train + data.dev)}
    assert read == {image.tobytes(): mask_of(own).tolist() for _, _, image, own in examples}


@pytest.mark.parametrize("form", [as_coco, as_labelme, as_yolo])
def test_a_model_finds_its_classes_among_shapes_by_name(tmp_path, form):
    boxes = [(1, 0, 0, 4, 4), (2, 9, 9, 20, 20)]
    form(tmp_path, [("train", "1", photo(0), boxes), ("val", "2", photo(1), boxes[1:])])
    labels = load(tmp_path, class_names=("soil", "stem", "leaf")).labels
    split = load_split(settings(tmp_path), "val", labels)
    np.testing.assert_array_equal(split.read(split.samples[0])[1], mask_of(boxes[1:]) // 2)
    renamed = load(tmp_path, class_names=("soil", "a", "b"))
    np.testing.assert_array_equal(masks_of(renamed)[0], mask_of(boxes))
    with pytest.raises(Refusal, match="and the model has only soil, a, b"):
        load_split(settings(tmp_path), "val", renamed.labels)
    np.testing.assert_array_equal(masks_of(load(tmp_path, label_map="binary"))[0], mask_of(boxes) > 0)


@pytest.mark.parametrize("first", [0, 1], ids=["in order", "by name"])
def test_numbered_shapes_go_to_a_numbered_models_classes(tmp_path, first):
    """From 1 they are its own names, and 10 comes before 2 in the alphabet."""
    classes = 11 if first else 3
    shapes = [
        {"label": str(first + n), "shape_type": "rectangle", "points": [[n + 1, 0], [n + 1, 5]]} for n in range(classes)
    ]
    write(tmp_path / "1.jpg", photo(0))
    write(tmp_path / "1.json", {"shapes": shapes})
    split = load_split(settings(tmp_path), "val", Labels(tuple(map(str, range(classes + 1)))))
    assert split.read(split.samples[0])[1][0, : classes + 1].tolist() == list(range(classes + 1))


def test_labelmes_other_shapes(tmp_path):
    bitmap = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8)).save(bitmap, "PNG")
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[20, 12], [23, 16]]},
        {
            "label": "b",
            "shape_type": "mask",
            "points": [[1, 2], [3, 4]],
            "mask": base64.b64encode(bitmap.getvalue()).decode(),
        },
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 20], [3, 23]]},
        {"label": "_background_", "shape_type": "rectangle", "points": [[20, 12], [21, 12]]},
    ]
    write(tmp_path / "1.jpg", photo(0))
    write(tmp_path / "1.json", {"shapes": shapes, "imageData": "A" * 2_000_000})
    [mask] = masks_of(load(tmp_path))
    rows, columns = np.indices(mask.shape)
    distance = np.hypot(rows - 12, columns - 20)
    assert (mask[(distance > 1) & (distance <= 5)] == 1).all() and (mask[distance > 6] != 1).all()
    assert np.argwhere(mask == 2).tolist() == [[2, 1], [3, 2], [4, 3]]
    assert (mask == 255).sum() == 16 and mask[12, 20] == 0


def outline(**fields):
    return {"shapes": [{"label": "leaf", "points": [[2, 2], [20, 3], [9, 18]]} | fields]}


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("labels/1.txt", "0 0.5 0.5 0.2 0.2", "line 1 is a box"),
        ("labels/1.txt", "0 2 2 20 3 9 18", "has the coordinate 2"),
        ("labels/1.txt", "0 .1 .1 .5 .1 .5 nan", "has the coordinate nan"),
        ("labels/1.txt", "0 .1 .1 .5 .1 .5 .5 0.93", "has 7 numbers"),
        ("labels/1.txt", "0 0,1 0,1 0,5 0,1 0,5 0,5", "is not numbers"),
        ("labels/1.txt", "3 .1 .1 .5 .1 .5 .5", "class '3', which .*classes.txt lacks"),
        ("labels/1.json", outline(label="laef"), "class 'laef', which .*classes.txt lacks"),
        ("labels/1.json", outline() | {"imageHeight": 48, "imageWidth": 64}, "its shapes are for 64 x 48"),
        ("labels/1.json", outline(shape_type="cuboid"), "shape_type 'cuboid'"),
        ("labels/1.json", outline(points=[[0, 0], [1e12, 0], [5, 5]]), "far outside"),
        ("labels/1.json", {"objects": []}, "not LabelMe's"),
        ("labels/1.json", '{"shapes": [', "not JSON"),
        ("coco.json", coco_file([{"bbox": [1, 1, 5, 5], "segmentation": []}]), "has no segmentation"),
        ("coco.json", coco_file([{"segmentation": [[0, 0, 1e9, 0, 5, 5]]}]), "far outside"),
        ("coco.json", coco_file([{"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]]}]), "shares of the image"),
        ("coco.json", coco_file([{"segmentation": {"size": [24, 32], "counts": [5, 5]}}]), "don't add up"),
        ("coco.json", coco_file([{"segmentation": {"size": [24, 32], "counts": "55"}}]), "don't add up"),
        ("coco.json", coco_file([{"segmentation": {"size": [32, 24], "counts": [768]}}]), r"size \[32, 24\]"),
        ("coco.json", coco_file([{"segmentation": [TRIANGLE], "category_id": 8}]), "category_id 8"),
        ("coco.json", coco_file([{"segmentation": [TRIANGLE], "image_id": 8}]), "image_id 8, and no such image"),
        ("coco.json", coco_file([{"segments_info": []}]), "panoptic"),
        ("coco.json", coco_file([], ["a/1.png", "b/1.png"]), "fits another of its images"),
        ("coco.json", coco_file([], ["2.png"]), "no image has this name"),
    ],
)
def test_labels_that_would_be_misread_are_refused_for_their_cause(tmp_path, name, contents, cause):
    write(tmp_path / "images/1.png", photo(0))
    write(tmp_path / "classes.txt", "leaf\nstem")
    write(tmp_path / name, contents)
    with pytest.raises(Refusal, match=cause):
        load(tmp_path).findings.raise_refusal()


def test_two_coco_files_are_refused_and_either_can_be_named(tmp_path, monkeypatch):
    write(tmp_path / "images/1.png", photo(0))
    for name in "old", "new":
        write(tmp_path / f"annotations/{name}.json", coco_file([{"segmentation": [TRIANGLE]}]))
    with pytest.raises(Refusal, match=r"--dataset_path=.*new.json"):
        load(tmp_path)
    assert masks_of(load(tmp_path / "annotations/new.json"))[0].any()
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    with pytest.raises(Refusal, match=r"\[coco\]"):
        load(tmp_path / "annotations/new.json")


def test_coco_images_without_outlines_are_not_silently_background(tmp_path):
    for name in "1.png", "2.png":
        write(tmp_path / name, photo(0))
    write(tmp_path / "export.json", coco_file([{"segmentation": [[]]}], ["1.png", "2.png"]))
    findings = load(tmp_path).findings
    assert [problem.kind for problem in findings.problems] == ["boxes only"]
    assert "image without labels" in [warning.kind for warning in findings.warnings]


@pytest.mark.parametrize("trust_layout", [False, True])
def test_coco_is_read_unless_masks_pair_below_it(tmp_path, trust_layout):
    write(tmp_path / "made/images/1.png", photo(0))
    write(tmp_path / "export.json", coco_file([{"segmentation": [TRIANGLE]}]))
    assert load(tmp_path, trust_layout=trust_layout).labels.names == NAMES
    mask = write(tmp_path / "made/masks/1.png", mask_of([(1, 2, 2, 9, 9)]))
    assert load(tmp_path, trust_layout=trust_layout).train[0].mask == mask


def test_yolo_key_points_are_no_polygon(tmp_path):
    write(tmp_path / "images/1.png", photo(0))
    write(tmp_path / "labels/1.txt", "0 .5 .5 .2 .2 .4 .4 .6 .6")
    write(tmp_path / "data.yaml", "kpt_shape: [2, 2]\nnames: [leaf]")
    with pytest.raises(Refusal, match="key points"):
        load(tmp_path)
