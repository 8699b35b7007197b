"""Speech recognition as a `Task`. The config is split into its sections here, and those are passed down."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from flax import nnx
from ml_collections import ConfigDict

from asr import models
from asr.audio.features import CausalFrontend, Frontend, Statistics, build_frontend
from asr.config.completion import complete
from asr.config.conflicts import refuse_conflicts
from asr.corpus import Utterance
from asr.data import unpaired
from asr.data.batches import EvaluationBatches, TrainingBatches
from asr.data.datasets import SpeechData, build_vocabulary, flatten, load_data
from asr.data.extras import ExtraFields, survey_fields
from asr.data.statistics import measure_statistics, read_statistics
from asr.data.transforms import Transforms
from asr.decoding import stored
from asr.decoding.options import Joint, joint_options
from asr.loss.objective import speech_loss
from asr.metrics.gallery import SpeechGallery
from asr.metrics.scoring import SpeechScorer
from asr.models.own import check_encoder, require_subsampling
from asr.models.streaming import StreamingEncoder
from asr.pretrained import sources as pretrained
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from asr.unpaired.batches import StreamBatches
from asr.unpaired.objective import UnpairedLoss, refuse_taken_names
from asr.unpaired.teacher import pseudo_labels
from common import cluster
from common.config.classes import load_piece
from common.config.editing import Given
from common.config.pieces import Piece
from common.data.examples import ExampleIndex
from common.data.plans import Batches
from common.io import storage
from common.io.console import clock, count, log
from common.io.errors import Refusal
from common.layers.mode import Mode
from common.layers.network import Weights
from common.layers.transformer import keep_scores
from common.runs.stored import StoredModel
from common.runs.workdir import read_model_file
from common.task import Losses, Rows, Task, require_teacher
from common.training.optim import run_length

# The sets of `SpeechData`, by the names under which the index of examples stores them.
_STORED_SETS = {"train": "train", "dev": "dev", "sounds": "untranscribed", "sentences": "sentences"}


class Setup:
    """One run's. It keeps what `configure` learnt of the pretrained model, so that the task need not ask again."""

    def __init__(self, origin: StoredModel | None = None) -> None:
        self._origin = origin

    def configure(self, config: ConfigDict, given: Mapping[str, Given]) -> None:
        self._origin = complete(config, given, self._origin)

    def make_task(self, config: ConfigDict, index: ExampleIndex) -> "SpeechTask":
        return SpeechTask(config, index, self._origin)


