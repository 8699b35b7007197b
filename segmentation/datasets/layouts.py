"""Works out how a data set is laid out, and which splits it has."""

import dataclasses
import functools
import glob
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from common.io.errors import Refusal
from segmentation.datasets import globs
from segmentation.datasets.annotations import coco
from segmentation.datasets.annotations.per_image import with_shapes
from segmentation.datasets.class_lists import USUAL_NAMES
from segmentation.datasets.folders import Folders, find_folders, pair_folders, pair_names
from segmentation.datasets.pair_lists import holds_pairs, read_pair_list
from segmentation.datasets.sample import UNSPLIT, Listing, split_named
from segmentation.datasets.walking import SHAPE_SUFFIXES, entries, pictures, subfolders
from segmentation.images.files import SUFFIXES

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")  # In order of preference.
_LIST_FOLDERS = (".", "ImageSets/Segmentation", "splits", "lists", "list")
_WHOLE_LISTS = ("metadata", "pairs")
_MAX_WRAPPERS = 2  # Archives unpack to folders such as VOCdevkit/VOC2012.


@dataclasses.dataclass(frozen=True)
class Dataset:
    folder: Path
    # Listed on demand, so that a broken test split doesn't stop training.
    splits: dict[str, Callable[[], Listing]]


def find_dataset(path: str, data_root: str = "", *, trust_layout: bool = False, by_class: bool = False) -> Dataset:
    """The data set at `path`, which is its folder, one list of pairs, or one COCO file.

    With `trust_layout`, the first of several folders of masks is taken. With `by_class`, the folder of masks may hold
    a folder for each class.
    """
    root = Path(path).expanduser().absolute()
    try:
        if root.suffix.lower() == ".json" and root.is_file():
            home = root.parent if pictures(root.parent) else root.parent.parent
            [split] = coco.by_split([root], home)
            return Dataset(home, {UNSPLIT: functools.partial(_read_coco, [root], split, home)})
        if root.is_file():
            return _whole_list(root, data_root)
        if not path:
            raise Refusal("no data set was named. Give its folder as --dataset_path, or --images and --masks.")
        if not root.is_dir():
            raise Refusal(f"--dataset_path names {path}, which does not exist.")
        found = _search(root, data_root, trust_layout, by_class, _MAX_WRAPPERS)
    except OSError as error:
        raise Refusal(f"can't read {error.filename}: {error.strerror}.") from error
    if len(found) > 1:
        folders = ", ".join(str(dataset.folder) for dataset in found[:5])
        raise Refusal(f"{path} holds {len(found)} data sets. Give --dataset_path one of them: {folders}.")
    if not found:
        contents = ", ".join(entry.name for entry in entries(root)[:8]) or "nothing"
        raise Refusal(
            f"no images with masks were found in {path}, which holds {contents}.\n"
            "  Keel reads train.txt and val.txt with an `image mask` pair a line, images/ beside masks/,\n"
            "  COCO, LabelMe and YOLO, and Cityscapes (leftImg8bit/ and gtFine/), Pascal VOC, ADE20K and CamVid.\n"
            f"  {globs.suggestions(root)}"
        )
    return found[0]


def from_globs(images: str, masks: str, folder: str = "", *, by_class: bool = False) -> Dataset:
    """The data set of --images and --masks. They are relative to `folder`, or else to the working folder."""
    if not (images and masks):
        raise Refusal("give --images and --masks together, as in --images='photos/*.jpg' --masks='labels/*.png'.")
    images = _absolute(images, folder)
    masks = _absolute(masks, folder)
    image_files = globs.matching(images, "--images", SUFFIXES)
    mask_files = globs.matching(masks, "--masks", SUFFIXES + SHAPE_SUFFIXES)
    mask_files = [file for file in mask_files if Path(file).name not in USUAL_NAMES] or mask_files
    root = Path(os.path.commonpath([globs.fixed_folder(images), globs.fixed_folder(masks)]))
    if coco.is_coco(Path(mask_files[0])):
        files = coco.by_split(map(Path, mask_files), globs.fixed_folder(masks))
        if len(mask_files) == 1:
            files = {UNSPLIT: [Path(mask_files[0])]}
        return _from_coco(root, files, [os.path.relpath(file, root) for file in image_files])
    pair = functools.partial(globs.pair_files, images, masks, image_files, mask_files)
    are_pictures = mask_files[0].lower().endswith(SUFFIXES)
    listings = pair(by_class=by_class and are_pictures)
    if not any(listing.samples for listing in listings.values()):
        if are_pictures and any(len(one.layers) > 1 for each in pair(by_class=True).values() for one in each.samples):
            raise Refusal(
                f"--masks matches several files for each image, such as {mask_files[0]}. Narrow it.\n"
                "  If each is the mask of one class, add --multi_label."
            )
        raise Refusal(
            f"--images and --masks make no pair, as their stars don't match the same text: see {image_files[0]} "
            f"and {mask_files[0]}.\n  {globs.suggestions(root)}"
        )
    if UNSPLIT in listings and len(listings) > 1:
        outside = listings[UNSPLIT]
        first = outside.samples[0].image if outside.samples else outside.problems[0].file
        raise Refusal(f"the globs match folders named for splits, and also {first}, which is in none. Narrow them.")
    return Dataset(root, {split: functools.partial(with_shapes, listing) for split, listing in listings.items()})


