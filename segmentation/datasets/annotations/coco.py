"""COCO JSON: one file with the polygons and run lengths of many images."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

from common.data.findings import Finding
from common.io.errors import Refusal, require_extra
from segmentation.datasets.annotations.json_files import coordinates, read_object, stated_size
from segmentation.datasets.sample import UNSPLIT, Listing, Sample, class_name, split_in
from segmentation.datasets.walking import entries, subfolders
from segmentation.images.shapes import Drawing, Shape

_HEAD = 2**16  # Bytes, in which one of its lists must start.
_LIST = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_FOLDERS = ("annotations", "annotation", "labels", "ann")
_MOST_FILES = 50  # In a folder. More are a file for each image.
_RUN = re.compile("[P-o]{0,6}[0-O]")  # One length, as COCO compresses it.
_COMPRESSED = re.compile(f"(?:{_RUN.pattern})*+")


def is_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return bool(_LIST.search(file.read(_HEAD).replace(b"\0", b"")))  # UTF-16 has a zero beside each letter.


def find_files(root: Path) -> dict[str, list[Path]]:
    """Each split's COCO files, in `root`, its splits' folders, and their folders of annotations."""
    places = [root, *(folder for name, folder in subfolders(root).items() if split_in(name))]
    places += [folder for place in places for name, folder in subfolders(place).items() if name in _FOLDERS]
    files: list[Path] = []
    for place in places:
        candidates = [file for file in entries(place) if file.suffix.lower() == ".json"]
        if len(candidates) <= _MOST_FILES:
            files += filter(is_coco, candidates)
    # The download has captions and key points too.
    return by_split([file for file in files if file.name.startswith("instances")] or files, root)


def by_split(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    splits = collections.defaultdict(list)
    for file in files:
        named = map(split_in, reversed(file.relative_to(root).parts))
        splits[next(filter(None, named), UNSPLIT)].append(file)
    return dict(splits)


def pictures_for(file: Path, split: str, root: Path, pictures: Sequence[str]) -> list[str]:
    """Those of `pictures`, relative to `root`, among which a COCO file's images are. Splits often reuse names."""
    found = list(map(PurePath, pictures))
    home = file.parent.relative_to(root)
    found = [name for name in found if name.is_relative_to(home)] or found
    found = [name for name in found if split in map(split_in, name.parts[:-1])] or found
    return [str(root / name) for name in found]


