"""Finds a font for a class's name, whatever its script."""

import functools
import os
import unicodedata
from pathlib import Path

from PIL import ImageFont

from common.io.console import log

FOLDERS = (
    *("~/.local/share/fonts", "~/.fonts", "/usr/local/share/fonts", "/usr/share/fonts"),
    *("~/Library/Fonts", "/Library/Fonts", "/System/Library/Fonts"),
)

_NO_LETTER = "\U0010ffff"  # Every font draws it as it does a letter that it lacks.
_TRIAL_SIZE = 16


def font_for(name: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont | None:
    """Pillow's own for ASCII, or else an installed one that has every letter of `name`, if there is any."""
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        return None
    if name.isascii():
        return ImageFont.load_default(size)
    file = _file_for(name, FOLDERS)
    return ImageFont.truetype(file, size) if file else None


@functools.cache
def _file_for(name: str, folders: tuple[str, ...]) -> Path | None:
    letters = {letter for letter in name if unicodedata.category(letter) not in ("Cf", "Zs")}  # Those have no ink.
    for file in _installed(folders):
        try:
            font = ImageFont.truetype(file, _TRIAL_SIZE, layout_engine=ImageFont.Layout.BASIC)
            lacking = bytes(font.getmask(_NO_LETTER))
            if all(bytes(font.getmask(letter)) != lacking for letter in letters):
                return file
        except OSError:  # It is damaged, or has only bitmaps of other sizes.
            continue
    log.warning(f"no installed font can draw {name!r}, so legends show its id. Put one, such as Noto, in {folders[0]}.")
    return None


@functools.cache
def _installed(folders: tuple[str, ...]) -> list[Path]:
    """Plain sans-serif faces come first: a bold or slanted one has a longer name."""
    homes = [Path(os.path.expanduser(folder)) for folder in folders]  # noqa: PTH111 (a user may have no home)
    files = [file for home in homes for file in home.rglob("*.[ot]t[fc]")]
    return sorted(files, key=lambda file: ("Sans" not in file.name, len(file.stem.removesuffix("-Regular")), file))
