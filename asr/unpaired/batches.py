"""Batches of three streams: beside its paired clip, each row has untranscribed audio and a sentence with no audio.

The untranscribed audio's features are `sound`, with `sound_frames`. For a teacher they are also `clean`, with
`clean_frames`: the same without SpecAugment. The sentence's labels are `sentence`, with `sentence_count`.
Batches before the `start` step have none of these.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asr.corpus import Utterance
from asr.data.batches import Clip, ClipReader, TrainingBatches
from asr.data.transforms import probe_draws
from common.data.plans import Plan, Row

_DRAWS = 2**32 - 3  # Keeps these apart from the draws of `common.data.sampling`.


class Bundle(NamedTuple):
    """What one row is read from."""

    paired: Clip
    sound: Clip | None = None  # The untranscribed audio.
    sentence: str = ""

    @property
    def file(self) -> str:
        return f"{self.paired.file} with {self.sound.file}" if self.sound else self.paired.file


@dataclasses.dataclass(frozen=True)
class BundleReader:
    clips: ClipReader
    for_teacher: bool
    maskings: int  # How many times SpecAugment is applied to the untranscribed audio.

    def __call__(self, bundle: Bundle, rng: np.random.Generator) -> Row:
        row = self.clips(bundle.paired, rng)
        if bundle.sound:
            clean = self.clips.hear(bundle.sound, rng)
            masked = clean
            for _ in range(self.maskings):
                masked = self.clips.mask(masked, bundle.sound, rng)
            row |= _audio("sound", masked, len(masked))
            if self.for_teacher:
                row |= _audio("clean", clean, len(clean))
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
        order = np.argsort(lengths, kind="stable")
        cuts = np.cumsum([0, *shares]) / shares.sum() * len(lengths)
        starts = np.minimum(cuts[:-1].round(), len(lengths) - 1).astype(int)
        ends = cuts[1:].round().astype(int)
        self._parts = [order[start : max(end, start + 1)] for start, end in zip(starts, ends, strict=True)]
        # Each part's padded length. It is 0 for a stream with no examples.
        self.sizes = [-(-lengths[part[-1]] // 8) * 8 if lengths else 0 for part in self._parts]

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
        """`sounds` is the untranscribed audio. Any text that it has is dropped."""
        reader = paired.reader
        self._paired = paired
        self._untranscribed = [dataclasses.replace(one, text="") for one in sounds]
        self._sentences = sentences
        self._start = start
        self._speeds = speeds
        self._seed = seed
        self._frontend = reader.frontend
        self.load = BundleReader(reader, for_teacher, maskings)
        self._try_transforms(reader)

        shares = np.zeros(len(paired.shapes))
        for index in range(len(paired), 2 * len(paired)):  # The first epoch may be sorted.
            plan = paired.plan(index)
            shares[self._bucket(plan)] += len(plan.items)
        slowest = min(speeds)
        most_frames = [reader.room(self._frontend.frames(one.duration / slowest)) for one in sounds]
        self._by_frames = _Strata(most_frames, shares)
        self._by_labels = _Strata([len(reader.vocabulary.split(text)) for text in sentences], shares)
        self.shapes = [
            shape._replace(blank=self._blank(shape.blank, frames, labels))
            for shape, frames, labels in zip(paired.shapes, self._by_frames.sizes, self._by_labels.sizes, strict=True)
        ]
        self.largest = self.shapes[-1].blank
        self.global_batch = f"{paired.global_batch}, and from step {start + 1:,} as many of each unpaired kind"
        self.most_micro_batches = paired.most_micro_batches

    def __len__(self) -> int:
        return len(self._paired)

    def plan(self, index: int) -> Plan:
        plan = self._paired.plan(index)
        if index < self._start:
            return plan._replace(items=[Bundle(clip) for clip in plan.items])
        bucket = self._bucket(plan)
        rows = len(plan.items)
        rng = np.random.default_rng([self._seed, _DRAWS, index])
        clips: Sequence[Clip | None] = [None] * rows
        sentences = [""] * rows
        if self._untranscribed:
            clips = [self._played(number, rng) for number in self._by_frames.draw(bucket, rows, rng)]
        if self._sentences:
            sentences = [self._sentences[number] for number in self._by_labels.draw(bucket, rows, rng)]
        return self.shapes[bucket]._replace(items=list(map(Bundle, plan.items, clips, sentences)))

    def shrink(self, row: Row, scale: float) -> Row:
        """Both kinds of clip come under one --max_duration, so only those over it are cut."""
        longest = self._paired.shrink(self._longest(row), scale)
        frames = len(longest["features"])
        paired = longest if frames < len(row["features"]) else row
        labels = max(int(scale * len(row["sentence"])), 8) if "sentence" in row else 0
        return self._blank(paired, min(frames, len(row.get("sound", ()))), labels)

    def describe(self, row: Row) -> str:
        labels = f" with a sentence of {len(row['sentence'])} labels" if "sentence" in row else ""
        return self._paired.describe(self._longest(row)) + labels

    def flag(self, row: Row) -> str:
        labels = f" --config.unpaired.max_labels={len(row['sentence']) // 8 * 8}" if "sentence" in row else ""
        return self._paired.flag(self._longest(row)) + labels

    def _try_transforms(self, reader: ClipReader) -> None:
        """A user's transforms would otherwise first meet audio with no labels when the unpaired data starts."""
        if not (reader.transforms and reader.transforms.pieces and self._untranscribed):
            return
        durations = [one.duration for one in self._untranscribed]
        rng = np.random.default_rng(0)
        clips = reader.readable([self._played(int(pick(durations)), rng) for pick in (np.argmin, np.argmax)])
        if clips:
            for _ in probe_draws(clips, lambda clip, rng: reader.transform(clip, rng, transcribed=False)):
                pass

    def _longest(self, row: Row) -> Row:
        return {"features": max(row["features"], row.get("sound", row["features"]), key=len)}

    def _bucket(self, plan: Plan) -> int:
        return int(np.searchsorted(self._paired.edges, len(plan.blank["features"])))

    def _played(self, number: int, rng: np.random.Generator) -> Clip:
        utterance = self._untranscribed[number]
        speed = float(rng.choice(self._speeds))
        return Clip(utterance, self._frontend.frames(utterance.duration / speed), speed)

    def _blank(self, paired: Row, frames: int, labels: int) -> Row:
        row = dict(paired)
        if frames:
            silence = np.broadcast_to(np.float32(0), (frames, self._frontend.bins))
            row |= _audio("sound", silence, 0)
            if self.load.for_teacher:
                row |= _audio("clean", silence, 0)
        if labels:
            row |= _sentence(np.zeros(labels, np.int32), 0)
        return row


def _audio(name: str, features: np.ndarray, frames: int) -> Row:
    return {name: features, f"{name}_frames": np.array(frames, np.int32)}


def _sentence(labels: np.ndarray, count: int) -> Row:
    return {"sentence": labels, "sentence_count": np.array(count, np.int32)}
