"""What every layout is read into."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common.data.findings import Finding
from common.io.errors import Refusal
from segmentation.images.shapes import Drawing

UNSPLIT = "all"  # The one split of a data set that has none.
NO_MASK = "image without a mask"  # The kind of its finding.
NO_IMAGE = "mask without an image"

_SPLITS = {
    "train": "train(ing)?",
    "val": "val|valid|validation|dev",
    "test": "test(ing)?",
    "trainval": "trainval",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: str
    mask: str  # Or the file that its shapes came from.
    height: int = 0  # In pixels, after EXIF rotation. 0 until the files have been checked.
    width: int = 0
    where: str = ""  # The list and line that named it, as "train.txt:12".
    pixels: Sequence[int] = ()  # Of each class, if training needs them. They are stored with the run's examples.
    shapes: str = dataclasses.field(default="", repr=False)  # A `Drawing` as text, in place of a mask.
    layers: Sequence[Sequence[str]] = ()  # If each class has a mask: (class, file) for each. `mask` is the first.

    @property
    def file(self) -> str:
        return self.image

    @property
    def files(self) -> list[str]:
        """All that it is read from."""
        masks = [file for _, file in self.layers] or [self.mask]
        return [self.image, *filter(None, masks)]

    @property
    def identity(self) -> list[str | int]:
        """What makes it the same example when a run resumes."""
        return [Path(self.mask).name, self.height, self.width, *(label for label, _ in self.layers)]


@dataclasses.dataclass
class Listing:
    """One split's pairs, before any image is opened."""

    path: Path  # The list, or else the folder of masks.
    source: str  # The list or the folders in a few words, for the start-up summary.
    samples: list[Sample] = dataclasses.field(default_factory=list)
    problems: list[Finding] = dataclasses.field(default_factory=list)  # One for each broken pair.
    warnings: list[Finding] = dataclasses.field(default_factory=list)
    # Where the labels are shapes, or each class has masks of its own.
    classes: list[str] = dataclasses.field(default_factory=list)  # Those that the file declares, in order.
    labels: dict[str, str] = dataclasses.field(default_factory=dict)  # Those that are used, each with its first file.
    class_of: Callable[[str], str] | None = None  # In the second case, whose mask a file is.

    @property
    def is_drawn(self) -> bool:
        return bool(self.samples and self.samples[0].shapes)

    def add_pair(self, images: list[str], masks: list[str], places: tuple[object, object], where: str = "") -> None:
        """The files that share a name: a sample if they are one of each. `places` say where each kind was sought."""
        files = images + masks
        layers = {self.class_of(mask): mask for mask in masks} if self.class_of else {}
        if len(images) == 1 and masks and len(layers) == len(masks):
            self.samples.append(Sample(images[0], masks[0], where=where, layers=tuple(layers.items())))
            self.labels = layers | self.labels
            return
        if len(images) == len(masks) == 1:
            self.samples.append(Sample(images[0], masks[0], where=where))
            return
        if not masks:
            kind = NO_MASK
            reason = f"no mask in {places[1]} has its name."
        elif not images:
            kind = NO_IMAGE
            reason = f"no image in {places[0]} has its name."
        else:
            kind = "ambiguous pair"
            reason = f"it shares its name with {', '.join(files[1:5])}. Keep one image and one mask."
        self.problems.append(Finding(files[0], kind, reason, where))

    def add_drawn(self, sample: Sample, drawing: Drawing) -> None:
        self.samples.append(dataclasses.replace(sample, shapes=drawing.to_text()))
        for shape in drawing.shapes:
            self.labels.setdefault(shape.label, sample.mask)


def class_name(name: Any) -> str:
    """A name from a tool's file, as one line that is safe to print. Raises ValueError for what is no name."""
    if type(name) not in (str, int):
        raise ValueError(f"a class's name is a {type(name).__name__}")
    text = " ".join(unicodedata.normalize("NFC", str(name)).split())
    if not text or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in text):
        raise ValueError(f"{text[:40]!r} can't be a class's name")
    return text


def class_named_by(part: str, file: str) -> str:
    """The class of a mask, from the `part` of its path that tells the classes apart."""
    try:
        return class_name(part)
    except ValueError as error:
        raise Refusal(f"the path of {file!r} names its class, but {error}. Rename it.") from error


def split_named(name: str) -> str | None:
    """The split that a file, folder or cell such as `Validation` stands for, if any."""
    return next((split for split, names in _SPLITS.items() if re.fullmatch(names, name.lower())), None)


def split_in(name: str) -> str | None:
    """The split that a word of `name` stands for, as in `train2017` or `instances_val.json`."""
    return next(filter(None, map(split_named, re.findall("[a-z]+", name.lower()))), None)
