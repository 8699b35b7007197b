"""Opens every pair once, and keeps what the checks need. Nothing here depends on the classes."""

import collections
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.data.findings import Finding
from common.data.scan import scan
from common.io.errors import BadFile
from segmentation.datasets.multi_label.layers import Layer, read_ignored, read_layers
from segmentation.datasets.sample import Sample
from segmentation.images.bands import AS_VIEWED, Bands, Form, Moments, Scene
from segmentation.images.files import Mask, is_colour, is_dim, read_mask, read_photo, read_raster
from segmentation.images.rasters import Raster
from segmentation.images.shapes import Drawing, draw

_MAX_COLOURS = 256  # The commonest ones in a mask. Only a photograph or a JPEG has more.
_USUAL_NO_DATA = (-9999, -32768, -32767, -99999)

# A pair's files, and a hash of all else that its result depends on.
_Source = tuple[str, str, str]


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Pair:
    """A sample whose two files decode, to the same size."""

    sample: Sample
    digest: str  # Of the image file's bytes.
    values: np.ndarray  # (N,) the mask's distinct values, ascending.
    counts: np.ndarray  # (N,) the pixels that hold each, where the image has data.
    palette: np.ndarray | None  # As `Mask.palette`, filled in only at `values`.
    lossy: bool  # The mask is a JPEG.
    turned: bool  # EXIF rotated the image.
    dim: bool  # The image has 16 bits, and its high bytes are nearly all alike.
    form: Form = Form(3, "8 bits")  # noqa: RUF009
    moments: Moments | None = None  # Of the picked bands, unless it is an ordinary picture.
    measured_alpha: bool = False  # The band that is dropped as alpha has too many levels to be an outline.
    negative: bool = False  # The image has whole numbers below 0, so it can't be read as RGB.
    unmarked: float = 0  # A usual value for no data that the image holds, and that nothing marks as such.
    # If classes may overlap, their masks. In `values`, 1 then stands for ignored pixels and 0 for the others.
    layers: Sequence[Layer] = ()


def survey(
    samples: list[Sample],
    label: str,
    bands: Bands = AS_VIEWED,
    values: Mapping[str, int] = {},
    multi_label: bool = False,
) -> tuple[list[Pair], list[Finding]]:
    """The samples that can be read, and a finding for each of the others. Shapes are drawn with these `values`."""
    settings = json.dumps([bands.picked, bands.no_data, bands.as_viewed, sorted(values.items())])
    settings = _hash(settings)
    sources = [(one.image, one.mask, _hash(settings + one.shapes) if one.shapes else settings) for one in samples]
    if multi_label:
        sources = [
            (*source[:2], _hash(json.dumps([source, one.layers]))) for source, one in zip(sources, samples, strict=True)
        ]
    by_source = dict(zip(sources, samples, strict=True))
    probe = functools.partial(_probe, by_source, bands, values, multi_label)
    results = scan(sources, probe, files=lambda source: by_source[source].files, cache_name="pairs-4", label=label)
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


def look_smoothed(pairs: Sequence[Pair]) -> bool:
    """Whether the masks are black and white with many greys along the edges, and not of many classes."""
    pixels = pixels_by_value(pairs)
    greys = pixels.keys() - {0, 255}
    if len(greys) <= 8 or not 0 < min(greys) < 96 < 160 < max(greys) < 255:
        return False
    # An object of one class is larger than its void outline, where any one grey is rarer than the white.
    commonest = sum(pair.counts[pair.values % 255 > 0].max(initial=0) for pair in pairs)
    return bool(min(pixels[0], pixels[255]) > commonest and pixels[0] + pixels[255] > pixels.total() / 2)


def read_labels(sample: Sample, size: tuple[int, int], values: Mapping[str, int]) -> Mask:
    """The sample's mask, or its shapes drawn for an image of `size`. Raises BadFile."""
    if not sample.shapes:
        return read_mask(sample.mask)
    return Mask(draw(sample.mask, Drawing.from_text(sample.shapes), size, values), None, lossy=False)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _probe(
    samples: dict[_Source, Sample], bands: Bands, values: Mapping[str, int], multi_label: bool, source: _Source
) -> dict[str, Any]:
    sample = samples[source]
    scene, facts = _measure(sample.image, bands)
    height, width = scene.pixels.shape[:2]
    stated = Drawing.from_text(sample.shapes).size if sample.shapes else ()
    if stated:
        _require_size(sample, tuple(stated), (height, width), facts["turned"])
    if multi_label:
        ignored = read_ignored(sample, (height, width), values)
        mask = Mask(ignored.astype(np.uint8), None, lossy=False)
        left_out = ignored if scene.missing is None else ignored | scene.missing
        layers = read_layers(sample, (height, width), values)
        facts["layers"] = [[number, file, _contents(layer, left_out)] for number, file, layer in layers]
    else:
        mask = read_labels(sample, (height, width), values)
    if not sample.shapes and Path(sample.image).samefile(sample.mask):
        raise BadFile(sample.mask, "not a pair", "it is given as both the image and the mask.")
    _require_size(sample, mask.values.shape, (height, width), facts["turned"])
    with Path(sample.image).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    return facts | _contents(mask, scene.missing) | {"size": (height, width), "digest": digest, "lossy": mask.lossy}


