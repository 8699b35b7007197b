"""Lists that name an image and its mask on each line, from `a.jpg a.png` to a spreadsheet's CSV."""

import csv
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from common.data.findings import Finding
from common.data.lists import Resolver, read_lines
from common.io.errors import Refusal
from segmentation.datasets.sample import UNSPLIT, Listing, Sample, split_named
from segmentation.images.files import SUFFIXES

MAX_LINE = 20_000  # Characters. Linux allows a path 4,096 bytes.

_DELIMITERS = "\t;,|"
_MASK_WORDS = re.compile(r"mask|label|annot|seg|target|truth|(?<![a-z])(gt|ann)(?![a-z])")
_IMAGE_WORDS = re.compile(r"image|img|photo|picture|input|rgb|frame|file|path")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
# Between spaces, a name is quoted, or runs up to the first image suffix that ends a word.
_SPACED = re.compile(rf"""\s*(?:"([^"]*)"(?!\S)|'([^']*)'(?!\S)|(.+?(?:{_SUFFIX}))(?!\S)|(.+))""", re.I)
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{1,3}\b")


@dataclasses.dataclass(frozen=True)
class _Header:
    delimiter: str  # Empty for white space.
    names: list[str]  # In lower case.


def holds_pairs(path: Path) -> bool:
    """Whether any line names two images. Other lists hold bare names, as Pascal VOC's do."""
    return any(len(_pictures(_cells(line, f"{path}:{number}"))) > 1 for number, line in read_lines(path))


def read_pair_list(path: Path, data_root: str = "", home: Path | None = None) -> dict[str, Listing]:
    """The list's pairs by split, or all under UNSPLIT. `home` is the data set's folder, if another."""
    resolve = _resolver(path.parent, home or path.parent, data_root)
    splits: dict[str, Listing] = {}
    header = None
    warnings = []
    for number, line in read_lines(path):
        where = f"{path}:{number}"
        cells = _cells(line, where, header)
        pictures = _pictures(cells)
        if not pictures and len(_FILE_NAME.findall(line)) < 2:
            found = _header(line)
            if found:
                header = found
            elif splits and line.strip(_DELIMITERS + ' "') and not _is_comment(line):
                warnings.append(Finding(str(path), "skipped line", f"{line[:60]!r} names no image.", where))
            continue
        if _is_comment(line) and not (pictures and Path(resolve(cells[pictures[0]])).is_file()):
            continue
        split = _split(cells, header, where)
        if split not in splits and split != UNSPLIT and not split_named(split):
            reason = f"rows of the split {split!r} are not trained on, as it is not train or val."
            warnings.append(Finding(str(path), "unknown split", reason, where))
        listing = splits.setdefault(split, Listing(path, path.name))
        if len(pictures) > 1:
            image, mask = _roles(pictures, header, where)
            listing.samples.append(Sample(resolve(cells[image]), resolve(cells[mask]), where=where))
        else:
            file = resolve(cells[pictures[0]]) if pictures else str(path)
            reason = f"{line[:120]!r} is not an image and its mask. Name both, each with a suffix such as .png."
            listing.problems.append(Finding(file, "not a pair", reason, where))
    if not splits:
        raise Refusal(f"{path} lists no images. Give each line an image and its mask: images/1.jpg masks/1.png")
    next(iter(splits.values())).warnings += warnings
    return splits


def _resolver(folder: Path, home: Path, data_root: str) -> Callable[[str], str]:
    usual = Resolver(folder, data_root)
    from_home = Resolver(home)
    # The lists of the Caffe DeepLab start with a slash, yet are relative: /JPEGImages/1.jpg.
    return lambda name: usual.find(name) or from_home.find(name.lstrip("/")) or usual(name)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _pictures(cells: list[str]) -> list[int]:
    """The columns that name image files."""
    return [column for column, cell in enumerate(cells) if cell.lower().endswith(SUFFIXES)]


def _delimited(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    if line.count('"') % 2:  # A lone quote is text, and must not swallow the columns after it.
        cells = line.split(delimiter)
    return [cell[1:-1] if cell[:1] == cell[-1:] == "'" else cell for cell in map(str.strip, cells)]


def _cells(line: str, where: str, header: _Header | None = None) -> list[str]:
    """The line cut at whichever delimiter sets two image names apart, so that paths may hold the others."""
    if len(line) > MAX_LINE:
        raise Refusal(f"{where} is longer than {MAX_LINE:,} characters. Put one pair on each line.")
    delimiters = dict.fromkeys((header.delimiter if header else "") + _DELIMITERS)
    readings = [_delimited(line, delimiter) for delimiter in delimiters if delimiter in line]
    # Rows that a spreadsheet kept in one cell end in empty columns.
    readings.append(["".join(groups) for groups in _SPACED.findall(line.strip().rstrip(_DELIMITERS))])
    return max(readings, key=lambda cells: min(len(_pictures(cells)), 2))


def _header(line: str) -> _Header | None:
    """The columns, if the line names one of masks and isn't a title such as `Masks and images`."""
    line = line.lstrip("# ").lower()
    delimiter = max(_DELIMITERS, key=line.count)
    if delimiter in line:
        names = _delimited(line, delimiter)
    else:
        delimiter = ""
        names = line.replace('"', "").split()
    masks = [name for name in names if _MASK_WORDS.search(name)]
    images = [name for name in names if name not in masks and _IMAGE_WORDS.search(name)]
    splits = [name for name in names if name in _SPLIT_COLUMNS]
    if not delimiter and len(masks + images + splits) < len(names):
        return None
    return _Header(delimiter, names) if (masks and images) or (splits and len(names) > 2) else None


def _roles(pictures: list[int], header: _Header | None, where: str) -> tuple[int, int]:
    """Which of the columns that hold image names is the image, and which the mask."""
    names = dict(enumerate(header.names if header else ()))
    masks = [column for column in pictures if _MASK_WORDS.search(names.get(column, ""))]
    if len(pictures) == 2:
        first, second = pictures
        return (second, first) if masks == [first] else (first, second)
    images = [c for c in pictures if c not in masks and _IMAGE_WORDS.search(names.get(c, ""))]
    images = [column for column in images if names[column] == "image"] or images
    masks = [column for column in masks if names[column] == "mask"] or masks
    if len(images) != 1 or len(masks) != 1:
        raise Refusal(
            f"{where} names {len(pictures)} image files, so the image and its mask can't be told. "
            "List only those two, or add a header that calls their columns `image` and `mask`."
        )
    return images[0], masks[0]


def _split(cells: list[str], header: _Header | None, where: str) -> str:
    names = header.names if header else []
    column = next((names.index(name) for name in _SPLIT_COLUMNS if name in names), None)
    if not header:  # Any cell may name the split.
        return next(filter(None, map(split_named, cells)), UNSPLIT)
    if column is None:
        return UNSPLIT
    if column >= len(cells) or not cells[column] or column in _pictures(cells):
        raise Refusal(
            f"{where} has no value in its `{names[column]}` column. "
            "Write train, val or test there, with commas or tabs between the columns."
        )
    return split_named(cells[column]) or cells[column].lower()
