"""The checked images that a run has no masks for: those of a folder, and those whose masks it sets aside."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from common.data.findings import Finding, Findings
from common.io.errors import Refusal
from segmentation.data import reading
from segmentation.datasets import checks, walking
from segmentation.datasets.sample import Sample
from segmentation.datasets.survey import Pair, survey
from segmentation.images.bands import Bands
from segmentation.images.files import SUFFIXES
from segmentation.images.shapes import Drawing


def keep_labelled(pairs: list[Pair], images: int) -> tuple[list[Pair], list[Pair]]:
    """(labelled, the rest), chosen by the images' bytes: so alike for any seed, and copies stay on one side."""
    kept = set(sorted({pair.digest for pair in pairs})[: images or None])
    return [pair for pair in pairs if pair.digest in kept], [pair for pair in pairs if pair.digest not in kept]


def check_folder(
    folder: str, bands: Bands, masks: Iterable[str], findings: Findings, max_unusable: float
) -> list[Pair]:
    """The images under `folder` that a model of these `bands` can take. What is wrong with others joins `findings`.

    `masks` are the data set's own, which would otherwise pass for grey images.
    """
    paths = _images_under(folder)
    known_masks = set(map(os.path.realpath, filter(None, masks)))
    problems = []
    samples = []
    no_shapes = Drawing([]).to_text()  # With this in place of a mask, the survey opens only the image.
    for path in paths:
        if os.path.realpath(path) in known_masks:
            reason = "it is one of the data set's masks. Give --unlabelled a folder that has only images."
            problems.append(Finding(path, "mask among the unlabelled images", reason))
        else:
            samples.append(Sample(path, "", shapes=no_shapes))
    pairs, unreadable = survey(samples, "Checking unlabelled", bands)
    pairs, misfits = reading.fitting(bands, pairs, training=True)
    empty = [
        Finding(p.sample.image, "image without data", "every pixel has no data.") for p in pairs if not p.counts.size
    ]
    problems += unreadable + misfits + empty
    findings.problems += problems
    findings.limit_unusable(folder, problems, len(paths), max_unusable)
    usable = [pair for pair in pairs if pair.counts.size]
    checks.check_images({"unlabelled": usable}, findings, as_rgb=not bands.form)
    return [dataclasses.replace(pair, sample=dataclasses.replace(pair.sample, shapes="")) for pair in usable]


def warn_of_dev_images(unlabelled: list[Pair], dev: list[Pair], findings: Findings) -> None:
    dev_images = {pair.digest: pair.sample.image for pair in dev}
    for pair in unlabelled:
        if pair.digest in dev_images:
            reason = f"it is also a dev image ({dev_images[pair.digest]}), which flatters the scores. Take it out."
            findings.warnings.append(Finding(pair.sample.image, "unlabelled/dev overlap", reason))


def _images_under(folder: str) -> list[str]:
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise Refusal(f"--unlabelled names {folder}, which is no folder. Give a folder of images.")
    names = walking.pictures(root)
    if not names:
        raise Refusal(f"--unlabelled names {folder}, which has no images. Keel reads {', '.join(SUFFIXES)}.")
    return [str(root / name) for name in names]
