"""A trained speech model, ready to transcribe, to align or to be scored."""

import contextlib
import copy
import functools
import heapq
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from asr import models
from asr.audio.features import CausalFrontend, Frontend, build_frontend
from asr.audio.files import Clip, from_array, stream_clip
from asr.corpus import Utterance
from asr.data import checks
from asr.data.datasets import read_references
from asr.decoding import Decoder, Greedy, Hypothesis
from asr.decoding.alignment import Word, align_words
from asr.decoding.beam import BeamDecoder
from asr.decoding.joint import NEVER, Texts, joint_search
from asr.decoding.options import Joint, checked, joint_options
from asr.decoding.stored import choose_joint, choose_search
from asr.inference import chunking, scores
from asr.inference.scores import Scores
from asr.inference.streaming import Stream
from asr.inference.streaming.steps import Steps
from asr.inference.transcripts import Transcript
from asr.metrics.scoring import SpeechScorer
from asr.models.streaming import StreamingEncoder
from asr.pretrained.recipes import RECIPES
from asr.pretrained.sources import model_folder, open_model, vocabulary_of
from asr.text.normalizer import Normalizer, join_words
from asr.text.vocabulary import frames_needed
from common.data.batches import padded_size
from common.data.findings import Finding, Findings
from common.hardware import sharding
from common.hardware.devices import Hardware, as_trained, products_as_trained
from common.io import os_errors
from common.io.errors import BadFile, Refusal
from common.layers.mode import Mode
from common.layers.network import Network, Weights
from common.runs import validation
from common.runs.stored import StoredModel
from common.training.evaluation import Evaluation

Audio = str | os.PathLike[str] | np.ndarray
# From a window's padded features and their true length, to its padded emissions and theirs.
RunWindow = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

_SEARCH_SECONDS = 90  # The most that one search goes through.


def restore(stored: StoredModel) -> tuple[Frontend, Network[models.Encoder]]:
    """A stored model's front end, and its network without the weights."""
    config = stored.config
    frontend = build_frontend(**config.features, statistics=stored.assets.get("statistics"))
    symbols = len(stored.assets["symbols"])
    fields: dict[str, Any] = dict(config.model, hybrid=config.hybrid, bins=frontend.bins, symbols=symbols)
    with validation.building(stored.name, config.model):
        return frontend, Network(lambda rngs: models.build_model(**fields, rngs=rngs))


