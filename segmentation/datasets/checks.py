"""Checks the masks against the classes: what can't be trained on, and what is only suspect."""

from collections.abc import Iterable, Iterator

import numpy as np

from common.data.findings import Finding, Findings
from common.io.console import count
from segmentation.datasets.published import look_like_label_ids
from segmentation.datasets.survey import Pair, look_smoothed, pixels_by_value
from segmentation.images.files import DIM, is_colour, show_value
from segmentation.images.labels import UNKNOWN, VOID, Labels

_SHOWN = 4  # Values or names in one message.
_MOST_CLASSES = 100  # In one mask. The busiest scenes of ADE20K have about 30.
_TRAINING_FLAG = "--config.data.label_map"
_SCORING_FLAG = "--label_map"


def check_labels(pairs: list[Pair], labels: Labels, findings: Findings, *, training: bool) -> set[Pair]:
    """Adds findings on the masks' values, and returns the pairs that hold a label outside the classes."""
    stray = {}
    for pair in pairs:
        classes = labels.lookup(pair.values, pair.palette)
        unknown = classes == UNKNOWN
        present = len(np.unique(classes))
        if unknown.any():
            stray[pair] = list_values(pair.values[unknown], pair.counts[unknown])
            reason = f"it has {stray[pair]}, outside {expected(labels)}."
            findings.problems.append(Finding(pair.sample.mask, "label out of range", reason, pair.sample.where))
        elif not pair.counts.size:
            reason = "every pixel has no data, so it counts for nothing."
            findings.warnings.append(Finding(pair.sample.image, "image without data", reason, pair.sample.where))
        elif (classes == VOID).all():
            _warn(findings, pair, "all-ignored mask", "every pixel is ignored, so it counts for nothing.")
        elif pair.lossy and not labels.by_colour:
            _warn(findings, pair, "JPEG mask", "JPEG changes labels along edges. Export it again as a PNG.")
        elif present > _MOST_CLASSES and not pair.sample.shapes:
            reason = f"it has {present} labels, as a grey photograph would. In a pair, the image comes first."
            _warn(findings, pair, "mask like a photograph", reason)
    flag = _TRAINING_FLAG if training else _SCORING_FLAG
    if stray:
        first, values = next(iter(stray.items()))
        where = f" ({first.sample.where})" if first.sample.where else ""
        lines = [
            f"{len(stray):,} of {count(len(pairs), 'mask')} hold labels outside {expected(labels)}.",
            f"first: {first.sample.mask}{where} has {values}",
            *_likely_fix(pairs, list(stray), labels, flag, training),
        ]
        findings.refusals.append("\n  ".join(lines))
    else:
        _check_foreground(pairs, labels, findings, flag)
    _check_palettes(pairs, labels, findings, flag)
    return set(stray)


def check_images(splits: dict[str, list[Pair]], findings: Findings, *, as_rgb: bool = True) -> None:
    """Warns of images that repeat, within a split or across splits, and of those that reading would spoil."""
    seen: dict[str, tuple[str, Pair]] = {}
    for split, pairs in splits.items():
        for pair in pairs:
            image = pair.sample.image
            where = pair.sample.where
            first_split, first = seen.setdefault(pair.digest, (split, pair))
            other = first.sample.where if first.sample.image == image and first.sample.where else first.sample.image
            if first_split != split:
                reason = f"it is in {split} and also in {first_split} ({other}), which flatters the scores."
                findings.warnings.append(Finding(image, "train/dev overlap", reason, where))
            elif first is not pair:
                findings.warnings.append(Finding(image, "duplicate", f"it is the same image as {other}.", where))
            findings.warnings += [Finding(image, kind, reason, where) for kind, reason in _doubts(pair, as_rgb)]


def _doubts(pair: Pair, as_rgb: bool) -> Iterator[tuple[str, str]]:
    """The kind and the reason of each warning about one image."""
    if pair.dim and as_rgb:
        yield "dark 16-bit image", DIM
    if pair.measured_alpha:
        every = ",".join(map(str, range(1, pair.form.bands + 2)))
        reason = f"its last band is tagged as alpha, so it is dropped. If it is a measurement, add --bands={every}."
        yield "dropped band", reason
    if pair.unmarked:
        reason = f"it holds {pair.unmarked:g}. If that means no data, add --config.data.no_data={pair.unmarked:g}."
        yield "unmarked no-data", reason


