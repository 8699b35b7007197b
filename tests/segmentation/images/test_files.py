import struct
import time
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from common.io.errors import BadFile
from segmentation.images.files import read_image, read_mask, unpack

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREY = RGB[..., 0]
CLASSES = GREY % 5


def save(path, image, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return str(path)


def with_palette(indices):
    image = Image.fromarray(indices)
    image.putpalette([(37 * number + 11) % 256 for number in range(15)])
    return image


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (RGB, RGB),
        (np.dstack([RGB, GREY]), RGB),
        (GREY, np.dstack([GREY] * 3)),
        (np.dstack([GREY, CLASSES]), np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, np.dstack([GREY] * 3)),
    ],
    ids=["rgb", "rgba", "grey", "grey-alpha", "16-bit"],
)
def test_every_image_form_gives_rgb(tmp_path, stored, expected, suffix):
    image = read_image(save(tmp_path / f"a{suffix}", stored))
    np.testing.assert_array_equal(image, expected, strict=True)


def test_16_bit_colour_image_is_scaled(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), RGB[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(str(tmp_path / "a.png")), RGB)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_matches_pillow(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a{suffix}", RGB, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(image))
    assert read_image(path).shape[:2] == ((10, 6) if orientation > 4 else (6, 10))


@pytest.mark.parametrize(
    "stored", [CLASSES, with_palette(CLASSES), CLASSES.astype(np.uint16), np.dstack([CLASSES] * 3)]
)
def test_a_mask_is_turned_as_its_exif_says(tmp_path, stored):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read_mask(save(tmp_path / "a.png", stored, exif=exif)).values, np.rot90(CLASSES, -1))


def test_pillows_own_limit_neither_applies_nor_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.tif", RGB)), RGB)
    assert Image.MAX_IMAGE_PIXELS == 4


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("grey.png", CLASSES, CLASSES),
        ("palette.png", with_palette(CLASSES), CLASSES),
        ("palette.bmp", with_palette(CLASSES), CLASSES),
        ("16-bit.png", CLASSES.astype(np.uint16) * 300, CLASSES.astype(int) * 300),
        ("signed.tif", CLASSES.astype(np.int32) - 1, CLASSES.astype(int) - 1),
        ("float.tif", CLASSES.astype(np.float32), CLASSES),
        ("rgb.png", np.dstack([CLASSES] * 3), CLASSES),
        ("rgba.png", np.dstack([CLASSES] * 3 + [GREY]), CLASSES),
        ("1-bit.png", CLASSES > 2, CLASSES > 2),
    ],
)
def test_every_mask_form_gives_its_values(tmp_path, name, stored, expected):
    np.testing.assert_array_equal(read_mask(save(tmp_path / name, stored)).values, expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_rgb_mask_keeps_its_low_byte(tmp_path, suffix):
    cv2.imwrite(path := str(tmp_path / f"a{suffix}"), np.dstack([CLASSES] * 3).astype(np.uint16))
    np.testing.assert_array_equal(read_mask(path).values, CLASSES)


def test_colour_mask_gives_colours(tmp_path):
    np.testing.assert_array_equal(unpack(read_mask(save(tmp_path / "a.png", RGB)).values), RGB)


def test_forms_that_would_be_misread_are_refused(tmp_path):
    with pytest.raises(BadFile, match="transparency"):
        read_mask(save(tmp_path / "a.png", np.dstack([0 * RGB, GREY])))
    with pytest.raises(BadFile, match="fractions"):
        read_mask(save(tmp_path / "b.tif", GREY.astype(np.float32) / 255))
    with pytest.raises(BadFile, match="floating-point"):
        read_image(str(tmp_path / "b.tif"))
    with pytest.raises(BadFile, match="pages"):
        read_image(save(tmp_path / "c.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)]))


@pytest.mark.parametrize("read", [read_image, read_mask])
def test_broken_files_are_named(tmp_path, read):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    for name in "cut.jpg", "cut.png":
        save(tmp_path / name, noise)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1500])
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("<html>404</html>")
    (tmp_path / "folder.png").mkdir()
    kinds = {
        "cut.jpg": "damaged image",
        "cut.png": "damaged image",
        "empty.png": "empty file",
        "text.png": "not an image",
        "folder.png": "not an image",
        "gone.png": "missing file",
    }
    for name, kind in kinds.items():
        with pytest.raises(BadFile) as caught:
            read(str(tmp_path / name))
        assert (caught.value.file, caught.value.kind) == (str(tmp_path / name), kind)


def test_the_pixel_limit_is_read_from_the_header(tmp_path):
    save(path := tmp_path / "a.png", GREY)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    started = time.monotonic()
    with pytest.raises(BadFile, match="60,000 x 60,000 is over the limit"):
        read_image(str(path))
    assert time.monotonic() - started < 2


@pytest.mark.filterwarnings("error")
def test_a_100_megapixel_mask_is_read(tmp_path):
    path = save(tmp_path / "a.png", Image.new("L", (12_000, 8_400), 3), compress_level=1)
    assert read_mask(path).values.shape == (8_400, 12_000)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from([".png", ".jpg", ".bmp"]), st.integers(26, 150), st.binary(min_size=1, max_size=4))
def test_damaged_bytes_give_an_image_or_a_bad_file(tmp_path_factory, suffix, position, noise):
    save(path := tmp_path_factory.getbasetemp() / f"fuzz{suffix}", RGB)
    data = path.read_bytes()
    path.write_bytes(data[:position] + noise + data[position + len(noise) :])
    try:
        image = read_image(str(path))
    except BadFile as fault:
        assert fault.file == str(path)
    else:
        assert (image.dtype, image.shape[2]) == (np.uint8, 3)
