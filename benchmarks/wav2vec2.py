"""Scores wav2vec 2.0, or another pretrained model, on a corpus with Keel and with `transformers`.

    python -m benchmarks.wav2vec2 --manifest=LibriSpeech/dev-clean [--model=nvidia/parakeet-ctc-0.6b] [--json]

Each side is timed from its start to its exit, in float32. Keel's is `asr.evaluate`, first with empty caches, and then
with those that it left. By default the peer takes one clip at a time, as its documentation asks for a model with the
group norm. With `--peer_batch`, it takes clips of like length together.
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
flags.DEFINE_integer("peer_batch", 1, "Clips that the peer takes at once.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_bool("peer_only", False, "Be the peer's process.", flag_values=FLAGS)


def peer() -> dict[str, Any]:
    sys.modules["torchvision"] = None  # type: ignore[assignment]  # Its build may not load beside a CPU-only PyTorch.
    import jiwer
    import torch
    import transformers

    from asr.corpus import read_corpus

    model = transformers.AutoModelForCTC.from_pretrained(FLAGS.model, dtype=torch.float32)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(FLAGS.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAGS.model)
    clips = sorted(((one.read(16000), one.text) for one in read_corpus(FLAGS.manifest)), key=lambda clip: len(clip[0]))
    heard = []
    with torch.inference_mode():
        for first in range(0, len(clips), FLAGS.peer_batch):
            batch = [samples for samples, _ in clips[first : first + FLAGS.peer_batch]]
            inputs = extractor(batch, sampling_rate=16000, padding=True, return_tensors="pt")
            # Parakeet's `generate` is the best token of each frame, less the padding.
            best = model.generate(**inputs) if model.can_generate() else model(**inputs).logits.argmax(-1)
            heard += tokenizer.batch_decode(best)
    return {"wer": jiwer.wer([text.upper() for _, text in clips], [text.upper() for text in heard])}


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
            "transformers": timed(cache, "benchmarks.wav2vec2", "--peer_only", f"--peer_batch={FLAGS.peer_batch}"),
            "keel_cached": timed(cache, "asr.evaluate", "--platform=cpu"),
        }
    lines = [f"{side}: WER {one['wer']:.3%} in {one['seconds']:.0f} s" for side, one in sides.items()]
    return command.Outcome(sides, "\n".join(lines))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
