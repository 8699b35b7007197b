"""Checks each class's masks: what can't be trained on, and what is only suspect."""

from collections.abc import Sequence

from common.data.findings import Finding, Findings
from common.io.console import count
from segmentation.datasets import checks
from segmentation.datasets.survey import Pair
from segmentation.images.labels import UNKNOWN, Labels


def check_labels(pairs: list[Pair], labels: Labels, findings: Findings, *, training: bool) -> set[Pair]:
    """Adds findings on the masks' values, and returns the pairs that hold one with no meaning."""
    stray = {}
    for pair in pairs:
        for layer in pair.layers:
            unknown = labels.lookup(layer.values, layer.palette) == UNKNOWN
            if unknown.any() and pair not in stray:
                found = checks.list_values(layer.values[unknown], layer.counts[unknown])
                reason = f"it has {found}, where one class's mask is 0 and 1, or black and white."
                stray[pair] = Finding(layer.file, "label out of range", reason, pair.sample.where)
        if not checks.labelled_pixels([pair], labels):
            reason = "every pixel is ignored or has no data, so it counts for nothing."
            findings.warnings.append(Finding(pair.sample.image, "all-ignored mask", reason, pair.sample.where))
    findings.problems += stray.values()
    if stray:
        flag = "--config.data.label_map" if training else "--label_map"
        first = next(iter(stray.values()))
        findings.refusals.append(
            f"the masks of {count(len(stray), 'image')} hold other values than two. First: {first}\n"
            f"  If their edges are smoothed, add {flag}=threshold. If a grey marks pixels to leave out, train with it "
            "as --ignore_index."
        )
    _warn_of_missing_files(pairs, findings)
    return set(stray)


def check_classes(pairs: list[Pair], labels: Labels, findings: Findings, source: str, *, training: bool) -> None:
    """Refuses a split with nothing to learn or score, and warns of the classes that it lacks."""
    if not pairs:
        return
    pixels = checks.class_pixels(pairs, labels)
    absent = [name for name, own in zip(labels.names, pixels, strict=True) if not own]
    if not checks.labelled_pixels(pairs, labels) or (training and not pixels.any()):
        findings.refusals.append(
            f"no pixel of any mask in {source} has a class; first: {pairs[0].sample.mask}\n"
            "  Use a split that has labels, or check --ignore_index and the label map."
        )
    elif absent:
        lost = "they can't be learned" if training else "they can't be scored or their thresholds tuned"
        reason = f"{len(absent)} of {len(pixels)} classes never occur, so {lost}: {', '.join(absent[:20])}."
        findings.warnings.append(Finding(source, "absent classes", reason))


def _warn_of_missing_files(pairs: Sequence[Pair], findings: Findings) -> None:
    """Once for each class, since many sets leave out their empty masks."""
    lacking: dict[int, list[Pair]] = {}
    examples = {layer.number: layer.file for pair in pairs if pair.sample.layers for layer in pair.layers}
    for pair in pairs:
        for number in examples.keys() - {layer.number for layer in pair.layers}:
            lacking.setdefault(number, []).append(pair)
    for number, (first, *others) in sorted(lacking.items()):
        reason = (
            f"it and {count(len(others), 'other')} have no mask like {examples[number]}, so they are taken to be "
            "without that class. If they were never labelled for it, give them masks that are all ignored."
        )
        findings.warnings.append(Finding(first.sample.image, "class without a mask", reason, first.sample.where))
