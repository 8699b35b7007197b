"""Works out how a data set is laid out, and which splits it has."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path

from common.io.errors import Refusal
from segmentation.datasets.folders import Folders, entries, find_folders, pair_folders, pair_names, subfolders
from segmentation.datasets.pair_lists import holds_pairs, read_pair_list
from segmentation.datasets.sample import UNSPLIT, Listing, split_named

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")  # In order of preference.
_LIST_FOLDERS = (".", "ImageSets/Segmentation", "splits", "lists", "list")
_WHOLE_LISTS = ("metadata", "pairs")
_MAX_WRAPPERS = 2  # Archives unpack to folders such as VOCdevkit/VOC2012.


@dataclasses.dataclass(frozen=True)
class Dataset:
    folder: Path
    # Listed on demand, so that a broken test split doesn't stop training.
    splits: dict[str, Callable[[], Listing]]


def find_dataset(path: str, data_root: str = "") -> Dataset:
    """The data set at `path`, which is its folder or one list of pairs."""
    root = Path(path).expanduser().absolute()
    try:
        if root.is_file():
            return _whole_list(root, data_root)
        if not path:
            raise Refusal("no data set was named. Give its folder, as --dataset_path.")
        if not root.is_dir():
            raise Refusal(f"--dataset_path names {path}, which does not exist.")
        found = _search(root, data_root, _MAX_WRAPPERS)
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
            "  and Cityscapes (leftImg8bit/ and gtFine/), Pascal VOC, ADE20K and CamVid as downloaded."
        )
    return found[0]


def _search(folder: Path, data_root: str, depth: int) -> list[Dataset]:
    dataset = _recognise(folder, data_root)
    if dataset:
        return [dataset]
    children = subfolders(folder).values() if depth else ()
    return [found for child in children for found in _search(child, data_root, depth - 1)]


def _recognise(root: Path, data_root: str) -> Dataset | None:
    """Lists come before folders: whoever wrote one chose which pairs to use."""
    folders = find_folders(root)
    splits: dict[str, Callable[[], Listing]] = {
        split: functools.partial(pair_folders, pair, root) for split, pair in folders.items()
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


def _read_split(path: Path, split: str, root: Path, folders: dict[str, Folders], data_root: str) -> Listing:
    among = folders.get(split) or folders.get(UNSPLIT)
    if among and not holds_pairs(path):
        return pair_names(path, among, root)
    listings = read_pair_list(path, data_root, root)
    if len(listings) > 1:
        raise Refusal(
            f"{path} is named for one split, but its rows name several: {', '.join(listings)}. "
            f"To follow the rows, give the list itself: --dataset_path={path}"
        )
    return next(iter(listings.values()))
