"""Where a raster lies on the map, through rasterio, which is the extra `geo`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from segmentation.images.rasters import decoding

# GDAL's names for the formats that Keel reads. Some of its others would follow a file's links to anywhere.
_DRIVERS = ["GTiff", "PNG", "JPEG", "BMP", "WEBP", "GIF", "PNM"]
CACHE_BYTES = 2**28  # By default GDAL keeps decoded tiles up to a twentieth of the machine's memory.


@contextlib.contextmanager
def using_gdal() -> Iterator[None]:
    """Around every use of rasterio."""
    import rasterio

    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield


def open_dataset(path: str) -> Any:
    """A rasterio dataset, to be closed. Raises BadFile."""
    import rasterio

    with decoding(path):
        return rasterio.io.DatasetReader(str(Path(path).absolute()), driver=_DRIVERS)


@dataclasses.dataclass(frozen=True)
class Georeference:
    """As GDAL finds it, in the file or in a world file beside it. What the raster lacks is None."""

    crs: Any = None
    transform: Any = None  # Affine, from the (column, row) of a pixel's corner to (x, y).
    gcps: Any = None  # Ground control points, in place of a transform.
    rpcs: Any = None  # A satellite's camera model.

    @classmethod
    def of(cls, path: str) -> Self:
        with open_dataset(path) as dataset:
            gcps, their_crs = dataset.gcps
            transform = None if dataset.transform.is_identity else dataset.transform
            return cls(dataset.crs or their_crs, transform, gcps or None, dataset.rpcs)

    @property
    def is_on_map(self) -> bool:
        return bool(self.transform or self.gcps)

    def profile(self) -> dict[str, Any]:
        """The arguments with which rasterio writes a raster in the same place."""
        return {name: value for name, value in vars(self).items() if value}

    def to_map(self, corners: np.ndarray) -> np.ndarray:
        """(points, 2) of (column, row) as (x, y). With no place on the map, they stay as they are."""
        import rasterio.transform

        if self.transform:
            matrix = np.reshape(self.transform[:6], (2, 3))
            return corners @ matrix[:, :2].T + matrix[:, 2]
        if self.gcps:
            return np.column_stack(rasterio.transform.xy(self.gcps, corners[:, 1], corners[:, 0], offset="ul"))
        return corners

    def crs_name(self) -> str:
        """As GeoJSON names it: by its URN, or by its WKT if no authority has a code for it."""
        code = self.crs.to_authority()
        if code == ("EPSG", "4326"):
            return "urn:ogc:def:crs:OGC:1.3:CRS84"  # The same, with the longitude first.
        return "urn:ogc:def:crs:{}::{}".format(*code) if code else self.crs.to_wkt()
