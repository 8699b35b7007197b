"""Speech batches: clips of like duration, padded to one of a few shapes.

A row has `features` (frames, bins) and `labels` (labels,), each padded with zeros at the end, and
their true lengths `frames` and `label_count`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asr.augment import spec_augment
from asr.buckets import fit_buckets
from asr.corpus import Utterance
from asr.features import Frontend
from asr.text import Vocabulary
from common import sampling
from common.errors import BadFile
from common.task import Plan, Row

_EVAL_SECONDS = 120  # Of padded audio on each device, unless one clip is longer.
_EVAL_ROWS = 16
_SHORTEST_SECONDS = 0.5  # Advice to train on shorter clips than this would be of no use.


class Clip(NamedTuple):
    """An utterance as one batch plays it."""

    utterance: Utterance
    frames: int
    speed: float = 1.0

    @property
    def file(self) -> str:
        return self.utterance.file


class _Bucketed:
    """What training and evaluation share: the shapes, and reading a clip."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        frontend: Frontend,
        vocabulary: Vocabulary,
        buckets: int,
        speeds: Sequence[float] = (1.0,),
    ) -> None:
        self._utterances, self._frontend, self._vocabulary = utterances, frontend, vocabulary
        self._speeds = speeds
        # (speeds, utterances)
        self._frames = np.array([[frontend.frames(u.duration / speed) for u in utterances] for speed in speeds])
        self.edges = fit_buckets(self._frames.ravel(), buckets)
        self._label_counts, self._shortest = np.array([len(u.text) for u in utterances]), self._frames.min(0)
        self._blanks = [self._blank(edge) for edge in self.edges]

    def _blank(self, frames: int) -> Row:
        labels = self._label_counts[self._shortest <= frames].max(initial=0) // 8 * 8 + 8
        return _row(np.broadcast_to(np.float32(0), (frames, self._frontend.bins)), 0, np.zeros(labels, np.int32), 0)

    def _plan(self, examples: np.ndarray, speeds: np.ndarray, rows: int) -> Plan:
        frames = self._frames[speeds, examples]
        bucket = np.searchsorted(self.edges, frames.max())
        clips = [
            Clip(self._utterances[example], int(length), self._speeds[speed])
            for example, length, speed in zip(examples, frames, speeds, strict=True)
        ]
        return Plan(clips, rows, self._blanks[bucket])

    def _features(self, clip: Clip) -> np.ndarray:
        # Played at the model's rate, audio that was resampled to rate / speed runs at that speed.
        features = self._frontend(clip.utterance.read(round(self._frontend.sample_rate / clip.speed)))
        if abs(len(features) - clip.frames) > 2 + 0.01 * clip.frames:
            raise BadFile(clip.file, "changed", "its duration is no longer the one that was checked.")
        return features[: clip.frames]

    def _labelled(self, clip: Clip, features: np.ndarray) -> Row:
        labels = np.array(self._vocabulary.encode(clip.utterance.text), np.int32)
        return _row(features, len(features), labels, len(labels))


class TrainingBatches(_Bucketed):
    def __init__(
        self,
        sets: Sequence[Sequence[Utterance]],
        frontend: Frontend,
        vocabulary: Vocabulary,
        *,
        weights: Sequence[float],
        batch_size: int,
        buckets: int,
        sortagrad: bool,
        augment: Mapping[str, Any],
        seed: int,
    ) -> None:
        self._masks = {name: value for name, value in augment.items() if name != "speeds"}
        super().__init__([u for one in sets for u in one], frontend, vocabulary, buckets, augment["speeds"])
        self._sizes, self._weights = [len(one) for one in sets], weights
        self._batch_size, self._sortagrad, self._seed = batch_size, sortagrad, seed
        self.rows = sampling.largest_batch(len(self._utterances), batch_size)
        self.largest, self.most_micro_batches = self._blanks[-1], len(self._utterances) // len(self)
        self._epoch = functools.lru_cache(maxsize=2)(self._deal)

    def __len__(self) -> int:
        return sampling.batch_count(len(self._utterances), self._batch_size)

    def plan(self, index: int) -> Plan:
        epoch, place = divmod(index, len(self))
        examples, speeds = self._epoch(epoch)[place].T
        return self._plan(examples, speeds, self.rows)

    def load(self, item: Clip, rng: np.random.Generator) -> Row:
        seconds = item.utterance.duration / item.speed
        return self._labelled(item, spec_augment(self._features(item), seconds, rng, **self._masks))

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
        speeds = rng.integers(len(self._speeds), size=len(examples))
        frames = self._frames[speeds, examples]
        shortest_first = self._sortagrad and epoch == 0
        # A stable sort by bucket keeps the shuffle inside each one.
        order = np.argsort(frames if shortest_first else np.searchsorted(self.edges, frames), kind="stable")
        batches = sampling.deal(np.stack([examples, speeds], 1)[order], self._batch_size)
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
        self._batches = []
        for bucket, edge in enumerate(self.edges):
            members = np.flatnonzero(bucket_of == bucket)
            rows = devices * max(int(share * min(frontend.frames(_EVAL_SECONDS) // edge, _EVAL_ROWS)), 1)
            self._batches += [(part, min(rows, len(members))) for part in sampling.deal(members, rows)]

    def __len__(self) -> int:
        return len(self._batches)

    def plan(self, index: int) -> Plan:
        examples, rows = self._batches[index]
        return self._plan(examples, np.zeros_like(examples), rows)

    def load(self, item: Clip, rng: np.random.Generator) -> Row:
        return self._labelled(item, self._features(item))


def _row(features: np.ndarray, frames: int, labels: np.ndarray, label_count: int) -> Row:
    lengths = {"frames": np.array(frames, np.int32), "label_count": np.array(label_count, np.int32)}
    return {"features": features, "labels": labels, **lengths}
