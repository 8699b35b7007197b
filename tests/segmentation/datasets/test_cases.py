"""Data sets in forms that people really have, through `segmentation.check`."""

import cv2
import numpy as np
import pytest
import tifffile

from segmentation import check
from segmentation.data.splits import load_split
from tests.segmentation.files import geotiff, load, masks_of, photo, settings, stripes, suggested, write

DEEP = photo(0).astype(np.uint16) * 256 + photo(1)
THERMAL = (7401 + 7 * stripes(32).astype(np.uint16))[..., None]
NEAR_INFRARED = np.dstack([photo(0), photo(1)[..., 0]])
FARM = ["background", "soil", "grass", "crop", "weed", "stone", "water", "path", "fence", "shed"]


@pytest.fixture
def checked(keel, tmp_path):
    return lambda *flags, status=0: keel(check, f"--dataset_path={tmp_path}", "--json", *flags, status=status).json


def with_gdal_mask(path, image, valid):
    path.parent.mkdir(exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, photometric="rgb", metadata=None)
        tiff.write(valid, photometric="mask", subfiletype=4, metadata=None)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (DEEP, {"photometric": "rgb", "planarconfig": "separate"}),
        (DEEP, {}),
        (THERMAL, {}),
        (NEAR_INFRARED, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((photo(0)[..., :1] / 255).astype(np.float32), {}),
    ],
    ids=["16-bit planar", "16-bit three bands", "narrow range", "fourth band", "float"],
)
def test_a_tiff_reaches_training_whole(tmp_path, checked, image, options):
    geotiff(tmp_path / "images/1.tif", image, **options)
    write(tmp_path / "masks/1.png", stripes(2))
    report = checked()
    [shown] = report["shown"]
    assert shown["shape"] == list(image.shape) and shown["class_pixels"] == {"0": 384, "1": 384}
    assert shown["band_means"] == pytest.approx(image.mean((0, 1), np.float64)) and report["warnings"] == []
    assert report["bands"]["std"] == pytest.approx(image.std((0, 1), np.float64))
    data = load(tmp_path)
    np.testing.assert_array_equal(data.read(data.train[0])[0], image)


def test_pixels_under_gdals_mask_are_ignored_whatever_their_label(tmp_path, checked):
    with_gdal_mask(tmp_path / "images/1.tif", photo(0), stripes(4) < 2)
    with_gdal_mask(tmp_path / "images/2.tif", photo(1), stripes(4) < 0)
    for name in "12":
        write(tmp_path / f"masks/{name}.png", np.array([0, 1, 99, 99], np.uint8)[stripes(4)])
    report = checked()
    assert [shown["class_pixels"] for shown in report["shown"]] == [{"0": 192, "1": 192}, {}]
    assert report["shown"][0]["band_means"] == pytest.approx(photo(0)[:, :16].mean((0, 1)))
    assert report["ignored_share"] == 0.75 and "bands" not in report


@pytest.mark.parametrize("name", ["1.tif", "1.png"])
def test_a_fourth_band_that_is_tagged_as_alpha_gets_a_flag_that_keeps_it(tmp_path, checked, name):
    write(tmp_path / "images" / name, NEAR_INFRARED)
    write(tmp_path / "masks/1.png", stripes(2))
    [warning] = checked()["warnings"]
    assert "--bands=1,2,3,4" in warning["reason"]
    report = checked("--bands=1,2,3,4")
    assert report["shown"][0]["band_means"] == pytest.approx(NEAR_INFRARED.mean((0, 1))) and not report["warnings"]


def test_an_unmarked_no_data_value_gets_a_flag_that_marks_it(tmp_path, checked):
    geotiff(tmp_path / "images/1.tif", np.where(stripes(4)[..., None], THERMAL, -9999.0))
    write(tmp_path / "masks/1.png", stripes(2))
    assert "--config.data.no_data=-9999" in checked()["warnings"][0]["reason"]
    assert checked("--config.data.no_data=-9999")["bands"]["mean"] == pytest.approx([THERMAL[:, 8:].mean()])


def test_images_unlike_the_rest_are_left_out_or_pointed_out(tmp_path, checked):
    ten_bits = DEEP[..., :1] >> 6
    ten_bits[0, 0] = 65535
    for number, image in enumerate([photo(0), photo(1), ten_bits, NEAR_INFRARED]):
        geotiff(tmp_path / f"images/{number}.tif", image)
        write(tmp_path / f"masks/{number}.png", stripes(2))
    report = checked(status=2)
    assert [(one["file"][-5:], one["kind"]) for one in report["warnings"] + report["problems"]] == [
        ("2.tif", "dark 16-bit image"),
        ("3.tif", "other bands"),
    ]
    assert checked("--config.data.rgb=true")["usable"] == 4


def test_statistics_leave_out_the_val_split(tmp_path, checked):
    for split, image in ("train", THERMAL), ("val", 2 * THERMAL):
        geotiff(tmp_path / split / "images/1.tif", image)
        write(tmp_path / split / "masks/1.png", stripes(2))
    assert checked()["bands"]["mean"] == pytest.approx([THERMAL.mean()])