class SpeechTask(Task):
    scorer: SpeechScorer
    summary: list[str]
    assets: dict[str, Any]
    kept: dict[str, Any]

    def __init__(self, config: ConfigDict, index: ExampleIndex, origin: StoredModel | None = None) -> None:
        """`origin` is what `pretrained.origin` gives, if the caller has found it already."""
        refuse_conflicts(config)
        if unpaired.needs_teacher(config.unpaired):
            require_teacher(config, "unpaired.pseudo")
        self._config = config
        self._resumes = bool(index.digest)
        self._frontend = build_frontend(**config.features)
        self._outline = outline_model(config.model, self._frontend)
        if isinstance(self._outline, StreamingEncoder) and not isinstance(self._frontend, CausalFrontend):
            raise Refusal(
                "a streaming model needs features that don't wait for the clip's end. "
                "Add --config.features.convention=causal, with a features.kind of mel or linear."
            )
        self._joint = joint_options(config.decoder, config.hybrid)
        origin = origin or pretrained.origin(config)

        self._data = self._read_data(index, origin)
        self.vocabulary = self._data.vocabulary
        self.findings = self._data.findings
        self.summary = _summary(self._data, config.data.train_weights)
        self.kept = {}
        self.assets = self.vocabulary.assets()
        if self._frontend.needs_statistics:
            self._frontend.statistics = self._statistics(origin)
            self.assets["statistics"] = self._frontend.statistics

        paired = self._paired_batches()
        self.batches = self.sizing = self._with_unpaired(paired)
        self._check_own_model(len(paired.largest["features"]))
        self._loss = self._build_loss(paired.shapes[-1].rows)
        self.scorer = SpeechScorer(self.vocabulary, Normalizer(**config.text), joint=self._joint)
        self.gallery = SpeechGallery(self.scorer)
        if config.decoder.lm or (self._resumes and _has_decoder(config.workdir)):
            from asr.inference.recipe_decoder import RecipeDecoder  # Numba takes a second to import.

            first_dev_set = next(iter(self._data.dev.values()))
            self.finish = RecipeDecoder(config, self._data.texts, first_dev_set, self.vocabulary).store

    def build_model(self, rngs: nnx.Rngs) -> models.Encoder:
        model = models.build_model(
            **self._config.model,
            hybrid=self._config.hybrid,
            bins=self._frontend.bins,
            symbols=len(self.vocabulary),
            rngs=rngs,
        )
        if not self._config.recompute_scores:
            keep_scores(model)
        return model

    def loss(self, model: Any, rows: Rows, mode: Mode) -> Losses:
        return self._loss(model, rows, mode)

    def teach(self, teacher: Any, rows: Rows, mode: Mode) -> Rows:
        settings = self._config.unpaired
        joint = Joint(settings.beam, settings.ctc_weight) if self._joint else None
        blank = self.vocabulary.blank
        return pseudo_labels(teacher, rows, mode, blank=blank, confidence=settings.confidence, joint=joint)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        buckets = self._config.data.buckets
        return {
            name: EvaluationBatches(utterances, self._frontend, self.vocabulary, buckets, devices, share)
            for name, utterances in self._data.dev.items()
        }

    def warm_start(self, weights: Weights, source: str) -> Weights:
        model = pretrained.open_model(source, self._config)
        if model.assets.get("statistics") != self.assets.get("statistics"):
            log.warning(f"{model.name} was trained with other feature statistics than --mean_std_path has.")
        return pretrained.transfer(model, weights, self.vocabulary)

    def _read_data(self, index: ExampleIndex, origin: StoredModel | None) -> SpeechData:
        """The checked corpora. A run that resumes keeps the examples that it started with, and their symbols."""
        config = self._config
        inherited = None
        if origin and origin.config.tokens.size == config.tokens.size:
            inherited = pretrained.vocabulary_of(origin)
        data = read_corpora(config, self._frontend, self._outline, inherited)
        data.findings.raise_refusal()

        parts = {stored_as: vars(data)[field] for stored_as, field in _STORED_SETS.items()}
        found = {f"{part}/{name}": examples for part, sets in parts.items() for name, examples in sets.items()}
        settled = index.settle(found, self._read_stored)
        if settled is found:
            return data
        self._refuse_commands(flatten(settled))
        frozen: dict[str, Any] = {}
        for part, sets in parts.items():
            frozen[_STORED_SETS[part]] = {name: settled[f"{part}/{name}"] for name in sets}
        data = dataclasses.replace(data, **frozen)
        if not config.data.vocab_path:
            data.vocabulary = build_vocabulary(data.texts, config.tokens, inherited, data.vocabulary.markers)
        return data

    def _read_stored(self, utterance: Utterance) -> None:
        self._refuse_commands([utterance])
        if utterance.duration:  # An unpaired sentence has no audio.
            utterance.read(self._frontend.sample_rate)

    def _refuse_commands(self, stored_examples: list[Utterance]) -> None:
        """The workdir, and so its index of examples, may be a stranger's."""
        for utterance in stored_examples:
            if utterance.command and not self._config.data.allow_commands:
                raise Refusal(
                    f"the examples.jsonl.gz of {self._config.workdir} has a command that resuming would run: "
                    f"{utterance.file}\n  If you trust it, add --allow_commands."
                )

    def _statistics(self, origin: StoredModel | None) -> Statistics:
        path = self._config.data.mean_std_path
        if path:
            return read_statistics(path, self._frontend.bins)
        if origin and origin.config.features == self._config.features:
            return origin.assets["statistics"]
        log.info("The features' statistics are measured on the training set.")
        return cluster.from_leader(lambda: measure_statistics(flatten(self._data.train), self._frontend))

    def _paired_batches(self) -> TrainingBatches:
        config = self._config
        fields = survey_fields(config.data.extra_fields, flatten(self._data.train), self.vocabulary.split)
        self.summary += fields.describe()
        if fields.ids:
            self.kept["extra_fields"] = {name: list(values) for name, values in fields.ids.items()}
        return TrainingBatches(
            list(self._data.train.values()),
            self._frontend,
            self.vocabulary,
            weights=config.data.train_weights,
            batch_size=config.batch_size,
            batch_seconds=config.data.batch_seconds,
            buckets=config.data.bucket_frames or config.data.buckets,
            shuffle=config.data.shuffle,
            sortagrad=config.data.sortagrad and not config.init_from_pretrained_model,
            augment=config.augment.to_dict(),
            effects=self._data.effects,
            seed=config.seed,
            two_views=config.loss.consistency > 0,
            transforms=self._transforms(config.augment, fields),
            fields=fields,
        )

    def _transforms(self, augment: ConfigDict, fields: ExtraFields) -> Transforms | None:
        if not (augment.transforms or fields.names):
            return None
        return Transforms(
            tuple(augment.transforms),
            self._frontend,
            self.vocabulary,
            subsampling=self._outline.subsampling,
            margin=models.margin_of(self._outline),
            max_stretch=augment.max_stretch,
            max_added_seconds=augment.max_added_seconds,
            layouts=fields.layouts,
        )

    def _with_unpaired(self, paired: TrainingBatches) -> TrainingBatches | StreamBatches:
        config = self._config
        data = self._data
        untranscribed = []
        if unpaired.trains_on_audio(config.unpaired, has_text=bool(data.sentences)):
            untranscribed = flatten(data.untranscribed)
        sentences = []
        if config.hybrid.attention and unpaired.trains_on_text(config.unpaired, has_audio=bool(untranscribed)):
            sentences = [one.text for one in flatten(data.sentences)]

        if config.unpaired.domain and bool(data.untranscribed) != bool(data.sentences):
            self.summary.append("There is no inter-domain loss, which needs both unpaired speech and unpaired text.")
        if data.untranscribed and not untranscribed:
            self.summary.append(
                "The unpaired speech is not used. --config.unpaired.pseudo=1 would give it pseudo-labels."
            )
        if data.sentences and not sentences:
            self.summary.append(
                "The unpaired text trains nothing. That takes a hybrid, and a weight in config.unpaired.text."
            )
        if not (untranscribed or sentences):
            return paired

        refuse_taken_names(config.loss.terms)
        self.findings.unlabelled = len(untranscribed) if config.unpaired.speech else 0
        self.findings.facts["unpaired_clips"] = self.findings.unlabelled
        start = self._unpaired_start(len(paired))
        self.kept["unpaired_start"] = (config.unpaired.start, start)
        return StreamBatches(
            paired,
            untranscribed,
            sentences,
            start=start,
            speeds=config.augment.speeds,
            for_teacher=config.unpaired.pseudo > 0,
            maskings=config.unpaired.maskings,
            seed=config.seed,
        )

    def _unpaired_start(self, epoch_steps: int) -> int:
        """A run that is made longer keeps its step, or it might go back to supervised training."""
        config = self._config
        if self._resumes:
            kept = cluster.from_leader(lambda: read_model_file(storage.open_path(config.workdir)).get("kept", {}))
            share, step = kept.get("unpaired_start", (None, 0))
            if share == config.unpaired.start:
                return step
        return int(config.unpaired.start * run_length(config, epoch_steps))

    def _check_own_model(self, frames: int) -> None:
        config = self._config
        if isinstance(config.model.name, Piece):
            piece = load_piece(config.model.name, "model.name", models.Encoder)
            needs_halves = bool(config.loss.inter_ctc or config.hybrid.attention)
            sizes = frames, self._frontend.bins, len(self.vocabulary)
            check_encoder(piece, self.build_model, *sizes, needs_halves=needs_halves)

    def _build_loss(self, batch: int) -> UnpairedLoss:
        config = self._config
        supervised = functools.partial(
            speech_loss,
            blank=self.vocabulary.blank,
            per=config.loss_per,
            batch=batch,
            ctc=config.loss.ctc,
            ctc_form=config.loss.ctc_form,
            inter_ctc=config.loss.inter_ctc,
            consistency=config.loss.consistency,
            attention=config.hybrid.attention,
            label_smoothing=config.hybrid.label_smoothing,
            terms=dict(config.loss.terms),
        )
        return UnpairedLoss(
            supervised,
            blank=self.vocabulary.blank,
            per=config.loss_per,
            label_smoothing=config.hybrid.label_smoothing,
            text=config.unpaired.text,
            text_masks=config.unpaired.text_masks,
            domain=config.unpaired.domain,
            distance=config.unpaired.distance,
            pseudo=config.unpaired.pseudo,
        )