def read_coco(path: Path, images: Sequence[str]) -> Listing:
    """`images` are the paths among which its `file_name`s are looked for."""
    require_extra("pycocotools", "coco", f"reading {path}")
    contents = read_object(path)
    try:
        return _listing(path, contents, images)
    except KeyError as error:
        raise Refusal(f"{path} is not COCO's format for instances: it lacks {error}. Export it again.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Refusal(f"{path} is not COCO's format for instances: {error}. Export it again.") from error


def _listing(path: Path, contents: dict[str, Any], images: Sequence[str]) -> Listing:
    names = _category_names(contents)
    listing = Listing(path, path.name, classes=list(dict.fromkeys(names.values())))
    annotations = collections.defaultdict(list)
    for annotation in contents["annotations"]:
        if "segments_info" in annotation:
            raise Refusal(f"{path} is COCO's panoptic format, which Keel doesn't read. Name its file of instances.")
        annotations[str(annotation["image_id"])].append(annotation)
    by_id = {str(entry["id"]): entry for entry in contents["images"]}
    if len(by_id) < len(contents["images"]):
        raise ValueError("two of its images have the same id")
    orphans = sorted(annotations.keys() - by_id.keys())
    if orphans:
        raise ValueError(f"it has annotations for the image_id {orphans[0][:40]}, and no such image")

    by_tail = _by_tail(images)
    found = {key: _matches(entry["file_name"], by_tail) for key, entry in by_id.items()}
    claims = collections.Counter(files[0] for files in found.values() if len(files) == 1)
    for key, entry in by_id.items():
        where = f"{path}, image {key[:40]}"
        files = found[key]
        if not files:
            reason = "no image has this name. If the images are elsewhere, give them as --images, with this as --masks."
            listing.problems.append(Finding(entry["file_name"][:255], "missing file", reason, where))
        elif len(files) > 1 or claims[files[0]] > 1:
            other = files[1] if len(files) > 1 else "another of its images"
            reason = f"its file_name fits {other} too. Give --images only its own, with this file as --masks."
            listing.problems.append(Finding(files[0], "ambiguous pair", reason, where))
        else:
            _add(listing, Sample(files[0], str(path), where=where), entry, annotations[key], names)
    return listing


def _category_names(contents: dict[str, Any]) -> dict[str, str]:
    """By id, in the ids' order. Roboflow adds a parent of them all, which is no class."""
    categories = contents["categories"]
    if all(type(category["id"]) is int for category in categories):
        categories = sorted(categories, key=lambda category: category["id"])
    if len({str(category["id"]) for category in categories}) < len(categories):
        raise ValueError("two of its categories have the same id")
    parents = {category.get("supercategory") for category in categories[1:]}
    first = categories[0] if categories else {}
    is_used = any(str(annotation.get("category_id")) == "0" for annotation in contents["annotations"])
    if first.get("id") == 0 and parents == {first["name"]} and not is_used:
        categories = categories[1:]
    return {str(category["id"]): class_name(category["name"]) for category in categories}


def _tails(name: str) -> list[str]:
    """`a/b/1.jpg`, `b/1.jpg`, `1.jpg`."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")[-20:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _by_tail(images: Sequence[str]) -> dict[str, list[str]]:
    by_tail: dict[str, list[str]] = {}
    for image in images:
        for tail in _tails(image):
            files = by_tail.setdefault(tail, [])
            if len(files) < 2:  # Enough to show that it is ambiguous.
                files.append(image)
    return by_tail


def _matches(file_name: str, by_tail: dict[str, list[str]]) -> list[str]:
    """Those that end in the most of it, since tools write the paths of the machine that they ran on."""
    return next((by_tail[tail] for tail in _tails(file_name) if tail in by_tail), [])


def _add(
    listing: Listing, sample: Sample, entry: dict[str, Any], annotations: list[Any], names: dict[str, str]
) -> None:
    size = stated_size(entry.get("height"), entry.get("width"))
    shapes = []
    for annotation in annotations:
        about = f"its annotation {str(annotation.get('id'))[:40]}"
        if not annotation.get("segmentation") or annotation["segmentation"] == [[]]:
            reason = f"{about} has no segmentation, as a box has none. Export the labels for segmentation."
            listing.problems.append(Finding(sample.image, "boxes only", reason, sample.where))
            return
        try:
            category = str(annotation.get("category_id"))
            if category not in names:
                raise ValueError(f"its category_id {category[:40]} is not among the categories")
            geometry = annotation["segmentation"]
            if isinstance(geometry, dict):
                size = size or stated_size(*geometry["size"])
            geometry = _run_lengths(geometry, size) if isinstance(geometry, dict) else _outlines(geometry)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"{about} can't be read: {error}. Export it again."
            listing.problems.append(Finding(sample.image, "damaged labels", reason, sample.where))
            return
        shapes.append(Shape(names[category], "coco", geometry))
    if not shapes:
        reason = "it has no annotation, so it is all background. If it was never labelled, remove it."
        listing.warnings.append(Finding(sample.image, "image without labels", reason, sample.where))
    listing.add_drawn(sample, Drawing(shapes, size))


def _outlines(segmentation: Any) -> list[list[float]]:
    """One of under three points has no area, and pycocotools would take two for a box."""
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    kept = [outline for outline in map(coordinates, outlines) if len(outline) >= 6]
    if kept and 0 < max(map(max, kept)) <= 1:
        raise ValueError("its points are shares of the image, where COCO has pixels")
    return kept


def _run_lengths(segmentation: dict[str, Any], size: Sequence[int]) -> dict[str, Any]:
    """pycocotools trusts them, in C."""
    counts = segmentation["counts"]
    if not size or stated_size(*segmentation["size"]) != size:
        raise ValueError(f"its run lengths are for the size {str(segmentation['size'])[:40]}, not {list(size)}")
    if isinstance(counts, str) and not _COMPRESSED.fullmatch(counts):
        raise ValueError("its counts are not compressed as COCO's are")
    lengths = _expanded(counts) if isinstance(counts, str) else counts
    if set(map(type, lengths)) != {int} or min(lengths) < 0 or sum(lengths) != size[0] * size[1]:
        raise ValueError("its run lengths don't add up to the image's pixels")
    return {"size": list(size), "counts": counts}


def _expanded(counts: str) -> list[int]:
    """Only to check them, which pycocotools offers no way to do.

    A length is signed groups of 5 bits, lowest first. From the fourth on, it is a change from the last but one.
    """
    lengths: list[int] = []
    for groups in _RUN.findall(counts):
        digits = [(ord(letter) - ord("0")) & 31 for letter in groups]
        length = sum(digit << 5 * place for place, digit in enumerate(digits))
        if digits[-1] & 16:
            length -= 1 << 5 * len(digits)
        lengths.append(length + lengths[-2] if len(lengths) > 2 else length)
    return lengths
