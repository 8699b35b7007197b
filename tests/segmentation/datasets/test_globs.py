from pathlib import Path

import pytest

from common.io.errors import Refusal
from segmentation.datasets.layouts import from_globs
from tests.segmentation.files import load, photo, stripes, suggested, write


def paired(folder, images, masks):
    found = {}
    for split, read in from_globs(images, masks, str(folder)).splits.items():
        assert read().problems == []
        found[split] = [
            (str(Path(s.image).relative_to(folder)), str(Path(s.mask).relative_to(folder))) for s in read().samples
        ]
    return found


@pytest.mark.parametrize(
    ("image", "mask", "images", "masks"),
    [
        ("a/{}.jpg", "b/gt_{}_x.png", "a/*.jpg", "b/gt_*_x.png"),
        ("a/{}.jpg", "b/{}.png", "a/*", "b/*.*"),
        ("a/{}.jpg", "b/{}.jpg.png", "a", "b"),
        ("{}.png", "{}_gt.png", "*.png", "*_gt.png"),
        ("{}_sat.png", "{}.png", "*_sat.png", "*.png"),
        ("case{}/scan.tif", "case{}/truth.tif", "*/scan.tif", "*/truth.tif"),
        ("a/x/y/{}.jpg", "b/{}.png", "a/**/*.jpg", "b/*.png"),
        ("a/{}_L.JPG", "b/{}_R.png", "a/*_[LR].JPG", "b/*_?.png"),
    ],
)
def test_files_pair_by_what_the_stars_match(tmp_path, image, mask, images, masks):
    folder = tmp_path / "set [1]"
    pairs = [(image.format(name), mask.format(name)) for name in ("1", "10", "test")[: 2 if "/scan" in image else 3]]
    for name in (name for pair in pairs for name in pair):
        write(folder / name, "")
    write(folder / "a/Thumbs.db", "")
    assert paired(folder, images, masks) == {"all": pairs}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("scans/{split}/s{n}.png", "drawn/{split}/d{n}.png"),
        ("{split}/images/{n}_eye.png", "{split}/1st_manual/{n}_manual1.png"),
        ("{split}/patient{n}/ct.png", "{split}/patient{n}/liver.png"),
        ("{split}/{n}.png", "{split}/{n}_anno.png"),
        ("images/{split}/{n}_rgb.png", "masks/{split}/{n}_cls.png"),
    ],
)
def test_a_layout_that_keel_does_not_know_gets_globs_that_work(tmp_path, image, mask):
    for n in range(10, 17):
        split = "train" if n < 15 else "val"
        write(tmp_path / image.format(split=split, n=n), photo(n))
        write(tmp_path / mask.format(split=split, n=n), stripes(2))
    with pytest.raises(Refusal) as refused:
        load(tmp_path).findings.raise_refusal()
    data = load(**suggested(str(refused.value))[0])
    assert (len(data.train), len(data.dev), data.findings.refusals) == (5, 2, [])
    assert data.train[0].mask == str(tmp_path / mask.format(split="train", n=10))


@pytest.mark.parametrize("other", ["labels", "1st_manual", "masks_v2"])
def test_two_folders_that_could_be_the_labels_are_both_offered(tmp_path, other):
    for n in range(3):
        write(tmp_path / f"images/{n}.png", photo(n))
        for folder in "masks", other, "masks_preview":
            write(tmp_path / f"{folder}/{n}.png", stripes(2))
    with pytest.raises(Refusal, match="could each hold the labels") as refused:
        load(tmp_path)
    offered = {Path(load(**globs).train[0].mask).parent.name for globs in suggested(str(refused.value))}
    assert {"masks", other} <= offered
    assert "/masks/" in load(tmp_path, trust_layout=True).train[0].mask
    write(tmp_path / "train.txt", f"images/0.png {other}/0.png")
    assert f"/{other}/" in load(tmp_path).train[0].mask


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        ("a/*/*.png", "", "together"),
        ("gone/*.png", "b/*/*.png", "--images matches no file"),
        ("a/train/*.png", "b/train/*.png", r"make no pair(.|\n)*\*_x.png"),
        ("a/*/*.png", "b/*/*_x.png", "extra/1.png, which is in none"),
    ],
)
def test_globs_that_cannot_be_meant_are_refused(tmp_path, images, masks, message):
    for split in "train", "extra":
        write(tmp_path / f"a/{split}/1.png", photo(0))
        write(tmp_path / f"b/{split}/1_x.png", stripes(2))
    with pytest.raises(Refusal, match=message):
        from_globs(images, masks, str(tmp_path))


@pytest.mark.parametrize(("other", "files"), [("test_masks", 3), ("label_legend", 1)])
def test_a_folder_that_is_plainly_not_these_labels_is_no_rival(tmp_path, other, files):
    for n in range(3):
        write(tmp_path / f"images/{n}.png", photo(n))
        write(tmp_path / f"masks/{n}.png", stripes(2))
    for n in range(files):
        write(tmp_path / f"{other}/t{n}.png", stripes(2))
    assert len(load(tmp_path).train) == 3


def test_of_a_supervisely_export_only_the_masks_that_can_be_read_are_offered(tmp_path):
    for n in range(3):
        write(tmp_path / f"img/{n}.jpg", photo(n))
        write(tmp_path / f"ann/{n}.jpg.json", {"objects": []})
        write(tmp_path / f"masks_human/{n}.png", photo(n, (24, 64)))
        write(tmp_path / f"masks_machine/{n}.png", stripes(2))
    with pytest.raises(Refusal) as refused:
        load(tmp_path)
    assert [globs["masks"] for globs in suggested(str(refused.value))] == [f"{tmp_path}/masks_machine/*.png"]


def test_suggested_globs_keep_the_test_set_out_of_training(tmp_path):
    for n in range(6):
        split = "train_set" if n < 3 else "Test data"
        write(tmp_path / f"{split}/a/{n % 3}.png", photo(n))
        write(tmp_path / f"{split}/b/{n % 3}.png", stripes(2))
    with pytest.raises(Refusal) as refused:
        load(tmp_path)
    [globs] = suggested(str(refused.value))
    assert [Path(sample.mask).parts[-3] for sample in load(**globs).train] == ["train_set"] * 3
