"""Searches a beam decoder's weights, on emissions that are computed once."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from asr.corpus import Utterance
from asr.decoding import Decoder
from asr.decoding.beam import BeamDecoder
from asr.decoding.options import GRID, WEIGHTS
from asr.inference.recognizer import Recognizer
from asr.metrics.rates import edits, error_rates
from common.config.values import to_json
from common.data.outages import DataLost, Outage
from common.io.cache import cached_arrays
from common.io.console import Progress
from common.io.errors import BadFile


class Heard(NamedTuple):
    reference: str
    emissions: np.ndarray  # No frames, if the audio can't be read.


def listen(recognizer: Recognizer, utterances: Sequence[Utterance], outage_seconds: float = 0.0) -> list[Heard]:
    """Each utterance's emissions. They are cached, by the weights and the samples.

    It waits `outage_seconds` for a clip that has broken since it was checked, and then raises DataLost.
    """
    config = recognizer.config
    facts = [to_json(config.model), to_json(config.features), config.decoder.window_seconds]
    digest = hashlib.sha256(json.dumps([*facts, [one.digest for one in utterances]], sort_keys=True).encode())
    for _, array in sorted(recognizer.weights.named().items()):
        digest.update(np.asarray(array).tobytes())

    def compute() -> dict[str, np.ndarray]:
        parts = []
        with Progress("utterance", len(utterances)) as progress:
            for utterance in utterances:
                parts.append(_emissions(recognizer, utterance, outage_seconds))
                progress.advance()
        return {"emissions": np.concatenate(parts), "ends": np.cumsum([len(part) for part in parts])}

    arrays = cached_arrays("emissions-2", digest.hexdigest(), compute)
    parts = np.split(arrays["emissions"], arrays["ends"][:-1])
    return [Heard(utterance.text, part) for utterance, part in zip(utterances, parts, strict=True)]


def _emissions(recognizer: Recognizer, utterance: Utterance, outage_seconds: float) -> np.ndarray:
    if utterance.fault:
        return np.zeros((0, len(recognizer.vocabulary)), np.float32)
    outage = Outage(outage_seconds)
    while True:
        try:
            return np.concatenate(list(recognizer.listen(utterance.clip)))
        except BadFile as fault:
            outage.announce(fault)
            if not outage.wait():
                raise DataLost(
                    f"{fault}\n  It passed the check at the start, and a decoder is tuned on the whole set. "
                    "Put it back, then run the same command."
                ) from fault


def rates(decoder: Decoder, heard: Sequence[Heard]) -> dict[str, float]:
    """The WER and the CER."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        sums = list(pool.map(lambda one: edits(one.reference, decoder(one.emissions)[0].text), heard))
    return error_rates({name: sum(one[name] for one in sums) for name in sums[0]})


def tune(
    decoder: BeamDecoder, heard: Sequence[Heard], grid: Mapping[str, Sequence[float]] = GRID
) -> tuple[BeamDecoder, list[dict[str, Any]]]:
    """The best decoder, and every trial with the best first. Of equals, the one tried first wins.

    It tries the decoder's own weights, then the penalties, then each pair of the other two, then the penalties again.
    """
    trials: dict[tuple[float, ...], dict[str, Any]] = {}
    penalties = () if decoder.options.lexicon else ("unknown_penalty",)  # A lexicon allows no unknown word.
    stages = [(), penalties, ("lm_weight", "word_bonus"), penalties]
    plans = [_combinations(grid, names) for names in stages]
    with Progress("trial", sum(map(len, plans))) as progress:
        for plan in plans:
            for change in plan:
                tried = decoder.weighted(**change)
                weights = {name: vars(tried.options)[name] for name in WEIGHTS}
                key = tuple(weights.values())
                if key not in trials:
                    trials[key] = weights | rates(tried, heard)
                progress.advance()
            ranked = sorted(trials.values(), key=lambda trial: (trial["wer"], trial["cer"]))
            decoder = decoder.weighted(**{name: ranked[0][name] for name in WEIGHTS})
    return decoder, ranked


def _combinations(grid: Mapping[str, Sequence[float]], names: Sequence[str]) -> list[dict[str, float]]:
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*(grid[name] for name in names))]
