"""What every layout is read into."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from common.data.findings import Finding

UNSPLIT = "all"  # The one split of a data set that has none.
NO_MASK = "image without a mask"  # The kind of its finding.

_SPLITS = {
    "train": "train(ing)?",
    "val": "val|valid|validation|dev",
    "test": "test(ing)?",
    "trainval": "trainval",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: str
    mask: str
    height: int = 0  # In pixels, after EXIF rotation. 0 until the files have been checked.
    width: int = 0
    where: str = ""  # The list and line that named it, as "train.txt:12".
    pixels: Sequence[int] = ()  # Of each class, if training needs them. They are stored with the run's examples.

    @property
    def file(self) -> str:
        return self.image

    @property
    def identity(self) -> list[str | int]:
        """What makes it the same example when a run resumes."""
        return [Path(self.mask).name, self.height, self.width]


@dataclasses.dataclass
class Listing:
    """One split's pairs, before any image is opened."""

    path: Path  # The list, or else the folder of masks.
    source: str  # The list or the folders in a few words, for the start-up summary.
    samples: list[Sample] = dataclasses.field(default_factory=list)
    problems: list[Finding] = dataclasses.field(default_factory=list)  # One for each broken pair.
    warnings: list[Finding] = dataclasses.field(default_factory=list)


def split_named(name: str) -> str | None:
    """The split that a file, folder or cell such as `Validation` stands for, if any."""
    return next((split for split, names in _SPLITS.items() if re.fullmatch(names, name.lower())), None)
