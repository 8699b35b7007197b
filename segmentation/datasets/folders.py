"""Finds folders of images and of masks, and pairs their files by name."""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from common.data.findings import Finding
from common.data.lists import read_lines
from common.io.errors import Refusal
from segmentation.datasets.sample import NO_MASK, UNSPLIT, Listing, Sample, split_named
from segmentation.images.files import SUFFIXES

# In lower case, and in order of preference.
_IMAGE_FOLDERS = (
    "leftimg8bit",
    "jpegimages",
    "images",
    "image",
    "imgs",
    "img",
    "img_dir",
    "701_stillsraw_full",
)
_MASK_FOLDERS = (
    "gtfine",
    "gtcoarse",
    "segmentationclass",
    "segmentationclassaug",
    "masks",
    "mask",
    "annotations",
    "annotation",
    "annot",
    "ann_dir",
    "ann",
    "labels",
    "label",
    "gt",
    "labeledapproved_full",
)
# What sets an image's or a mask's name apart from the name that the two share.
_IMAGE_MARK = re.compile(r"[_.-](leftImg8bit|image|img|sat)$|(?<![^/])(image|img)[_-]?(?=\d)", re.I)
_MASK_MARK = re.compile(
    r"[_.-](gt(Fine|Coarse)_label(Train)?Ids|mask|label|seg|segmentation|gt|L)$|(?<![^/])(mask|label)[_-]?(?=\d)",
    re.I,
)
_NAME_HEADER = re.compile(r"(image|img|file)?[ _]?(id|name|path)?s?", re.I)


@dataclasses.dataclass(frozen=True)
class Folders:
    images: Path
    masks: Path  # The same folder, where masks lie beside their images.


def subfolders(folder: Path) -> dict[str, Path]:
    """By name in lower case, without the hidden ones."""
    return {path.name.lower(): path for path in entries(folder) if path.is_dir()}


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    except OSError as error:
        raise Refusal(f"can't read the folder {folder}: {error.strerror}.") from error


def find_folders(root: Path) -> dict[str, Folders]:
    """The folders of each split under `root`, or nothing if it has no layout that Keel knows."""
    children = subfolders(root)
    splits = {}
    for name, child in children.items():
        head = re.split("[_-]", name)[0]
        tail = name[len(head) + 1 :]
        split = split_named(head)
        if not split or tail not in ("", *_IMAGE_FOLDERS):
            continue
        # train/images, or else CamVid's train with trainannot, or else masks beside their images.
        siblings = _first(children, [head + gap + kind for kind in _MASK_FOLDERS for gap in ("", "_", "-")])
        found = _side_by_side(child) or (Folders(child, siblings) if siblings else _mixed(child))
        if found:
            splits[split] = found
    top = _side_by_side(root)
    if top:
        inner = _inner_splits(top) or {"train" if splits else UNSPLIT: top}
        return inner | splits
    mixed = _mixed(root)
    return splits or ({UNSPLIT: mixed} if mixed else {})


def pair_folders(folders: Folders, root: Path) -> Listing:
    """Every image with its mask. A file with no partner is a problem."""
    images, masks = _index(folders)
    listing = Listing(folders.masks, _source(folders, root))
    for key in sorted(images.keys() | masks.keys()):
        _add_pair(listing, folders, images.get(key, []), masks.get(key, []))
    return listing


def pair_names(path: Path, folders: Folders, root: Path) -> Listing:
    """The pairs in `folders` that the list at `path` names, one a line, as Pascal VOC's lists do."""
    images, masks = _index(folders)
    listing = Listing(path, f"{_source(folders, root)}, named in {path.name}")
    for number, line in read_lines(path):
        name = re.split("[,;\t]", line)[0].strip().strip('"')
        where = f"{path}:{number}"
        stems = _stem(line.strip()), _stem(name), _stem(name).rpartition("/")[2]
        keys = [*stems, *(_IMAGE_MARK.sub("", stem) for stem in stems)]
        key = next((key for key in keys if key in images or key in masks), None)
        if key:
            _add_pair(listing, folders, images.get(key, []), masks.get(key, []), where)
        elif name.startswith("#") or _NAME_HEADER.fullmatch(name):
            continue
        elif " " in name and not listing.samples and not listing.problems:
            reason = f"{name[:60]!r} names no image, so it is taken for a title."
            listing.warnings.append(Finding(str(path), "skipped line", reason, where))
        else:
            reason = f"no image or mask is named {name[:120]!r}."
            listing.problems.append(Finding(str(folders.images / name[:255]), "missing file", reason, where))
    return listing


def _first(children: dict[str, Path], names: Sequence[str]) -> Path | None:
    return next((children[name] for name in names if name in children), None)