def test_roboflow_classes(tmp_path, checked):
    for seed, split in enumerate(["train", "valid"]):
        write(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, leaf\n2, stem\n")
        write(tmp_path / split / "a_jpg.rf.1.jpg", photo(seed))
        write(tmp_path / split / "a_jpg.rf.1_mask.png", stripes(3))
    for flags in [], ["--config.data.label_map=train/_classes.csv"]:
        assert checked(*flags)["shown"][0]["class_pixels"] == {"background": 264, "leaf": 264, "stem": 240}
    assert list(checked("--config.data.trust_layout=true")["class_shares"]) == ["0", "1", "2"]
    write(tmp_path / "valid/_classes.csv", "Pixel Value, Class\n0, background\n1, stem\n2, leaf\n")
    assert "list different classes" in checked(status=2)["error"]


def write_farm(folder, names, mask):
    write(folder / "leftImg8bit/train/a/a_1_leftImg8bit.png", photo(0))
    write(folder / "gtFine/train/a/a_1_gtFine_labelIds.png", mask)
    write(folder / "label_colors.txt", "".join(f"{n} 255 {9 * n % 200} {name}\n" for n, name in enumerate(names)))


@pytest.mark.parametrize("names", [FARM, [f"crop {letter}" for letter in "abcdefghijklmnopqrs"]])
def test_own_classes_in_the_names_of_cityscapes(tmp_path, names):
    write_farm(tmp_path, names, stripes(10))
    data = load(tmp_path)
    assert data.labels.names == tuple(names)
    np.testing.assert_array_equal(masks_of(data)[0], stripes(10))
    scored = load_split(settings(tmp_path), "train", data.labels)
    np.testing.assert_array_equal(scored.read(scored.samples[0])[1], stripes(10))


def test_cityscapes_with_its_own_list_stays_cityscapes(tmp_path):
    write_farm(tmp_path, FARM[:2], stripes(32))
    names = load(tmp_path).labels.names
    assert len(names) == 19
    write_farm(tmp_path, [*names, *FARM, *"abcde"], stripes(32))
    assert load(tmp_path).labels.names == names


@pytest.mark.parametrize("blur", [0.8, 3])
def test_a_smoothed_binary_mask_gets_advice_that_works(tmp_path, checked, blur):
    """The softer one has every level of grey, as 255 classes would."""
    circle = cv2.circle(np.zeros((160, 160), np.uint8), (80, 70), 47, 255, -1)
    mask = cv2.GaussianBlur(circle, (0, 0), blur)
    write(tmp_path / "images/1.png", photo(0, mask.shape))
    write(tmp_path / "masks/1.png", mask)
    [refusal] = checked(status=2)["refusals"]
    assert "--config.data.label_map=threshold" in refusal and "--num_classes" not in refusal
    pixels = checked("--config.data.label_map=threshold")["shown"][0]["class_pixels"]
    assert pixels == {"background": (mask < 128).sum(), "foreground": (mask >= 128).sum()}


def test_many_classes_with_void_outlines_are_not_taken_for_smoothing(tmp_path):
    for number in range(1, 200, 3):
        write(tmp_path / f"images/{number}.png", photo(number))
        write(tmp_path / f"masks/{number}.png", np.array([0] * 5 + [255, number, number], np.uint8)[stripes(8)])
    assert len(load(tmp_path).labels.names) == 200


def test_masks_with_a_suffix_get_globs_that_pair_them(keel, tmp_path, checked):
    for split, number in ("training", 21), ("training", 22), ("validation", 1):
        write(tmp_path / f"images/{split}/{number}.png", photo(number))
        write(tmp_path / f"annotations/{split}/{number}_manual1.png", stripes(2))
    [globs] = suggested(checked(status=2)["refusals"][0])
    report = keel(check, *(f"--{name}={glob}" for name, glob in globs.items()), "--json").json
    assert (report["train_images"], report["dev_images"], report["num_classes"]) == (2, 1, 2)


def test_labelmes_older_voc_export(tmp_path, checked):
    write(tmp_path / "JPEGImages/1.jpg", photo(0))
    write(tmp_path / "SegmentationClass/1.npy", "")
    write(tmp_path / "SegmentationClassPNG/1.png", stripes(3))
    write(tmp_path / "SegmentationClassVisualization/1.jpg", photo(1))
    write(tmp_path / "class_names.txt", "_background_\nleaf\nstem")
    assert checked()["shown"][0]["class_pixels"] == {"_background_": 264, "leaf": 264, "stem": 240}


def test_the_first_examples_are_always_printed(keel, tmp_path, checked):
    for number in range(5):
        write(tmp_path / f"images/{number}.png", np.full((24, 32, 3), (number, 10, 199), np.uint8))
        write(tmp_path / f"masks/{number}.png", stripes(2))
    text = keel(check, f"--dataset_path={tmp_path}").out
    assert "3 bands with means 2, 10, 199" in text and "0: 384, 1: 384" in text and "images/3.png" not in text
    assert [len(checked(f"--show={number}")["shown"]) for number in (0, 4, 99)] == [0, 4, 5]
