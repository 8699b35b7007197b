"""Prints the text of each audio file, after its name and a tab. It takes folders too, and audio of any length.

python -m asr.transcribe --model=runs/ds2 one.wav two.flac
python -m asr.transcribe --model=facebook/wav2vec2-base-960h --format=srt --output_dir=subtitles talks/
"""

import sys
from pathlib import Path

from absl import flags

from asr.cli import outputs, search_flags
from asr.cli.flags import define_channel_flag
from asr.decoding.options import Search
from asr.inference.transcripts import Transcript
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.io.errors import Refusal
from common.io.files import claim_outputs, expand_folders, walk, writing_in

FLAGS = command.new_flags()
define_model_flags(FLAGS)
define_channel_flag(FLAGS)
outputs.define_flags(FLAGS)
search_flags.define_flags(FLAGS)
flags.DEFINE_integer("nbest", 1, "List up to this many texts, with their scores.", 1, 10_000, flag_values=FLAGS)
flags.DEFINE_string(
    "emissions_dir", "", "Also write <stem>.npy here: (frames, symbols) log-probabilities.", flag_values=FLAGS
)


def main(arguments: list[str]) -> command.Outcome:
    if not arguments:
        raise Refusal("name one or more audio files or folders to transcribe.")
    if FLAGS.nbest > 1 and FLAGS.decoder == "greedy":
        raise Refusal("--nbest needs a beam search. Leave out --decoder=greedy.")
    import numpy as np

    from asr.audio.files import Clip
    from asr.corpus.folders import audio_files
    from asr.decoding.beam import BeamDecoder
    from asr.inference.recognizer import Recognizer

    files = expand_folders(arguments, lambda folder: audio_files(walk(folder)), "audio files")
    recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), FLAGS.decoder, **search_flags.given(FLAGS))
    if FLAGS.nbest > 1 and not (recognizer.joint or isinstance(recognizer.decoder, BeamDecoder)):
        recognizer.decoder = BeamDecoder(recognizer.vocabulary, recognizer.normalize, Search())
    folder = Path(FLAGS.emissions_dir).expanduser() if FLAGS.emissions_dir else None
    if folder:
        claim_outputs([folder], files, ".npy", "--emissions_dir")

    def transcribe(number: int) -> Transcript:
        clip = Clip(files[number], channel=FLAGS.channel if FLAGS.channel >= 0 else None)
        parts = recognizer.listen(clip, encoded=True)
        if folder:
            parts = [np.concatenate(list(parts))]
            with writing_in(folder, "--emissions_dir"):
                np.save(folder / f"{Path(files[number]).stem}.npy", parts[0][:, : len(recognizer.vocabulary)])
        return recognizer.read(parts, FLAGS.nbest)

    symbols = {"symbols": recognizer.vocabulary.symbols, "blank": recognizer.vocabulary.blank} if folder else {}
    return outputs.Outputs(FLAGS, files).each(transcribe, _show, facts=symbols)


def _show(file: str, transcript: Transcript) -> str:
    if not transcript.nbest:
        return f"{file}\t{transcript.text}"
    return "\n".join(f"{file}\t{text}\t{score:.2f}" for text, score in transcript.nbest)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
