"""Finds folders of images and of masks, and pairs their files by name."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from common.data.findings import Finding
from common.data.lists import read_lines
from segmentation.datasets.class_lists import USUAL_NAMES
from segmentation.datasets.sample import UNSPLIT, Listing, class_named_by, split_in, split_named
from segmentation.datasets.walking import SHAPE_SUFFIXES, entries, files_under, pictures, stem, subfolders
from segmentation.images.files import SUFFIXES

LABEL_WORDS = re.compile(r"mask|label|annot|manual|truth|(?<![a-z])(seg|gt|ann(?![a-z]))", re.I)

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
    "segmentationclasspng",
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
# Public sets have several such folders, and their order of preference is known.
_PUBLIC_FOLDER = re.compile("gtfine|gtcoarse|segmentationclass")
_RENDERINGS = re.compile(r"vis|viz|colou?r|rgb|overlay|preview|human|pred|object|instance|panoptic|unlabel|image|img")
# What sets an image's or a mask's name apart from the name that the two share.
_IMAGE_MARK = re.compile(r"[_.-](leftImg8bit|image|img|sat)$|(?<![^/])(image|img)[_-]?(?=\d)", re.I)
_MASK_MARK = re.compile(
    r"[_.-](gt(Fine|Coarse)_label(Train)?Ids|mask|label|seg|segmentation|gt|L)$|(?<![^/])(mask|label)[_-]?(?=\d)",
    re.I,
)
_NAME_HEADER = re.compile(r"(image|img|file)?[ _]?(id|name|path)?s?", re.I)

_Reading = tuple[dict[str, list[str]], dict[str, list[str]]]  # The images and the masks, by key.


@dataclasses.dataclass(frozen=True)
class Folders:
    images: Path
    masks: Path  # The same folder, where masks lie beside their images.
    rivals: tuple[Path, ...] = ()  # Other folders whose names say that they could be the masks.
    by_class: bool = False  # Whether each folder within `masks` is one class's, if the names pair that way.


def find_folders(root: Path, years: bool = True) -> dict[str, Folders]:
    """The folders of each split under `root`, or nothing if it has no layout that Keel knows.

    With `years`, a folder such as images/train2017 is a split.
    """
    children = subfolders(root)
    splits = {}
    for name, child in children.items():
        head = re.split("[_-]", name)[0]
        tail = name[len(head) + 1 :]
        split = split_named(head)
        if not split or tail not in ("", *_IMAGE_FOLDERS):
            continue
        # train/images, or else CamVid's train with trainannot, or else masks beside their images.
        others = [
            other for other in children if other.startswith(head) and ("trainval" in other) == ("trainval" in head)
        ]
        siblings = {other[len(head) :].lstrip("_-"): children[other] for other in others}
        found = _side_by_side(child) or _with_masks(child, siblings) or _mixed(child)
        if found:
            splits[split] = found
    top = _side_by_side(root)
    if top:
        inner = _inner_splits(top, years) or {"train" if splits else UNSPLIT: top}
        return inner | splits
    mixed = _mixed(root)
    return splits or ({UNSPLIT: mixed} if mixed else {})


def pair_folders(folders: Folders, root: Path) -> Listing:
    """Every image with its mask. A file with no partner is a problem."""
    listing = Listing(folders.masks, _source(folders, root))
    images, masks = _index_for(listing, folders)
    for key in sorted(images.keys() | masks.keys()):
        _add_named(listing, folders, images.get(key, []), masks.get(key, []))
    return listing


def pair_names(path: Path, folders: Folders, root: Path) -> Listing:
    """The pairs in `folders` that the list at `path` names, one a line, as Pascal VOC's lists do."""
    listing = Listing(path, f"{_source(folders, root)}, named in {path.name}")
    images, masks = _index_for(listing, folders)
    for number, line in read_lines(path):
        name = re.split("[,;\t]", line)[0].strip().strip('"')
        where = f"{path}:{number}"
        stems = stem(line.strip()), stem(name), stem(name).rpartition("/")[2]
        keys = [*stems, *(_IMAGE_MARK.sub("", one) for one in stems)]
        key = next((key for key in keys if key in images or key in masks), None)
        if key:
            _add_named(listing, folders, images.get(key, []), masks.get(key, []), where)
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
    found = _with_masks(images, children) if images else None
    if images and not found and images.name.lower() == "leftimg8bit":  # A submission needs no masks.
        return Folders(images, folder / "gtFine")
    return found


def _with_masks(images: Path, siblings: dict[str, Path]) -> Folders | None:
    """The first folder of a known name that holds pictures. Where none does, the first may hold shapes."""
    known = [name for name in _MASK_FOLDERS if name in siblings]
    if not known:
        return None
    chosen = next((name for name in known if _holds_pictures(siblings[name])), "")
    if not chosen:  # Pascal VOC's Annotations has XML.
        chosen = next((name for name in known if any(files_under(siblings[name], SHAPE_SUFFIXES))), known[0])
    return Folders(images, siblings[chosen], _rivals(chosen, siblings))


