"""Batches of three streams: beside its paired clip, each row has a clip with no text and a sentence with no audio.

The clip is `sound`, with `sound_frames`. For a teacher it is also `clean`, with `clean_frames`: the same with no masks.
The sentence is `sentence`, with `sentence_count`. Batches before the `start` step have neither.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asr.corpus import Utterance
from asr.data.batches import Clip, ClipReader, TrainingBatches
from common.data.plans import Plan, Row

_DRAWS = 2**32 - 3  # Keeps these apart from the draws of `common.data.sampling`.


class Bundle(NamedTuple):
    paired: Clip
    sound: Clip | None = None
    sentence: str = ""

    @property
    def file(self) -> str:
        return self.paired.file + (f" with {self.sound.file}" if self.sound else "")


@dataclasses.dataclass(frozen=True)
class BundleReader:
    clips: ClipReader
    for_teacher: bool
    maskings: int

    def __call__(self, bundle: Bundle, rng: np.random.Generator) -> Row:
        row = self.clips(bundle.paired, rng)
        if bundle.sound:
            sound = clean = self.clips.hear(bundle.sound, rng)
            for _ in range(self.maskings):
                sound = self.clips.mask(sound, bundle.sound, rng)
            row |= _clip("sound", sound, len(sound)) | (_clip("clean", clean, len(clean)) if self.for_teacher else {})
        if bundle.sentence:
            labels = np.array(self.clips.vocabulary.encode(bundle.sentence), np.int32)
            row |= _sentence(labels, len(labels))
        return row


class _Strata:
    """A stream's examples from short to long, cut into one part for each bucket of the paired clips.

    The parts are as large as the buckets' shares of the rows. So examples are drawn about equally often, short ones
    go with short paired clips, and three streams need no more shapes than one.
    """

    def __init__(self, lengths: Sequence[int], shares: np.ndarray) -> None:
        order, cuts = np.argsort(lengths, kind="stable"), np.cumsum([0, *shares]) / shares.sum() * len(lengths)
        starts, ends = np.minimum(cuts[:-1].round(), len(lengths) - 1).astype(int), cuts[1:].round().astype(int)
        self._parts = [order[start : max(end, start + 1)] for start, end in zip(starts, ends, strict=True)]
        self.sizes = [-(-lengths[part[-1]] // 8) * 8 for part in self._parts] if lengths else []

    def draw(self, bucket: int, rows: int, rng: np.random.Generator) -> list[int]:
        part = self._parts[bucket]
        return rng.choice(part, rows, replace=len(part) < rows).tolist()


class StreamBatches:
    """An epoch is one of the paired clips. The other streams are drawn afresh at each step, from (seed, step)."""

    def __init__(
        self,
        paired: TrainingBatches,
        sounds: Sequence[Utterance],
        sentences: Sequence[str],
        *,
        start: int,
        speeds: Sequence[float],
        for_teacher: bool,
        maskings: int,
        seed: int,
    ) -> None:
        self._paired, self._sounds, self._sentences = (
            paired,
            [dataclasses.replace(one, text="") for one in sounds],
            sentences,
        )
        self._start, self._speeds, self._seed = start, speeds, seed
        self.load, self._frontend = BundleReader(paired.reader, for_teacher, maskings), paired.reader.frontend
        shares = np.zeros(len(paired.shapes))
        for plan in map(paired.plan, range(len(paired), 2 * len(paired))):  # The first epoch may be sorted.
            shares[self._bucket(plan)] += len(plan.items)
        self._by_frames = _Strata([self._frontend.frames(one.duration / min(speeds)) for one in sounds], shares)
        self._by_labels = _Strata([len(paired.reader.vocabulary.split(text)) for text in sentences], shares)
        none = [0] * len(shares)
        sizes = zip(paired.shapes, self._by_frames.sizes or none, self._by_labels.sizes or none, strict=True)
        self.shapes = [shape._replace(blank=self._blank(shape.blank, *more)) for shape, *more in sizes]
        self.largest = self.shapes[-1].blank
        self.global_batch = f"{paired.global_batch}, and from step {start + 1:,} as many of each unpaired kind"
        self.most_micro_batches = paired.most_micro_batches

    def __len__(self) -> int:
        return len(self._paired)

    def plan(self, index: int) -> Plan:
        plan = self._paired.plan(index)
        if index < self._start:
            return plan._replace(items=[Bundle(clip) for clip in plan.items])
        bucket, rows, rng = self._bucket(plan), len(plan.items), np.random.default_rng([self._seed, _DRAWS, index])
        sounds: Sequence[Clip | None] = [None] * rows
        sentences = [""] * rows
        if self._sounds:
            sounds = [self._played(number, rng) for number in self._by_frames.draw(bucket, rows, rng)]
        if self._sentences:
            sentences = [self._sentences[number] for number in self._by_labels.draw(bucket, rows, rng)]
        return self.shapes[bucket]._replace(items=list(map(Bundle, plan.items, sounds, sentences)))

    def shrink(self, row: Row, scale: float) -> Row:
        """Both kinds of clip come under one --max_duration, so only those over it are cut."""
        longest = self._paired.shrink(self._longest(row), scale)
        frames, labels = len(longest["features"]), len(row.get("sentence", ()))
        paired = longest if frames < len(row["features"]) else row
        return self._blank(paired, min(frames, len(row.get("sound", ()))), labels and max(int(scale * labels), 8))

    def describe(self, row: Row) -> str:
        labels = f" with a sentence of {len(row['sentence'])} labels" if "sentence" in row else ""
        return self._paired.describe(self._longest(row)) + labels

    def flag(self, row: Row) -> str:
        labels = f" --config.unpaired.max_labels={len(row['sentence']) // 8 * 8}" if "sentence" in row else ""
        return self._paired.flag(self._longest(row)) + labels

    def _longest(self, row: Row) -> Row:
        return {"features": max(row["features"], row.get("sound", row["features"]), key=len)}

    def _bucket(self, plan: Plan) -> int:
        return int(np.searchsorted(self._paired.edges, len(plan.blank["features"])))

    def _played(self, number: int, rng: np.random.Generator) -> Clip:
        sound, speed = self._sounds[number], float(rng.choice(self._speeds))
        return Clip(sound, self._frontend.frames(sound.duration / speed), speed)

    def _blank(self, paired: Row, frames: int, labels: int) -> Row:
        silence = np.broadcast_to(np.float32(0), (frames, self._frontend.bins))
        clips = _clip("sound", silence, 0) | (_clip("clean", silence, 0) if self.load.for_teacher else {})
        return paired | (clips if frames else {}) | (_sentence(np.zeros(labels, np.int32), 0) if labels else {})


def _clip(name: str, features: np.ndarray, frames: int) -> Row:
    return {name: features, f"{name}_frames": np.array(frames, np.int32)}


def _sentence(labels: np.ndarray, count: int) -> Row:
    return {"sentence": labels, "sentence_count": np.array(count, np.int32)}
