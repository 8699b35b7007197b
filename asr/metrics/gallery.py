"""An utterance in the report: its audio, its spectrogram, and its label lined up with the prediction."""

import io

import cv2
import numpy as np
import soundfile

from asr.audio.features import Frontend
from asr.corpus import Utterance
from asr.data.batches import Clip
from asr.metrics.comparison import word_pairs
from asr.metrics.rates import edits, error_rates
from asr.metrics.scoring import SpeechScorer
from common.data.plans import Row
from common.reporting.markup import Html, data_url, file_heading, note, picture, tag
from common.task import Gallery, Sums

_RATE = 16000
_MOST_SECONDS = 30
_RANGE_DB = 70


class SpeechGallery(Gallery):
    title = "Worst utterances"

    def __init__(self, scorer: SpeechScorer) -> None:
        self._scorer = scorer

    def badness(self, sums: Sums) -> float:
        return sums["word_errors"] + min(error_rates(sums)["cer"], 0.99)

    def draw(self, item: Clip, row: Row, output: Row) -> Html:
        utterance = item.utterance
        heading = file_heading(utterance.file, f", from {utterance.offset:g} s" if utterance.length else "")
        words = _aligned_words(utterance.text, self._scorer.hypothesis(output))
        return tag("article", heading, tag("div", _audio(utterance), words, class_="clip"))


def _audio(utterance: Utterance) -> Html:
    """A spectrogram over a player."""
    samples = utterance.read(_RATE)[: _MOST_SECONDS * _RATE]
    samples = samples / max(np.abs(samples).max(), 1e-4)
    wav = io.BytesIO()
    soundfile.write(wav, samples, _RATE, format="WAV")
    player = tag("audio", controls="", src=data_url("audio/wav", wav.getvalue()))
    caption = f"{len(samples) / _RATE:.1f} s, 0 to 8 kHz"
    if utterance.duration > _MOST_SECONDS:
        caption = f"The first {caption}"
    return tag("div", picture(_spectrogram(samples), caption, "jpeg"), player)


def _aligned_words(reference: str, hypothesis: str) -> Html:
    pairs = []
    for label, predicted in word_pairs(reference, hypothesis):
        style = "pair" if label == predicted else "pair wrong"
        pairs.append(tag("span", tag("span", label or "·"), tag("span", predicted or "·"), class_=style))
    rates = error_rates(edits(reference, hypothesis))
    caption = note(f"The label is above the prediction. WER {rates['wer']:.0%}, CER {rates['cer']:.0%}.")
    return tag("div", *pairs, caption)


def _spectrogram(samples: np.ndarray) -> np.ndarray:
    levels = Frontend("linear", _RATE, window_ms=16, hop_ms=8, mels=1).levels(samples).T[::-1]
    grey = 255 * np.clip(1 + (levels - levels.max()) / _RANGE_DB, 0, 1)
    return cv2.applyColorMap(np.ascontiguousarray(grey, np.uint8), cv2.COLORMAP_MAGMA)[..., ::-1]
