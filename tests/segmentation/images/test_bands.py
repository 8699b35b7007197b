import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from common.io.errors import BadFile, Refusal
from segmentation.augment.crops import augment
from segmentation.images import bands as bands_module
from segmentation.images.bands import AS_VIEWED, RGB, Bands, Form, Moments, Scene
from segmentation.images.files import read_image, read_mask, read_raster
from tests.segmentation.files import geotiff, photo, stripes, write

DEEP = np.random.default_rng(0).integers(1, 2**16, (20, 28, 6), dtype=np.uint16)


def scene_of(path, **settings):
    return Bands(**settings).select(path, read_raster(path))


@given(
    bands=st.sampled_from([1, 2, 3, 4, 6, 40]),
    dtype=st.sampled_from(["u1", "u2", "i2", "u4", "f2", "f4", "f8"]),
    planarconfig=st.sampled_from(["contig", "separate"]),
    compression=st.sampled_from([None, "lzw", "zlib", "zstd", "packbits"]),
    layout=st.sampled_from([{}, {"tile": (16, 16)}, {"rowsperstrip": 3}, {"byteorder": ">"}, {"bigtiff": True}]),
)
def test_a_tiff_in_any_form_gives_its_values(tmp_path_factory, bands, dtype, planarconfig, compression, layout):
    stored = (np.random.default_rng(bands).random((20, 28, bands)) * (250 if dtype == "u1" else 30_000)).astype(dtype)
    path = tmp_path_factory.getbasetemp() / "any.tif"
    scene = scene_of(geotiff(path, stored, planarconfig=planarconfig, compression=compression, **layout))
    np.testing.assert_array_equal(scene.pixels, stored, strict=True)
    assert scene.missing is None


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (DEEP, {}),
        (np.moveaxis(DEEP, 2, 0), {}),
        (np.moveaxis(DEEP, 2, 0), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (np.moveaxis(DEEP, 2, 0), {"ome": True, "metadata": {"axes": "CYX"}}),
    ],
    ids=["numpy", "numpy, bands first", "imagej", "ome"],
)
def test_bands_that_are_saved_as_pages(tmp_path, stored, options):
    np.testing.assert_array_equal(scene_of(write(tmp_path / "a.tif", stored, **options)).pixels, DEEP)


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_slices_and_frames_are_no_bands(tmp_path, axes):
    with pytest.raises(BadFile, match="several pages"):
        read_raster(write(tmp_path / "a.tif", np.moveaxis(DEEP, 2, 0), imagej=True, metadata={"axes": axes}))


def test_overviews_are_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in 1, 2:
            options = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
            tiff.write(DEEP[::step, ::step], subfiletype=step - 1, **options)
    np.testing.assert_array_equal(read_raster(str(tmp_path / "a.tif")).pixels, DEEP)


@pytest.mark.parametrize("suffix", [".png", ".ppm", ".tif"])
def test_16_bit_colour_keeps_its_depth(tmp_path, suffix):
    path = str(tmp_path / f"a{suffix}")
    cv2.imwrite(path, DEEP[..., 2::-1])
    np.testing.assert_array_equal(read_raster(path).pixels, DEEP[..., :3], strict=True)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "CMYK", "1"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_an_ordinary_tiff_is_read_as_pillow_reads_it(tmp_path, mode, compression):
    path = str(tmp_path / "a.tif")
    Image.fromarray(photo(0)).convert(mode).save(path, compression=compression)
    with Image.open(path) as image:
        for bands in RGB, AS_VIEWED:
            np.testing.assert_array_equal(bands.read(path).pixels, np.asarray(image.convert("RGB")), strict=True)


@pytest.mark.parametrize("mode", ["RGB", "YCbCr"])
def test_so_is_one_with_jpeg_inside(tmp_path, mode):
    path = str(tmp_path / "a.tif")
    Image.fromarray(photo(0)).convert(mode).save(path, compression="jpeg")
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path), image.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_band_is_turned_as_the_tag_says(tmp_path, orientation):
    path = geotiff(tmp_path / "a.tif", DEEP, extratags=[(274, "H", 1, orientation, False)])
    band = Image.fromarray(DEEP[..., 5].copy())
    band.getexif()[274] = orientation
    np.testing.assert_array_equal(read_raster(path).pixels[..., 5], ImageOps.exif_transpose(band))


