"""Runs a speech model's ONNX form on a corpus, or on noise, to time and score it."""

from typing import Any

import numpy as np

from asr.corpus import Utterance
from asr.inference.recognizer import Recognizer, RunWindow
from asr.metrics import comparison
from common.exporting.quantizing import Run
from common.hardware import devices
from common.io.console import Progress, log
from common.io.errors import BadFile

_NOISE_SHAPE = 5, 10  # Clips, and the seconds of each.


class OnnxTrial(Recognizer):
    """Keel's own reading, chunking and greedy decoding, around an ONNX model."""

    def __init__(self, spec: str, audio_input: bool) -> None:
        super().__init__(spec, devices.start("cpu"), "greedy")
        del self.weights  # The ONNX model has its own.
        self._audio_input = audio_input
        self._utterances: list[Utterance] = []

    def use_corpus(self, manifest: str, **options: Any) -> None:
        """The `options` are those of `references`."""
        self._utterances, findings = self.references(manifest, **options)
        if findings.warnings:
            log.info("\n".join(findings.summary()))

    def __call__(self, run: Run) -> dict[str, float]:
        self._run = run
        if not self._utterances:
            clips, seconds = _NOISE_SHAPE
            log.info(f"It is timed on {clips} clips of noise, of {seconds} s each. Add --manifest to score it.")
            for noise in np.random.default_rng(0).normal(0, 0.1, (clips, seconds * self.frontend.sample_rate)):
                self.emissions(noise.astype(np.float32))
            return {}
        texts = []
        with Progress("utterance", len(self._utterances)) as progress:
            for utterance in self._utterances:
                texts.append(self._heard(utterance))
                progress.advance()
        scores = comparison.summarise(self._utterances, texts)
        return {"WER": scores["wer"], "CER": scores["cer"]}

    def _heard(self, utterance: Utterance) -> str:
        try:
            return self.text_of(utterance.clip)
        except BadFile as fault:
            log.warning(f"{fault} Its words count as errors.")
            return ""

    def _emit_whole(self, samples: np.ndarray, run: RunWindow) -> np.ndarray:
        """The ONNX model takes the place of `run`, and needs no padding."""
        name = "audio" if self._audio_input else "features"
        inputs = samples if self._audio_input else self.frontend(samples)
        log_probs, frames = self._run({name: inputs[None], "lengths": np.array([len(inputs)], np.int32)})
        return log_probs[0, : frames[0]]
