"""Decodes image and mask files, in whatever form they were saved."""

import contextlib
import dataclasses
from collections.abc import Iterator

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from common.io.errors import BadFile, Refusal
from segmentation.images import rasters
from segmentation.images.rasters import FORMATS, TURNED, Raster, decoding, over_limit, require_size, upright
from segmentation.images.settings import no_pillow_limit
from segmentation.images.tiff import is_tiff, read_tiff, tiff_orientation

MAX_PIXELS = rasters.MAX_PIXELS
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm")

# In a mask, a colour is the integer COLOUR | 0xRRGGBB, so that it can't be taken for a class number.
COLOUR = 1 << 24

DIM = (
    "it uses a narrow part of its 16 bits, and this model reads only the high 8, so it is nearly flat. "
    "Scale it to 0..65535, or train on 16-bit images alone."
)


@dataclasses.dataclass(frozen=True)
class Photo:
    pixels: np.ndarray  # (H, W, 3) uint8 RGB, upright.
    turned: bool  # Whether an EXIF tag rotated or mirrored it.
    deep: bool  # Whether it was scaled down from 16 bits.


@dataclasses.dataclass(frozen=True)
class Mask:
    values: np.ndarray  # (H, W) integers: grey levels, palette indices, or colours.
    palette: np.ndarray | None  # (256,) the colour of each index, if the values are indices.
    lossy: bool  # Whether it is a JPEG.


def read_image(path: str) -> np.ndarray:
    """The image as a viewer shows it: (H, W, 3) uint8 RGB, EXIF rotation applied. Raises BadFile."""
    return read_photo(path).pixels


