"""Scores a speech model on a corpus: word and character error rates, by greedy decoding.

python -m asr.evaluate --model=runs/ds2 --manifest=test.jsonl
"""

import sys

from absl import flags

from common import command, launch
from common.console import count, log

FLAGS = command.new_flags()
launch.define_model_flags(FLAGS)
flags.DEFINE_string(
    "manifest", None, "The corpus to score, file or folder.", required=True, flag_values=FLAGS
)
flags.DEFINE_string("data_root", "", launch.DATA_ROOT["data_root"].help, flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    from asr.recognizer import Recognizer
    from common import devices

    recognizer = Recognizer(FLAGS.model, devices.start(FLAGS.platform))
    # Leave to run one corpus's commands must not pass to another through a stored model.
    recognizer.config.data.update(root=FLAGS.data_root, allow_commands=False)
    (metrics, samples, _), findings = recognizer.evaluate(FLAGS.manifest)
    log.info("\n".join([f"Model: {recognizer.name}", *samples]))
    for problem in findings.problems:
        log.warning(f"{problem} Its words count as errors.")
    text = (
        f"WER {metrics['wer']:.2%}, CER {metrics['cer']:.2%} on {count(metrics['utterances'], 'utterance')}"
    )
    return command.Outcome(
        {**metrics, "model": recognizer.name, "problems": findings.to_json()["problems"]}, text
    )


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
