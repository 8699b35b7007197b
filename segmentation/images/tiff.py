"""TIFF and GeoTIFF of any depth and number of bands, through tifffile."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from common.io.errors import BadFile
from segmentation.images.rasters import MAX_VALUES, TURNED, Raster, require_size, upright
from segmentation.images.settings import quiet_tifffile

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BAND_AXES = "SCE"  # In tifffile's letters: samples, channels and wavelengths.


def read_tiff(path: str, *, as_viewed: bool = True) -> Raster | None:
    """None if it is no TIFF, or its samples are not the pixels' values, as with a palette or CMYK.

    `as_viewed` gives None for premultiplied colour too. That tag is often on near infrared, which mustn't divide them.
    """
    with Path(path).open("rb") as file:
        if file.read(4) not in _SIGNATURES:
            return None
    with quiet_tifffile, tifffile.TiffFile(path) as tiff:
        if not (tiff.pages and tiff.pages.first.dataoffsets):
            raise ValueError("it has no page of pixels")
        series = tiff.series[0]
        page: Any = series.keyframe
        shape, band_axis = _layout(path, series)
        height, width = [side for axis, side in enumerate(shape) if axis != band_axis]
        require_size(path, width, height, shape[band_axis])
        full_size = [other for other in tiff.series[1:] if _size(other.keyframe) == _size(page)]
        masks = [other.keyframe for other in full_size if other.keyframe.is_mask]
        if len(masks) < len(full_size):
            raise _stack(path)
        is_premultiplied = page.bitspersample == 8 and EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        if not _holds_values(page) or (as_viewed and is_premultiplied):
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
            is_rgb=page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR),
            turned=orientation in TURNED,
            no_data=_no_data(page),
            valid=valid,
        )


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
    """tifffile would give zeros for what is not there."""
    if series.dtype.kind not in "uif":
        raise BadFile(path, "unsupported pixels", "its pixels are complex. Save the parts, or the amplitude, as bands.")
    if math.prod(series.keyframe.chunks) > MAX_VALUES:
        raise ValueError("its tiles are larger than any image")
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
