"""Prints the text of each audio file, after its name and a tab.

python -m asr.transcribe --model=runs/ds2 one.wav two.flac
"""

import sys
from pathlib import Path

from absl import flags

from common import command, launch, settings
from common.errors import BadFile, Refusal
from common.files import claim_outputs, writing_in

FLAGS = command.new_flags()
settings.define_model_flags(FLAGS)
flags.DEFINE_string(
    "emissions_dir", "", "Also write <stem>.npy here: (frames, symbols) log-probabilities.", flag_values=FLAGS
)


def main(files: list[str]) -> command.Outcome:
    if not files:
        raise Refusal("name one or more audio files to transcribe.")
    import numpy as np

    from asr.audio import read_audio
    from asr.recognizer import Recognizer

    recognizer = Recognizer(FLAGS.model, settings.start_hardware(FLAGS))
    if folder := FLAGS.emissions_dir and Path(FLAGS.emissions_dir).expanduser():
        claim_outputs([folder], files, ".npy", "--emissions_dir")
    results, lines, faults = [], [], []
    for file in files:
        try:
            emissions = recognizer.emissions(read_audio(file, recognizer.frontend.sample_rate))
        except BadFile as fault:
            results.append({"file": file, "text": "", "error": fault.reason})
            faults.append(fault)
            continue
        results.append({"file": file, "text": (text := recognizer.decode(emissions))})
        lines.append(f"{file}\t{text}")
        if folder:
            with writing_in(folder, "--emissions_dir"):
                np.save(folder / f"{Path(file).stem}.npy", emissions)
    symbols = {"symbols": recognizer.vocabulary.symbols, "blank": recognizer.vocabulary.blank} if folder else {}
    return launch.each_file({"results": results, **symbols}, lines, faults)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