def class_pixels(pairs: Iterable[Pair], labels: Labels) -> np.ndarray:
    """(classes,) int64: how many pixels each class has."""
    pixels = np.zeros(len(labels.names), np.int64)
    for pair in pairs:
        if labels.multi_label:
            for layer in pair.layers:
                pixels[layer.number] += layer.counts[labels.lookup(layer.values, layer.palette) == 1].sum()
        else:
            classes = labels.lookup(pair.values, pair.palette)
            np.add.at(pixels, classes[classes >= 0], pair.counts[classes >= 0])
    return pixels


def labelled_pixels(pairs: Iterable[Pair], labels: Labels) -> int:
    """Those that are not ignored. If classes overlap, a pixel that one class's mask ignores still counts."""
    if labels.multi_label:
        return sum(int(pair.counts[pair.values == 0].sum()) for pair in pairs)
    return int(class_pixels(pairs, labels).sum())


def check_classes(pairs: list[Pair], labels: Labels, findings: Findings, source: str, *, training: bool) -> None:
    """Refuses a split with nothing to learn or score, and warns of classes that training will never see."""
    pixels = class_pixels(pairs, labels)
    present = pixels > 0
    labelled = pixels.sum() / max(sum(pair.counts.sum() for pair in pairs), 1)
    if pairs and not any(pair.counts.size for pair in pairs):
        findings.refusals.append(
            f"every pixel of every image for {source} has no data; first: {pairs[0].sample.image}\n"
            "  If one band is empty, as all NaN, pick the others with --bands."
        )
    elif pairs and not present.any():
        findings.refusals.append(
            f"every pixel of every mask in {source} is ignored; first: {pairs[0].sample.mask}\n"
            "  Use a split that has labels, or check --ignore_index and the label map."
        )
    elif 0 < labelled < 1 / 2:
        reason = f"{1 - labelled:.0%} of the pixels are ignored. If that is not meant, check the label map."
        findings.warnings.append(Finding(source, "mostly ignored", reason))
    absent = [name for n, name in enumerate(labels.names) if not present[n] and n != labels.ignore_index]
    if training and present.any() and absent:
        reason = f"{len(absent)} of {len(present)} classes never occur, so they can't be learned: "
        shown = ", ".join(absent[:20]) + (", ..." if len(absent) > 20 else ".")
        findings.warnings.append(Finding(source, "absent classes", reason + shown))


def expected(labels: Labels) -> str:
    """What a mask may hold, to follow the word "outside"."""
    if labels.by_colour:
        return "the colour table"
    table = labels.table or {number: number for number in range(len(labels.names))}
    values = sorted(value for value, to in table.items() if to != VOID)
    if values != list(range(values[0], values[-1] + 1)):
        return "the label map"
    return f"{values[0]}..{values[-1]} (and not the ignore label {labels.ignore_index})"


def list_values(values: np.ndarray, counts: np.ndarray) -> str:
    """`24 (1,904 pixels), 26 (60,212 pixels)`: the commonest few."""
    shown = np.sort(np.argsort(-counts, kind="stable")[:_SHOWN])
    text = ", ".join(f"{show_value(int(values[i]))} ({count(int(counts[i]), 'pixel')})" for i in shown)
    return text + (" and more" if len(values) > _SHOWN else "")


def _warn(findings: Findings, pair: Pair, kind: str, reason: str) -> None:
    findings.warnings.append(Finding(pair.sample.mask or pair.sample.image, kind, reason, pair.sample.where))


