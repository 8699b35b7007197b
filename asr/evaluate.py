"""Scores a speech model on a corpus: word and character error rates, their intervals, and the worst utterances.

python -m asr.evaluate --model=runs/ds2 --manifest=test.jsonl [--lm=lm.arpa.gz] [--hypotheses=heard.jsonl]
python -m asr.evaluate --model=runs/conformer-streaming --manifest=test.jsonl --chunk_ms=640
"""

import json
import sys
from pathlib import Path
from typing import Any

from absl import flags

from asr.cli import search_flags
from asr.cli.flags import (
    corpus_options,
    define_channel_flag,
    define_chunk_flag,
    define_manifest_flags,
    log_findings,
    one_manifest,
    refuse_joint_streaming,
)
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.io.console import count, log
from common.io.files import claim_output, writing_in

FLAGS = command.new_flags()
define_model_flags(FLAGS)
define_manifest_flags(FLAGS, "The corpus to score, file or folder.")
define_channel_flag(FLAGS)
define_chunk_flag(FLAGS)
flags.DEFINE_string("hypotheses", "", "Write here a JSON line for each utterance, with its errors.", flag_values=FLAGS)
flags.DEFINE_integer("worst", 5, "Show this many of the worst utterances.", lower_bound=0, flag_values=FLAGS)
search_flags.define_flags(FLAGS)


def main(_: list[str]) -> command.Outcome:
    manifest = one_manifest(FLAGS)
    refuse_joint_streaming(FLAGS)
    output = Path(FLAGS.hypotheses).expanduser() if FLAGS.hypotheses else None
    if output:
        claim_output(output, [manifest, FLAGS.lm or "", FLAGS.lexicon or ""], "--hypotheses")
    from asr.inference.recognizer import Recognizer
    from asr.metrics.comparison import show_pairs, worst

    recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), FLAGS.decoder, **search_flags.given(FLAGS))
    decoder = str(recognizer.joint if recognizer.joint and FLAGS.chunk_ms is None else recognizer.decoder)
    log.info(f"Model: {recognizer.name}\nDecoder: {decoder}")
    scores = recognizer.evaluate(manifest, chunk_ms=FLAGS.chunk_ms, **corpus_options(FLAGS))
    log_findings(scores.findings)
    if output:
        contents = "".join(json.dumps(example, ensure_ascii=False) + "\n" for example in scores.examples)
        with writing_in(output.parent, "--hypotheses"):
            output.write_text(contents, "utf-8", "backslashreplace")
    worst_examples = worst(scores.examples, FLAGS.worst)
    data = scores.metrics | {
        "model": recognizer.name,
        "decoder": decoder,
        "worst": worst_examples,
        "problems": scores.findings.to_json()["problems"],
    }
    lines = [line for row in worst_examples for line in (row["file"], *show_pairs(row["alignment"]))]
    return command.Outcome(data, "\n".join([*lines, *_delays(data), *_summary(data)]))


def _delays(data: dict[str, Any]) -> list[str]:
    if data.get("delay_median") is None:
        return []
    return [
        f"In chunks of {data['chunk_ms']} ms, a word settles {1000 * data['delay_median']:.0f} ms of audio after its "
        f"end at the median, and {1000 * data['delay_p95']:.0f} ms at the 95th percentile."
    ]


def _summary(data: dict[str, Any]) -> list[str]:
    kinds = ", ".join(count(data[f"{kind}s"], kind) for kind in ("substitution", "insertion", "deletion"))
    wer = "{:.2%} to {:.2%}".format(*data["wer_interval"])
    cer = "{:.2%} to {:.2%}".format(*data["cer_interval"])
    return [
        f"{kinds} in {count(data['words'], 'word')}. 95% intervals: WER {wer}, CER {cer}.",
        f"WER {data['wer']:.2%}, CER {data['cer']:.2%} on {count(data['utterances'], 'utterance')}",
    ]


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
