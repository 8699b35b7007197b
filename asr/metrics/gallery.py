"""An utterance in the report: its audio, its spectrogram, and its label lined up with what was heard."""

import io

import cv2
import numpy as np
import soundfile

from asr.audio.features import Frontend
from asr.data.batches import Clip
from asr.metrics.comparison import word_pairs
from asr.metrics.scoring import SpeechScorer, edits, error_rates
from common.data.plans import Row
from common.reporting.markup import Html, data_url, file_heading, note, picture, tag
from common.task import Gallery, Sums

_RATE, _MOST_SECONDS, _RANGE_DB = 16000, 30, 70


class SpeechGallery(Gallery):
    title = "Worst utterances"

    def __init__(self, scorer: SpeechScorer) -> None:
        self._scorer = scorer

    def badness(self, sums: Sums) -> float:
        return sums["word_errors"] + min(error_rates(sums)["cer"], 0.99)

    def draw(self, item: Clip, row: Row, output: Row) -> Html:
        utterance, heard = item.utterance, self._scorer.hypothesis(output)
        samples, rates = utterance.read(_RATE)[: _MOST_SECONDS * _RATE], error_rates(edits(utterance.text, heard))
        samples = samples / max(np.abs(samples).max(), 1e-4)
        soundfile.write(file := io.BytesIO(), samples, _RATE, format="WAV")
        player = tag("audio", controls="", src=data_url("audio/wav", file.getvalue()))
        cut = "The first " * (utterance.duration > _MOST_SECONDS)
        sound = tag(
            "div", picture(_spectrogram(samples), f"{cut}{len(samples) / _RATE:.1f} s, 0 to 8 kHz", "jpeg"), player
        )
        pairs = [
            tag("span", tag("span", said or "·"), tag("span", guess or "·"), class_="pair" + " wrong" * (said != guess))
            for said, guess in word_pairs(utterance.text, heard)
        ]
        words = tag(
            "div", *pairs, note(f"The label is above the prediction. WER {rates['wer']:.0%}, CER {rates['cer']:.0%}.")
        )
        heading = file_heading(utterance.file, f", from {utterance.offset:g} s" * bool(utterance.length))
        return tag("article", heading, tag("div", sound, words, class_="clip"))

    def overview(self, totals: Sums) -> list[Html]:
        return []


def _spectrogram(samples: np.ndarray) -> np.ndarray:
    levels = Frontend("linear", _RATE, window_ms=16, hop_ms=8, mels=1).levels(samples).T[::-1]
    grey = 255 * np.clip(1 + (levels - levels.max()) / _RANGE_DB, 0, 1)
    return cv2.applyColorMap(np.ascontiguousarray(grey, np.uint8), cv2.COLORMAP_MAGMA)[..., ::-1]
