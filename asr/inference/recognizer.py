"""A trained speech model, ready to transcribe, to align or to be scored."""

import collections
import contextlib
import functools
import heapq
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from asr import models
from asr.audio.features import Frontend, build_frontend
from asr.audio.files import Clip, from_array, stream_clip
from asr.corpus import Utterance
from asr.data import checks
from asr.data.batches import EvaluationBatches
from asr.data.datasets import load_references
from asr.decoding import Decoder, Greedy, Hypothesis
from asr.decoding.alignment import Word, align_words
from asr.decoding.beam import BeamDecoder
from asr.decoding.joint import NEVER, Texts, joint_search
from asr.decoding.options import Joint, checked, recipe_search
from asr.decoding.stored import choose_joint, choose_search
from asr.inference import chunking as windows
from asr.inference.transcripts import Transcript
from asr.metrics import comparison
from asr.metrics.scoring import SpeechScorer
from asr.pretrained.sources import model_folder, open_model
from asr.text.normalizer import Normalizer, join_words
from asr.text.vocabulary import Vocabulary, frames_needed
from common.data.batches import padded_size
from common.data.findings import Finding, Findings
from common.hardware import sharding
from common.hardware.devices import Hardware
from common.io import os_errors
from common.io.console import Progress
from common.io.errors import BadFile
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.runs import validation
from common.runs.stored import StoredModel
from common.training.evaluation import Evaluation, Evaluator

Audio = str | os.PathLike[str] | np.ndarray

_PIECE_SECONDS = 90  # The most that one search goes through.


def restore(stored: StoredModel) -> tuple[Frontend, Network[models.Encoder]]:
    config, symbols = stored.config, len(stored.assets["symbols"])
    frontend = build_frontend(**config.features, statistics=stored.assets.get("statistics"))
    fields: dict[str, Any] = dict(config.model, hybrid=config.hybrid, bins=frontend.bins, symbols=symbols)
    with validation.building(stored.name, config.model):
        return frontend, Network(lambda rngs: models.build_model(**fields, rngs=rngs))


