"""GeoTIFF and GeoJSON. tifffile checks the tags that GDAL wrote, and GDAL's rasteriser the polygons."""

import json
import sys

import numpy as np
import pytest
import rasterio
import rasterio.features
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import Affine

import segmentation
from segmentation import predict
from segmentation.data.blocks import Blocks
from segmentation.images import rasters
from segmentation.images.bands import Bands, Form
from segmentation.inference import strips
from segmentation.inference.formats import maps
from tests.segmentation.files import geotiff, photo, write

UTM = dict(crs=CRS.from_epsg(32633), transform=Affine(0.5, 0, 500_000.25, 0, -0.5, 4_100_000))
PLACES = {
    "utm": UTM,
    "degrees": dict(crs=CRS.from_epsg(4326), transform=Affine(1e-6, 0, 13.4, 0, -1e-6, 52.5)),
    "rotated, in a system of its own": dict(
        crs=CRS.from_proj4("+proj=laea +lat_0=11 +lon_0=22 +ellps=GRS80"), transform=Affine(2, 0.5, 10, 0.3, 2, 20)
    ),
}


def save(path, pixels, valid=None, tags=(), **profile):
    height, width, count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **profile) as dataset:
        dataset.write(np.moveaxis(pixels, 2, 0))
        dataset.update_tags(**dict(tags))
        if valid is not None:
            dataset.write_mask(valid)
    return path


@pytest.fixture
def run(keel, tiny_model, by_colour, tmp_path):
    flags = f"--model={tiny_model}", f"--output_dir={tmp_path / 'out'}"
    return lambda form, *more, status=0: keel(predict, *flags, f"--format={form}", *more, status=status)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(Blocks, "of", lambda *_: Blocks(5000, 64, 4))
    monkeypatch.setattr(maps, "_TILE", 48)
    monkeypatch.setitem(maps._LAYOUT, "blockysize", 48)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_prediction_lies_over_its_input_with_nothing_where_it_has_no_data(run, place, tmp_path):
    pixels = photo(0)
    pixels[2:10, 4:21] = 1, 9, 1
    pixels[3:9, 5:20] = 0
    expected = np.where(pixels.any(-1), pixels.argmax(-1), 255)
    source = save(tmp_path / "field.tif", pixels, nodata=0, **place)
    run("geotiff", "--confidence", source)
    with rasterio.open(source) as given, rasterio.open(tmp_path / "out/field.tif") as written:
        assert (written.crs, written.transform, written.shape) == (given.crs, given.transform, given.shape)
        assert (written.read_masks(1) == given.dataset_mask()).all() and (written.read(1) == expected).all()
        assert written.colormap(1)[1] == (128, 0, 0, 255)
    with rasterio.open(tmp_path / "out/confidence/field.tif") as sure:
        assert sure.transform == place["transform"] and ((sure.read(1) == 0) == (expected == 255)).all()
    assert "<Category>road</Category>" in (tmp_path / "out/field.tif.aux.xml").read_text()

    run("geojson", source)
    collection = json.loads((tmp_path / "out/field.geojson").read_text())
    named = CRS.from_user_input(collection["crs"]["properties"]["name"])
    assert named.to_dict() == place["crs"].to_dict() or named.to_authority() == ("OGC", "CRS84")
    ids = {"sky": 0, "road": 1, "car": 2}
    shapes = [(one["geometry"], ids[one["properties"]["class"]]) for one in collection["features"]]
    drawn = rasterio.features.rasterize(shapes, expected.shape, fill=255, transform=place["transform"])
    assert (drawn == expected).all()
    # Outlines count for and holes against, if they run as GeoJSON says.
    rings = [np.subtract(ring, ring[0]).T for polygon, _ in shapes for ring in polygon["coordinates"]]
    area = sum(x[:-1] @ y[1:] - x[1:] @ y[:-1] for x, y in rings) / 2
    assert len(rings) > len(shapes)
    assert area / abs(place["transform"].determinant) == pytest.approx((expected != 255).sum())