def from_array(image: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 RGB from a caller's grey, RGB or RGBA array in 0..255. It refuses what it would have to guess."""
    array = np.asarray(image)
    pixels = np.atleast_3d(array)
    if array.ndim not in (2, 3) or pixels.shape[2] not in (1, 3, 4) or not array.size or array.dtype.kind not in "uif":
        raise Refusal(f"the image is {array.dtype} of shape {array.shape}. Give (height, width, 3) uint8 RGB.")
    height, width = array.shape[:2]
    if max(height, width) > rasters.MAX_SIDE:
        raise Refusal(f"an image of {over_limit(width, height)}")
    if array.dtype != np.uint8:
        least = array.min()
        most = array.max()
        if not 0 <= least <= most <= 255 or (array.dtype.kind == "f" and 0 < most <= 1):
            raise Refusal(f"the image's values run from {least:g} to {most:g}. Scale them to 0..255.")
        pixels = pixels.round().astype(np.uint8)
    return np.repeat(pixels, 3, 2) if pixels.shape[2] == 1 else pixels[..., :3]


def read_photo(path: str) -> Photo:
    """`read_image`, with what was done to the stored pixels."""
    with decoding(path):
        raster = read_tiff(path) or _read_picture(path, deep_colour=False)
    return as_photo(path, raster)


def as_photo(path: str, raster: Raster) -> Photo:
    bands = raster.pixels.shape[2]
    if bands > 4 and not raster.is_rgb:
        raise BadFile(path, "other bands", f"it has {bands} bands, so it is not RGB. Pick three with --bands.")
    return Photo(as_rgb(path, raster.opaque), raster.turned, deep=raster.pixels.itemsize > 1)


def read_raster(path: str) -> Raster:
    """Every band at its full depth. A palette or another colour model gives RGB. Raises BadFile."""
    with decoding(path):
        return read_tiff(path, as_viewed=False) or _read_picture(path, deep_colour=True)


def read_orientation(path: str) -> int:
    """The EXIF or TIFF orientation that reading the image applies."""
    with decoding(path):
        if is_tiff(path):
            return tiff_orientation(path)
        with _opened(path) as image:
            return _orientation(image)


def as_rgb(path: str, pixels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 from (H, W, bands): the first three or else the first, and the high byte of 16 bits."""
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > 0xFFFF:
            reason = "its pixels are floating-point, signed or 32-bit, and this model reads RGB. Save it with 8 bits."
            raise BadFile(path, "unsupported pixels", reason)
        pixels = (pixels >> 8 if pixels.itemsize > 1 else pixels).astype(np.uint8)
    if pixels.shape[2] < 3:
        return np.repeat(pixels[..., :1], 3, axis=2)
    return np.ascontiguousarray(pixels[..., :3])


def is_dim(pixels: np.ndarray) -> bool:
    """Whether an image of 16 bits, or its high bytes, would be nearly flat as RGB. A few hot pixels don't count."""
    step = max(min(pixels.shape[:2]) // 256, 1)
    low, high = np.percentile(pixels[::step, ::step], [1, 99], method="nearest").tolist()
    return high - low < (16 if pixels.itemsize == 1 else 16 * 256)


def read_mask(path: str) -> Mask:
    """The values that a mask stores, upright. Grey saved as RGB gives grey levels. Raises BadFile."""
    with decoding(path):
        raster = read_tiff(path)
        if raster:
            return Mask(_tiff_labels(path, raster), None, lossy=False)
        with _opened(path) as image:
            palette = None
            if image.mode in ("P", "PA", "1"):
                values, palette = _indices(image)
            elif image.mode == "F":
                values = _whole_numbers(path, np.asarray(image))
            elif len(image.getbands()) == 1:
                values = np.asarray(image)
            elif _is_deep(image):
                values = _merge_channels(path, _deep_channels(path))
            else:
                plain = image.mode in ("LA", "RGB", "RGBA")
                values = _merge_channels(path, np.asarray(image if plain else image.convert("RGB")))
            return Mask(upright(values, _orientation(image)), palette, lossy=image.format in ("JPEG", "MPO"))


def pack(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) channels in 0..255 as (...) int32 colours."""
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return COLOUR | red << 16 | green << 8 | blue


def unpack(colours: np.ndarray) -> np.ndarray:
    """(...) colours as (..., 3) uint8 RGB."""
    return (colours[..., None] >> np.array([16, 8, 0]) & 0xFF).astype(np.uint8)


def show_value(value: int) -> str:
    """A mask value in a message: `26`, or `(128, 64, 128)`."""
    return str(tuple(unpack(np.array(value)).tolist()) if is_colour(value) else value)


def is_colour(value: int) -> bool:
    return COLOUR <= value < 2 * COLOUR


@contextlib.contextmanager
def _opened(path: str) -> Iterator[ImageFile.ImageFile]:
    """The image in Pillow, with only its header read."""
    with no_pillow_limit, Image.open(path, formats=FORMATS) as image:
        require_size(path, image.width, image.height)
        yield image


def _read_picture(path: str, deep_colour: bool) -> Raster:
    """Without `deep_colour`, a colour image of 16 bits comes with 8."""
    with _opened(path) as image:
        if image.mode.startswith("I"):
            pixels = np.asarray(image).astype(np.uint16)  # Only a TIFF can hold more.
        elif deep_colour and image.mode in ("RGB", "RGBA") and _is_deep(image):
            pixels = _deep_channels(path)
        else:
            image.info.pop("transparency", None)  # Alpha is dropped, not blended.
            pixels = np.array(image if image.mode in ("L", "LA", "RGB", "RGBA", "F") else image.convert("RGB"))
        orientation = _orientation(image)
    pixels = upright(np.atleast_3d(pixels), orientation)
    bands = pixels.shape[2]
    return Raster(pixels, has_alpha=bands in (2, 4), is_rgb=bands > 2, turned=orientation in TURNED)


def _is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether a colour file has 16 bits a channel. Pillow's mode hides that, so ask before loading."""
    if image.format == "PPM":  # Its decoder is given the highest level, unless that is 255.
        return any(isinstance(tile.args, tuple) and tile.args[-1] > 255 for tile in image.tile)
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation still to apply. Ask after loading, which itself turns a TIFF."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError):  # Viewers, too, show an image whose EXIF is garbled.
        return 1


def _tiff_labels(path: str, raster: Raster) -> np.ndarray:
    """A no-data tag is passed over, since rasterising tools put it on the background."""
    pixels = raster.pixels if raster.has_alpha or not raster.is_rgb else raster.pixels[..., :3]
    bands = pixels.shape[2] - raster.has_alpha
    if bands not in (1, 3):
        reason = f"it has {bands} bands. Save one band of class numbers. In a pair, the image comes first."
        raise BadFile(path, "unsupported pixels", reason)
    if pixels.dtype == np.int8:
        pixels = pixels.view(np.uint8)  # So -1 is the usual ignore label.
    elif pixels.dtype.kind == "f":
        pixels = _whole_numbers(path, pixels)
    elif pixels.itemsize > 2:
        pixels = pixels.clip(max(np.iinfo(pixels.dtype).min, -(2**31)), 2**31 - 1).astype(np.int32)
    return _merge_channels(path, pixels)


def _indices(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The (H, W) indices and (256,) palette. A 1-bit image has the indices 0 and 1."""
    if image.mode == "1":
        values = np.asarray(image.convert("L")) & 1
        channels = [0, 0, 0, 255, 255, 255]
    else:
        values = np.atleast_3d(np.asarray(image))[..., 0]
        channels = image.getpalette() or []
    return values, pack(np.pad(channels, (0, 768 - len(channels))).reshape(256, 3))


def _whole_numbers(path: str, values: np.ndarray) -> np.ndarray:
    if not (np.abs(values) < COLOUR).all() or (values != np.rint(values)).any():
        reason = "it holds fractions or NaN, not labels. Save whole class numbers, as a PNG."
        raise BadFile(path, "unsupported pixels", reason)
    return values.astype(np.int32)


def _deep_channels(path: str) -> np.ndarray:
    """(H, W, 3 or 4) uint16. Pillow would keep only the high byte, and so turn every label into 0."""
    channels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if channels is None:
        raise ValueError("its 16-bit channels can't be decoded")
    rgba = [2, 1, 0, 3]  # OpenCV has blue first.
    return channels[..., rgba[: channels.shape[2]]]


def _merge_channels(path: str, channels: np.ndarray) -> np.ndarray:
    """(H, W, C) grey or RGB, with or without alpha, as (H, W) grey levels or else colours."""
    if channels.shape[2] in (2, 4):
        alpha = channels[..., -1]
        channels = channels[..., :-1]
        if alpha.min() != alpha.max() and (channels == channels[0, 0]).all():
            reason = "only its transparency varies. Save the alpha channel as a grey PNG."
            raise BadFile(path, "labels in alpha", reason)
    first = channels[..., 0]
    if all(np.array_equal(first, channels[..., other]) for other in range(1, channels.shape[2])):
        return np.ascontiguousarray(first)
    return pack(channels >> 8 if channels.max() > 255 else channels)
