import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.io.errors import BadFile, Refusal
from configs import deeplab
from segmentation.data.splits import describe, load_data, load_split

LABEL_IDS = [7, 7, 7, 8, 11, 21, 23, 26, 33, 1]
TRAIN_IDS = [0, 0, 0, 1, 2, 8, 10, 13, 18, 255]
CITYSCAPES = {
    "image": "leftImg8bit/{0}/a/a_{1}_leftImg8bit.png",
    "mask": "gtFine/{0}/a/a_{1}_gtFine_labelIds.png",
}
RED, BLUE, BLACK = (200, 0, 0), (0, 0, 200), (0, 0, 0)


def write(folder, masks, split="train", image="i/{0}{1}.png", mask="m/{0}{1}.png", listed=True):
    """One pair for each row of values in `masks`. A mask is four copies of its row."""
    lines = []
    for number, row in enumerate(masks):
        names = image.format(split, number), mask.format(split, number)
        values = np.array([row] * 4, np.uint8 if np.max(row) < 256 else np.uint16)
        noise = np.random.default_rng(zlib.crc32(f"{split}{number}".encode())).integers(0, 256, (4, len(row), 3))
        for name, pixels in zip(names, (noise.astype(np.uint8), values), strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / name)
        lines.append(" ".join(names))
    if listed:
        (folder / f"{split}.txt").write_text("\n".join(lines))
    return folder


def settings(folder, **fields):
    config = deeplab.get_config()
    config.data.update(path=str(folder), **fields)
    return config.data


def load(folder, **fields):
    return load_data(settings(folder, **fields))


def first_row(data):
    """The first mask's classes, with None where it is ignored."""
    assert data.findings.refusals == []
    image, mask = data.read(data.train[0])
    assert (image.dtype, mask.dtype, image.shape) == (np.uint8, np.int32, (*mask.shape, 3))
    return [None if value == data.labels.ignore_index else value for value in mask[0].tolist()]


def kinds(findings):
    return sorted(finding.kind for finding in findings)


@pytest.mark.parametrize(
    ("row", "fields", "count", "expected"),
    [
        ([0, 2, 255], {}, 3, [0, 2, None]),
        ([0, 1, 2], {"ignore_index": 1, "num_classes": 3}, 3, [0, None, 2]),
        ([0, 1, 2], {"ignore_index": -100}, 3, [0, 1, 2]),
        ([0, 255, 299, 65535], {"ignore_index": 65535, "num_classes": 300}, 300, [0, 255, 299, None]),
        ([0, 1], {"class_names": ("a", "b", "c")}, 3, [0, 1]),
        ([0, 255, 1], {"label_map": "binary"}, 2, [0, 1, 1]),
        ([0, 127, 128, 255], {"label_map": "threshold"}, 2, [0, 0, 1, 1]),
        ([0, 1, 3, 255], {"label_map": "zero_is_void"}, 3, [None, 0, 2, None]),
        ([0, 1, 150], {"label_map": "ade20k", "ignore_index": 0}, 150, [None, 0, 149]),
        ([0, 1, 255], {"label_map": "voc", "ignore_index": 0}, 21, [None, 1, None]),
        ([7, 19, 33, 0], {"label_map": "cityscapes", "ignore_index": 19}, 19, [0, 6, 18, None]),
        (TRAIN_IDS, {"label_map": "cityscapes"}, 19, [*TRAIN_IDS[:-1], None]),
        ([0, 10, 11], {"label_map": "camvid"}, 11, [0, 10, None]),
        ([0, 10, 11], {"label_map": "camvid", "num_classes": 12}, 12, [0, 10, 11]),
    ],
)
def test_label_maps(tmp_path, row, fields, count, expected):
    data = load(write(tmp_path, [row]), **fields)
    assert (len(data.labels.names), first_row(data)) == (count, expected)


@pytest.mark.parametrize(
    ("mask", "row", "count", "expected"),
    [
        ("a_{1}_gtFine_labelIds.png", [7, 8, 0], 19, [0, 1, None]),
        ("a_{1}_gtFine_labelTrainIds.png", [7, 8, 0], 19, [7, 8, 0]),
        ("ADE_train_{1}.png", [0, 1, 2], 150, [None, 0, 1]),
        ("ADE_train_{1}.png", [0, 1, 255], 2, [0, 1, None]),
        ("annotations/training/{1}.png", [0, 1, 2], 3, [0, 1, 2]),
        ("SegmentationClass/{1}.png", [0, 1, 2], 3, [0, 1, 2]),
        ("trainannot/{1}.png", [0, 1, 11], 11, [0, 1, None]),
    ],
)
def test_auto_tells_a_public_set_from_a_users_own_in_its_layout(tmp_path, mask, row, count, expected):
    data = load(write(tmp_path, [row], mask=mask))
    assert (len(data.labels.names), first_row(data)) == (count, expected)