def _likely_fix(pairs: list[Pair], stray: list[Pair], labels: Labels, flag: str, training: bool) -> list[str]:
    """Lines of advice for the `stray` pairs, whose masks hold values that are no class."""
    pixels = pixels_by_value(pairs)
    classes = len(labels.names)
    unknown: set[int] = set()
    for pair in stray:
        unknown.update(pair.values[labels.lookup(pair.values, pair.palette) == UNKNOWN].tolist())
    highest = max(unknown)
    coloured = any(map(is_colour, unknown))
    if all(pair.lossy for pair in stray):
        fix = "These masks are JPEG files, and JPEG blurs labels into other values. Export them again as PNG."
        if coloured:
            return [
                fix,
                "If they are the photographs, the pairs are the wrong way round: the image comes first.",
            ]
        return [fix, f"If they are black and white, add {flag}=threshold."]
    if labels.by_colour:
        return ["Add those colours to the table (name a row `void` to ignore it), or export without smoothing."]
    if coloured:
        return [
            f"These masks are colour-coded. Add {flag}=FILE, with a line such as `road 128 64 128` a class.",
            "If they are the photographs, the pairs are the wrong way round: the image comes first.",
        ]
    if look_smoothed(pairs):
        fixes = [f"These look like black and white masks with smoothed edges. Add {flag}=threshold."]
        if training and classes != 2:
            fixes.append("That map has 2 classes, so leave out --num_classes.")
        return fixes
    if look_like_label_ids(pixels) or (classes == 19 and len(unknown) > 1 and unknown <= set(range(19, 34))):
        fixes = [f"These look like Cityscapes label ids, not train ids. Add {flag}=cityscapes."]
        if training and classes != 19:
            fixes.append("That map has 19 classes, so leave out --num_classes.")
        elif training:
            fixes.append(f"If every value is a class of your own, add --num_classes={highest + 1}.")
        return fixes
    if pixels.keys() <= {0, 0xFF, 0xFFFF} and classes == 2:
        return [f"These look like binary masks with {highest} as the foreground. Add {flag}=binary."]
    fixes = []
    if unknown == {classes} and labels.table is None:
        fixes.append(f"If 0 means void and the classes are 1..{classes}, add {flag}=zero_is_void.")
    if (training or classes == 2) and len(unknown) > 1 and pixels[0] and pixels[255] and highest <= 255:
        fixes.append(f"If they are black and white with smoothed edges, add {flag}=threshold.")
    if not training:
        return [*fixes, f"The model has {classes} classes. If these masks number them otherwise, add {flag}."]
    if len(unknown) == 1:
        fixes.append(f"If {highest} marks pixels to leave out, add --ignore_index={highest}.")
    if highest >= classes:
        unmapped = f" {flag}=none" if labels.table else ""
        fixes.append(f"If the classes run up to {highest}, add --num_classes={highest + 1}{unmapped}.")
    if len(pixels) < highest / 4:
        fixes.append(f"If grey levels stand for classes, add {flag}=FILE, with lines such as `road 90 90 90`.")
    return fixes or ["Mend those masks: labels can't be negative."]


def _check_foreground(pairs: list[Pair], labels: Labels, findings: Findings, flag: str) -> None:
    """Black and white masks are in range when 255 is ignored, and would train on the background alone."""
    if len(labels.names) != 2 or labels.by_colour or labels.lookup(np.array([0, 255])).tolist() != [0, VOID]:
        return
    white = [pair for pair in pairs if pair.values.tolist() == [0, 255]]
    if pixels_by_value(pairs).keys() == {0, 255}:
        first = next(pair for pair in white + pairs if 255 in pair.values)
        findings.refusals.append(
            "the masks hold only 0 and 255. As 255 is the ignore label, the foreground would be ignored.\n"
            f"  first: {first.sample.mask} has {list_values(first.values, first.counts)}\n"
            f"  Add {flag}=binary, which reads 255 as class 1."
        )
    elif not any({1, 255} <= set(pair.values.tolist()) for pair in pairs):
        for pair in white:
            reason = f"it holds 0 and 255 where others hold 0 and 1. If 255 is foreground, add {flag}=binary."
            _warn(findings, pair, "ignored foreground", reason)


def _check_palettes(pairs: list[Pair], labels: Labels, findings: Findings, flag: str) -> None:
    """A PNG optimiser gives each file a palette of its own, and then the indices mean nothing."""
    seen: dict[int, tuple[int, Pair]] = {}
    for pair in pairs:
        if pair.palette is None or labels.by_colour:
            continue
        for index, colour in zip(pair.values.tolist(), pair.palette[pair.values].tolist(), strict=True):
            first_colour, first = seen.setdefault(index, (colour, pair))
            if colour != first_colour:
                reason = (
                    f"index {index} is {show_value(colour)} here but {show_value(first_colour)} in "
                    f"{first.sample.mask}. Keel reads the indices; to go by colour, add {flag}=FILE."
                )
                _warn(findings, pair, "palettes disagree", reason)
                break
