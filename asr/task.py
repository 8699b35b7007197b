"""Speech recognition as the engine sees it."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from asr import models, pretrained
from asr.batches import EvaluationBatches, TrainingBatches
from asr.data import SpeechData, choose_vocabulary, load_data
from asr.features import Statistics, build_frontend
from asr.objective import speech_loss
from asr.scoring import SpeechScorer
from asr.statistics import measure_statistics, read_statistics
from asr.text import Normalizer
from asr.vocabulary import Vocabulary
from common import cluster
from common.console import clock, count, log
from common.errors import Refusal
from common.examples import ExampleIndex
from common.mode import Mode
from common.network import Weights
from common.stored import StoredModel
from common.task import Batches, Losses, Rows


def model_subsampling(config: ConfigDict) -> int:
    return _outline(config).subsampling


def _outline(config: ConfigDict) -> models.Encoder:
    return nnx.eval_shape(lambda: models.build_model(**config.model, bins=1, symbols=1, rngs=nnx.Rngs(0)))


def check_data(config: ConfigDict, inherited: Vocabulary | None = None, *, hold_out: bool = True) -> SpeechData:
    """Reads the corpora, and checks each transcript against the frames that this model will emit."""
    frontend, model = build_frontend(**config.features), _outline(config)

    def output_frames(seconds: float) -> int:
        return models.emitted(model, frontend.frames(seconds))

    return load_data(config, output_frames, inherited, hold_out=hold_out)


def _refuse_conflicts(config: ConfigDict) -> None:
    weights, manifests = config.data.train_weights, config.data.train_manifest
    if weights and len(weights) != len(manifests):
        raise Refusal(
            f"--train_weights has {count(len(weights), 'weight')} for {count(len(manifests), 'training set')}. "
            "Give one for each --train_manifest, in the same order."
        )
    if config.data.batch_seconds and config.data.shuffle != "buckets":
        raise Refusal("config.data.batch_seconds fills batches bucket by bucket. Add --shuffle_method=buckets.")
    if config.data.mean_std_path and config.features.convention != "paddle":
        raise Refusal(
            "--mean_std_path is for Paddle's features, and this run's are standardised clip by clip. "
            "Leave it out, or use --config=configs/ds2_paddle.py."
        )


class SpeechTask:
    def __init__(self, config: ConfigDict, index: ExampleIndex) -> None:
        _refuse_conflicts(config)
        origin = pretrained.origin(config)
        same_size = origin and origin.config.tokens.size == config.tokens.size
        inherited = Vocabulary.from_assets(origin.assets) if origin and same_size else None
        data = check_data(config, inherited)
        data.findings.raise_refusal()
        self._config, self._data = config, (data := _frozen(data, index, config, inherited))
        self.vocabulary, self.findings, self.assets = data.vocabulary, data.findings, data.vocabulary.assets()
        if config.features.convention == "paddle":
            self.assets["statistics"] = _statistics(config, data, origin)
        self._frontend = build_frontend(**config.features, statistics=self.assets.get("statistics"))
        self.scorer = SpeechScorer(data.vocabulary, Normalizer(**config.text))
        self.batches = self.sizing = TrainingBatches(
            list(data.train.values()),
            self._frontend,
            data.vocabulary,
            weights=config.data.train_weights,
            batch_size=config.batch_size,
            batch_seconds=config.data.batch_seconds,
            buckets=config.data.bucket_frames or config.data.buckets,
            shuffle=config.data.shuffle,
            sortagrad=config.data.sortagrad and not config.init_from_pretrained_model,
            augment=config.augment.to_dict(),
            effects=data.effects,
            seed=config.seed,
            two_views=config.loss.consistency > 0,
        )
        self.summary = _summary(data, config.data.train_weights)
        if config.decoder.lm:
            from asr.finishing import RecipeDecoder  # Numba takes a second to import.

            texts = (utterance.text for utterance in itertools.chain(*data.train.values()))
            self.finish = RecipeDecoder(config, texts, next(iter(data.dev.values())), data.vocabulary).store

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        bins, symbols = self._frontend.bins, len(self.vocabulary)
        return models.build_model(**self._config.model, bins=bins, symbols=symbols, rngs=rngs)

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        config, batch = self._config, self.batches.shapes[-1].rows
        return speech_loss(model, rows, mode, self.vocabulary.blank, config.loss_per, batch, **config.loss)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        shapes = self._frontend, self.vocabulary, self._config.data.buckets, devices, share
        return {name: EvaluationBatches(utterances, *shapes) for name, utterances in self._data.dev.items()}

    def warm_start(self, weights: Weights, source: str) -> Weights:
        stored = pretrained.open_model(source, self._config)
        if stored.assets.get("statistics") != self.assets.get("statistics"):
            log.warning(f"{stored.name} was trained with other feature statistics than --mean_std_path has.")
        return pretrained.transfer(stored, weights, self.vocabulary)


def _frozen(data: SpeechData, index: ExampleIndex, config: ConfigDict, inherited: Vocabulary | None) -> SpeechData:
    """The examples that the run started with, and their symbols."""
    found = {f"{part}/{name}": examples for part in ("train", "dev") for name, examples in getattr(data, part).items()}
    sets = index.settle(found, lambda utterance: utterance.read(config.features.sample_rate))
    if sets is found:
        return data
    train, dev = ({name: sets[f"{part}/{name}"] for name in getattr(data, part)} for part in ("train", "dev"))
    texts = [utterance.text for utterances in train.values() for utterance in utterances]
    vocabulary = data.vocabulary if config.data.vocab_path else choose_vocabulary(texts, config, inherited)
    return dataclasses.replace(data, train=train, dev=dev, vocabulary=vocabulary)


def _statistics(config: ConfigDict, data: SpeechData, origin: StoredModel | None) -> Statistics:
    frontend = build_frontend(**config.features)
    if config.data.mean_std_path:
        return read_statistics(config.data.mean_std_path, frontend.bins)
    if origin and origin.config.features == config.features:
        return origin.assets["statistics"]
    log.info("No --mean_std_path, so the features' statistics are measured on the training set.")
    return cluster.from_leader(lambda: measure_statistics([*itertools.chain(*data.train.values())], frontend))


def _summary(data: SpeechData, weights: tuple[float, ...]) -> list[str]:
    shares = [f", {weight / sum(weights):.0%} of each epoch" for weight in weights] or [""] * len(data.train)
    sets = [("Train", *one, share) for one, share in zip(data.train.items(), shares, strict=True)]
    sets += [("Dev", *one, "") for one in data.dev.items()]
    lines = [
        f"{role}: {name}, {count(len(utterances), 'utterance')}, {clock(sum(u.duration for u in utterances))}{share}"
        for role, name, utterances, share in sets
    ]
    return [*lines, *data.notes, f"Symbols: {len(data.vocabulary)}, with the blank"]