def _absolute(pattern: str, folder: str) -> str:
    """A folder stands for every file under it."""
    home = Path(folder).expanduser().absolute()
    path = home / Path(pattern).expanduser()
    if path.exists():
        return glob.escape(os.path.normpath(path)) + ("/**/*" if path.is_dir() else "")
    return os.path.normpath(Path(glob.escape(str(home))) / Path(pattern).expanduser())


def _search(
    folder: Path, data_root: str, trust_layout: bool, by_class: bool, depth: int, with_coco: bool = True
) -> list[Dataset]:
    """A COCO file is read only if nothing pairs in its folder or below it."""
    coco_files = coco.find_files(folder) if with_coco else {}
    dataset = _recognise(folder, data_root, trust_layout, by_class)
    found = [dataset] if dataset else []
    if depth and not dataset:
        for child in subfolders(folder).values():
            found += _search(child, data_root, trust_layout, by_class, depth - 1, with_coco and not coco_files)
    if coco_files and not any(listed().samples for one in found for listed in one.splits.values()):
        return [_from_coco(folder, coco_files)]
    return found


def _from_coco(root: Path, files: dict[str, list[Path]], images: list[str] | None = None) -> Dataset:
    if "train" in files:
        files.pop(UNSPLIT, None)  # The whole, which was then divided.
    return Dataset(root, {split: functools.partial(_read_coco, files[split], split, root, images) for split in files})


def _read_coco(files: list[Path], split: str, root: Path, images: list[str] | None = None) -> Listing:
    """`images` are relative to `root`. By default they are all that it holds."""
    if len(files) > 1:
        choices = [f"    --dataset_path={shlex.quote(str(file))}" for file in files[:5]]
        raise Refusal("\n".join([f"{len(files)} COCO files could be the labels of {root}. Name one:", *choices]))
    return coco.read_coco(files[0], coco.pictures_for(files[0], split, root, images or pictures(root)))


def _recognise(root: Path, data_root: str, trust_layout: bool, by_class: bool) -> Dataset | None:
    """Lists come before folders: whoever wrote one chose which pairs to use."""
    folders = find_folders(root, years=not trust_layout)
    if trust_layout:
        folders = {split: Folders(pair.images, pair.masks) for split, pair in folders.items()}
    folders = {split: dataclasses.replace(pair, by_class=by_class) for split, pair in folders.items()}
    splits: dict[str, Callable[[], Listing]] = {
        split: functools.partial(_read_folders, pair, root) for split, pair in folders.items()
    }
    for place in _LIST_FOLDERS if folders else _LIST_FOLDERS[:1]:
        listed: dict[str, Callable[[], Listing]] = {}
        for file in _lists_in(root / place):
            split = split_named(re.sub("[_-](list|pairs)$", "", file.stem))
            if split:
                listed.setdefault(split, functools.partial(_read_split, file, split, root, folders, data_root))
        if listed:
            splits.pop(UNSPLIT, None)
            return Dataset(root, splits | listed)
    for file in _lists_in(root):
        if file.stem.lower() in _WHOLE_LISTS and holds_pairs(file):
            dataset = _whole_list(file, data_root)
            # A list that doesn't tell the splits apart must not mix folders that do.
            if UNSPLIT not in dataset.splits or folders.keys() <= {UNSPLIT}:
                return dataset
    return Dataset(root, splits) if splits else None


def _lists_in(folder: Path) -> list[Path]:
    files = entries(folder) if folder.is_dir() else []
    return [file for suffix in _LIST_SUFFIXES for file in files if file.suffix.lower() == suffix]


def _whole_list(path: Path, data_root: str) -> Dataset:
    splits = read_pair_list(path, data_root)
    return Dataset(path.parent, {split: functools.partial(splits.__getitem__, split) for split in splits})


def _read_folders(folders: Folders, root: Path, names: Path | None = None) -> Listing:
    """`names` is a list of those to use."""
    if folders.rivals:
        raise Refusal(
            f"{folders.masks} and {folders.rivals[0]} could each hold the labels, and Keel won't guess.\n"
            f"  {globs.suggestions(root)}"
        )
    return with_shapes(pair_names(names, folders, root) if names else pair_folders(folders, root))


def _read_split(path: Path, split: str, root: Path, folders: dict[str, Folders], data_root: str) -> Listing:
    among = folders.get(split) or folders.get(UNSPLIT)
    if among and not holds_pairs(path):
        return _read_folders(among, root, path)
    listings = read_pair_list(path, data_root, root)
    if len(listings) > 1:
        raise Refusal(
            f"{path} is named for one split, but its rows name several: {', '.join(listings)}. "
            f"To follow the rows, give the list itself: --dataset_path={path}"
        )
    return next(iter(listings.values()))