def test_tags_that_another_library_wrote_come_back_with_their_half_pixel(run, tmp_path):
    keys = 1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 2, 3072, 0, 1, 32633  # Its point is a pixel's centre.
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 305, 795, 0)), (34735, "H", 16, keys)]
    run("geotiff", write(tmp_path / "dem.tif", photo(0), extratags=tags))
    with tifffile.TiffFile(tmp_path / "out/dem.tif") as tiff:
        found = tiff.geotiff_metadata
    assert found["ProjectedCSTypeGeoKey"] == 32633 and found["GTRasterTypeGeoKey"] == 1  # A pixel's corner.
    assert found["ModelTiepoint"] == [0, 0, 0, 300, 800, 0] and found["ModelPixelScale"] == [10, 10, 0]


def test_control_points_a_world_file_and_no_place_at_all(run, tmp_path):
    points = [GroundControlPoint(row, column, 100 + 2 * column, 900 - 2 * row) for row in (0, 24) for column in (0, 32)]
    sky = np.full((24, 32, 3), (9, 1, 1), np.uint8)
    save(tmp_path / "scan.tif", sky, gcps=points, crs=UTM["crs"])
    write(tmp_path / "aerial.png", sky)
    write(tmp_path / "aerial.pgw", "2\n0\n0\n-2\n101\n899\n")
    write(tmp_path / "plain.png", sky)
    assert "plain.png has no place on a map" in run("geojson", tmp_path).err
    for name, bounds in ("scan", (100, 852, 164, 900)), ("aerial", (100, 852, 164, 900)), ("plain", (0, 0, 32, 24)):
        [feature] = json.loads((tmp_path / f"out/{name}.geojson").read_text())["features"]
        assert rasterio.features.bounds(feature) == pytest.approx(bounds)
    for _ in range(2):  # The second time, the folder holds the results too.
        assert len(run("geotiff", "--json", tmp_path).json["results"]) == 3
    with rasterio.open(tmp_path / "out/scan.tif") as written:
        assert [point.x for point in written.gcps[0]] == [100, 164] * 2 and written.gcps[1] == UTM["crs"]