def _side_by_side(folder: Path) -> Folders | None:
    children = subfolders(folder)
    for name in "leftimg8bit", "gtfine":  # Unzipped each into a folder named after its archive.
        wrapper = children.get(f"{name}_trainvaltest")
        if wrapper:
            children = subfolders(wrapper) | children
    images = _first(children, _IMAGE_FOLDERS)
    masks = _first(children, _MASK_FOLDERS)
    if images and images.name.lower() == "leftimg8bit":  # A submission needs no masks.
        masks = masks or folder / "gtFine"
    return Folders(images, masks) if images and masks else None


def _inner_splits(top: Folders) -> dict[str, Folders]:
    """Splits laid out as images/train with masks/train."""

    def by_split(folder: Path) -> dict[str, Path]:
        children = subfolders(folder) if folder.exists() else {}
        return {split_named(name) or name: path for name, path in children.items()}

    images = by_split(top.images)
    masks = by_split(top.masks)
    if not any(map(split_named, images)):
        return {}
    return {split: Folders(path, masks.get(split, top.masks / path.name)) for split, path in images.items()}


def _mixed(folder: Path) -> Folders | None:
    images, masks = _separate([path.name for path in entries(folder) if path.suffix.lower() in SUFFIXES])
    return Folders(folder, folder) if images and masks else None


def _separate(names: list[str]) -> tuple[list[str], list[str]]:
    """The images and the masks in one folder: 1.jpg with 1_mask.png, or else with 1.png."""
    masks = {name for name in names if _MASK_MARK.search(_stem(name))}
    masks = masks or {name for name in names if name.lower().endswith(".png")}
    return [name for name in names if name not in masks], sorted(masks)


def _index(folders: Folders) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The images and the masks, each by the part of its path that a pair shares."""
    images = _pictures(folders.images)
    if folders.masks == folders.images:
        images, masks = _separate(images)
    else:
        masks = _pictures(folders.masks)
    # Cityscapes keeps several renderings of each mask. Train ids are there only if the user made them.
    train_ids = [name for name in masks if "_labelTrainIds." in name]
    label_ids = [name for name in masks if "_labelIds." in name]
    masks = max(train_ids, label_ids, key=len) or masks
    # Of the ways to match names, the one that makes the most pairs wins.
    readings = [
        (_by_key(images), _by_key(masks)),
        (_by_key(images), _by_key(masks, _MASK_MARK)),
        (_by_key(images, _IMAGE_MARK), _by_key(masks, _MASK_MARK)),
    ]
    return max(readings, key=lambda reading: len(reading[0].keys() & reading[1].keys()))


def _by_key(names: list[str], mark: re.Pattern[str] | None = None) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(mark.sub("", _stem(name)) if mark else _stem(name), []).append(name)
    return groups


def _stem(name: str) -> str:
    name = unicodedata.normalize("NFC", name).replace("\\", "/")
    while name.lower().endswith(SUFFIXES):  # Some tools name the mask of 1.jpg 1.jpg.png.
        name = name.rpartition(".")[0]
    return name


def _pictures(folder: Path) -> list[str]:
    """The image files anywhere under `folder`, relative to it."""

    def unreadable(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise Refusal(f"can't read the folder {error.filename}: {error.strerror}.") from error

    found: list[str] = []
    for parent, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        here = Path(parent)
        if any(here.samefile(above) for above in here.parents if above.is_relative_to(folder)):
            children.clear()  # A link back up the tree.
            continue
        children[:] = [name for name in children if not _is_hidden(name)]
        inside = here.relative_to(folder)
        found += [str(inside / n) for n in names if n.lower().endswith(SUFFIXES) and not _is_hidden(n)]
    return sorted(found)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def _source(folders: Folders, root: Path) -> str:
    return " and ".join(dict.fromkeys(f"{f.relative_to(root)}/" for f in (folders.images, folders.masks)))


def _add_pair(listing: Listing, folders: Folders, images: list[str], masks: list[str], where: str = "") -> None:
    files = [str(folders.images / name) for name in images] + [str(folders.masks / name) for name in masks]
    if len(images) == len(masks) == 1:
        listing.samples.append(Sample(files[0], files[1], where=where))
        return
    if not masks:
        kind = NO_MASK
        reason = f"no mask in {folders.masks} has its name."
    elif not images:
        kind = "mask without an image"
        reason = f"no image in {folders.images} has its name."
    else:
        kind = "ambiguous pair"
        reason = f"it shares its name with {', '.join(files[1:])}. Keep one image and one mask."
    listing.problems.append(Finding(files[0], kind, reason, where))
