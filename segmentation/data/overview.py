"""What `segmentation.check` says of a data set: its facts for the JSON, and the same as lines."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from common.io.console import count
from segmentation.datasets import checks
from segmentation.datasets.survey import Pair
from segmentation.images.bands import Bands
from segmentation.images.labels import Labels
from segmentation.loss.balance import enet, positive_weights

_MOST_LISTED = 12  # Bands or classes on one line.


def facts_of(train: list[Pair], dev: list[Pair], labels: Labels, bands: Bands) -> dict[str, Any]:
    pixels = checks.class_pixels(train, labels)
    labelled = checks.labelled_pixels(train, labels)
    shares = pixels / max(labelled, 1)
    weights = positive_weights(enet, shares) if labels.multi_label else enet(shares)
    sizes = collections.Counter(f"{pair.sample.width}x{pair.sample.height}" for pair in train + dev)
    area = sum(pair.sample.height * pair.sample.width for pair in train)
    return {
        "train_images": len(train),
        "dev_images": len(dev),
        "num_classes": len(labels.names),
        "sizes": dict(sizes.most_common(5)),
        "distinct_sizes": len(sizes),
        "ignored_share": (area - labelled) / max(area, 1),
        "class_shares": dict(zip(labels.names, shares.tolist(), strict=True)),
        "suggested_weights": dict(zip(labels.names, weights.round(3).tolist(), strict=True)),
        **({"multi_label": True} if labels.multi_label else {}),
        **bands.assets(),
    }


def describe_facts(facts: Mapping[str, Any]) -> list[str]:
    """Image sizes, class shares and suggested weights."""
    if not facts["sizes"]:
        return []
    sizes = ", ".join(f"{size} ({number:,})" for size, number in facts["sizes"].items())
    others = facts["distinct_sizes"] - len(facts["sizes"])
    if others:
        sizes += f" and {others:,} more"
    width = max(len("class"), *map(len, facts["class_shares"]))
    lines = [
        f"Sizes (width x height): {sizes}",
        f"Ignored: {facts['ignored_share']:.1%} of the training pixels. The rest, by class:",
        f"  {'id':>4}  {'class':<{width}}  {'share':>7}  suggested weight",
    ]
    for number, (name, share) in enumerate(facts["class_shares"].items()):
        if share:
            lines.append(f"  {number:>4}  {name:<{width}}  {share:>7.2%}  {facts['suggested_weights'][name]:.2f}")
    return lines


def describe_bands(bands: Bands, pairs: Sequence[Pair]) -> list[str]:
    """Nothing for 8-bit pictures."""
    deep = sum(pair.form.depth == "16 bits" for pair in pairs)
    if deep and not bands.form:
        return [f"The pictures are of mixed kinds, so all are read as 8-bit RGB, though {deep:,} have 16 bits."]
    if not bands.mean:
        return []
    picked = f", of which the model gets {_listed(list(map(str, bands.picked)))}" if bands.picked else ""
    return [f"Images have {bands}{picked}. Means: {_numbers(bands.mean)}. Deviations: {_numbers(bands.std)}."]


def describe_shown(shown: Sequence[Mapping[str, Any]]) -> list[str]:
    """The examples that `PairReader.shown` gives."""
    lines = ["As training reads them:"] if shown else []
    for example in shown:
        height, width, bands = example["shape"]
        classes = [f"{name}: {pixels:,}" for name, pixels in example["class_pixels"].items()]
        masks = _listed(list(example.get("masks", {}).values())) or example["mask"] or "no labels"
        lines += [
            f"  {example['file']} with {masks}",
            f"    {width} x {height}, {count(bands, 'band')} with means {_numbers(example['band_means'])}",
            f"    pixels by class: {_listed(classes) or 'none'}",
        ]
    return lines


def _numbers(values: Sequence[float]) -> str:
    return _listed([f"{value:.5g}" for value in values])


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more