def with_hole(stored, value, bands=slice(None)):
    holed = stored.copy()
    holed[:5, :, bands] = value
    return holed


@pytest.mark.parametrize(
    ("stored", "tag", "settings", "rows"),
    [
        (with_hole(DEEP, 0), 0, {}, 5),
        (with_hole(DEEP, 0, 1), 0, {}, 0),
        (with_hole(DEEP, 0), None, {}, 0),
        (with_hole(DEEP, 0), None, {"no_data": (0,)}, 5),
        (with_hole(DEEP.astype("f4"), -9999, 1), -9999, {}, 5),
        (with_hole(DEEP.astype("f4"), np.nan, 1), "nan", {}, 5),
        (with_hole(DEEP.astype("f4"), np.nan, 1), None, {"picked": (1, 3)}, 0),
        (with_hole(DEEP.astype("f4"), np.finfo("f4").min), None, {}, 5),
        (with_hole(DEEP.astype("f8"), np.finfo("f8").min), np.finfo("f8").min, {}, 5),
    ],
)
def test_no_data(tmp_path, stored, tag, settings, rows):
    scene = scene_of(geotiff(tmp_path / "a.tif", stored, tag), **settings)
    assert (0 if scene.missing is None else scene.missing.sum()) == rows * 28
    kept = stored[rows:, :, [0, 2] if "picked" in settings else slice(None)]
    np.testing.assert_allclose(Moments.of(scene).mean, kept.mean((0, 1), np.float64))


def test_alpha_that_is_all_or_nothing_marks_no_data_only_in_a_tiff(tmp_path):
    rgba = np.dstack([photo(0), 255 * stripes(2)])
    assert (RGB.read(write(tmp_path / "a.tif", rgba)).missing == (stripes(2) == 0)).all()
    assert RGB.read(write(tmp_path / "a.png", rgba)).missing is None


def test_statistics_pool_exactly_far_from_zero(monkeypatch):
    monkeypatch.setattr(bands_module, "_VALUES_AT_ONCE", 500)
    values = 1e9 + DEEP / 2**16
    parts = [Moments.of(Scene(part, None, Form(6, "floats"))) for part in (values[:3], values[3:])]
    pooled = Moments.pooled(parts)
    np.testing.assert_allclose(pooled.variance, values.var((0, 1)), rtol=1e-5)


def test_an_array_is_read_as_its_file_is(tmp_path):
    path = geotiff(tmp_path / "a.tif", with_hole(DEEP, 0), 0)
    bands = Bands(picked=(5, 1))
    bands = bands.measured(Form(6, "16 bits"), Moments.of(scene_of(path, picked=(5, 1))))
    pixels = bands.read(path).pixels
    np.testing.assert_array_equal(pixels[5:], DEEP[5:, :, [4, 0]].astype(np.float32), strict=True)
    np.testing.assert_allclose(pixels[0, 0], DEEP[5:, :, [4, 0]].mean((0, 1)), rtol=1e-6)
    np.testing.assert_array_equal(bands.from_array(with_hole(DEEP.astype(float), np.nan)).pixels, pixels)
    for wrong in DEEP[..., :2], (DEEP >> 8).astype(np.uint8):
        with pytest.raises(Refusal, match="6 bands of 16 bits"):
            bands.from_array(wrong)
    with pytest.raises(BadFile, match="it has 6 bands of floats, where the training images have 6 bands of 16 bits"):
        bands.read(geotiff(tmp_path / "b.tif", (DEEP / 65535).astype("f4")))


def test_only_a_released_model_drops_bands_and_bits(tmp_path):
    path = write(tmp_path / "a.tif", DEEP[..., :4], photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(AS_VIEWED.read(path).pixels, DEEP[..., :3] >> 8)
    with pytest.raises(BadFile, match=r"4 bands of 16 bits.*--bands"):
        RGB.read(path)
    np.testing.assert_array_equal(RGB.picking((4, 1, 2)).read(path).pixels, DEEP[..., [3, 0, 1]] >> 8)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "i8", "u8", "f8"])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_tiff_mask_of_any_type_keeps_its_background(tmp_path, dtype, bands):
    stored = np.dstack([stripes(5)] * bands).astype(dtype)
    path = geotiff(tmp_path / "a.tif", stored, no_data=0, planarconfig="separate", compression="zstd")
    np.testing.assert_array_equal(read_mask(path).values, stripes(5))


