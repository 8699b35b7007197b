"""Decodes image and mask files, in whatever form they were saved."""

import contextlib
import dataclasses
import stat
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from common.io.errors import BadFile, Refusal
from segmentation.images.settings import no_pillow_limit

MAX_PIXELS = 150_000_000
MAX_SIDE = 200_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm")

# In a mask, a colour is the integer COLOUR | 0xRRGGBB, so that it can't be taken for a class number.
COLOUR = 1 << 24

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_TURNED = range(2, 9)  # The EXIF orientations that rotate or mirror an image.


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
    if max(height, width) > MAX_SIDE:
        raise Refusal(f"an image of {_too_long(width, height)}")
    if array.dtype != np.uint8:
        least = array.min()
        most = array.max()
        if not 0 <= least <= most <= 255 or (array.dtype.kind == "f" and 0 < most <= 1):
            raise Refusal(f"the image's values run from {least:g} to {most:g}. Scale them to 0..255.")
        pixels = pixels.round().astype(np.uint8)
    return np.repeat(pixels, 3, 2) if pixels.shape[2] == 1 else pixels[..., :3]


def read_photo(path: str) -> Photo:
    """`read_image`, with what was done to the stored pixels."""
    with _opened(path) as image:
        deep = _is_deep(image)
        if image.mode == "F" or image.mode.startswith("I"):
            grey = np.asarray(image)
            if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
                reason = "its pixels are floating-point, signed or 32-bit. Save it with 8 or 16 bits."
                raise BadFile(path, "unsupported pixels", reason)
            pixels = np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
        else:
            image.info.pop("transparency", None)  # Alpha is dropped, not blended.
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
        orientation = _orientation(image)
    return Photo(_upright(pixels, orientation), turned=orientation in _TURNED, deep=deep)


def read_mask(path: str) -> Mask:
    """The values that a mask stores, upright. Grey saved as RGB gives grey levels. Raises BadFile."""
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
        return Mask(_upright(values, _orientation(image)), palette, lossy=image.format in ("JPEG", "MPO"))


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
    """The image with its header read. Whatever goes wrong with it, then or later, becomes a BadFile."""
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadFile(path, "not an image", "it is a folder or a device, not a file.")
        if not status.st_size:
            raise BadFile(path, "empty file", "the file is empty. Copy it again.")
        with no_pillow_limit, Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                reason = (
                    f"{image.width:,} x {image.height:,} is over the limit of {MAX_PIXELS:,} pixels. "
                    "Cut it into tiles, or scale it down."
                )
                raise BadFile(path, "too large", reason)
            if max(image.size) > MAX_SIDE:
                raise BadFile(path, "too large", _too_long(image.width, image.height))
            if isinstance(image, TiffImagePlugin.TiffImageFile) and _is_stack(image):
                raise BadFile(path, "image stack", "it holds several pages. Save each as a file of its own.")
            yield image
    except (BadFile, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadFile(path, "missing file", "there is no such file.") from error
    except UnidentifiedImageError as error:
        reason = f"it is not an image that Keel reads ({', '.join(_FORMATS)}; up to 4 channels)."
        raise BadFile(path, "not an image", reason) from error
    except Exception as error:  # Decoders raise many types on damaged bytes.
        if isinstance(error, OSError) and error.strerror:
            raise BadFile(path, "unreadable file", f"it can't be read: {error.strerror}.") from error
        reason = f"it is cut short or damaged ({error}). Copy it again."
        raise BadFile(path, "damaged image", reason) from error


def _too_long(width: int, height: int) -> str:
    return f"{width:,} x {height:,} is over the limit of {MAX_SIDE:,} pixels a side. Cut it into tiles."


def _is_stack(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Whether it has a second page of full size. A smaller one is an overview of the first."""
    if image.n_frames < 2:
        return False
    size = image.size
    image.seek(1)
    second_size = image.size
    image.seek(0)
    return second_size == size


def _is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether the file has 16 bits a channel. Pillow's mode hides that for colour, so ask before loading."""
    return image.mode.startswith("I") or any(";16" in str(tile.args) for tile in image.tile)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation still to apply. Ask after loading, which itself turns a TIFF."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError):  # Viewers, too, show an image whose EXIF is garbled.
        return 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Pillow is given this one tag, since it would write the file's others again, and they may be garbled."""
    if orientation not in _TURNED:
        return pixels
    picture = Image.fromarray(pixels)
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return np.array(ImageOps.exif_transpose(picture))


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
