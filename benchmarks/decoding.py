"""Times beam search against pyctcdecode's, on one thread, with the same emissions, beam and language model.

    python -m venv peer && peer/bin/pip install pyctcdecode kenlm    # It needs NumPy 1.
    python -m benchmarks.decoding --manifest=LibriSpeech/dev-clean --lm=lm.arpa --peer_python=peer/bin/python

Each side has its weights tuned on every second utterance, and is scored and timed on the others. They are also
compared at pyctcdecode's default weights. Loading is timed apart, on a made-up model of a million n-grams.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from common.cli import command

FLAGS = command.new_flags()
flags.DEFINE_string("model", "facebook/wav2vec2-base-960h", "A model of characters.", flag_values=FLAGS)
flags.DEFINE_string("manifest", None, "The corpus.", required=True, flag_values=FLAGS)
flags.DEFINE_string("lm", None, "A plain ARPA file, in the model's letter case.", required=True, flag_values=FLAGS)
flags.DEFINE_string("peer_python", None, "An interpreter that has pyctcdecode.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("beam", 100, "For both sides.", flag_values=FLAGS)

PEER_GRID = [
    (alpha, beta, unknown) for alpha in (0.1, 0.25, 0.5) for beta in (0.0, 1.5) for unknown in (-10.0, -3.0, 0.0)
]
PEER_DEFAULTS = 0.5, 1.5, -10.0


def main(_: list[str]) -> command.Outcome:
    import jiwer

    from asr.decoding import Greedy
    from asr.decoding.beam import BeamDecoder
    from asr.inference import lm_tuning as tuning
    from asr.inference.recognizer import Recognizer
    from common.hardware import devices

    recognizer = Recognizer(FLAGS.model, devices.start("cpu"), "beam", lm=FLAGS.lm, beam=FLAGS.beam)
    heard = tuning.listen(recognizer, recognizer.references(FLAGS.manifest)[0])
    tuned_on = heard[::2]
    scored = heard[1::2]
    decoder = recognizer.decoder
    assert isinstance(decoder, BeamDecoder)

    def wer(part: list[tuning.Heard], texts: list[str]) -> float:
        return jiwer.wer([one.reference for one in part], texts)

    def ours(decoder: BeamDecoder) -> dict[str, float]:
        began = time.perf_counter()
        texts = [decoder(one.emissions)[0].text for one in scored]
        return {"seconds": time.perf_counter() - began, "wer": wer(scored, texts)}

    def theirs(part: list[tuning.Heard], weights: list[tuple[float, ...]]) -> list[dict[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            emissions = f"{folder}/emissions.npz"
            np.savez(emissions, *(one.emissions for one in part))
            job = dict(emissions=emissions, labels=recognizer.vocabulary.spellings, lm=FLAGS.lm, beam=FLAGS.beam)
            script = str(Path(__file__).with_name("decoding_peer.py"))
            printed = subprocess.check_output([FLAGS.peer_python, script, json.dumps(job | {"weights": weights})])
        return [{"seconds": run["seconds"], "wer": wer(part, run["texts"])} for run in json.loads(printed)]

    errors = [run["wer"] for run in theirs(tuned_on, list(PEER_GRID))]
    settings = {
        "tuned": (tuning.tune(decoder, tuned_on)[0], PEER_GRID[int(np.argmin(errors))]),
        "same_weights": (decoder.weighted(lm_weight=PEER_DEFAULTS[0], word_bonus=PEER_DEFAULTS[1]), PEER_DEFAULTS),
    }
    data: dict[str, Any] = {"greedy": tuning.rates(Greedy(recognizer.vocabulary, recognizer.normalize), scored)["wer"]}
    for name, (mine, weights) in settings.items():
        pairs = [(ours(mine), *theirs(scored, [weights])) for _ in range(3)]
        ratio = statistics.median(other["seconds"] / one["seconds"] for one, other in pairs)
        data[name] = {
            "keel": pairs[1][0],
            "pyctcdecode": pairs[1][1],
            "speedup": ratio,
            "weights": [str(mine), weights],
        }
    data["loading"] = loading_seconds(recognizer)
    return command.Outcome(data, "\n".join(f"{name}: {value}" for name, value in data.items()))


def loading_seconds(recognizer: Any) -> dict[str, float]:
    """The time from a language model's path to a decoder that is ready: at first, and then from the cache."""
    from asr.decoding.arpa import encode_arpa
    from asr.decoding.beam import BeamDecoder
    from asr.decoding.kneser_ney import estimate
    from asr.decoding.options import Search

    seconds = {}
    rng = np.random.default_rng()  # Unseeded, so that the cache has never seen the model.
    words = np.array(["".join(word) for word in rng.choice(list("abcdefghijklmnopqrstuvwxyz"), (50_000, 7))], object)
    model = estimate(words[rng.zipf(1.1, (50_000, 14)) % len(words)], 3)
    with tempfile.NamedTemporaryFile(suffix=".arpa.gz") as file:
        Path(file.name).write_bytes(encode_arpa(model, gzipped=True))
        for name in "first", "cached":
            began = time.perf_counter()
            BeamDecoder(recognizer.vocabulary, recognizer.normalize, Search(file.name))
            seconds[name] = time.perf_counter() - began
    return {"ngrams": sum(len(order.grams) for order in model.orders), **seconds}


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