@pytest.mark.parametrize("orientation", [5, 6, 8])
def test_a_turned_image_is_written_as_it_is_stored(run, orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    write(tmp_path / "a.png", photo(0), exif=exif)
    write(tmp_path / "b.tif", photo(0), extratags=[(274, "H", 1, orientation)])
    run("geotiff", tmp_path)
    for name in "ab":
        assert (tifffile.imread(tmp_path / f"out/{name}.tif") == photo(0).argmax(-1)).all()


LAYOUTS = {
    "strips": dict(nodata=0),
    "one compressed strip": dict(compress="lzw", blockysize=150, nodata=0),
    "compressed tiles": dict(tiled=True, blockxsize=32, blockysize=48, compress="deflate", predictor=2, nodata=0),
    "planes": dict(interleave="band", compress="zstd", bigtiff="yes", endianness="big", nodata=0),
    "uncompressed planes": dict(interleave="band", blockysize=150, nodata=0),
    "mask": dict(tiled=True, blockxsize=16, blockysize=16),
    "alpha": dict(photometric="rgb", alpha="yes"),
    "measured alpha": dict(photometric="rgb", alpha="yes"),
    "jpeg": dict(tiled=True, blockxsize=32, blockysize=32, compress="jpeg", photometric="ycbcr"),
    "jpeg strips": dict(blockysize=16, compress="jpeg", photometric="ycbcr"),
    "jpeg planes": dict(blockysize=16, compress="jpeg", interleave="band", photometric="minisblack"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_raster_too_large_to_read_whole_is_predicted_as_if_it_were(
    run, tiny_model, by_colour, small_blocks, layout, tmp_path, monkeypatch
):
    by_colour(side=15)  # It sees further than the blocks' margins, so any other cutting would show.
    pixels = photo(0, (150, 131)) | 1
    pixels[50:70, 40:100] = 0
    valid = pixels.any(-1)
    if "alpha" in layout:
        pixels = np.dstack([pixels, valid * np.uint8(255)])
        pixels[-1, -1, -1] = 7 if layout == "measured alpha" else 255
    source = save(tmp_path / "vast.tif", pixels, valid if layout == "mask" else None, **UTM, **LAYOUTS[layout])
    classes, confidence = segmentation.load(tiny_model).predict_with_confidence(source)
    assert (confidence == 0).sum() == (0 if layout.startswith(("jpeg", "measured")) else 1200)

    monkeypatch.setattr(rasters, "MAX_PIXELS", 5000)
    run("geotiff", "--confidence", source)
    assert (tifffile.imread(tmp_path / "out/vast.tif") == np.where(confidence, classes, 255)).all()
    assert (tifffile.imread(tmp_path / "out/confidence/vast.tif") == confidence).all()


def test_windows_of_floats_with_every_option_of_inference(tiny_model, by_colour, small_blocks, tmp_path):
    by_colour(side=15)
    pixels = np.random.default_rng(0).random((100, 140, 5), np.float32)
    pixels[60:, :9, 3] = -9999
    pixels[7, 70, 0] = np.nan
    source = geotiff(tmp_path / "floats.tif", pixels, -9999, planarconfig="separate", byteorder=">")
    model = segmentation.load(tiny_model)
    model.bands = Bands((4, 1, 2), form=Form(5, "floats"), mean=(0.5,) * 3, std=(1,) * 3)
    model.config.inference.update(window=(24,), scales=(1.0, 1.25), flip=True)
    with strips.predicting(model, source, by_windows=True, as_picture=False) as prediction:
        parts = list(prediction.strips())
    classes, confidence, missing = map(np.concatenate, zip(*parts, strict=True))
    assert len(parts) > 1 and missing.sum() == 361
    np.testing.assert_array_equal([classes, confidence], model.predict_with_confidence(source))
    probabilities = model.probabilities(source)
    assert (np.isnan(probabilities).all(-1) == missing).all() and (probabilities.argmax(-1) == classes)[~missing].all()


def test_a_vast_raster_gives_uncut_polygons_and_png_says_what_would_work(run, small_blocks, tmp_path, monkeypatch):
    pixels = np.full((150, 131, 3), (9, 1, 1), np.uint8)
    pixels[10:140, 20:120] = 1, 9, 1
    source = save(tmp_path / "vast.tif", pixels, **UTM)
    monkeypatch.setattr(rasters, "MAX_PIXELS", 5000)
    run("geojson", source)
    features = json.loads((tmp_path / "out/vast.geojson").read_text())["features"]
    corners = {one["properties"]["class_id"]: list(map(len, one["geometry"]["coordinates"])) for one in features}
    assert len(features) == 2 and corners == {0: [5, 5], 1: [5]}
    assert "--format=geotiff and geojson read by windows" in run("png", source, status=2).err


def test_a_raster_that_is_damaged_halfway_leaves_no_half_result(run, small_blocks, tmp_path):
    source = save(tmp_path / "torn.tif", photo(0, (150, 131)), compress="deflate", blockysize=8, **UTM)
    with tifffile.TiffFile(source) as tiff:
        last = tiff.pages.first.dataoffsets[-1]
    with source.open("r+b") as file:
        file.seek(last)
        file.write(b"\xff" * 50)
    good = save(tmp_path / "good.tif", photo(0), **UTM)
    assert "torn.tif: it is cut short or damaged" in run("geotiff", "--confidence", source, good, status=2).err
    assert {file.name for file in (tmp_path / "out").rglob("*.tif")} == {"good.tif"}


def test_a_model_that_reads_images_as_a_viewer_does_keeps_no_data_too(tiny_model, by_colour, tmp_path):
    pixels = photo(0) | 1
    pixels[:2] = 0
    model = segmentation.load(tiny_model)
    model.bands = Bands(as_viewed=True)
    with strips.predicting(model, geotiff(tmp_path / "a.tif", pixels, 0), by_windows=True, as_picture=False) as found:
        assert (found.whole().missing == ~pixels.any(-1)).all()


def test_the_extra_is_named_and_so_is_a_near_format(run, monkeypatch):
    assert "Did you mean geotiff?" in run("geotif", "a.tif", status=2).err
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert "pip install '.[geo]'" in run("geojson", "a.tif", status=2).err
