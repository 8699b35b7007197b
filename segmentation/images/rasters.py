"""An image's pixels as its file stores them, and what every decoder shares: the limits, and the faults' messages."""

import contextlib
import dataclasses
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from common.io.errors import BadFile

MAX_PIXELS = 150_000_000
MAX_SIDE = 200_000
MAX_BANDS = 1024  # Imaging spectrometers have about 400.
MAX_VALUES = 2_000_000_000  # Pixels times bands. A whole Sentinel-2 tile has 1.6 billion.

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
TURNED = range(2, 9)  # The EXIF orientations that rotate or mirror an image.


@dataclasses.dataclass(frozen=True)
class Raster:
    pixels: np.ndarray  # (H, W, bands), upright, in the file's own type and units.
    has_alpha: bool = False  # Whether the last band is tagged as transparency.
    is_rgb: bool = False  # Whether the first three are tagged as red, green and blue.
    turned: bool = False  # Whether an orientation tag rotated or mirrored it.
    no_data: float | None = None  # The value that the file says stands for no data.
    valid: np.ndarray | None = None  # (H, W) bool, if the file has a mask of where there is data.

    @property
    def opaque(self) -> np.ndarray:
        """The bands other than alpha."""
        return self.pixels[..., :-1] if self.has_alpha else self.pixels


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """(H, W, ...) as a viewer shows it, given its EXIF or TIFF orientation."""
    if orientation not in TURNED:
        return pixels
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def as_stored(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """The reverse of `upright`. Only the quarter turns don't undo themselves."""
    return upright(pixels, {6: 8, 8: 6}.get(orientation, orientation))


def over_limit(width: int, height: int, bands: int = 1) -> str:
    """Why an image of this size is refused, or "" if it is not."""
    size = f"{width:,} x {height:,}"
    if width * height > MAX_PIXELS:
        return f"{size} is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles, or scale it down."
    if max(width, height) > MAX_SIDE:
        return f"{size} is over the limit of {MAX_SIDE:,} pixels a side. Cut it into tiles."
    if bands > MAX_BANDS:
        return f"{size} with {bands:,} bands is over the limit of {MAX_BANDS:,} bands. Save only those that matter."
    if width * height * bands > MAX_VALUES:
        return f"{size} with {bands:,} bands is over the limit of {MAX_VALUES:,} values. Cut it into tiles."
    return ""


def require_size(path: str, width: int, height: int, bands: int = 1) -> None:
    """To call with what the header states, before any pixel is decoded."""
    reason = over_limit(width, height, bands)
    if reason:
        raise BadFile(path, "too large", reason)


@contextlib.contextmanager
def decoding(path: str) -> Iterator[None]:
    """Whatever goes wrong with the file inside it becomes a BadFile."""
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadFile(path, "not an image", "it is a folder or a device, not a file.")
        if not status.st_size:
            raise BadFile(path, "empty file", "the file is empty. Copy it again.")
        yield
    except (BadFile, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadFile(path, "missing file", "there is no such file.") from error
    except UnidentifiedImageError as error:
        raise BadFile(path, "not an image", f"it is not an image that Keel reads ({', '.join(FORMATS)}).") from error
    except Exception as error:  # Decoders raise many types on damaged bytes.
        if isinstance(error, OSError) and error.strerror:
            raise BadFile(path, "unreadable file", f"it can't be read: {error.strerror}.") from error
        reason = f"it is cut short or damaged ({error}). Copy it again."
        raise BadFile(path, "damaged image", reason) from error
