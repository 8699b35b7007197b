"""Speech recognition as the engine sees it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from asr import models
from asr.batches import EvaluationBatches, TrainingBatches
from asr.data import SpeechData, load_data
from asr.features import Frontend
from asr.loss import alignable, ctc_loss
from asr.scoring import SpeechScorer
from asr.text import Normalizer, Vocabulary
from common.console import clock, count, log
from common.errors import Refusal
from common.examples import ExampleIndex
from common.mode import Mode
from common.network import Weights, replace_weights
from common.stored import open_model
from common.task import Batches, Losses, Rows, Term


def model_subsampling(config: ConfigDict) -> int:
    model = nnx.eval_shape(lambda: models.build_model(**config.model, bins=1, symbols=1, rngs=nnx.Rngs(0)))
    return model.subsampling


def check_data(config: ConfigDict, *, hold_out: bool = True) -> SpeechData:
    """Reads the corpora, and checks each transcript against the frames that this model will emit."""
    frontend, subsampling = Frontend(**config.features), model_subsampling(config)
    return load_data(
        config, lambda seconds: models.output_frames(frontend.frames(seconds), subsampling), hold_out=hold_out
    )


class SpeechTask:
    def __init__(self, config: ConfigDict, index: ExampleIndex) -> None:
        weights, manifests = config.data.train_weights, config.data.train_manifest
        if weights and len(weights) != len(manifests):
            raise Refusal(
                f"--train_weights has {count(len(weights), 'weight')} for {count(len(manifests), 'training set')}. "
                "Give one for each --train_manifest, in the same order."
            )
        data = check_data(config)
        data.findings.raise_refusal()
        data = _frozen(data, index, config)
        self._config, self._data, self._frontend = config, data, Frontend(**config.features)
        self.vocabulary, self.findings = data.vocabulary, data.findings
        self.assets = {"symbols": list(data.vocabulary.symbols), "blank": data.vocabulary.blank}
        self.scorer = SpeechScorer(data.vocabulary, Normalizer(**config.text))
        self.batches = self.sizing = TrainingBatches(
            list(data.train.values()),
            self._frontend,
            data.vocabulary,
            weights=weights,
            batch_size=config.batch_size,
            batch_seconds=config.data.batch_seconds,
            buckets=config.data.buckets,
            sortagrad=config.data.sortagrad and not config.init_from_pretrained_model,
            augment=config.augment.to_dict(),
            seed=config.seed,
        )
        self.summary = _summary(data, weights)

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        bins, symbols = self._frontend.bins, len(self.vocabulary)
        return models.build_model(**self._config.model, bins=bins, symbols=symbols, rngs=rngs)

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        return speech_loss(model, rows, mode, self.vocabulary.blank)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        shapes = self._frontend, self.vocabulary, self._config.data.buckets, devices, share
        return {name: EvaluationBatches(utterances, *shapes) for name, utterances in self._data.dev.items()}

    def warm_start(self, weights: Weights, source: str) -> Weights:
        """Takes everything, and moves each symbol's output weights to its place in this vocabulary."""
        stored = open_model(source, "asr")
        stored.require_same(self._config, "model.", "features.")
        theirs = _places(Vocabulary(tuple(stored.assets["symbols"]), stored.assets["blank"]))
        shared = {place: theirs[symbol] for symbol, place in _places(self.vocabulary).items() if symbol in theirs}
        arrays = dict(stored.arrays)
        for name in ("output.kernel", "output.bias"):
            arrays[name] = np.array(weights.params[name])
            arrays[name][..., list(shared)] = stored.arrays[name][..., list(shared.values())]
        fresh = "".join(symbol for place, symbol in enumerate(self.vocabulary.symbols) if place not in shared)
        log.info(f"Starting from {stored.name}" + (f"; the symbols {fresh!r} start afresh." if fresh else "."))
        return replace_weights(weights, arrays, stored.name)


def speech_loss(model: Any, rows: Rows, mode: Mode, blank: int = 0) -> Losses:
    """CTC in nats for each label. An empty transcript counts as one label."""
    frames, label_count = models.output_frames(rows["frames"], model.subsampling), rows["label_count"]
    real, fits = mode.real_rows(len(frames)), alignable(frames, rows["labels"], label_count)
    # Rows that can't be aligned are kept out of BatchNorm too, or they would move the others' loss.
    logits = model(rows["features"], rows["frames"], mode.keeping(fits))
    losses = ctc_loss(logits, frames, rows["labels"], label_count, blank)
    term = Term(losses.sum(where=real & fits), jnp.maximum(label_count, 1).sum(where=real & fits))
    return Losses({"ctc": term}, {"unalignable": (real & ~fits).sum()})


def _frozen(data: SpeechData, index: ExampleIndex, config: ConfigDict) -> SpeechData:
    """The examples that the run started with, and their characters."""
    found = {f"{part}/{name}": examples for part in ("train", "dev") for name, examples in getattr(data, part).items()}
    sets = index.settle(found, lambda utterance: utterance.read(config.features.sample_rate))
    if sets is found:
        return data
    train, dev = ({name: sets[f"{part}/{name}"] for name in getattr(data, part)} for part in ("train", "dev"))
    texts = (utterance.text for utterances in train.values() for utterance in utterances)
    vocabulary = data.vocabulary if config.data.vocab_path else Vocabulary.from_texts(texts)
    return dataclasses.replace(data, train=train, dev=dev, vocabulary=vocabulary)


def _places(vocabulary: Vocabulary) -> dict[str | None, int]:
    return {None if n == vocabulary.blank else symbol: n for n, symbol in enumerate(vocabulary.symbols)}


def _summary(data: SpeechData, weights: tuple[float, ...]) -> list[str]:
    shares = [f", {weight / sum(weights):.0%} of each epoch" for weight in weights] or [""] * len(data.train)
    sets = [("Train", *one, share) for one, share in zip(data.train.items(), shares, strict=True)]
    sets += [("Dev", *one, "") for one in data.dev.items()]
    lines = [
        f"{role}: {name}, {count(len(utterances), 'utterance')}, {clock(sum(u.duration for u in utterances))}{share}"
        for role, name, utterances, share in sets
    ]
    return [*lines, *data.notes, f"Symbols: {len(data.vocabulary)}, with the blank"]
