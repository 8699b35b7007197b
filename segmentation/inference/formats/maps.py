"""GeoTIFF and GeoJSON, in the input's own coordinate system, with nothing where it has no data."""

import contextlib
import errno
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from common.io.console import log
from common.io.errors import require_extra
from segmentation.images.files import read_orientation
from segmentation.images.geo import Georeference, open_dataset, using_gdal
from segmentation.images.rasters import as_stored
from segmentation.images.tiff import is_complete
from segmentation.inference.formats.writer import Writer
from segmentation.inference.strips import Prediction

_TILE = 256
_LAYOUT = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "compress": "deflate", "bigtiff": "if_safer"}


class GeoTiff(Writer):
    """One band of class ids, with their colours. The largest value of its type stands for no data.

    If classes overlap, each has a band of 1 and 0, under its name.
    """

    suffix = ".tif"
    confidence_suffix = ".tif"
    by_windows = True

    def prepare(self) -> None:
        require_extra("rasterio", "geo", "writing GeoTIFF or GeoJSON")
        super().prepare()

    def context(self) -> contextlib.AbstractContextManager[None]:
        return using_gdal()

    @property
    def no_data(self) -> np.unsignedinteger:
        """The input's own value, which is often 0, could be a class."""
        return np.uint8(255) if len(self.labels.names) <= 255 or self.labels.multi_label else np.uint16(65535)

    def write(self, prediction: Prediction) -> None:
        place = Georeference.of(str(Path(prediction.file).expanduser()))
        name = self.names(prediction.file)["mask"]
        with self.folder.writing(name) as draft:
            self._write_rasters(prediction, place, draft, place)
            # GDAL keeps a legend beside the file, with statistics that would be those of the last prediction.
            self._legend().write(self.folder.path / f"{name}.aux.xml", encoding="utf-8")

    def _write_rasters(self, prediction: Prediction, place: Georeference, path: Path, ids_place: Georeference) -> None:
        """The class ids go to `path`, at `ids_place`, and the confidence to its own file."""
        # A GIS shows the pixels as they are stored, whatever the orientation tag says.
        orientation = read_orientation(str(Path(prediction.file).expanduser()))
        shape = as_stored(np.broadcast_to(False, prediction.shape), orientation).shape
        with contextlib.ExitStack() as stack:
            sure = None
            if self.confidence:
                draft = stack.enter_context(self.folder.writing(self.names(prediction.file)["confidence"]))
                sure = stack.enter_context(_new_raster(draft, shape, np.uint8(0), place))
            bands = len(self.labels.names) if self.labels.multi_label else 1
            ids = stack.enter_context(_new_raster(path, shape, self.no_data, ids_place, bands))
            if self.labels.multi_label:
                ids.dataset.descriptions = self.labels.names
            else:
                ids.dataset.write_colormap(1, dict(enumerate(map(tuple, self.labels.colours.tolist()))))
            ids.dataset.update_tags(classes=json.dumps(self.labels.names))
            for classes, confidence, missing in prediction.strips():
                marked = np.where(missing[..., None], self.no_data, np.atleast_3d(classes).astype(self.no_data.dtype))
                ids.append(as_stored(marked, orientation))
                if sure:
                    sure.append(as_stored(confidence[..., None], orientation))

    def _legend(self) -> ElementTree.ElementTree:
        root = ElementTree.Element("PAMDataset")
        if self.labels.multi_label:  # Its bands have the names.
            return ElementTree.ElementTree(root)
        names = ElementTree.SubElement(ElementTree.SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        for name in self.labels.names:
            ElementTree.SubElement(names, "Category").text = name
        return ElementTree.ElementTree(root)


class GeoJson(GeoTiff):
    """A polygon, with its holes, for each region of each class. They follow the pixels' edges exactly."""

    suffix = ".geojson"

    def write(self, prediction: Prediction) -> None:
        place = Georeference.of(str(Path(prediction.file).expanduser()))
        head: dict[str, Any] = {"type": "FeatureCollection"}
        if not place.is_on_map:
            log.warning(f"{prediction.file} has no place on a map, so its polygons are in pixels, with y downwards.")
        elif place.crs:
            head["crs"] = {"type": "name", "properties": {"name": place.crs_name()}}
        else:
            log.warning(f"{prediction.file} names no coordinate system, so assign one to its polygons in your GIS.")
        with self.folder.draft("ids.tif") as ids, self.folder.writing(self.names(prediction.file)["mask"]) as draft:
            self._write_rasters(prediction, place, ids, Georeference())
            with draft.open("w") as file:  # A feature at a time, since a vast raster has millions.
                file.write(json.dumps(head).removesuffix("}") + ', "features": [')
                for number, feature in enumerate(self._features(ids, place)):
                    file.write((",\n" if number else "\n") + json.dumps(feature))
                file.write("\n]}\n")

    def _features(self, ids: Path, place: Georeference) -> Iterator[dict[str, Any]]:
        """GDAL traces the file line by line, so no polygon is cut where the strips meet."""
        import rasterio.features

        with open_dataset(str(ids)) as dataset:
            for band in dataset.indexes:
                for polygon, value in rasterio.features.shapes(rasterio.band(dataset, band)):
                    if value == self.no_data or (self.labels.multi_label and not value):
                        continue
                    number = band - 1 if self.labels.multi_label else int(value)
                    outline, *holes = (place.to_map(np.array(ring)) for ring in polygon["coordinates"])
                    rings = [_wound(outline, anticlockwise=True), *(_wound(one, anticlockwise=False) for one in holes)]
                    yield {
                        "type": "Feature",
                        "properties": {"class": self.labels.names[number], "class_id": number},
                        "geometry": {"type": "Polygon", "coordinates": rings},
                    }


class _Raster:
    """Takes rows from the top down. It writes only whole tiles, since a compressed one can't be changed in place."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._top = 0
        self._waiting = np.zeros((0, dataset.width, dataset.count), dataset.dtypes[0])

    def append(self, rows: np.ndarray) -> None:
        """(rows, width, bands)."""
        rows = np.concatenate([self._waiting, rows])
        is_last = self._top + len(rows) == self.dataset.height
        ready = len(rows) if is_last else len(rows) // _TILE * _TILE
        if ready:
            window = (self._top, self._top + ready), (0, self.dataset.width)
            self.dataset.write(np.moveaxis(rows[:ready], 2, 0), window=window)
        self._top += ready
        self._waiting = rows[ready:].copy()


@contextlib.contextmanager
def _new_raster(
    path: Path, shape: tuple[int, ...], no_data: np.unsignedinteger, place: Georeference, bands: int = 1
) -> Iterator[_Raster]:
    import rasterio

    height, width = shape
    form = {"height": height, "width": width, "count": bands, "dtype": no_data.dtype, "nodata": int(no_data)}
    if bands > 1:  # GDAL would take three bands of bytes for RGB, and a fourth for alpha.
        form["photometric"] = "minisblack"
    with rasterio.open(path.absolute(), "w", driver="GTiff", **form, **_LAYOUT, **place.profile()) as dataset:
        yield _Raster(dataset)
    if not is_complete(path):  # rasterio raises nothing for what fails as it closes a file.
        raise OSError(errno.EIO, "a GeoTIFF was cut short, as on a full disk")


def _wound(ring: np.ndarray, *, anticlockwise: bool) -> list[list[float]]:
    """GeoJSON tells an outline from a hole by its direction."""
    x, y = (ring - ring[0]).T
    is_anticlockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
    return (ring if is_anticlockwise == anticlockwise else ring[::-1]).tolist()