def outline_model(model: ConfigDict, frontend: Frontend) -> models.Encoder:
    """The encoder of `config.model` with no weights, for its subsampling. The symbols are not known yet."""
    outline = nnx.eval_shape(lambda: models.build_model(**model, bins=frontend.bins, symbols=2, rngs=nnx.Rngs(0)))
    if isinstance(model.name, Piece):
        require_subsampling(load_piece(model.name, "model.name", models.Encoder), outline)
    return outline


def read_corpora(
    config: ConfigDict,
    frontend: Frontend,
    outline: models.Encoder,
    inherited: Vocabulary | None = None,
    *,
    hold_out: bool = True,
) -> SpeechData:
    """Reads the corpora, and checks each transcript against the frames that this model will emit."""

    def output_frames(seconds: float) -> int:
        return models.emitted(outline, frontend.frames(seconds))

    return load_data(config, output_frames, inherited, hold_out=hold_out)


def _has_decoder(workdir: str) -> bool:
    """If so, that is what the model will transcribe with, and so the run must say how it scores."""
    return cluster.from_leader(lambda: (storage.open_path(workdir) / stored.FOLDER / stored.RECORD).exists())


def _summary(data: SpeechData, weights: tuple[float, ...]) -> list[str]:
    def audio_line(role: str, name: str, utterances: list[Any]) -> str:
        length = clock(sum(utterance.duration for utterance in utterances))
        return f"{role}: {name}, {count(len(utterances), 'utterance')}, {length}"

    lines = [audio_line("Train", name, utterances) for name, utterances in data.train.items()]
    for number, weight in enumerate(weights):
        lines[number] += f", {weight / sum(weights):.0%} of each epoch"
    lines += [audio_line("Dev", name, utterances) for name, utterances in data.dev.items()]
    lines += [audio_line("Unpaired speech", name, utterances) for name, utterances in data.untranscribed.items()]
    lines += [f"Unpaired text: {name}, {count(len(one), 'sentence')}" for name, one in data.sentences.items()]
    return [*lines, *data.notes, f"Symbols: {len(data.vocabulary)}, with the blank"]