def test_label_ids_and_train_ids_are_not_mixed(tmp_path):
    write(tmp_path, [LABEL_IDS], mask="{0}_gtFine_labelIds.png")
    with pytest.raises(Refusal, match="one kind for every split"):
        load(write(tmp_path, [TRAIN_IDS], "val", mask="{0}_gtFine_labelTrainIds.png"))


def test_colour_masks_with_a_table(tmp_path):
    write(tmp_path, [[RED, BLUE, BLACK], [BLACK] * 3, [BLUE, RED, RED]])
    with Image.open(tmp_path / "m/train2.png") as mask:
        mask.quantize().save(tmp_path / "m/train2.png")
    assert "(200, 0, 0) (4 pixels)" in load(tmp_path).findings.refusals[0]

    (tmp_path / "class_dict.csv").write_text("name,r,g,b\nsoil,0,0,0\ncrop,200,0,0\nweed,0,0,200\n")
    data = load(tmp_path)
    assert data.labels.names == ("soil", "crop", "weed")
    assert [data.read(sample)[1][0].tolist() for sample in data.train] == [[1, 2, 0], [0, 0, 0], [2, 1, 1]]


@pytest.mark.parametrize(
    ("row", "fields", "found", "fix"),
    [
        (LABEL_IDS, {"num_classes": 19}, "26 (4 pixels)", {"label_map": "cityscapes"}),
        (LABEL_IDS, {}, "26 (4 pixels)", {"label_map": "cityscapes"}),
        ([0, 255, 255], {"num_classes": 2}, "255 (8 pixels)", {"label_map": "binary"}),
        ([0, 255, 255], {}, "255 (8 pixels)", {"label_map": "binary"}),
        ([0, 255, 255], {"ignore_index": -1}, "255 (8 pixels)", {"label_map": "binary"}),
        ([0, 1, 2, 3], {"num_classes": 3}, "3 (4 pixels)", {"label_map": "zero_is_void"}),
        ([0, 1, 2, 99], {"num_classes": 3}, "99 (4 pixels)", {"ignore_index": 99}),
        ([0, 100, 200], {}, "100 (4 pixels)", {"num_classes": 201}),
    ],
)
def test_stray_labels_are_refused_with_a_fix_that_works(tmp_path, row, fields, found, fix):
    [refusal] = load(write(tmp_path, [row]), max_unusable=1.0, **fields).findings.refusals
    [(field, value)] = fix.items()
    assert "m/train0.png" in refusal and found in refusal and f"{field}={value}" in refusal
    assert load(tmp_path, **fields | fix).findings.refusals == []


def test_one_stray_pixel_in_val_refuses(tmp_path):
    write(write(tmp_path, [[0, 1]] * 20), [[0, 1], [0, 7]], "val")
    findings = load(tmp_path, num_classes=2).findings
    assert findings.refusals[0].startswith("1 of 22 masks") and "val.txt:2" in findings.refusals[0]
    assert (findings.usable, kinds(findings.problems)) == (21, ["label out of range"])


def test_jpeg_masks(tmp_path):
    row = [0] * 5 + [255] * 6 + [0] * 5
    write(tmp_path, [row], mask="m/{1}.jpg")
    [refusal] = load(tmp_path).findings.refusals
    assert "JPEG" in refusal and "label_map=threshold" in refusal
    assert first_row(load(tmp_path, label_map="threshold")) == [value // 255 for value in row]


def test_unusable_pairs_are_left_out_up_to_the_limit(tmp_path):
    write(tmp_path, [[0, 1]] * 30)
    (tmp_path / "i/train0.png").unlink()
    (tmp_path / "m/train1.png").write_text("not a picture")
    Image.new("L", (3, 4)).save(tmp_path / "m/train2.png")
    data = load_data(settings(tmp_path), hold_out=False)
    assert [(Path(p.file).name, p.kind, p.where[-2:]) for p in data.findings.problems] == [
        ("train0.png", "missing file", ":1"),
        ("train1.png", "not an image", ":2"),
        ("train2.png", "size mismatch", ":3"),
    ]
    assert (data.findings.usable, len(data.train), data.findings.refusals) == (27, 27, [])

    (tmp_path / "i/train3.png").write_bytes(b"")
    assert "4 of 30" in load(tmp_path).findings.refusals[0]
    assert load(tmp_path, max_unusable=0.2).findings.refusals == []


def test_a_mask_must_match_the_image_as_exif_turns_it(tmp_path):
    write(tmp_path, [[0, 1]] * 2)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "i/train0.png", exif=exif)
    Image.new("RGB", (2, 4)).save(tmp_path / "i/train1.png", exif=exif)
    data = load(tmp_path)
    assert [(sample.height, sample.width) for sample in data.train] == [(4, 2)]
    assert "EXIF" in data.findings.problems[0].reason


