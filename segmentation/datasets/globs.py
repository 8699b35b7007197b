"""Pairs images with their labels by what the stars of two globs match, and works out the globs to suggest."""

import collections
import fnmatch
import glob
import itertools
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from common.io.errors import BadFile, Refusal
from segmentation.datasets.annotations.per_image import READERS
from segmentation.datasets.folders import LABEL_WORDS
from segmentation.datasets.sample import UNSPLIT, Listing, class_named_by, split_in, split_named
from segmentation.datasets.walking import SHAPE_SUFFIXES, files_under, is_hidden, stem
from segmentation.images.files import SUFFIXES, read_mask, read_raster

Key = tuple[str, ...]  # What the stars matched.

_WILDCARD = re.compile(r"(\*\*/|\*+|\?|\[!?\]?[^\]]*\])")
_WORD = re.compile(r"([^\W\d_]+|\d+)")
_AFTER_SPLIT = re.compile(r"[_ -]?(set|data|split|\d+)$", re.I)  # As in train_set or val2017.
_MOST_FILES = 200_000  # To look through for a suggestion.
_PROBES = 6
_PARTNERS = 8
_SUGGESTED = 3


def matching(pattern: str, flag: str, suffixes: tuple[str, ...]) -> list[str]:
    """The visible files with one of `suffixes` that an absolute glob matches."""
    found = glob.iglob(pattern, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern.
    files = [file for file in found if file.lower().endswith(suffixes) and "/__MACOSX/" not in file]
    if not files:
        example = f"{flag}='folder/*{suffixes[0]}'"
        raise Refusal(f"{flag} matches no file that Keel reads: {pattern}. Write it as {example}, with the quotes.")
    return sorted(files)


def fixed_folder(pattern: str) -> Path:
    """The folder before its first wildcard."""
    fixed = ""
    for number, part in enumerate(_WILDCARD.split(pattern)):
        is_escape = part in ("[*]", "[?]", "[[]")
        if number % 2 and not is_escape:
            break
        fixed += part[1] if is_escape else part
    return Path(fixed.rpartition("/")[0] or "/")


def pair_files(
    image_glob: str, mask_glob: str, images: Sequence[str], masks: Sequence[str], *, by_class: bool = False
) -> dict[str, Listing]:
    """The pairs by split. A folder that a star matches names a split if it is called train, val or test.

    With `by_class`, a star that only the masks' glob has matches their classes.
    """
    # Where one glob takes in the other's files too, as *.png does *_mask.png, they belong to the longer.
    if len(mask_glob) > len(image_glob):
        images = _without(images, masks)
    else:
        masks = _without(masks, images)
    image_keys = _keys(image_glob, images)
    mask_keys = _keys(mask_glob, masks)
    classes = _take_classes(mask_keys, set(image_keys.values())) if by_class else {}
    # Where one has more stars, the last ones pair.
    shared = min(map(len, [*image_keys.values(), *mask_keys.values()]), default=0)
    groups: dict[Key, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, keys in enumerate([image_keys, mask_keys]):
        for file, key in keys.items():
            groups[key[len(key) - shared :]][side].append(file)
    splits: dict[str, Listing] = {}
    for key in sorted(groups):
        own_images, own_masks = groups[key]
        named = [_split_of(image_keys[file]) for file in own_images] + [_split_of(mask_keys[f]) for f in own_masks]
        split = next(filter(None, named), UNSPLIT)
        listing = splits.setdefault(split, Listing(fixed_folder(mask_glob), f"{image_glob} and {mask_glob}"))
        listing.class_of = classes.__getitem__ if classes else None
        listing.add_pair(own_images, own_masks, (image_glob, mask_glob))
    return splits


def suggestions(root: Path) -> str:
    """Lines with the flags that pair the most files under `root`, to end a message with."""
    files = list(itertools.islice(files_under(root, SUFFIXES + SHAPE_SUFFIXES), _MOST_FILES))
    ranked = []
    for globs in _candidates(root, files):
        image_glob, mask_glob = (f"{glob.escape(str(root))}/{one}" for one in globs)
        sides = [[f"{root}/{file}" for file in filter(_regex(one).fullmatch, files)] for one in globs]
        splits = pair_files(image_glob, mask_glob, *sides).values()
        pairs = frozenset((sample.image, sample.mask) for listing in splits for sample in listing.samples)
        is_chance = len(pairs) == 1 < len(sides[0])
        if 2 * len(pairs) > len(sides[1]) and not is_chance:
            flags = f"--images={shlex.quote(image_glob)} --masks={shlex.quote(mask_glob)}"
            ranked.append((-len(pairs), len(flags), flags, pairs))
    best: dict[frozenset[tuple[str, str]], str] = {}
    for _, _, flags, pairs in sorted(ranked):
        if not any(pairs <= others or 2 * len(pairs) < len(others) for others in best):
            best[pairs] = flags
    if not best:
        return "Name the files by globs whose stars match alike, as in --images='photos/*.jpg' --masks='gt/*_a.png'."
    readable = (pairs for pairs in best if _can_be_read(*min(pairs)))
    offered = list(itertools.islice(readable, _SUGGESTED)) or list(best)[:_SUGGESTED]
    lines = [f"    {best[pairs]}  ({len(pairs):,} paired)" for pairs in offered]
    return "\n".join(["In place of --dataset_path, try:", *lines])


def _can_be_read(image: str, mask: str) -> bool:
    read_shapes = READERS.get(Path(mask).suffix.lower())
    try:
        if read_shapes:
            return bool(read_shapes(Path(mask)))
        return read_mask(mask).values.shape == read_raster(image).pixels.shape[:2]
    except BadFile:
        return False


def _without(files: Sequence[str], others: Iterable[str]) -> list[str]:
    taken = set(others)
    return [file for file in files if file not in taken]


def _regex(pattern: str) -> re.Pattern[str]:
    """With a group for each star, but for one that only stands for the suffix."""
    body = pattern.removesuffix(".*")
    parts = []
    for number, part in enumerate(_WILDCARD.split(body)):
        if number % 2 == 0:
            parts.append(re.escape(part))
        elif part == "**/":
            parts.append("((?:[^/]+/)*)")
        elif part == "**":
            parts.append("(.*)")
        elif part.startswith("*"):
            parts.append("([^/]*)")
        else:
            parts.append(re.sub(r"\\[Zz]$", "", fnmatch.translate(part)))
    return re.compile("".join(parts) + (r"\.[^/]*" if body != pattern else ""), re.S)


def _keys(pattern: str, files: Iterable[str]) -> dict[str, Key]:
    regex = _regex(pattern)
    keys = {}
    for file in files:
        found = regex.fullmatch(file)
        if found and not is_hidden(PurePath(file).name):
            keys[file] = tuple(stem(part.rstrip("/")) for part in found.groups())
    return keys


def _take_classes(mask_keys: dict[str, Key], image_keys: set[Key]) -> dict[str, str]:
    """Each mask's class, which is taken out of its key. Its star is the one without which the most masks pair."""

    def without(key: Key, star: int) -> Key:
        return key[:star] + key[star + 1 :]

    stars = range(max(map(len, mask_keys.values()), default=0))
    pairs = [sum(without(key, star) in image_keys for key in mask_keys.values()) for star in stars]
    if not any(pairs):
        return {}
    star = pairs.index(max(pairs))
    classes = {file: class_named_by(key[star], file) for file, key in mask_keys.items()}
    mask_keys.update({file: without(key, star) for file, key in mask_keys.items()})
    return classes


def _split_of(key: Key) -> str | None:
    """The last thing that a star matched is the example's own name."""
    folders = "/".join(key).split("/")[:-1]
    return next(filter(None, (split_named(_AFTER_SPLIT.sub("", folder)) for folder in folders)), None)


def _candidates(root: Path, files: list[str]) -> set[tuple[str, str]]:
    """(images, masks) globs, each made from a file and another that shares its rarest words."""
    words = {file: set(_WORD.findall(file.rpartition(".")[0])) for file in files}
    frequency = collections.Counter(itertools.chain(*words.values()))
    ordered = sorted(files)
    found = set()
    for probe in ordered[:: max(len(files) // _PROBES, 1)]:
        likeness = {file: sum(1 / frequency[word] for word in words[probe] & words[file]) for file in ordered}
        del likeness[probe]
        for partner in sorted(likeness, key=lambda file: -likeness[file])[:_PARTNERS]:
            image, mask = sorted([probe, partner], key=lambda file: _mask_likeness(root, file))
            image_glob = _starred(image, mask)
            mask_glob = _starred(mask, image)
            is_labels = LABEL_WORDS.search(image_glob) or image.lower().endswith(SHAPE_SUFFIXES)
            if "*" in image_glob and not (is_labels or _are_two_examples(image, mask)):
                found.add((image_glob, mask_glob))
    return found


def _are_two_examples(image: str, mask: str) -> bool:
    """Files of different splits are, and so are those whose paths differ only in a number."""
    splits = {split_in(str(PurePath(file).parent)) for file in (image, mask)} - {None}
    return len(splits) > 1 or re.sub(r"\d", "", image) == re.sub(r"\d", "", mask)


def _mask_likeness(root: Path, file: str) -> tuple[bool, int, int]:
    """Labels are shapes, or are called so, or else compress better."""
    path = root / file
    size = path.stat().st_size if path.exists() else 0
    return file.lower().endswith(SHAPE_SUFFIXES), len(LABEL_WORDS.findall(file)), -size


def _starred(file: str, other: str) -> str:
    """`file` with a star for the folders and the words that it shares with `other`."""
    path = PurePath(file)
    others = PurePath(other)
    split_words = set(filter(split_named, _WORD.findall(str(others.parent))))
    folders = ["*" if name in others.parts[:-1] else _star_words(name, split_words) for name in path.parts[:-1]]
    return "/".join([*folders, _star_words(path.stem, set(_WORD.findall(others.stem))) + glob.escape(path.suffix)])


def _star_words(name: str, shared: set[str]) -> str:
    starred = "".join("\0" if part in shared else part for part in _WORD.split(name))
    return re.sub("\0([^\\w\0]*_*\0)*", "*", glob.escape(starred))