def _contents(mask: Mask, left_out: np.ndarray | None) -> dict[str, Any]:
    """Its values, their counts and their colours, as JSON."""
    labels, counts = _histogram(mask.values if left_out is None else mask.values[~left_out][None])
    colours = None if mask.palette is None else mask.palette[labels].tolist()
    return {"values": labels.tolist(), "counts": counts.tolist(), "colours": colours}


def _as_arrays(values: list[int], counts: list[int], colours: list[int] | None) -> dict[str, Any]:
    """From `_contents`, those fields of a `Pair` or a `Layer`."""
    palette = None
    if colours is not None:
        palette = np.zeros(256, np.int32)
        palette[values] = colours
    return {"values": np.array(values, int), "counts": np.array(counts, int), "palette": palette}


def _measure(path: str, bands: Bands) -> tuple[Scene, dict[str, Any]]:
    """The image, and those fields of a `Pair` that describe it."""
    if bands.as_viewed:
        photo = read_photo(path)
        facts = {"turned": photo.turned, "dim": photo.deep and is_dim(photo.pixels)}
        return Scene(photo.pixels, None, Form(3, "8 bits")), facts
    raster = read_raster(path)
    scene = bands.select(path, raster)
    measures: dict[str, Any] = {"turned": raster.turned, "form": scene.form}
    measures["dim"] = scene.form.depth == "16 bits" and is_dim(scene.pixels)
    measures["negative"] = scene.pixels.dtype.kind == "i" and bool(scene.pixels.min() < 0)
    measures["measured_alpha"] = not bands.picked and _has_measured_alpha(raster)
    if bands.picked or not scene.form.is_ordinary:
        moments = Moments.of(scene)
        measures["moments"] = moments.pixels, moments.mean.tolist(), moments.variance.tolist()
        measures["unmarked"] = _unmarked(scene)
    return scene, measures


def _has_measured_alpha(raster: Raster) -> bool:
    """Real transparency is all or nothing, but along its edges."""
    if not raster.has_alpha:
        return False
    alpha = raster.pixels[..., -1]
    return bool(np.count_nonzero((alpha > alpha.min()) & (alpha < alpha.max())) > alpha.size / 20)


def _unmarked(scene: Scene) -> float:
    if scene.pixels.dtype.kind == "u":
        return 0
    lowest = scene.pixels.min(-1)
    least = float(lowest.min(initial=0, where=True if scene.missing is None else ~scene.missing))
    return least if least in _USUAL_NO_DATA else 0


def _require_size(sample: Sample, labelled: tuple[int, ...], size: tuple[int, int], turned: bool) -> None:
    if labelled == size:
        return
    height, width = size
    what = "its shapes are for" if sample.shapes else "it is"
    reason = f"{what} {labelled[1]} x {labelled[0]}, but its image {sample.image} is {width} x {height}"
    if turned and labelled == (width, height):
        reason += " once turned as its EXIF tag says. Turn the mask too, or remove the image's tag."
    else:
        reason += ". Export the mask at the image's size."
    raise BadFile(sample.mask, "size mismatch", reason)


def _histogram(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, ascending, and their counts."""
    if not mask.size:
        return np.zeros(0, int), np.zeros(0, int)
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
    form: tuple[int, str] = (3, "8 bits"),
    moments: tuple[int, list[float], list[float]] | None = None,
    layers: Sequence[tuple[int, str, dict[str, Any]]] = (),
    **facts: Any,
) -> Pair:
    sample = dataclasses.replace(sample, height=size[0], width=size[1])
    if moments:
        pixels, mean, variance = moments
        facts["moments"] = Moments(pixels, np.array(mean), np.array(variance))
    facts["form"] = Form(*form)
    facts["layers"] = [Layer(number, file, **_as_arrays(**contents)) for number, file, contents in layers]
    return Pair(sample, **_as_arrays(values, counts, colours), **facts)
