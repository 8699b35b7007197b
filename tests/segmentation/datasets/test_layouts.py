from pathlib import Path

import pytest

from common.io.errors import Refusal
from segmentation.datasets.layouts import find_dataset


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def listed(folder):
    """Each split's pairs, relative to `folder`."""
    found = {}
    for split, read in find_dataset(str(folder)).splits.items():
        listing = read()
        assert listing.problems == []
        found[split] = [tuple(str(Path(p).relative_to(folder)) for p in (s.image, s.mask)) for s in listing.samples]
    return found


@pytest.mark.parametrize(
    ("image", "mask", "val"),
    [
        ("leftImg8bit/{0}/ulm/ulm_{1}_leftImg8bit.png", "gtFine/{0}/ulm/ulm_{1}_gtFine_labelIds.png", "val"),
        (
            "leftImg8bit_trainvaltest/leftImg8bit/{0}/ulm/ulm_{1}_leftImg8bit.png",
            "gtFine_trainvaltest/gtFine/{0}/ulm/ulm_{1}_gtFine_labelTrainIds.png",
            "val",
        ),
        (
            "ADEChallengeData2016/images/{0}/{1}.jpg",
            "ADEChallengeData2016/annotations/{0}/{1}.png",
            "validation",
        ),
        ("{0}/{1}.png", "{0}annot/{1}.png", "val"),
        ("{0}/{1}.png", "{0}_labels/{1}_L.png", "val"),
        ("{0}/Images/{1}.JPG", "{0}/Masks/{1}.JPG.png", "valid"),
        ("{0}_images/img_{1}.tif", "{0}_masks/mask_{1}.tif", "dev"),
        ("{0}/{1}.jpg", "{0}/{1}_mask.png", "valid"),
    ],
)
def test_folder_layouts(tmp_path, image, mask, val):
    folders = {"train": "train", "val": val, "test": "test"}
    pairs = {s: [(image.format(f, n), mask.format(f, n)) for n in (1, 2)] for s, f in folders.items()}
    touch(tmp_path, *(name for split in pairs.values() for pair in split for name in pair))
    assert listed(tmp_path) == pairs


def test_cityscapes_renderings_and_litter_are_passed_over(tmp_path):
    pair = "leftImg8bit/train/a/a_1_leftImg8bit.png", "gtFine/train/a/a_1_gtFine_labelIds.png"
    others = [pair[1].replace("labelIds.png", end) for end in ("color.png", "instanceIds.png", "polygons.json")]
    touch(tmp_path, *pair, *others, "leftImg8bit/train/a/._a_1_leftImg8bit.png", "gtFine/train/Thumbs.db")
    (tmp_path / "leftImg8bit/train/a/loop").symlink_to(tmp_path / "leftImg8bit/train")
    assert listed(tmp_path) == {"train": [pair]}


def test_pascal_voc_reads_only_the_listed_images(tmp_path):
    home = "VOCdevkit/VOC2012"
    pairs = {name: (f"{home}/JPEGImages/{name}.jpg", f"{home}/SegmentationClass/{name}.png") for name in "ab"}
    touch(tmp_path, *pairs["a"], *pairs["b"], f"{home}/JPEGImages/c.jpg", f"{home}/Annotations/a.xml")
    (lists := tmp_path / home / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("\ufeffimage_id\r\na\r\n", encoding="utf-8")
    (lists / "val.txt").write_text("JPEGImages/b.jpg\n")
    assert listed(tmp_path) == {"train": [pairs["a"]], "val": [pairs["b"]]}

    (lists / "val.txt").write_text("b\nc\nd\n")
    problems = find_dataset(str(tmp_path)).splits["val"]().problems
    assert [(p.kind, p.where[-2:]) for p in problems] == [
        ("image without a mask", ":2"),
        ("missing file", ":3"),
    ]


def test_names_pair_across_unicode_forms(tmp_path):
    touch(tmp_path, *(pair := ("images/caf\u00e9.jpg", "masks/cafe\u0301.png")))
    assert listed(tmp_path) == {"all": [pair]}


def test_unpaired_and_ambiguous_files(tmp_path):
    touch(tmp_path, "images/a.jpg", "images/b.jpg", "images/d.jpg", "images/d.png")
    touch(tmp_path, "masks/a.png", "masks/c.png", "masks/d.png")
    problems = find_dataset(str(tmp_path)).splits["all"]().problems
    assert [(Path(problem.file).name, problem.kind) for problem in problems] == [
        ("b.jpg", "image without a mask"),
        ("c.png", "mask without an image"),
        ("d.jpg", "ambiguous pair"),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [("splits/train.txt", "images/b.jpg masks/a.png"), ("metadata.csv", "images/b.jpg,masks/a.png,train")],
)
def test_a_list_comes_before_the_folders(tmp_path, name, text):
    touch(tmp_path, "images/a.jpg", "images/b.jpg", "masks/a.png", name)
    (tmp_path / name).write_text(text)
    assert listed(tmp_path) == {"train": [("images/b.jpg", "masks/a.png")]}


def test_what_is_not_one_data_set_is_refused(tmp_path):
    with pytest.raises(Refusal, match="does not exist"):
        find_dataset(str(tmp_path / "gone"))
    touch(tmp_path, "one/images/a.jpg", "two/images/a.jpg")
    with pytest.raises(Refusal, match=r"no images with masks .* holds one, two"):
        find_dataset(str(tmp_path))
    touch(tmp_path, "one/masks/a.png", "two/masks/a.png")
    with pytest.raises(Refusal, match="holds 2 data sets"):
        find_dataset(str(tmp_path))
