"""Speech recognition as the engine sees it."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from asr import models
from asr.audio.features import Statistics, build_frontend
from asr.data.batches import EvaluationBatches, TrainingBatches
from asr.data.datasets import SpeechData, choose_vocabulary, load_data
from asr.data.statistics import measure_statistics, read_statistics
from asr.data.unpaired import lacks_teacher, uses_sounds, uses_text
from asr.decoding import stored
from asr.decoding.options import Joint, recipe_search
from asr.loss.objective import speech_loss
from asr.metrics.gallery import SpeechGallery
from asr.metrics.scoring import SpeechScorer
from asr.pretrained import sources as pretrained
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from asr.unpaired.batches import StreamBatches
from asr.unpaired.objective import UnpairedLoss
from asr.unpaired.teacher import pseudo_labels
from common import cluster
from common.data.examples import ExampleIndex
from common.data.plans import Batches
from common.io import storage
from common.io.console import clock, count, log
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Weights
from common.runs.stored import StoredModel
from common.runs.workdir import read_model_file
from common.task import Losses, Rows, Task
from common.training.optim import run_length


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


def refuse_conflicts(config: ConfigDict) -> None:
    weights, manifests = config.data.train_weights, config.data.train_manifest
    if weights and len(weights) != len(manifests):
        raise Refusal(
            f"--train_weights has {count(len(weights), 'weight')} for {count(len(manifests), 'training set')}. "
            "Give one for each --train_manifest, in the same order."
        )
    if config.data.batch_seconds and config.data.shuffle != "buckets":
        raise Refusal("config.data.batch_seconds fills batches bucket by bucket. Add --shuffle_method=buckets.")
    if config.unpaired.sentences and not (config.hybrid.attention or config.decoder.lm == "transcripts"):
        raise Refusal(
            "--unpaired_text trains an attention decoder, and this model has none. Use --config=configs/semi_an4.py, "
            "add --config.hybrid.attention=0.5, or make a language model of it with --config.decoder.lm=transcripts."
        )
    if config.data.mean_std_path and config.features.convention != "paddle":
        raise Refusal(
            "--mean_std_path is for Paddle's features, and this run's are standardised clip by clip. "
            "Leave it out, or use --config=configs/ds2_paddle.py."
        )


class SpeechTask(Task):
    scorer: SpeechScorer
    summary: list[str]
    assets: dict[str, Any]

    def __init__(self, config: ConfigDict, index: ExampleIndex) -> None:
        refuse_conflicts(config)
        if lacks_teacher(config):
            raise Refusal(
                "the teacher of pseudo-labels is a moving average of the weights. "
                "Add --config.average.ema=0.99, or --config.unpaired.pseudo=0."
            )
        origin, resumes = pretrained.origin(config), bool(index.digest)
        same_size = origin and origin.config.tokens.size == config.tokens.size
        inherited = Vocabulary.from_assets(origin.assets) if origin and same_size else None
        data = check_data(config, inherited)
        data.findings.raise_refusal()
        self._config, self._data = config, (data := _frozen(data, index, config, inherited))
        self.vocabulary, self.findings, self.assets = data.vocabulary, data.findings, data.vocabulary.assets()
        if config.features.convention == "paddle":
            self.assets["statistics"] = _statistics(config, data, origin)
        self._frontend = build_frontend(**config.features, statistics=self.assets.get("statistics"))
        self.scorer = SpeechScorer(data.vocabulary, Normalizer(**config.text), joint=recipe_search(config))
        self.gallery = SpeechGallery(self.scorer)
        paired = TrainingBatches(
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
        self.batches = self.sizing = self._with_unpaired(paired, resumes)
        self._loss = _objective(config, data.vocabulary.blank, paired.shapes[-1].rows)
        if config.decoder.lm or (resumes and _has_decoder(config.workdir)):
            from asr.inference.recipe_decoder import RecipeDecoder  # Numba takes a second to import.

            self.finish = RecipeDecoder(config, data.texts, next(iter(data.dev.values())), data.vocabulary).store

    def build_model(self, rngs: nnx.Rngs) -> nnx.Module:
        config, bins, symbols = self._config, self._frontend.bins, len(self.vocabulary)
        return models.build_model(**config.model, hybrid=config.hybrid, bins=bins, symbols=symbols, rngs=rngs)

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        return self._loss(model, rows, mode)

    def teach(self, teacher: Any, rows: Rows, mode: Mode) -> Rows:
        fields, joint = self._config.unpaired, recipe_search(self._config)
        joint = joint and Joint(fields.beam, fields.ctc_weight)
        return pseudo_labels(
            teacher, rows, mode, blank=self.vocabulary.blank, confidence=fields.confidence, joint=joint
        )

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        shapes = self._frontend, self.vocabulary, self._config.data.buckets, devices, share
        return {name: EvaluationBatches(utterances, *shapes) for name, utterances in self._data.dev.items()}

    def warm_start(self, weights: Weights, source: str) -> Weights:
        model = pretrained.open_model(source, self._config)
        if model.assets.get("statistics") != self.assets.get("statistics"):
            log.warning(f"{model.name} was trained with other feature statistics than --mean_std_path has.")
        return pretrained.transfer(model, weights, self.vocabulary)

    def _with_unpaired(self, paired: TrainingBatches, resumes: bool) -> TrainingBatches | StreamBatches:
        config, data = self._config, self._data
        sounds = [*itertools.chain(*data.sounds.values())] * uses_sounds(config, bool(data.sentences))
        sentences = [one.text for one in itertools.chain(*data.sentences.values())] * uses_text(config, bool(sounds))
        self.summary += _unused(config, data, bool(sounds), bool(sentences))
        if not (sounds or sentences):
            return paired
        self.findings.facts["unpaired_clips"] = len(sounds) * bool(config.unpaired.speech)
        start = _unpaired_start(config, len(paired), resumes)
        self.kept = {"unpaired_start": (config.unpaired.start, start)}
        options = dict(speeds=config.augment.speeds, for_teacher=config.unpaired.pseudo > 0, seed=config.seed)
        return StreamBatches(paired, sounds, sentences, start=start, maskings=config.unpaired.maskings, **options)


def _has_decoder(workdir: str) -> bool:
    """If so, that is what the model will transcribe with, and so the run must say how it scores."""
    return cluster.from_leader(lambda: (storage.open_path(workdir) / stored.FOLDER / stored.RECORD).exists())


def _unpaired_start(config: ConfigDict, epoch_steps: int, resumes: bool) -> int:
    """A run that is made longer keeps its step, or it might go back to supervised training."""
    if resumes:
        kept = cluster.from_leader(lambda: read_model_file(storage.open_path(config.workdir)).get("kept", {}))
        share, step = kept.get("unpaired_start", (None, 0))
        if share == config.unpaired.start:
            return step
    return int(config.unpaired.start * run_length(config, epoch_steps))


def _unused(config: ConfigDict, data: SpeechData, uses_sounds: bool, uses_text: bool) -> list[str]:
    lines = []
    if config.unpaired.domain and bool(data.sounds) != bool(data.sentences):
        lines.append("There is no inter-domain loss, which needs both unpaired speech and unpaired text.")
    if data.sounds and not uses_sounds:
        lines.append("The unpaired speech is not used. --config.unpaired.pseudo=1 would give it pseudo-labels.")
    if data.sentences and not uses_text:
        lines.append("The unpaired text trains nothing. That takes a hybrid, and a weight in config.unpaired.text.")
    return lines


def _objective(config: ConfigDict, blank: int, batch: int) -> UnpairedLoss:
    shared = dict(blank=blank, per=config.loss_per, label_smoothing=config.hybrid.label_smoothing)
    supervised = functools.partial(
        speech_loss,
        batch=batch,
        attention=config.hybrid.attention,
        **shared,
        inter_ctc=config.loss.inter_ctc,
        consistency=config.loss.consistency,
    )
    weights = {name: config.unpaired[name] for name in ("text", "text_masks", "domain", "distance", "pseudo")}
    return UnpairedLoss(supervised, **shared, **weights)


def _frozen(data: SpeechData, index: ExampleIndex, config: ConfigDict, inherited: Vocabulary | None) -> SpeechData:
    """The examples that the run started with, and their symbols."""
    parts = "train", "dev", "sounds", "sentences"
    found = {f"{part}/{name}": examples for part in parts for name, examples in getattr(data, part).items()}
    sets = index.settle(found, lambda one: one.duration and one.read(config.features.sample_rate))
    if sets is found:
        return data
    frozen: dict[str, Any] = {part: {name: sets[f"{part}/{name}"] for name in getattr(data, part)} for part in parts}
    data = dataclasses.replace(data, **frozen)
    vocabulary = data.vocabulary if config.data.vocab_path else choose_vocabulary(data.texts, config, inherited)
    return dataclasses.replace(data, vocabulary=vocabulary)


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
    sets += [("Unpaired speech", *one, "") for one in data.sounds.items()]
    lines = [
        f"{role}: {name}, {count(len(utterances), 'utterance')}, {clock(sum(u.duration for u in utterances))}{share}"
        for role, name, utterances, share in sets
    ]
    lines += [f"Unpaired text: {name}, {count(len(one), 'sentence')}" for name, one in data.sentences.items()]
    return [*lines, *data.notes, f"Symbols: {len(data.vocabulary)}, with the blank"]