class Recognizer:
    """Emissions are (frames, symbols) log-probabilities, and a frame lasts `frame_seconds`."""

    def __init__(self, spec: str, hardware: Hardware, decoder: str = "auto", **search: Any) -> None:
        """`spec` and `decoder` are what `--model` and `--decoder` take. `search` has fields of `Search` or `Joint`."""
        search = checked(search)
        stored = open_model(spec)
        folder = model_folder(spec)
        self.name = stored.name
        self.config = stored.config
        self.joint = choose_joint(decoder, folder, search, joint_options(self.config.decoder, self.config.hybrid))
        beam_search = None if self.joint else choose_search(decoder, folder, search)

        self._hardware = as_trained(hardware, self.config.precision)
        self.frontend, self.network = restore(stored)
        self.normalize = Normalizer(**self.config.text)
        self.vocabulary = vocabulary_of(stored)
        self.decoder: Decoder = Greedy(self.vocabulary, self.normalize)  # It decodes emissions alone.
        if beam_search:
            self.decoder = BeamDecoder(self.vocabulary, self.normalize, beam_search)
        self.weights = sharding.share(stored.weights(self.network), sharding.local(hardware.devices)[:1])

        outline = self.network.bind(self.network.shapes)
        self.streams = isinstance(outline, StreamingEncoder) and isinstance(self.frontend, CausalFrontend)
        self._frame_samples = self.frontend.hop * outline.subsampling
        self.frame_seconds = self._frame_samples / self.frontend.sample_rate
        self.tail_seconds = self.frontend.tail * self.frontend.hop / self.frontend.sample_rate  # Emitted after a clip.
        forward = functools.partial(_forward, self.network, self._hardware.dtype)
        self.forward = jax.jit(forward, static_argnums=3)  # (weights, features, frames, encoded), for one window.
        search_jointly = functools.partial(_search_jointly, self.network, len(self.vocabulary), self.vocabulary.blank)
        self._search_jointly = jax.jit(search_jointly, static_argnums=(3, 4))

    def emissions(self, samples: np.ndarray) -> np.ndarray:
        """For mono samples at `frontend.sample_rate`."""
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
            return self.text_of(Clip(str(Path(samples).expanduser())))
        rate = self.frontend.sample_rate
        return self.text_of(from_array(samples, sample_rate or rate, rate))

    def stream(
        self, chunk_ms: float | None = None, *, sample_rate: int | None = None, pause_seconds: float | None = None
    ) -> Stream:
        """For live audio, if the model `streams`. The defaults are those of `config.stream`, and the model's rate.

        A hybrid streams with CTC alone.
        """
        return Stream(self, chunk_ms, sample_rate, pause_seconds)

    @functools.cached_property
    def steps(self) -> Steps:
        """What its streams run on."""
        if not self.streams:
            recipe = RECIPES.get(f"streaming_{self.config.model.name}", RECIPES["streaming_conformer"])
            raise Refusal(
                f"{self.name} was not trained for streaming: it needs a whole clip at once. "
                f"Train one with --config={recipe}. docs/streaming.md has the other recipes."
            )
        return Steps(self.network, self.weights, self._hardware.dtype, self.config.precision)

    def decode(self, emissions: np.ndarray) -> str:
        return self.decoder(emissions)[0].text

    def listen(
        self, audio: Clip | np.ndarray, *, encoded: bool = False, run: RunWindow | None = None
    ) -> Iterable[np.ndarray]:
        """The emissions, a chunk at a time. With `encoded`, the hidden frames for a joint search are more columns.

        `run` takes each window in place of the device, as a server that batches them does.
        """
        blocks = stream_clip(audio, self.frontend.sample_rate) if isinstance(audio, Clip) else [audio]
        window = max(round(self.config.decoder.window_seconds / self.frame_seconds), 12)
        run = run or functools.partial(self._run_window, encoded=encoded and bool(self.joint))
        emit = functools.partial(self._emit_whole, run=run)
        vocabulary = self.vocabulary
        return chunking.stitched(blocks, emit, window, self._frame_samples, vocabulary.blank, len(vocabulary))

    def read(self, parts: Iterable[np.ndarray], nbest: int = 1) -> Transcript:
        """Decodes what `listen` gives, from one long pause to the next."""
        symbols = len(self.vocabulary)
        seconds = 2 * self.config.decoder.window_seconds + 1 if self.joint else _SEARCH_SECONDS
        words: list[Word] = []
        texts = [("", 0.0)]
        first_frame = 0
        for stretch in chunking.between_pauses(parts, round(seconds / self.frame_seconds), self.vocabulary):
            has_hidden_frames = stretch.shape[1] > symbols
            hypotheses = self._decode_jointly(stretch, nbest) if has_hidden_frames else self.decoder(stretch, nbest)
            tokens = hypotheses[0].tokens
            if frames_needed(tokens) <= len(stretch):  # Attention alone may write more than CTC can align.
                words += self.timed_words(align_words(stretch[:, :symbols], tokens, self.vocabulary), first_frame)
            texts = _best_continuations(texts, hypotheses, nbest)
            first_frame += len(stretch)
        return Transcript(texts[0][0], self._before_tail(words, first_frame), texts if nbest > 1 else ())

    def align(self, clip: Clip, text: str) -> Transcript:
        """Times count from the start of the recording. Raises BadFile for a text that can't be what was said."""
        vocabulary = self.vocabulary
        text = self.normalize(text)
        unknown = checks.unknown_characters(Utterance(clip.path, text), vocabulary, "Write the text as it sounds.")
        if unknown:
            raise BadFile(clip.path, unknown.kind, unknown.reason)
        tokens = vocabulary.encode(text)
        used = np.unique([vocabulary.blank, *tokens])  # Only their columns are kept, since a recording may be long.
        emissions = np.concatenate([part[:, used] for part in self.listen(clip)])
        needed = frames_needed(tokens)
        if needed > len(emissions):
            reason = f"the text needs {needed:,} frames, but there are {len(emissions):,}. Is it this clip's?"
            raise BadFile(clip.path, "too few frames", reason)
        columns = np.searchsorted(used, np.arange(len(vocabulary)))
        first_frame = round(clip.offset / self.frame_seconds)
        words = self.timed_words(align_words(emissions, tokens, vocabulary, columns), first_frame)
        return Transcript(text, self._before_tail(words, first_frame + len(emissions)))

    @os_errors.as_refusals()
    def evaluate(
        self,
        manifest: str | os.PathLike[str],
        *,
        data_root: str | None = None,
        allow_commands: bool = False,
        columns: str = "",
        channel: int = -1,
        chunk_ms: float | None = None,
    ) -> Scores:
        """Scores a corpus. The options are as the flags, and `data_root` is by default the model's.

        A long clip is transcribed in chunks, and adds nothing to the loss. With `chunk_ms`, each clip is a stream:
        there is no loss, the metrics have `delay_median` and `delay_p95`, and each example has its words' `delays`.
        """
        if chunk_ms is not None:
            self.stream(chunk_ms)  # It refuses before the corpus is checked.
        utterances, findings = self.references(
            manifest, data_root=data_root, allow_commands=allow_commands, columns=columns, channel=channel
        )
        if chunk_ms is None:
            evaluation = scores.score_whole(self, utterances)
        else:
            evaluation = scores.score_streams(self, utterances, chunk_ms)
        known = {problem.file for problem in findings.problems}
        for broken in evaluation.broken:
            if broken.file not in known:
                findings.problems.append(Finding(broken.file, broken.kind, broken.reason))
        return Scores(evaluation, findings)

    def references(
        self,
        manifest: str | os.PathLike[str],
        *,
        data_root: str | None = None,
        allow_commands: bool = False,
        columns: str = "",
        channel: int = -1,
    ) -> tuple[list[Utterance], Findings]:
        """A corpus to score, checked, and normalised as this model's text is. It refuses one that can't be used."""
        data = copy.deepcopy(self.config.data)
        if data_root is not None:
            data.root = os.fspath(data_root)
        data.allow_commands = allow_commands  # Never the model's own, since that may be a stranger's.
        data.columns = columns
        data.channel = channel
        data.ffmpeg = True
        utterances, findings = read_references(os.fspath(manifest), data, self.normalize)
        findings.raise_refusal()
        return utterances, findings

    def score(self, utterances: list[Utterance], scorer: SpeechScorer) -> Evaluation:
        """Runs checked utterances whole, in batches, on every device."""
        with self._precision():
            return scores.score_in_batches(self, self._hardware, utterances, scorer)

    def timed_words(self, words: list[Word], first_frame: int) -> Iterator[Word]:
        """Aligned words, normalised, and with seconds in place of their frames from `first_frame`."""
        for word in words:
            for part in self.normalize(word.word).split():
                yield word._replace(word=part).timed(self.frame_seconds, first_frame)

    def _before_tail(self, words: Iterable[Word], frames: int) -> list[Word]:
        """The front end's silence, at the end of so many frames, is no part of the recording."""
        return [word.until(frames * self.frame_seconds - self.tail_seconds) for word in words]

    def text_of(self, audio: Clip | np.ndarray) -> str:
        return self.read(self.listen(audio, encoded=True)).text

    def _decode_jointly(self, columns: np.ndarray, nbest: int) -> list[Hypothesis]:
        size = padded_size(len(columns), steps_per_doubling=2)
        padded = np.pad(columns, [(0, size - len(columns)), (0, 0)])
        mask = np.arange(size) < len(columns)
        with self._precision():
            texts = jax.device_get(self._search_jointly(self.weights, padded[None], mask[None], self.joint, nbest))
        found: dict[str, Hypothesis] = {}
        for tokens, length, score in zip(texts.tokens[0], texts.lengths[0], texts.scores[0], strict=True):
            if score > NEVER / 2 or not found:
                text = self.normalize(self.vocabulary.decode(tokens))
                found.setdefault(text, Hypothesis(text, tokens[:length].tolist(), float(score)))
        return list(found.values())

    def _emit_whole(self, samples: np.ndarray, run: RunWindow) -> np.ndarray:
        features = self.frontend(samples)
        if self.frontend.hop == 1:  # A model of the waveform takes longer to run than to compile.
            size = padded_size(max(len(features), self.frontend.sample_rate))
        else:
            size = padded_size(max(len(features), 512), steps_per_doubling=2)
        padded = np.pad(features, [(0, size - len(features)), (0, 0)])
        columns, frames = run(padded, len(features))
        return columns[:frames]

    def _run_window(self, features: np.ndarray, frames: int, encoded: bool) -> tuple[np.ndarray, np.ndarray]:
        with self._precision():
            return jax.device_get(self.forward(self.weights, features, np.int32(frames), encoded))

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return products_as_trained(self.config.precision)


