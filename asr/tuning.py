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
from asr.recognizer import Recognizer
from asr.scoring import edits, error_rates
from common.cache import cached_arrays
from common.console import Progress, log
from common.errors import BadFile


class Heard(NamedTuple):
    reference: str
    emissions: np.ndarray  # No frames, if the audio can't be read.


def listen(recognizer: Recognizer, utterances: Sequence[Utterance]) -> list[Heard]:
    """From the cache, if these weights have heard these samples before."""
    facts = [recognizer.config.to_dict()[name] for name in ("model", "features")]
    facts.append(recognizer.config.decoder.window_seconds)
    digest = hashlib.sha256(json.dumps([*facts, [one.digest for one in utterances]], sort_keys=True).encode())
    for _, array in sorted(recognizer.weights.named().items()):
        digest.update(np.asarray(array).tobytes())

    def compute() -> dict[str, np.ndarray]:
        parts, nothing = [], [np.zeros((0, len(recognizer.vocabulary)), np.float32)]
        with Progress("utterance", len(utterances)) as progress:
            for utterance in utterances:
                try:
                    parts.append(np.concatenate(nothing if utterance.fault else [*recognizer.listen(utterance.clip)]))
                except BadFile as fault:  # It has broken since it was checked.
                    log.warning(f"{fault} Its words count as errors.")
                    parts += nothing
                progress.advance()
        return {"emissions": np.concatenate(parts), "ends": np.cumsum([len(part) for part in parts])}

    arrays = cached_arrays("emissions-1", digest.hexdigest(), compute)
    parts = np.split(arrays["emissions"], arrays["ends"][:-1])
    return [Heard(utterance.text, part) for utterance, part in zip(utterances, parts, strict=True)]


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
    plans = [
        [dict(zip(names, values, strict=True)) for values in itertools.product(*map(grid.__getitem__, names))]
        for names in stages
    ]
    with Progress("trial", sum(map(len, plans))) as progress:
        for plan in plans:
            for change in plan:
                tried = decoder.weighted(**change)
                weights = {name: getattr(tried.options, name) for name in WEIGHTS}
                if (key := tuple(weights.values())) not in trials:
                    trials[key] = weights | rates(tried, heard)
                progress.advance()
            ranked = sorted(trials.values(), key=lambda trial: (trial["wer"], trial["cer"]))
            decoder = decoder.weighted(**{name: ranked[0][name] for name in WEIGHTS})
    return decoder, ranked
