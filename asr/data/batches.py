"""Speech batches: clips of similar duration, padded to one of a few shapes.

A row has `features` (frames, bins) and `labels` (labels,), each padded with zeros at the end, and their true lengths
`frames` and `label_count`. For CR-CTC, `second_view` is the features under other masks. In training it also has the
manifest's extra fields, and the arrays that a user's transforms add.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr.audio.features import Frontend
from asr.augment.effects import Effects
from asr.augment.masking import SPEC_AUGMENT, spec_augment
from asr.corpus import Utterance
from asr.data import shuffling
from asr.data.buckets import fit_buckets, given_buckets
from asr.data.extras import ExtraFields
from asr.data.transforms import Transformed, Transforms, probe_draws
from asr.text.vocabulary import Vocabulary
from common.data import sampling
from common.data.plans import Plan, Row
from common.io.errors import BadFile

_NO_EFFECTS = Effects()
_NO_FIELDS = ExtraFields()
_EVAL_SECONDS = 120  # Of padded audio on each device, unless one clip is longer.
_EVAL_ROWS = 16
_WORTH_MORE_BUCKETS = 2 * 3600  # Seconds of audio, from which less padding repays more compiling.
_SHORTEST_SECONDS = 0.5  # Advice to train on shorter clips than this would be of no use.


class Clip(NamedTuple):
    """An utterance as one batch plays it."""

    utterance: Utterance
    frames: int  # At that speed, and before a user's transforms.
    speed: float = 1.0

    @property
    def file(self) -> str:
        return self.utterance.file


@dataclasses.dataclass(frozen=True)
class ClipReader:
    """audio -> speed and effects -> a user's transforms -> features -> SpecAugment."""

    frontend: Frontend
    vocabulary: Vocabulary
    masks: Mapping[str, Any]  # For SpecAugment. Empty in evaluation.
    effects: Effects = _NO_EFFECTS
    two_views: bool = False
    transforms: Transforms | None = None  # None if there are neither transforms nor extra fields.
    fields: ExtraFields = _NO_FIELDS

    def __call__(self, clip: Clip, rng: np.random.Generator) -> Row:
        if self.transforms:
            transformed = self.transform(clip, rng)
            features = self._features(clip, transformed.example["samples"])
            labels = transformed.example["labels"]
            extra = self.transforms.extra_arrays(transformed, len(features))
        else:
            features = self.hear(clip, rng)
            labels = self._labels(clip)
            extra = {}
        row = _row(self.mask(features, clip, rng), len(features), labels, len(labels))
        if self.two_views:
            row["second_view"] = self.mask(features, clip, rng)
        return row | extra

    def hear(self, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        """The (frames, bins) features of the audio alone, with no SpecAugment."""
        if self.transforms:
            return self._features(clip, self.transform(clip, rng, transcribed=False).example["samples"])
        return self._features(clip, self._play(clip, rng))

    def mask(self, features: np.ndarray, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        if not self.masks:
            return features
        return spec_augment(features, clip.utterance.duration / clip.speed, rng, **self.masks)

    def transform(self, clip: Clip, rng: np.random.Generator, transcribed: bool = True) -> Transformed:
        assert self.transforms
        samples = self._play(clip, rng)
        example = {"samples": samples, "labels": self._labels(clip), "text": clip.utterance.text, "file": clip.file}
        if transcribed:
            example |= self.fields.arrays(clip.utterance)
        return self.transforms.run(example, rng)

    def room(self, frames: Any) -> Any:
        """The frames that a clip of so many may have after the transforms."""
        return self.transforms.room(frames) if self.transforms else frames

    def readable(self, clips: Sequence[Clip]) -> list[Clip]:
        """To try the transforms on. A file that has broken since the check is the loader's to report."""
        kept = []
        for clip in clips:
            try:
                self._play(clip, np.random.default_rng(0))
            except BadFile:
                continue
            kept.append(clip)
        return kept

    def _play(self, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        fault = clip.utterance.fault
        if fault:
            raise BadFile(clip.file, fault.kind, fault.reason)
        rate = self.frontend.sample_rate
        samples = self.effects.play(clip.utterance, rate, clip.speed, rng)
        if abs(self.frontend.frames(len(samples) / rate) - clip.frames) > 2 + 0.01 * clip.frames:
            raise BadFile(clip.file, "changed", "its duration is no longer the one that was checked.")
        return samples

    def _features(self, clip: Clip, samples: np.ndarray) -> np.ndarray:
        return self.frontend(samples)[: self.room(clip.frames)]

    def _labels(self, clip: Clip) -> np.ndarray:
        return np.array(self.vocabulary.encode(clip.utterance.text), np.int32)


class _Bucketed:
    """What training and evaluation share: the padded lengths, and the plan of a batch."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        reader: ClipReader,
        buckets: int | Sequence[int],
        speeds: Sequence[float] = (1.0,),
    ) -> None:
        """`buckets` is how many to fit, or their frames. `speeds` span those that a clip may be played at."""
        self._utterances = utterances
        self._frontend = reader.frontend
        self._speeds = speeds
        # (speeds, utterances)
        frames = [[self._frontend.frames(one.duration / speed) for one in utterances] for speed in speeds]
        self._frames = reader.room(np.array(frames))
        self._shortest = self._frames.min(0)
        # A faulty reference is only counted, so its text, which may be of any length, needs no room.
        self._label_counts = np.array(
            [0 if one.fault else len(reader.vocabulary.split(one.text)) for one in utterances]
        )
        if not buckets:
            buckets = 8 if sum(one.duration for one in utterances) > _WORTH_MORE_BUCKETS else 4
        if isinstance(buckets, int):
            self.edges = fit_buckets(self._frames.ravel(), buckets)
        else:
            self.edges = given_buckets(self._frames.ravel(), buckets)

        self.reader = self._probed(reader)
        self.load: Callable[[Clip, np.random.Generator], Row] = self.reader
        self._blanks = [self._blank(edge) for edge in self.edges]

    def _probed(self, reader: ClipReader) -> ClipReader:
        """Tries the transforms on clips from the shortest to the longest, to learn what they add."""
        if not (reader.transforms and reader.transforms.pieces):
            return reader
        by_length = np.argsort(self._shortest, kind="stable")
        examples = [*by_length[np.linspace(0, len(by_length) - 1, 6).astype(int)]]
        examples += [self._label_counts.argmin(), self._label_counts.argmax()]
        speeds = min(self._speeds), max(self._speeds)
        clips = reader.readable([self._clip(example, speed) for example in examples for speed in speeds])
        if not clips:
            return reader
        transforms = reader.transforms.probed(probe_draws(clips, reader.transform))
        for transformed in probe_draws(clips, reader.transform):
            transforms.extra_arrays(transformed, transformed.example["frames"])
        return dataclasses.replace(reader, transforms=transforms)

    def _blank(self, frames: int) -> Row:
        labels = self._label_counts[self._shortest <= frames].max(initial=0) // 8 * 8 + 8
        silence = np.broadcast_to(np.float32(0), (frames, self._frontend.bins))
        row = _row(silence, 0, np.zeros(labels, np.int32), 0)
        if self.reader.two_views:
            row["second_view"] = silence
        if self.reader.transforms:
            row |= self.reader.transforms.blank(frames, labels)
        return row

    def _plan(self, examples: np.ndarray, speeds: np.ndarray, rows: Sequence[int]) -> Plan:
        """`rows` has a number for each bucket."""
        clips = [self._clip(int(example), float(speed)) for example, speed in zip(examples, speeds, strict=True)]
        longest = self.reader.room(max(clip.frames for clip in clips))
        bucket = int(np.searchsorted(self.edges, longest))
        return Plan(clips, rows[bucket], self._blanks[bucket])

    def _clip(self, example: int, speed: float) -> Clip:
        utterance = self._utterances[example]
        return Clip(utterance, self._frontend.frames(utterance.duration / speed), speed)


class TrainingBatches(_Bucketed):
    def __init__(
        self,
        sets: Sequence[Sequence[Utterance]],
        frontend: Frontend,
        vocabulary: Vocabulary,
        *,
        weights: Sequence[float],
        batch_size: int,
        buckets: int | Sequence[int],
        sortagrad: bool,
        augment: Mapping[str, Any],
        seed: int,
        batch_seconds: float = 0.0,
        shuffle: str = "buckets",
        effects: Effects = _NO_EFFECTS,
        two_views: bool = False,
        transforms: Transforms | None = None,
        fields: ExtraFields = _NO_FIELDS,
    ) -> None:
        """`augment` is `config.augment`. `transforms` must be given with any extra `fields`, and have their layouts."""
        masks = {name: augment[name] for name in SPEC_AUGMENT}
        reader = ClipReader(frontend, vocabulary, masks, effects, two_views, transforms, fields)
        slowest, fastest = effects.speed_range
        speeds = np.unique(np.outer(augment["speeds"], np.linspace(slowest, fastest, 5))).tolist()
        super().__init__([utterance for one in sets for utterance in one], reader, buckets, speeds)

        self._recipe_speeds = np.array(augment["speeds"])
        self._effects = effects
        self._paddle_shuffle = shuffling.ORDERS.get(shuffle)
        self._sizes = [len(one) for one in sets]
        self._weights = weights
        self._batch_size = batch_size
        self._sortagrad = sortagrad
        self._seed = seed
        self._by_duration = bool(batch_seconds)
        self._rows, self.global_batch = self._batch_sizes(batch_seconds)
        varies = batch_seconds or self._paddle_shuffle is shuffling.batch_shuffle_clipped
        self._epochs = sampling.Epochs(self._deal, steady=not varies)

        self.shapes = [Plan((), rows, blank) for rows, blank in zip(self._rows, self._blanks, strict=True)]
        self.largest = self._blanks[-1]
        self.most_micro_batches = self._rows[0]
        if not batch_seconds:
            self.most_micro_batches = min(len(self._utterances) // len(self), self._rows[0])

    def __len__(self) -> int:
        return len(self._epochs)

    def plan(self, index: int) -> Plan:
        examples, speeds = self._epochs[index].T
        return self._plan(examples, speeds, self._rows)

    def shrink(self, row: Row, scale: float) -> Row:
        frames = int(scale * len(row["features"])) // 8 * 8
        return self._blank(max(frames, self.reader.room(self._frontend.frames(_SHORTEST_SECONDS))))

    def describe(self, row: Row) -> str:
        return f"{len(row['features']) * self._frontend.hop / self._frontend.sample_rate:.1f} s"

    def flag(self, row: Row) -> str:
        """Allows for the slowest speed, and for a bucket being a little longer than its clips."""
        frames = 0.99 * len(row["features"]) - 9
        if self.reader.transforms:
            frames = self.reader.transforms.without_room(frames)
        seconds = frames * self._frontend.hop / self._frontend.sample_rate
        return f"--max_duration={math.floor(10 * seconds * min(self._speeds)) / 10:g}"

    def _batch_sizes(self, batch_seconds: float) -> tuple[list[int], str]:
        """The rows of each bucket's batches, and the same in words."""
        size = len(self._utterances)
        wanted = self._batch_size
        if batch_seconds:
            rows = np.clip(self._frontend.frames(batch_seconds) // self.edges, 1, size).tolist()
            return rows, f"{rows[-1]} to {rows[0]} clips, to fill {batch_seconds:g} s"
        if self._paddle_shuffle:
            words = f"{wanted}, but the set has only {size}" if size < wanted else f"{wanted}"
            return [min(wanted, size)] * len(self.edges), words
        return [sampling.largest_batch(size, wanted)] * len(self.edges), sampling.describe_batch(size, wanted)

    def _deal(self, epoch: int) -> list[np.ndarray]:
        """An epoch's batches, each as rows of (utterance, speed)."""
        rng = sampling.epoch_rng(self._seed, epoch)
        examples = sampling.epoch_examples(self._sizes, self._weights, self._seed, epoch)
        speeds = self._recipe_speeds[rng.integers(len(self._recipe_speeds), size=len(examples))]
        speeds = speeds * self._effects.draw_speeds(len(examples), rng)
        frames = np.array([self._clip(*one).frames for one in zip(examples.tolist(), speeds.tolist(), strict=True)])
        clips = np.stack([examples, speeds], 1)
        shortest_first = self._sortagrad and epoch == 0
        if self._paddle_shuffle and shortest_first:
            return shuffling.in_turn(clips[np.argsort(frames, kind="stable")], self._batch_size)
        if self._paddle_shuffle:
            return [clips[places] for places in self._paddle_shuffle(frames, self._batch_size, rng)]

        # A stable sort by bucket keeps the shuffle inside each one.
        buckets = np.searchsorted(self.edges, self.reader.room(frames))
        order = np.argsort(frames if shortest_first else buckets, kind="stable")
        clips = clips[order]
        if self._by_duration:
            groups = [(clips[buckets[order] == bucket], self._rows[bucket]) for bucket in np.unique(buckets)]
        else:
            groups = [(clips, self._batch_size)]
        batches = [batch for group in groups for batch in sampling.deal(*group)]
        if shortest_first:
            return batches
        return [batches[number] for number in rng.permutation(len(batches))]


class EvaluationBatches(_Bucketed):
    """Each utterance once, with no augmentation."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        frontend: Frontend,
        vocabulary: Vocabulary,
        buckets: int,
        devices: int,
        share: float = 1.0,
    ) -> None:
        """`share` scales the batch size down."""
        super().__init__(utterances, ClipReader(frontend, vocabulary, {}), buckets)
        bucket_of = np.searchsorted(self.edges, self._frames[0])
        self._batches = []
        self._rows = []
        for bucket, edge in enumerate(self.edges):
            members = np.flatnonzero(bucket_of == bucket)
            on_each_device = min(frontend.frames(_EVAL_SECONDS) // edge, _EVAL_ROWS)
            rows = devices * max(int(share * on_each_device), 1)
            self._batches += sampling.deal(members, rows)
            self._rows.append(sampling.largest_batch(len(members), rows))

    def __len__(self) -> int:
        return len(self._batches)

    def plan(self, index: int) -> Plan:
        examples = self._batches[index]
        return self._plan(examples, np.ones(len(examples)), self._rows)


def _row(features: np.ndarray, frames: int, labels: np.ndarray, label_count: int) -> Row:
    return {
        "features": features,
        "labels": labels,
        "frames": np.array(frames, np.int32),
        "label_count": np.array(label_count, np.int32),
    }
