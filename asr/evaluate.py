"""Scores a speech model on a corpus: word and character error rates, by greedy decoding.

python -m asr.evaluate --model=runs/ds2 --manifest=test.jsonl
"""

import sys

from absl import flags

from common import command, settings
from common.console import count, log
from common.errors import Refusal

FLAGS = command.new_flags()
settings.define_model_flags(FLAGS)
flags.DEFINE_multi_string("manifest", None, "The corpus to score, file or folder.", required=True, flag_values=FLAGS)
flags.DEFINE_string("data_root", "", settings.DATA_ROOT["data_root"].help, flag_values=FLAGS)
flags.DEFINE_bool("allow_commands", False, "Run the commands in a Kaldi wav.scp.", flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    if len(FLAGS.manifest) > 1:
        raise Refusal("--manifest is given more than once. Score each corpus with a command of its own.")
    from asr.recognizer import Recognizer

    recognizer = Recognizer(FLAGS.model, settings.start_hardware(FLAGS))
    recognizer.config.data.update(root=FLAGS.data_root, allow_commands=FLAGS.allow_commands)
    evaluation, findings = recognizer.evaluate(FLAGS.manifest[0])
    metrics, samples = evaluation.metrics, evaluation.samples
    log.info("\n".join([f"Model: {recognizer.name}", *samples]))
    for problem in findings.problems:
        log.warning(f"{problem} Its words count as errors.")
    text = f"WER {metrics['wer']:.2%}, CER {metrics['cer']:.2%} on {count(metrics['utterances'], 'utterance')}"
    return command.Outcome({**metrics, "model": recognizer.name, "problems": findings.to_json()["problems"]}, text)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
