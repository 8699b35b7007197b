"""Prints the text of each audio file, after its name and a tab.

python -m asr.transcribe --model=runs/ds2 one.wav two.flac
"""

import sys

from common import command, launch, settings
from common.errors import BadFile, Refusal

FLAGS = command.new_flags()
settings.define_model_flags(FLAGS)


def main(files: list[str]) -> command.Outcome:
    if not files:
        raise Refusal("name one or more audio files to transcribe.")
    from asr.audio import read_audio
    from asr.recognizer import Recognizer

    recognizer = Recognizer(FLAGS.model, settings.start_hardware(FLAGS))
    results, lines, faults = [], [], []
    for file in files:
        try:
            text = recognizer.transcribe(read_audio(file, recognizer.frontend.sample_rate))
        except BadFile as fault:
            results.append({"file": file, "text": "", "error": fault.reason})
            faults.append(fault)
        else:
            results.append({"file": file, "text": text})
            lines.append(f"{file}\t{text}")
    return launch.each_file({"results": results}, lines, faults)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
