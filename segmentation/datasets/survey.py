"""Opens every pair once, and keeps what the checks need. Nothing here depends on the classes."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.data.findings import Finding
from common.data.scan import scan
from common.io.errors import BadFile
from segmentation.datasets.sample import Sample
from segmentation.images.files import is_colour, read_mask, read_photo

_MAX_COLOURS = 256  # The commonest ones in a mask. Only a photograph or a JPEG has more.


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Pair:
    """A sample whose two files decode, to the same size."""

    sample: Sample
    digest: str  # Of the image file's bytes.
    values: np.ndarray  # (N,) the mask's distinct values, ascending.
    counts: np.ndarray  # (N,) the pixels that hold each.
    palette: np.ndarray | None  # As `Mask.palette`, filled in only at `values`.
    lossy: bool  # The mask is a JPEG.
    turned: bool  # EXIF rotated the image.
    dim: bool  # The image has 16 bits and uses no more than 12.


def survey(samples: list[Sample], label: str) -> tuple[list[Pair], list[Finding]]:
    """The samples that can be read, and a finding for each of the others."""
    sources = [(sample.image, sample.mask) for sample in samples]
    results = scan(sources, _probe, files=list, cache_name="pairs-2", label=label)
    pairs = []
    problems = []
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, BadFile):
            reason = result.reason
            if sample.where and result.kind == "missing file":
                reason += " If the list is from another machine, add --data_root."
            problems.append(Finding(result.file, result.kind, reason, sample.where))
        else:
            pairs.append(_pair(sample, **result))
    return pairs, problems


def pixels_by_value(pairs: Iterable[Pair]) -> collections.Counter[int]:
    totals: collections.Counter[int] = collections.Counter()
    for pair in pairs:
        totals.update(dict(zip(pair.values.tolist(), pair.counts.tolist(), strict=True)))
    return totals


def _probe(source: tuple[str, str]) -> dict[str, Any]:
    image_path, mask_path = source
    photo = read_photo(image_path)
    mask = read_mask(mask_path)
    if Path(image_path).samefile(mask_path):
        raise BadFile(mask_path, "not a pair", "it is given as both the image and the mask.")
    height, width = photo.pixels.shape[:2]
    mask_height, mask_width = mask.values.shape
    if (height, width) != (mask_height, mask_width):
        reason = f"it is {mask_width} x {mask_height}, but its image {image_path} is {width} x {height}"
        if photo.turned and (height, width) == (mask_width, mask_height):
            reason += " once turned as its EXIF tag says. Turn the mask too, or remove the image's tag."
        else:
            reason += ". Export the mask at the image's size."
        raise BadFile(mask_path, "size mismatch", reason)
    values, counts = _histogram(mask.values)
    with Path(image_path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    return {
        "size": (height, width),
        "digest": digest,
        "values": values.tolist(),
        "counts": counts.tolist(),
        "colours": None if mask.palette is None else mask.palette[values].tolist(),
        "lossy": mask.lossy,
        "turned": photo.turned,
        "dim": photo.deep and int(photo.pixels.max()) < 16,
    }


def _histogram(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, ascending, and their counts."""
    if mask.dtype == np.uint8:  # Pillow counts in one pass, where NumPy would sort or widen the pixels.
        counts = np.array(Image.fromarray(mask).histogram())
        return np.flatnonzero(counts), counts[counts > 0]
    values, counts = np.unique(mask, return_counts=True)
    kept = np.sort(np.argsort(-counts)[:_MAX_COLOURS]) if is_colour(values[0]) else slice(None)
    return values[kept], counts[kept]


def _pair(
    sample: Sample,
    size: list[int],
    values: list[int],
    counts: list[int],
    colours: list[int] | None,
    **facts: Any,
) -> Pair:
    palette = None
    if colours is not None:
        palette = np.zeros(256, np.int32)
        palette[values] = colours
    sample = dataclasses.replace(sample, height=size[0], width=size[1])
    return Pair(sample, values=np.array(values), counts=np.array(counts), palette=palette, **facts)