def _forward(
    network: Network, dtype: Any, weights: Weights, features: jax.Array, frames: jax.Array, encoded: bool
) -> tuple[jax.Array, jax.Array]:
    """One clip's padded emissions, with the hidden frames as more columns if `encoded`, and their true length."""
    model = network.bind(weights)
    inputs = features[None], frames[None], Mode(dtype=dtype)
    if encoded:
        logits, hidden, _ = model.encode(*inputs)
        columns = jnp.concatenate([jax.nn.log_softmax(logits.astype(np.float32)), hidden], -1)
    else:
        columns = jax.nn.log_softmax(model(*inputs).astype(np.float32))
    return columns[0], models.emitted(model, frames)


def _search_jointly(
    network: Network,
    symbols: int,
    blank: int,
    weights: Weights,
    columns: jax.Array,
    mask: jax.Array,
    joint: Joint,
    nbest: int,
) -> Texts:
    emissions, hidden = jnp.split(columns, [symbols], -1)
    return joint_search(network.bind(weights).attention_decoder, hidden, emissions, mask, blank, joint, nbest)


def _best_continuations(
    texts: list[tuple[str, float]], hypotheses: list[Hypothesis], nbest: int
) -> list[tuple[str, float]]:
    """The `nbest` ways to follow one of the (text, score) so far with one of the next stretch's hypotheses."""
    joined = [
        (join_words([text, more.text]), score + more.score)
        for (text, score), more in itertools.product(texts, hypotheses)
    ]
    return heapq.nlargest(nbest, joined, key=lambda one: one[1])
