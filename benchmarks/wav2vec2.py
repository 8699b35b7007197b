"""Scores wav2vec 2.0 on a corpus with Keel and with `transformers`, and times each from its start to its exit.

    python -m benchmarks.wav2vec2 --manifest=LibriSpeech/dev-clean [--json]

The peer takes one clip at a time, as its documentation asks for a model with the group norm. On a CPU that also
spares it all padding. Keel's side is `asr.evaluate`, first with empty caches, and then with those that it left.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from absl import flags

from common.cli import command

FLAGS = command.new_flags()
flags.DEFINE_string("manifest", None, "The corpus.", required=True, flag_values=FLAGS)
flags.DEFINE_string("model", "facebook/wav2vec2-base-960h", "A hub name or folder.", flag_values=FLAGS)
flags.DEFINE_bool("peer_only", False, "Be the peer's process.", flag_values=FLAGS)


def peer() -> dict[str, Any]:
    sys.modules["torchvision"] = None  # type: ignore[assignment]  # Its build may not load beside a CPU-only PyTorch.
    import jiwer
    import torch
    import transformers

    from asr.corpus import read_corpus

    model = transformers.Wav2Vec2ForCTC.from_pretrained(FLAGS.model)
    processor = transformers.Wav2Vec2Processor.from_pretrained(FLAGS.model)
    utterances = read_corpus(FLAGS.manifest)
    heard = []
    with torch.inference_mode():
        for utterance in utterances:
            inputs = processor.feature_extractor(utterance.read(16000), sampling_rate=16000, return_tensors="pt")
            heard += processor.batch_decode(model(inputs.input_values).logits.argmax(-1))
    return {"wer": jiwer.wer([utterance.text.upper() for utterance in utterances], heard)}


def timed(cache: str, *module: str) -> dict[str, float]:
    arguments = [sys.executable, "-m", *module, f"--model={FLAGS.model}", f"--manifest={FLAGS.manifest}", "--json"]
    began = time.perf_counter()
    printed = subprocess.check_output(arguments, env=os.environ | {"KEEL_CACHE": cache})
    return {"seconds": time.perf_counter() - began, "wer": json.loads(printed)["wer"]}


def main(_: list[str]) -> command.Outcome:
    if FLAGS.peer_only:
        return command.Outcome(peer(), "")
    with tempfile.TemporaryDirectory() as cache:
        sides = {
            "keel": timed(cache, "asr.evaluate", "--platform=cpu"),
            "transformers": timed(cache, "benchmarks.wav2vec2", "--peer_only"),
            "keel_cached": timed(cache, "asr.evaluate", "--platform=cpu"),
        }
    lines = [f"{side}: WER {one['wer']:.3%} in {one['seconds']:.0f} s" for side, one in sides.items()]
    return command.Outcome(sides, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
