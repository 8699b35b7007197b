"""A trained speech model, ready to transcribe or to be scored."""

from typing import Any

import jax
import numpy as np

from asr import models
from asr.batches import EvaluationBatches
from asr.data import load_references
from asr.decoding import greedy
from asr.features import build_frontend
from asr.pretrained import open_model
from asr.scoring import SpeechScorer
from asr.text import Normalizer
from asr.vocabulary import Vocabulary
from common import sharding
from common.batches import padded_size
from common.console import Progress
from common.devices import Hardware
from common.evaluation import Evaluation, Evaluator
from common.findings import Finding, Findings
from common.mode import Mode
from common.network import Network, Weights


class Recognizer:
    def __init__(self, spec: str, hardware: Hardware) -> None:
        """`spec` is what `--model` takes."""
        stored = open_model(spec)
        exact = stored.config.precision == "float32"
        hardware = hardware._replace(dtype=np.float32) if exact else hardware
        self.name, self.config, self._hardware = stored.name, stored.config, hardware
        self.frontend = build_frontend(**stored.config.features, statistics=stored.assets.get("statistics"))
        self.normalize, self.vocabulary = Normalizer(**stored.config.text), Vocabulary.from_assets(stored.assets)
        sizes: dict[str, Any] = {"bins": self.frontend.bins, "symbols": len(self.vocabulary)}
        network = Network(lambda rngs: models.build_model(**stored.config.model, **sizes, rngs=rngs))
        self._network, self._weights = (
            network,
            sharding.replicate(stored.weights(network), sharding.local(hardware.devices)[:1]),
        )

        @jax.jit
        def emit(weights: Weights, features: jax.Array, frames: jax.Array) -> tuple[jax.Array, jax.Array]:
            model = network.bind(weights)
            with jax.default_matmul_precision("highest" if exact else "default"):
                logits = model(features[None], frames[None], Mode(dtype=hardware.dtype))[0]
            return jax.nn.log_softmax(logits.astype(np.float32)), models.output_frames(frames, model.subsampling)

        self._emit = emit

    def emissions(self, samples: np.ndarray) -> np.ndarray:
        """(frames, symbols) log-probabilities, for mono samples at `frontend.sample_rate`."""
        features = self.frontend(samples)
        padding = padded_size(max(len(features), 512), steps_per_doubling=2) - len(features)
        padded = np.pad(features, [(0, padding), (0, 0)])
        log_probs, frames = jax.device_get(self._emit(self._weights, padded, np.int32(len(features))))
        return log_probs[:frames]

    def transcribe(self, samples: np.ndarray) -> str:
        return self.decode(self.emissions(samples))

    def decode(self, emissions: np.ndarray) -> str:
        symbols = greedy(emissions.argmax(-1), self.vocabulary.blank)
        return self.normalize(self.vocabulary.decode(symbols))

    def evaluate(self, manifest: str) -> tuple[Evaluation, Findings]:
        utterances, findings = load_references(manifest, self.config)
        findings.raise_refusal()
        devices = len(self._hardware.devices)
        batches = EvaluationBatches(utterances, self.frontend, self.vocabulary, self.config.data.buckets, devices)
        evaluator = Evaluator(self._network, SpeechScorer(self.vocabulary, self.normalize), self._hardware)
        with Progress("batch", len(batches)) as progress:
            result = evaluator(self._weights, batches, progress.advance)
        known = {problem.file for problem in findings.problems}
        findings.problems += [Finding(b.file, b.kind, b.reason) for b in result.broken if b.file not in known]
        return result, findings
