"""A trained speech model, ready to transcribe, to align or to be scored."""

import collections
import contextlib
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from asr import checks, comparison, models, windows
from asr.audio import Clip, stream_clip
from asr.batches import EvaluationBatches
from asr.corpus import Utterance
from asr.data import load_references
from asr.decoding import Decoder, Greedy
from asr.decoding.alignment import Word, align_words
from asr.decoding.beam import BeamDecoder
from asr.decoding.stored import choose_search
from asr.features import build_frontend
from asr.pretrained import model_folder, open_model
from asr.scoring import SpeechScorer
from asr.text import Normalizer, join_words
from asr.transcripts import Transcript
from asr.vocabulary import Vocabulary, frames_needed
from common import sharding
from common.batches import padded_size
from common.console import Progress
from common.devices import Hardware
from common.errors import BadFile
from common.evaluation import Evaluation, Evaluator
from common.findings import Finding, Findings
from common.mode import Mode
from common.network import Network, Weights

_PIECE_SECONDS = 90  # The most that one search goes through.


class Recognizer:
    def __init__(self, spec: str, hardware: Hardware, decoder: str = "auto", **search: Any) -> None:
        """`spec` and `decoder` are what `--model` and `--decoder` take. `search` has fields of `options.Search`."""
        options = choose_search(decoder, model_folder(spec), search)
        stored = open_model(spec)
        self._exact = stored.config.precision == "float32"
        hardware = hardware._replace(dtype=np.float32) if self._exact else hardware
        self.name, self.config, self._hardware = stored.name, stored.config, hardware
        self.frontend = build_frontend(**stored.config.features, statistics=stored.assets.get("statistics"))
        self.normalize, self.vocabulary = Normalizer(**stored.config.text), Vocabulary.from_assets(stored.assets)
        spelling = self.vocabulary, self.normalize
        self.decoder: Decoder = BeamDecoder(*spelling, options) if options else Greedy(*spelling)
        sizes: dict[str, Any] = {"bins": self.frontend.bins, "symbols": len(self.vocabulary)}
        self.network = network = Network(lambda rngs: models.build_model(**stored.config.model, **sizes, rngs=rngs))
        self.weights = sharding.replicate(stored.weights(network), sharding.local(hardware.devices)[:1])
        self._hop = self.frontend.hop * network.bind(network.shapes).subsampling  # Samples in a frame of emissions.
        self.frame_seconds = self._hop / self.frontend.sample_rate

        @jax.jit
        def emit(weights: Weights, features: jax.Array, frames: jax.Array) -> tuple[jax.Array, jax.Array]:
            model = network.bind(weights)
            logits = model(features[None], frames[None], Mode(dtype=hardware.dtype))[0]
            return jax.nn.log_softmax(logits.astype(np.float32)), models.emitted(model, frames)

        self._emit = emit

    def emissions(self, samples: np.ndarray) -> np.ndarray:
        """(frames, symbols) log-probabilities, for mono samples at `frontend.sample_rate`."""
        return np.concatenate(list(self.listen(samples)))

    def transcribe(self, samples: np.ndarray) -> str:
        return self.read(self.listen(samples)).text

    def decode(self, emissions: np.ndarray) -> str:
        return self.decoder(emissions)[0].text

    def listen(self, audio: Clip | np.ndarray) -> Iterable[np.ndarray]:
        """The emissions, a part at a time."""
        blocks = stream_clip(audio, self.frontend.sample_rate) if isinstance(audio, Clip) else [audio]
        window = max(round(self.config.decoder.window_seconds / self.frame_seconds), 12)
        return windows.stitched(blocks, self._emit_whole, window, self._hop, self.vocabulary.blank)

    def read(self, parts: Iterable[np.ndarray], nbest: int = 1) -> Transcript:
        """Decodes what `listen` gives."""
        words: list[Word] = []
        texts, first = [("", 0.0)], 0
        for piece in windows.between_pauses(parts, round(_PIECE_SECONDS / self.frame_seconds), self.vocabulary):
            hypotheses = self.decoder(piece, nbest)
            words += self._timed(align_words(piece, hypotheses[0].tokens, self.vocabulary), first)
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

    def evaluate(self, manifest: str) -> tuple[Evaluation, Findings]:
        """The metrics include those of `comparison.summarise`. A long clip is heard in windows, and has no loss."""
        utterances, findings = load_references(manifest, self.config)
        findings.raise_refusal()
        heard: dict[int, str] = {}
        decode = None if isinstance(self.decoder, Greedy) else self.decode
        scorer = SpeechScorer(self.vocabulary, self.normalize, decode, lambda one, text: heard.update({id(one): text}))
        longest = 2 * self.config.decoder.window_seconds
        result = self.score([one for one in utterances if one.duration <= longest], scorer)
        for utterance in (one for one in utterances if one.duration > longest):
            try:
                heard[id(utterance)] = self.read(self.listen(utterance.clip)).text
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

    def _emit_whole(self, samples: np.ndarray) -> np.ndarray:
        features = self.frontend(samples)
        if self.frontend.hop == 1:  # A model of the waveform takes longer to run than to compile.
            size = padded_size(max(len(features), self.frontend.sample_rate))
        else:
            size = padded_size(max(len(features), 512), steps_per_doubling=2)
        padded = np.pad(features, [(0, size - len(features)), (0, 0)])
        with self._precision():
            log_probs, frames = jax.device_get(self._emit(self.weights, padded, np.int32(len(features))))
        return log_probs[:frames]

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest") if self._exact else contextlib.nullcontext()

    def _timed(self, words: list[Word], first_frame: int) -> Iterator[Word]:
        for word in words:
            for part in self.normalize(word.word).split():
                yield word._replace(word=part).timed(self.frame_seconds, first_frame)
