"""Lists a data set's folders and files, without the litter of operating systems."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from common.io.errors import Refusal
from segmentation.images.files import SUFFIXES

SHAPE_SUFFIXES = (".json", ".txt")  # Of LabelMe's and YOLO's files, which stand in for masks.


def subfolders(folder: Path) -> dict[str, Path]:
    """By name in lower case, without the hidden ones."""
    return {path.name.lower(): path for path in entries(folder) if path.is_dir()}


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not is_hidden(path.name))
    except OSError as error:
        raise Refusal(f"can't read the folder {folder}: {error.strerror}.") from error


def pictures(folder: Path) -> list[str]:
    """The image files anywhere under `folder`, relative to it."""
    return sorted(files_under(folder, SUFFIXES))


def files_under(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Those with one of `suffixes`, relative to `folder`, in no order."""

    def unreadable(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise Refusal(f"can't read the folder {error.filename}: {error.strerror}.") from error

    for parent, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        here = Path(parent)
        if any(here.samefile(above) for above in here.parents if above.is_relative_to(folder)):
            children.clear()  # A link back up the tree.
            continue
        children[:] = [name for name in children if not is_hidden(name)]
        inside = here.relative_to(folder)
        yield from (str(inside / name) for name in names if name.lower().endswith(suffixes) and not is_hidden(name))


def stem(name: str) -> str:
    """The name without its suffixes, in one Unicode form and with forward slashes."""
    name = unicodedata.normalize("NFC", name).replace("\\", "/")
    while name.lower().endswith(SUFFIXES + SHAPE_SUFFIXES):  # Some tools name the mask of 1.jpg 1.jpg.png.
        name = name.rpartition(".")[0]
    return name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")