@pytest.mark.parametrize("bands", [2, 6])
def test_a_mask_with_a_band_for_each_class_is_refused(tmp_path, bands):
    with pytest.raises(BadFile, match=f"it has {bands} bands"):
        read_mask(geotiff(tmp_path / "a.tif", np.eye(bands, dtype=np.uint8)[stripes(bands)]))


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_a_tiff_that_is_cut_anywhere_is_never_half_read(tmp_path, compression):
    whole = tmp_path / "whole.tif"
    geotiff(whole, DEEP, compression=compression, rowsperstrip=4)
    contents = whole.read_bytes()
    for length in range(4, len(contents), 97):
        (tmp_path / "cut.tif").write_bytes(contents[:length])
        with pytest.raises(BadFile, match="cut short"):
            read_raster(str(tmp_path / "cut.tif"))


@pytest.mark.parametrize("bands", [1, 6])
def test_every_band_is_cropped_and_mirrored_alike(bands):
    image = DEEP[..., :bands].astype(np.float32)
    for seed in range(4):
        options = {"scales": (0.7, 1.4), "flip": True, "colour": 0}
        whole, _ = augment(image, stripes(3, (20, 28)), (16, 16), np.random.default_rng(seed), **options)
        grey = np.dstack([image[..., -1]] * 3)
        alone, _ = augment(grey, stripes(3, (20, 28)), (16, 16), np.random.default_rng(seed), **options)
        assert whole.shape[2] == bands
        np.testing.assert_allclose(
            whole[..., -1], alone[..., 0], atol=2**16 / 32
        )  # OpenCV may round to 1/32 of a pixel.


def test_jitter_keeps_a_narrow_range_where_it_is():
    image = (7500 + DEEP[..., :1] / 300).astype(np.float32)
    options = {"scales": (1, 1), "flip": False, "colour": 0.25, "band_std": (60.0,)}
    means = [
        augment(image, stripes(2, (20, 28)), (20, 28), np.random.default_rng(n), **options)[0].mean() for n in range(9)
    ]
    assert 1 < np.abs(means - image.mean()).max() <= 15


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (DEEP[..., :4], {}),
        (np.arange(4 * 4 * 9, dtype="u2").reshape(4, 4, 9), {"photometric": "minisblack"}),
        (DEEP[..., 0].astype("i2"), {"photometric": "miniswhite", "byteorder": ">"}),
        (DEEP.astype("u1"), {"photometric": "miniswhite", "planarconfig": "contig"}),
        (DEEP[..., 0], {"photometric": "palette", "colormap": np.zeros((3, 2**16), "u2")}),
        (photo(0), {"extratags": [(42113, "s", 0, "-1.#INF", False)]}),
    ],
    ids=["saved as RGBA", "more bands than rows", "min-is-white", "min-is-white bands", "palette", "odd no-data"],
)
def test_tags_that_say_nothing_of_the_values(tmp_path, stored, options):
    np.testing.assert_array_equal(scene_of(write(tmp_path / "a.tif", stored, **options)).pixels, np.atleast_3d(stored))


@pytest.mark.parametrize("tag", ["assocalpha", "unassalpha"])
@pytest.mark.parametrize("fourth", [photo(1)[..., 0], 255 * stripes(2)], ids=["infrared", "two levels"])
def test_a_band_that_is_tagged_as_alpha_is_picked_as_it_is(tmp_path, tag, fourth):
    stored = np.dstack([photo(0), fourth])
    scene = scene_of(write(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=[tag]), picked=(1, 2, 3, 4))
    np.testing.assert_array_equal(scene.pixels, stored)
    assert scene.missing is None


def test_an_empty_alpha_hides_only_a_blank_tile(tmp_path):
    rgba = np.dstack([photo(0), stripes(1)])
    assert RGB.read(write(tmp_path / "a.tif", rgba)).missing is None
    assert RGB.read(write(tmp_path / "a.tif", 0 * rgba)).missing.all()
