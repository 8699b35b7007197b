"""Speech batches: clips of like duration, padded to one of a few shapes.

A row has `features` (frames, bins) and `labels` (labels,), each padded with zeros at the end, and
their true lengths `frames` and `label_count`. For CR-CTC, `second_view` is the features under other masks.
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
from asr.data import shuffling as orders
from asr.data.buckets import fit_buckets, given_buckets
from asr.text.vocabulary import Vocabulary
from common.data import sampling
from common.data.plans import Plan, Row
from common.io.errors import BadFile

_NO_EFFECTS = Effects()
_EVAL_SECONDS = 120  # Of padded audio on each device, unless one clip is longer.
_EVAL_ROWS = 16
_WORTH_MORE_BUCKETS = 2 * 3600  # Seconds of audio, from which less padding repays more compiling.
_SHORTEST_SECONDS = 0.5  # Advice to train on shorter clips than this would be of no use.


class Clip(NamedTuple):
    """An utterance as one batch plays it."""

    utterance: Utterance
    frames: int
    speed: float = 1.0

    @property
    def file(self) -> str:
        return self.utterance.file


@dataclasses.dataclass(frozen=True)
class ClipReader:
    frontend: Frontend
    vocabulary: Vocabulary
    masks: Mapping[str, Any]  # For SpecAugment. Empty in evaluation.
    effects: Effects = _NO_EFFECTS
    two_views: bool = False

    def __call__(self, clip: Clip, rng: np.random.Generator) -> Row:
        features = self.hear(clip, rng)
        views = [self.mask(features, clip, rng) for _ in range(1 + self.two_views)]
        labels = np.array(self.vocabulary.encode(clip.utterance.text), np.int32)
        return _row(views, len(features), labels, len(labels))

    def hear(self, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        if fault := clip.utterance.fault:
            raise BadFile(clip.file, fault.kind, fault.reason)
        features = self.frontend(self.effects.play(clip.utterance, self.frontend.sample_rate, clip.speed, rng))
        if abs(len(features) - clip.frames) > 2 + 0.01 * clip.frames:
            raise BadFile(clip.file, "changed", "its duration is no longer the one that was checked.")
        return features[: clip.frames]

    def mask(self, features: np.ndarray, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        seconds = clip.utterance.duration / clip.speed
        return spec_augment(features, seconds, rng, **self.masks) if self.masks else features


class _Bucketed:
    """What training and evaluation share: the shapes, and reading a clip."""

    _views = 1

    def __init__(
        self,
        utterances: Sequence[Utterance],
        frontend: Frontend,
        vocabulary: Vocabulary,
        buckets: int | Sequence[int],
        speeds: Sequence[float] = (1.0,),
    ) -> None:
        """`buckets` is how many to fit, or their frames. `speeds` span those that a clip may be played at."""
        self._utterances, self._frontend, self._speeds = utterances, frontend, speeds
        self.load: Callable[[Clip, np.random.Generator], Row] = ClipReader(frontend, vocabulary, {})
        buckets = buckets or (8 if sum(u.duration for u in utterances) > _WORTH_MORE_BUCKETS else 4)
        # (speeds, utterances)
        self._frames = np.array([[frontend.frames(u.duration / speed) for u in utterances] for speed in speeds])
        lengths = self._frames.ravel()
        self.edges = fit_buckets(lengths, buckets) if isinstance(buckets, int) else given_buckets(lengths, buckets)
        # A faulty reference is only counted, so its text, which may be of any length, needs no room.
        self._label_counts = np.array([0 if u.fault else len(vocabulary.split(u.text)) for u in utterances])
        self._shortest = self._frames.min(0)
        self._blanks = [self._blank(edge) for edge in self.edges]

    def _blank(self, frames: int) -> Row:
        labels = self._label_counts[self._shortest <= frames].max(initial=0) // 8 * 8 + 8
        features = np.broadcast_to(np.float32(0), (frames, self._frontend.bins))
        return _row([features] * self._views, 0, np.zeros(labels, np.int32), 0)

    def _plan(self, examples: np.ndarray, speeds: np.ndarray, rows: Sequence[int]) -> Plan:
        """`rows` has a number for each bucket."""
        clips = [self._clip(int(example), float(speed)) for example, speed in zip(examples, speeds, strict=True)]
        bucket = int(np.searchsorted(self.edges, max(clip.frames for clip in clips)))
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
    ) -> None:
        self._views = 1 + two_views
        least, most = effects.speed_range
        speeds = np.unique(np.outer(augment["speeds"], np.linspace(least, most, 5))).tolist()
        super().__init__([u for one in sets for u in one], frontend, vocabulary, buckets, speeds)
        masks = {name: augment[name] for name in SPEC_AUGMENT}
        self.load = self.reader = ClipReader(frontend, vocabulary, masks, effects, two_views)
        self._own_speeds, self._effects, self._order = np.array(augment["speeds"]), effects, orders.ORDERS.get(shuffle)
        self._sizes, self._weights = [len(one) for one in sets], weights
        self._batch_size, self._sortagrad, self._seed = batch_size, sortagrad, seed
        self._by_duration, size = bool(batch_seconds), len(self._utterances)
        if batch_seconds:
            self._rows = np.clip(frontend.frames(batch_seconds) // self.edges, 1, size).tolist()
            self.global_batch = f"{self._rows[-1]} to {self._rows[0]} clips, to fill {batch_seconds:g} s"
        elif self._order:
            self._rows = [min(batch_size, size)] * len(self.edges)
            self.global_batch = f"{batch_size}" + (f", but the set has only {size}" if size < batch_size else "")
        else:
            self._rows = [sampling.largest_batch(size, batch_size)] * len(self.edges)
            self.global_batch = sampling.describe_batch(size, batch_size)
        self._epochs = sampling.Epochs(self._deal, steady=not (batch_seconds or shuffle.endswith("clipped")))
        self.shapes = [Plan((), rows, blank) for rows, blank in zip(self._rows, self._blanks, strict=True)]
        self.largest, self.most_micro_batches = self._blanks[-1], self._rows[0]
        if not batch_seconds:
            self.most_micro_batches = min(size // len(self), self._rows[0])

    def __len__(self) -> int:
        return len(self._epochs)

    def plan(self, index: int) -> Plan:
        examples, speeds = self._epochs[index].T
        return self._plan(examples, speeds, self._rows)

    def shrink(self, row: Row, scale: float) -> Row:
        return self._blank(max(int(scale * len(row["features"])) // 8 * 8, self._frontend.frames(_SHORTEST_SECONDS)))

    def describe(self, row: Row) -> str:
        return f"{len(row['features']) * self._frontend.hop / self._frontend.sample_rate:.1f} s"

    def flag(self, row: Row) -> str:
        """Allows for the slowest speed, and for a bucket being a little longer than its clips."""
        seconds = (0.99 * len(row["features"]) - 9) * self._frontend.hop / self._frontend.sample_rate
        return f"--max_duration={math.floor(10 * seconds * min(self._speeds)) / 10:g}"

    def _deal(self, epoch: int) -> list[np.ndarray]:
        """Each batch as rows of (utterance, speed)."""
        rng = sampling.epoch_rng(self._seed, epoch)
        examples = sampling.epoch_examples(self._sizes, self._weights, self._seed, epoch)
        speeds = self._own_speeds[rng.integers(len(self._own_speeds), size=len(examples))]
        speeds = speeds * self._effects.draw_speeds(len(examples), rng)
        frames = np.array([self._clip(*one).frames for one in zip(examples.tolist(), speeds.tolist(), strict=True)])
        clips, shortest_first = np.stack([examples, speeds], 1), self._sortagrad and epoch == 0
        if self._order and shortest_first:
            return orders.in_turn(clips[np.argsort(frames, kind="stable")], self._batch_size)
        if self._order:
            return [clips[places] for places in self._order(frames, self._batch_size, rng)]
        # A stable sort by bucket keeps the shuffle inside each one.
        buckets = np.searchsorted(self.edges, frames)
        order = np.argsort(frames if shortest_first else buckets, kind="stable")
        clips = clips[order]
        if self._by_duration:
            groups = [(clips[buckets[order] == bucket], self._rows[bucket]) for bucket in np.unique(buckets)]
        else:
            groups = [(clips, self._batch_size)]
        batches = [batch for group in groups for batch in sampling.deal(*group)]
        return batches if shortest_first else [batches[n] for n in rng.permutation(len(batches))]


class EvaluationBatches(_Bucketed):
    """Each utterance once, as recorded."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        frontend: Frontend,
        vocabulary: Vocabulary,
        buckets: int,
        devices: int,
        share: float = 1.0,
    ) -> None:
        super().__init__(utterances, frontend, vocabulary, buckets)
        bucket_of = np.searchsorted(self.edges, self._frames[0])
        self._batches, self._rows = [], []
        for bucket, edge in enumerate(self.edges):
            members = np.flatnonzero(bucket_of == bucket)
            rows = devices * max(int(share * min(frontend.frames(_EVAL_SECONDS) // edge, _EVAL_ROWS)), 1)
            self._batches += sampling.deal(members, rows)
            self._rows.append(sampling.largest_batch(len(members), rows))

    def __len__(self) -> int:
        return len(self._batches)

    def plan(self, index: int) -> Plan:
        examples = self._batches[index]
        return self._plan(examples, np.ones(len(examples)), self._rows)


def _row(views: Sequence[np.ndarray], frames: int, labels: np.ndarray, label_count: int) -> Row:
    lengths = {"frames": np.array(frames, np.int32), "label_count": np.array(label_count, np.int32)}
    return {**dict(zip(("features", "second_view"), views, strict=False)), "labels": labels, **lengths}
