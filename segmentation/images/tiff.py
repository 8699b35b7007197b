"""TIFF and GeoTIFF of any depth and number of bands, through tifffile."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from common.io.errors import BadFile
from segmentation.images.rasters import MAX_VALUES, TURNED, Raster, require_size, upright
from segmentation.images.settings import quiet_tifffile

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BAND_AXES = "SCE"  # In tifffile's letters: samples, channels and wavelengths.


class Header(NamedTuple):
    """What a TIFF says of its bands. The fields are as in a `Raster`."""

    has_alpha: bool
    is_rgb: bool
    no_data: float | None
    has_mask: bool  # Whether a page of its own says where there is data.


def read_tiff(path: str, *, as_viewed: bool = True) -> Raster | None:
    """None if it is no TIFF, or its samples are not the pixels' values, as with a palette or CMYK.

    `as_viewed` gives None for premultiplied colour too. That tag is often on near infrared, which mustn't divide them.
    """
    if not is_tiff(path):
        return None
    with quiet_tifffile, tifffile.TiffFile(path) as tiff:
        series = _first_series(tiff)
        page: Any = series.keyframe
        shape, band_axis = _layout(path, series)
        height, width = [side for axis, side in enumerate(shape) if axis != band_axis]
        require_size(path, width, height, shape[band_axis])
        masks = _masks(path, tiff)
        if not _holds_values(page) or (as_viewed and _is_premultiplied(page)):
            return None
        _require_decodable(path, series)
        stored = series.asarray(maxworkers=1).reshape(shape)
        orientation = int(page.tags.valueof("Orientation", 1))
        pixels = upright(np.moveaxis(stored, band_axis, -1), orientation)
        has_alpha = _has_alpha(series)
        valid = _shown_by_alpha(pixels) if has_alpha else None
        if masks:
            valid = upright(masks[0].asarray(maxworkers=1).reshape(height, width) > 0, orientation)
        return Raster(
            pixels,
            has_alpha,
            is_rgb=_is_rgb(page),
            turned=orientation in TURNED,
            no_data=_no_data(page),
            valid=valid,
        )


def read_header(path: str, *, as_viewed: bool = True) -> Header | None:
    """None unless it is what GDAL reads as `read_tiff` does: one upright page, whose samples are the pixels' values."""
    if not is_tiff(path):
        return None
    with quiet_tifffile, tifffile.TiffFile(path) as tiff:
        series = _first_series(tiff)
        page: Any = series.keyframe
        shape, band_axis = _layout(path, series)
        sides = tuple(side for axis, side in enumerate(shape) if axis != band_axis)
        is_one_page = sides == _size(page) and shape[band_axis] == page.samplesperpixel
        is_upright = int(page.tags.valueof("Orientation", 1)) not in TURNED
        if not (is_one_page and is_upright and _holds_values(page)) or (as_viewed and _is_premultiplied(page)):
            return None
        _require_whole(path, series)
        return Header(_has_alpha(series), _is_rgb(page), _no_data(page), has_mask=bool(_masks(path, tiff)))


def is_tiff(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) in _SIGNATURES


def tiff_orientation(path: str) -> int:
    with quiet_tifffile, tifffile.TiffFile(path) as tiff:
        return int(tiff.pages.first.tags.valueof("Orientation", 1))


def is_complete(path: Path) -> bool:
    """Whether a TIFF that was just written has every one of its tiles."""
    try:
        with quiet_tifffile, tifffile.TiffFile(path) as tiff:
            series = _first_series(tiff)
            _require_whole(str(path), series)
            return all(series.keyframe.databytecounts)
    except (ValueError, struct.error):
        return False


def _first_series(tiff: tifffile.TiffFile) -> Any:
    if not (tiff.pages and tiff.pages.first.dataoffsets):
        raise ValueError("it has no page of pixels")
    return tiff.series[0]


def _masks(path: str, tiff: tifffile.TiffFile) -> list[Any]:
    """The pages that say where there is data. Any other page of the full size makes the file a stack."""
    first, *others = (series.keyframe for series in tiff.series)
    full_size = [page for page in others if _size(page) == _size(first)]
    if not all(page.is_mask for page in full_size):
        raise _stack(path)
    return full_size


def _is_rgb(page: Any) -> bool:
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)


def _is_premultiplied(page: Any) -> bool:
    return page.bitspersample == 8 and EXTRASAMPLE.ASSOCALPHA in page.extrasamples


def _layout(path: str, series: Any) -> tuple[tuple[int, ...], int]:
    """The stored array's shape as three axes, and which of them holds the bands."""
    sides = [(axis, side) for axis, side in zip(series.axes, series.shape, strict=True) if axis in "YX" or side > 1]
    axes = "".join(axis for axis, _ in sides)
    shape = tuple(side for _, side in sides)
    if len(shape) == 2:
        return (*shape, 1), 2
    if axes == "QYX" and series.kind == "shaped":  # A NumPy array that was saved with no word on its axes.
        first, middle, last = shape
        if middle in (first, last):  # A square tile may have more bands than rows.
            return shape, 2 if middle == first else 0
        return shape, 0 if first < last else 2
    others = axes.replace("Y", "").replace("X", "")
    if len(others) != 1 or others not in _BAND_AXES:
        raise _stack(path)
    return shape, axes.index(others)


def _size(page: Any) -> tuple[int, int]:
    return page.imagelength, page.imagewidth


def _stack(path: str) -> BadFile:
    reason = "it holds several pages that are not marked as bands. Save each as a file of its own, or all as bands."
    return BadFile(path, "image stack", reason)


def _holds_values(page: Any) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG  # Its decoder gives RGB.
    if page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE):
        # On measurements, these only say how to display them.
        return page.bitspersample > 8 or (page.photometric == PHOTOMETRIC.MINISWHITE and page.samplesperpixel > 1)
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.bitspersample >= 8


def _has_alpha(series: Any) -> bool:
    page = series.keyframe
    if series.kind == "shaped" and page.samplesperpixel == 4 and page.bitspersample > 8:
        return False  # tifffile tags any NumPy array of four bands as RGBA.
    return bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED


def _no_data(page: Any) -> float | None:
    try:
        return float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:  # There is none, or it is infinity or NaN as Windows spells them, which need no tag.
        return None


def _require_decodable(path: str, series: Any) -> None:
    if math.prod(series.keyframe.chunks) > MAX_VALUES:
        raise ValueError("its tiles are larger than any image")
    _require_whole(path, series)


def _require_whole(path: str, series: Any) -> None:
    """tifffile would give zeros for what is not there."""
    if series.dtype.kind not in "uif":
        raise BadFile(path, "unsupported pixels", "its pixels are complex. Save the parts, or the amplitude, as bands.")
    for page in series.pages:
        if page is None:
            raise ValueError("a page is missing")
        ends = np.add(page.dataoffsets, page.databytecounts)
        if ends.max() > page.parent.filehandle.size:
            raise ValueError("its pixels run past its end")


def _shown_by_alpha(pixels: np.ndarray) -> np.ndarray | None:
    """GDAL marks no data by an alpha that is all or nothing. Any other may be a measurement that is wrongly tagged."""
    alpha = pixels[..., -1]
    shown = alpha != 0
    if not shown.any() and (pixels != pixels[0, 0]).any():  # A picture whose writer left the channel empty.
        return None
    return shown if (alpha[shown] == alpha.max()).all() else None