class Recognizer:
    def __init__(self, spec: str, hardware: Hardware, decoder: str = "auto", **search: Any) -> None:
        """`spec` and `decoder` are what `--model` and `--decoder` take. `search` has fields of `Search` or `Joint`."""
        search, stored, folder = checked(search), open_model(spec), model_folder(spec)
        self.joint = choose_joint(decoder, folder, search, recipe_search(stored.config))
        options = None if self.joint else choose_search(decoder, folder, search)
        self._exact = stored.config.precision == "float32"
        hardware = hardware._replace(dtype=np.float32) if self._exact else hardware
        self.name, self.config, self._hardware = stored.name, stored.config, hardware
        self.frontend, self.network = _, network = restore(stored)
        self.normalize, self.vocabulary = Normalizer(**stored.config.text), Vocabulary.from_assets(stored.assets)
        spelling = self.vocabulary, self.normalize
        self.decoder: Decoder = BeamDecoder(*spelling, options) if options else Greedy(*spelling)  # Of emissions alone.
        self.weights = sharding.replicate(stored.weights(network), sharding.local(hardware.devices)[:1])
        self._hop = self.frontend.hop * network.bind(network.shapes).subsampling  # Samples in a frame of emissions.
        self.frame_seconds = self._hop / self.frontend.sample_rate

        @functools.partial(jax.jit, static_argnums=3)
        def emit(
            weights: Weights, features: jax.Array, frames: jax.Array, encoded: bool
        ) -> tuple[jax.Array, jax.Array]:
            model, inputs = network.bind(weights), (features[None], frames[None], Mode(dtype=hardware.dtype))
            logits, *more = model.encode(*inputs)[:2] if encoded else [model(*inputs)]
            columns = jnp.concatenate([jax.nn.log_softmax(logits.astype(np.float32)), *more], -1)
            return columns[0], models.emitted(model, frames)

        @functools.partial(jax.jit, static_argnums=(3, 4))
        def search_jointly(weights: Weights, columns: jax.Array, mask: jax.Array, joint: Joint, nbest: int) -> Texts:
            emissions, encoded = jnp.split(columns, [len(self.vocabulary)], -1)
            speller: Any = network.bind(weights).speller
            return joint_search(speller, encoded, emissions, mask, self.vocabulary.blank, joint, nbest)

        self._emit, self._search_jointly = emit, search_jointly

    def emissions(self, samples: np.ndarray) -> np.ndarray:
        """(frames, symbols) log-probabilities, for mono samples at `frontend.sample_rate`."""
        return np.concatenate(list(self.listen(samples)))

    @overload
    def transcribe(self, samples: Audio, sample_rate: int | None = None) -> str: ...

    @overload
    def transcribe(self, samples: list[Any], sample_rate: int | None = None) -> list[str]: ...

    @os_errors.as_refusals()
    def transcribe(self, samples: Audio | list[Any], sample_rate: int | None = None) -> str | list[str]:
        """The text of a file or an array, or of each in a list.

        An array is (time,) or (time, channels), of floats or integer PCM, by default at `frontend.sample_rate`.
        """
        if isinstance(samples, list | tuple):
            return [self.transcribe(one, sample_rate) for one in samples]
        if isinstance(samples, str | os.PathLike):
            return self.read(self.listen(Clip(str(Path(samples).expanduser())), encoded=True)).text
        mono = from_array(samples, sample_rate or self.frontend.sample_rate, self.frontend.sample_rate)
        return self.read(self.listen(mono, encoded=True)).text

    def decode(self, emissions: np.ndarray) -> str:
        return self.decoder(emissions)[0].text

    def listen(self, audio: Clip | np.ndarray, *, encoded: bool = False) -> Iterable[np.ndarray]:
        """The emissions, a part at a time. With `encoded`, a joint search's hidden frames are more columns."""
        blocks = stream_clip(audio, self.frontend.sample_rate) if isinstance(audio, Clip) else [audio]
        window = max(round(self.config.decoder.window_seconds / self.frame_seconds), 12)
        emit = functools.partial(self._emit_whole, encoded=encoded and bool(self.joint))
        return windows.stitched(blocks, emit, window, self._hop, self.vocabulary.blank, len(self.vocabulary))

    def read(self, parts: Iterable[np.ndarray], nbest: int = 1) -> Transcript:
        """Decodes what `listen` gives."""
        words: list[Word] = []
        texts, first, symbols = [("", 0.0)], 0, len(self.vocabulary)
        seconds = 2 * self.config.decoder.window_seconds + 1 if self.joint else _PIECE_SECONDS
        for piece in windows.between_pauses(parts, round(seconds / self.frame_seconds), self.vocabulary):
            hypotheses = self._spell(piece, nbest) if piece.shape[1] > symbols else self.decoder(piece, nbest)
            if frames_needed(tokens := hypotheses[0].tokens) <= len(piece):  # Attention alone may write more.
                words += self._timed(align_words(piece[:, :symbols], tokens, self.vocabulary), first)
            pairs = heapq.nlargest(nbest, itertools.product(texts, hypotheses), lambda two: two[0][1] + two[1].score)
            texts = [(join_words([text, more.text]), score + more.score) for (text, score), more in pairs]
            first += len(piece)
        return Transcript(texts[0][0], words, texts if nbest > 1 else ())

    def align(self, clip: Clip, text: str) -> Transcript:
        """Times count from the start of the recording. Raises BadFile for a text that can't be what was said."""
        text, vocabulary = self.normalize(text), self.vocabulary
        if lacking := checks.unknown_characters(Utterance(clip.path, text), vocabulary, "Write the text as it sounds."):
            raise BadFile(clip.path, lacking.kind, lacking.reason)
        tokens = vocabulary.encode(text)
        used = np.unique([vocabulary.blank, *tokens])
        emissions = np.concatenate([part[:, used] for part in self.listen(clip)])
        if (needed := frames_needed(tokens)) > len(emissions):
            reason = f"the text needs {needed:,} frames, but there are {len(emissions):,}. Is it this clip's?"
            raise BadFile(clip.path, "too few frames", reason)
        words = align_words(emissions, tokens, vocabulary, np.searchsorted(used, np.arange(len(vocabulary))))
        return Transcript(text, list(self._timed(words, round(clip.offset / self.frame_seconds))))

    @os_errors.as_refusals()
    def evaluate(self, manifest: str) -> tuple[Evaluation, Findings]:
        """The metrics include those of `comparison.summarise`. A long clip is heard in windows, and has no loss."""
        utterances, findings = load_references(manifest, self.config)
        findings.raise_refusal()
        heard: dict[int, str] = {}
        decode = None if isinstance(self.decoder, Greedy) else self.decode
        spelling = self.vocabulary, self.normalize
        scorer = SpeechScorer(*spelling, decode, lambda one, text: heard.update({id(one): text}), self.joint)
        longest = 2 * self.config.decoder.window_seconds
        result = self.score([one for one in utterances if one.duration <= longest], scorer)
        for utterance in (one for one in utterances if one.duration > longest):
            try:
                heard[id(utterance)] = self.read(self.listen(utterance.clip, encoded=True)).text
            except BadFile as fault:
                result.broken.append(fault)
        known = {problem.file for problem in findings.problems}
        findings.problems += [Finding(b.file, b.kind, b.reason) for b in result.broken if b.file not in known]
        result.metrics.update(comparison.summarise(utterances, [heard.get(id(one), "") for one in utterances]))
        return result, findings

    def score(self, utterances: list[Utterance], scorer: SpeechScorer) -> Evaluation:
        """Runs checked utterances whole, in batches, on every device."""
        if not utterances:
            return Evaluation(scorer.metrics(collections.defaultdict(int)), [], [])
        devices = self._hardware.devices
        # One clip is work enough for a CPU under a model of the waveform, and more would only spill its cache.
        share = 0 if self.frontend.hop == 1 and devices[0].platform == "cpu" else 1
        batches = EvaluationBatches(
            utterances, self.frontend, self.vocabulary, self.config.data.buckets, len(devices), share
        )
        with Progress("batch", len(batches)) as progress, self._precision():
            return Evaluator(self.network, scorer, self._hardware)(self.weights, batches, progress.advance)

    def _spell(self, columns: np.ndarray, nbest: int) -> list[Hypothesis]:
        size = padded_size(len(columns), steps_per_doubling=2)
        padded, mask = np.pad(columns, [(0, size - len(columns)), (0, 0)]), np.arange(size) < len(columns)
        with self._precision():
            texts = jax.device_get(self._search_jointly(self.weights, padded[None], mask[None], self.joint, nbest))
        found: dict[str, Hypothesis] = {}
        for tokens, length, score in zip(*(part[0] for part in texts), strict=True):
            if score > NEVER / 2 or not found:
                text = self.normalize(self.vocabulary.decode(tokens))
                found.setdefault(text, Hypothesis(text, tokens[:length].tolist(), float(score)))
        return list(found.values())

    def _emit_whole(self, samples: np.ndarray, encoded: bool = False) -> np.ndarray:
        features = self.frontend(samples)
        if self.frontend.hop == 1:  # A model of the waveform takes longer to run than to compile.
            size = padded_size(max(len(features), self.frontend.sample_rate))
        else:
            size = padded_size(max(len(features), 512), steps_per_doubling=2)
        padded = np.pad(features, [(0, size - len(features)), (0, 0)])
        with self._precision():
            log_probs, frames = jax.device_get(self._emit(self.weights, padded, np.int32(len(features)), encoded))
        return log_probs[:frames]

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest") if self._exact else contextlib.nullcontext()

    def _timed(self, words: list[Word], first_frame: int) -> Iterator[Word]:
        for word in words:
            for part in self.normalize(word.word).split():
                yield word._replace(word=part).timed(self.frame_seconds, first_frame)