def test_what_only_warns(tmp_path):
    write(write(tmp_path, [[0, 1], [255, 255], [0, 1], [0, 1], [0, 1]]), [[0, 1]] * 2, "val")
    shutil.copy(tmp_path / "i/train0.png", tmp_path / "i/train2.png")
    shutil.copy(tmp_path / "i/train0.png", tmp_path / "i/val1.png")
    Image.fromarray(np.full((4, 2), 4000, np.uint16)).save(tmp_path / "i/val0.png")
    for number, palette in (3, [*RED, *BLUE]), (4, [*BLUE, *RED]):
        mask = Image.fromarray(np.array([[0, 1]] * 4, np.uint8))
        mask.putpalette(palette)
        mask.save(tmp_path / f"m/train{number}.png")
    findings = load(tmp_path, num_classes=3).findings
    assert (findings.usable, findings.problems, findings.refusals) == (7, [], [])
    assert kinds(findings.warnings) == [
        *("absent classes", "all-ignored mask", "dark 16-bit image"),
        *("duplicate", "palettes disagree", "train/dev overlap"),
    ]


def test_doubtful_ignored_pixels(tmp_path):
    assert "every pixel" in load(write(tmp_path, [[255, 255]]), num_classes=3).findings.refusals[0]
    assert kinds(load(write(tmp_path, [[0, 1], [0, 255]])).findings.warnings) == ["ignored foreground"]
    assert kinds(load(write(tmp_path, [[0, 1, 255, 255, 255]])).findings.warnings) == ["mostly ignored"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_classes": 1}, "background too"),
        ({"num_classes": 3, "class_names": ("a", "b")}, "2 names"),
        ({"class_names": ("a", "a")}, "twice"),
        ({"label_map": "cityscape"}, "Did you mean cityscapes"),
        ({"label_map": "binary", "num_classes": 3}, "has 2 classes"),
    ],
)
def test_bad_settings(tmp_path, fields, message):
    with pytest.raises(Refusal, match=message):
        load(write(tmp_path, [[0, 1]]), **fields)


def test_hold_out_ignores_place_order_and_test_split(tmp_path):
    first = write(write(tmp_path / "a", [[0, 1]] * 30), [[0, 1]], "test")
    second = shutil.copytree(first, tmp_path / "elsewhere")
    (second / "train.txt").write_text("\n".join((first / "train.txt").read_text().splitlines()[::-1]))
    config = settings(second)
    data = load(first)
    held = [data.dev, load_data(config).dev, load_split(config, "held_out", data.labels).samples]
    names = [sorted(Path(sample.image).name for sample in samples) for samples in held]
    assert names[0] == names[1] == names[2] and all(name.startswith("train") for name in names[0])
    assert (len(data.train), len(data.dev), len({*data.train, *data.dev})) == (27, 3, 30)


def test_one_image_trains_and_scores_on_itself(tmp_path):
    data = load(write(tmp_path, [[0, 1]]))
    assert len(data.train) == 1 and data.dev == data.train
    assert "scores are on the training images" in data.notes[-1]


def test_a_test_split_is_never_trained_on(tmp_path):
    with pytest.raises(Refusal, match="no train split, only: test"):
        load(write(tmp_path, [[0, 1]], "test"))
    findings = load_data(settings(tmp_path), hold_out=False).findings
    assert findings.usable == 1 and "no train split" in findings.refusals[0]


def test_shares_and_weights(tmp_path):
    data = load(write(tmp_path, [[0, 0, 0, 2, 255]]))
    facts = json.loads(json.dumps(data.findings.to_json(), allow_nan=False))
    assert (facts["class_shares"], facts["ignored_share"]) == ({"0": 0.75, "1": 0, "2": 0.25}, 0.2)
    common, absent, rare = facts["suggested_weights"].values()
    assert absent == 0 < common < rare and 0.75 * common + 0.25 * rare == pytest.approx(1, abs=1e-3)
    assert "75.00%" in "".join(describe(data))