def _rivals(chosen: str, siblings: dict[str, Path]) -> tuple[Path, ...]:
    """Those that are named for labels, and hold about as many pictures. `test_masks` is for other images."""
    named = [name for name in siblings if name != chosen and LABEL_WORDS.search(name) and not _RENDERINGS.search(name)]
    others = [siblings[name] for name in named if not split_in(name)]
    if not others or _PUBLIC_FOLDER.match(chosen):
        return ()
    masks = len(pictures(siblings[chosen]))
    return tuple(folder for folder in others if 2 * len(pictures(folder)) > masks)


def _holds_pictures(folder: Path) -> bool:
    return any(files_under(folder, SUFFIXES))


def _inner_splits(top: Folders, years: bool) -> dict[str, Folders]:
    """Splits laid out as images/train with masks/train."""

    def by_split(folder: Path) -> dict[str, Path]:
        children = subfolders(folder) if folder.exists() else {}
        undated = {name: re.sub(r"20\d\d$", "", name) if years else name for name in children}
        if len(set(undated.values())) < len(children):
            undated = {name: name for name in children}
        return {split_named(undated[name]) or name: path for name, path in children.items()}

    images = by_split(top.images)
    masks = by_split(top.masks)
    if not any(map(split_named, images)):
        return {}
    return {split: Folders(path, masks.get(split, top.masks / path.name), top.rivals) for split, path in images.items()}


def _mixed(folder: Path) -> Folders | None:
    names = [path.name for path in entries(folder)]
    found = [name for name in names if name.lower().endswith(SUFFIXES)]
    images, masks = _separate(found)
    described = {stem(name) for name in _shape_files(names, SHAPE_SUFFIXES)} & set(map(stem, found))
    return Folders(folder, folder) if (images and masks) or described else None


def _shape_files(names: list[str], suffixes: str | tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes) and name.rpartition("/")[2] not in USUAL_NAMES]


def _separate(names: list[str]) -> tuple[list[str], list[str]]:
    """The images and the masks in one folder: 1.jpg with 1_mask.png, or else with 1.png."""
    masks = {name for name in names if _MASK_MARK.search(stem(name))}
    masks = masks or {name for name in names if name.lower().endswith(".png")}
    return [name for name in names if name not in masks], sorted(masks)


def _index_for(listing: Listing, folders: Folders) -> _Reading:
    """`_index`, or the reading with a folder for each class if that pairs more. `listing` is then told so."""
    plain = _index(folders)
    if not folders.by_class or folders.masks == folders.images:
        return plain
    masks = [name for name in pictures(folders.masks) if "/" in name]
    by_class = _best_reading(pictures(folders.images), masks, in_class_folders=True)
    if _pairs(by_class) <= _pairs(plain):
        return plain
    listing.class_of = lambda file: class_named_by(Path(file).relative_to(folders.masks).parts[0], file)
    return by_class


def _index(folders: Folders) -> _Reading:
    """The images and the masks, each by the part of its path that a pair shares."""
    found = pictures(folders.images)
    is_mixed = folders.masks == folders.images
    images, masks = _separate(found) if is_mixed else (found, pictures(folders.masks))
    # Cityscapes keeps several renderings of each mask. Train ids are there only if the user made them.
    train_ids = [name for name in masks if "_labelTrainIds." in name]
    label_ids = [name for name in masks if "_labelIds." in name]
    masks = max(train_ids, label_ids, key=len) or masks
    reading = _best_reading(images, masks)
    if _pairs(reading):
        return reading
    files = sorted(files_under(folders.masks, SHAPE_SUFFIXES))
    stems = _by_key(found)
    # Among the images, a text file may be anything.
    files = [file for file in files if not is_mixed or file.lower().endswith(".json") or stem(file) in stems]
    return max([reading, *(_best_reading(found, _shape_files(files, one)) for one in SHAPE_SUFFIXES)], key=_pairs)


def _best_reading(images: list[str], masks: list[str], in_class_folders: bool = False) -> _Reading:
    # Of the ways to match names, the one that makes the most pairs wins.
    readings = [
        (_by_key(images), _by_key(masks, None, in_class_folders)),
        (_by_key(images), _by_key(masks, _MASK_MARK, in_class_folders)),
        (_by_key(images, _IMAGE_MARK), _by_key(masks, _MASK_MARK, in_class_folders)),
    ]
    return max(readings, key=_pairs)


def _pairs(reading: _Reading) -> int:
    images, masks = reading
    return len(images.keys() & masks.keys())


def _by_key(
    names: list[str], mark: re.Pattern[str] | None = None, in_class_folders: bool = False
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        key = stem(name.partition("/")[2] if in_class_folders else name)
        groups.setdefault(mark.sub("", key) if mark else key, []).append(name)
    return groups


def _source(folders: Folders, root: Path) -> str:
    return " and ".join(dict.fromkeys(f"{f.relative_to(root)}/" for f in (folders.images, folders.masks)))


def _add_named(listing: Listing, folders: Folders, images: list[str], masks: list[str], where: str = "") -> None:
    image_paths = [str(folders.images / name) for name in images]
    mask_paths = [str(folders.masks / name) for name in masks]
    listing.add_pair(image_paths, mask_paths, (folders.images, folders.masks), where)
