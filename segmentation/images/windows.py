"""Reads a TIFF of any size a window at a time. Each window is what `read_tiff` would give of that part."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tifffile

from segmentation.images.geo import CACHE_BYTES, open_dataset, using_gdal
from segmentation.images.rasters import MAX_BANDS, MAX_SIDE, Raster, decoding
from segmentation.images.settings import quiet_tifffile
from segmentation.images.tiff import Header, read_header

ReadPixels = Callable[[slice, slice], np.ndarray]  # (rows, columns) -> their (height, width, bands) pixels.

_MOST_TILE_BYTES = 2**29  # A tile or a strip is decoded whole.
_VALUES_AT_ONCE = 2**25


class Windows:
    def __init__(self, path: str, dataset: Any, header: Header, read_pixels: ReadPixels) -> None:
        self.path = path
        self.shape: tuple[int, int] = dataset.shape
        self._dataset = dataset
        self._header = header
        self._read_pixels = read_pixels

    def read(self, rows: slice, columns: slice) -> Raster:
        """Raises BadFile."""
        header = self._header
        valid = None
        with decoding(self.path):
            pixels = self._read_pixels(rows, columns)
            if header.has_mask:
                valid = self._dataset.read_masks(1, window=_window(rows, columns)) > 0
            elif header.has_alpha and self._alpha_marks_no_data:
                valid = pixels[..., -1] != 0
        return Raster(pixels, header.has_alpha, header.is_rgb, no_data=header.no_data, valid=valid)

    @functools.cached_property
    def _alpha_marks_no_data(self) -> bool:
        """Whether the alpha is all or nothing, which one window can't tell."""
        height, width = self.shape
        step = max(_VALUES_AT_ONCE // (width * self._dataset.count), 1)
        levels = set()
        for top in range(0, height, step):
            alpha = self._read_pixels(slice(top, min(top + step, height)), slice(0, width))[..., -1]
            shown = alpha[alpha != 0]
            if shown.size:
                levels |= {shown.min(), shown.max()}
            if len(levels) > 1:
                break
        return len(levels) == 1


class _JpegTiles:
    """GDAL's JPEG decoder gives other colours than tifffile's, which is the one that training reads with."""

    def __init__(self, page: Any) -> None:
        self._page = page
        self._tile_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        self.tile_bytes = math.prod(page.chunks) * page.dtype.itemsize
        self._tile = functools.lru_cache(max(CACHE_BYTES // self.tile_bytes, 1))(self._decode)

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """(rows, columns, bands)."""
        planes, _, height, width, samples = self._page.shaped
        tall, wide = self._tile_shape
        grid = planes, math.ceil(height / tall), math.ceil(width / wide)
        pixels = np.zeros((rows.stop - rows.start, columns.stop - columns.start, planes, samples), self._page.dtype)
        spans = itertools.product(range(planes), _overlaps(rows, tall), _overlaps(columns, wide))
        for plane, (down, tile_rows, own_rows), (across, tile_columns, own_columns) in spans:
            tile = self._tile(int(np.ravel_multi_index((plane, down, across), grid)))
            pixels[own_rows, own_columns, plane] = tile[tile_rows, tile_columns]
        return pixels.reshape(*pixels.shape[:2], -1)

    def _decode(self, index: int) -> np.ndarray:
        page = self._page
        if not page.databytecounts[index]:  # A sparse file leaves out the tiles that have no data.
            return np.full((*self._tile_shape, 1), page.nodata, page.dtype)
        page.parent.filehandle.seek(page.dataoffsets[index])
        data = page.parent.filehandle.read(page.databytecounts[index])
        return page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0][0]


def _overlaps(span: slice, side: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis, each tile that `span` touches: its number, and their overlap within it and within `span`."""
    for number in range(span.start // side, math.ceil(span.stop / side)):
        start = max(span.start, number * side)
        stop = min(span.stop, (number + 1) * side)
        yield number, slice(start - number * side, stop - number * side), slice(start - span.start, stop - span.start)


@contextlib.contextmanager
def open_windows(path: str, *, as_viewed: bool) -> Iterator[Windows | None]:
    """None for a file that can only be read whole. Raises BadFile."""
    with decoding(path):
        header = read_header(path, as_viewed=as_viewed)
    if header is None:
        yield None
        return
    with using_gdal(), open_dataset(path) as dataset, quiet_tifffile, tifffile.TiffFile(path) as tiff:
        read_pixels = _reader(path, tiff.pages.first, dataset)
        within_limits = max(dataset.shape) <= MAX_SIDE and dataset.count <= MAX_BANDS
        yield Windows(path, dataset, header, read_pixels) if read_pixels and within_limits else None


def _reader(path: str, page: Any, dataset: Any) -> ReadPixels | None:
    """None if one tile or strip would take too much memory."""
    if page.is_final:
        return functools.partial(_read_uncompressed, path, page)
    if page.compression == tifffile.COMPRESSION.JPEG:
        tiles = _JpegTiles(page)
        return tiles.read if tiles.tile_bytes <= _MOST_TILE_BYTES else None
    # GDAL's blocks are the file's, except that it takes a single strip of 8 bits line by line.
    if math.prod(dataset.block_shapes[0]) * dataset.count * page.dtype.itemsize > _MOST_TILE_BYTES:
        return None
    return lambda rows, columns: np.moveaxis(dataset.read(window=_window(rows, columns)), 0, -1)


def _read_uncompressed(path: str, page: Any, rows: slice, columns: slice) -> np.ndarray:
    """Of pixels that lie end to end, often as one vast strip. A map that was kept would come to hold them all."""
    stored = np.memmap(path, page.dtype.newbyteorder(page.parent.byteorder), "r", page.dataoffsets[0], page.shaped)
    pixels = np.array(np.moveaxis(stored[:, 0, rows, columns], 0, 2), page.dtype, order="C")
    return pixels.reshape(*pixels.shape[:2], -1)


def _window(rows: slice, columns: slice) -> tuple[tuple[int, int], tuple[int, int]]:
    return (rows.start, rows.stop), (columns.start, columns.stop)