@pytest.mark.parametrize(
    ("mask", "kind"),
    [(Image.new("L", (2, 4), 9), "label out of range"), (Image.new("L", (5, 5)), "size mismatch")],
)
def test_a_mask_that_changes_after_the_check(tmp_path, mask, kind):
    data = load(write(tmp_path, [[0, 1]]), num_classes=2)
    mask.save(tmp_path / "m/train0.png")
    with pytest.raises(BadFile) as caught:
        data.read(data.train[0])
    assert caught.value.kind == kind
    assert kinds(load(tmp_path, num_classes=2).findings.problems) == [kind]


CITY_FORMS = [(LABEL_IDS, {**CITYSCAPES, "listed": False}), (LABEL_IDS, {}), (TRAIN_IDS, {})]


@pytest.mark.parametrize(("scored", "scored_form"), CITY_FORMS)
@pytest.mark.parametrize(
    ("trained", "fields"),
    [(LABEL_IDS, {"label_map": "cityscapes"}), (TRAIN_IDS, {}), (TRAIN_IDS, {"label_map": "none"})],
)
def test_a_model_scores_cityscapes_in_any_form(tmp_path, trained, fields, scored, scored_form):
    labels = load(write(tmp_path / "a", [trained]), **fields).labels
    split = load_split(settings(write(tmp_path / "b", [scored], "val", **scored_form), **fields), "val", labels)
    assert split.findings.refusals == []
    assert split.read(split.samples[0])[1][0].tolist() == TRAIN_IDS


def test_scoring_masks_that_the_model_did_not_train_on(tmp_path):
    numbers, white = write(tmp_path / "a", [[0, 1]]), write(tmp_path / "b", [[0, 255]])
    labels = load(numbers).labels
    assert "--label_map=binary" in load_split(settings(white), "train", labels).findings.refusals[0]
    for split in (
        load_split(settings(white), "train", labels, label_map="binary"),
        load_split(settings(numbers), "train", load(white, label_map="threshold").labels),
    ):
        assert split.read(split.samples[0])[1][0].tolist() == [0, 1]


def test_scoring_ade20k_that_another_toolkit_renumbered(tmp_path):
    labels = load(write(tmp_path / "a", [[0, 1, 2]], mask="ADE_val_{1}.png")).labels
    split = load_split(settings(write(tmp_path / "b", [[255, 0, 1]], mask="ADE_val_{1}.png")), "train", labels)
    assert split.read(split.samples[0])[1][0].tolist() == [255, 0, 1]


def test_choosing_a_split_to_score(tmp_path):
    labels = load(write(write(tmp_path, [[0, 1]]), [[0, 1]] * 2, "test")).labels
    with pytest.raises(Refusal, match="one of: test, train, held_out"):
        load_split(settings(tmp_path), "val", labels)
    assert len(load_split(settings(tmp_path / "test.txt"), "val", labels).samples) == 2


@pytest.mark.parametrize("fields", [{}, {"num_classes": 11, "ignore_index": 11}])
def test_real_camvid(real_data, tmp_path, fields):
    lines = (real_data / "camvid/train.txt").read_text().splitlines()[::40]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    data = load(tmp_path, root=str(real_data / "camvid"), dev_fraction=0.0, **fields)
    assert (data.findings.usable, data.labels.names[3], len(data.labels.names)) == (10, "road", 11)
    stored = np.array(Image.open(data.train[0].mask))
    np.testing.assert_array_equal(data.read(data.train[0])[1], np.where(stored == 11, data.labels.ignore_index, stored))


@pytest.mark.parametrize(
    ("name", "count", "commonest"), [("ade20k", 3, ["sky", "building"]), ("voc", 1, ["person", "background"])]
)
def test_real_samples(real_data, name, count, commonest):
    findings = load(real_data / "forms" / name).findings
    shares = findings.facts["class_shares"]
    assert (findings.usable, findings.refusals) == (count, [])
    assert sorted(shares, key=shares.get, reverse=True)[:2] == commonest


def test_a_grey_photograph_given_as_a_mask_is_pointed_out(tmp_path):
    warnings = load(write(tmp_path, [list(range(200)), [0, 1]])).findings.warnings
    assert [warning.kind for warning in warnings].count("mask like a photograph") == 1
