"""Forced alignment of a known transcript. For each word it prints file, start, end, confidence and word.

python -m asr.align --model=runs/ds2 --text="call four one" one.wav
python -m asr.align --model=runs/ds2 --text_file=talk.txt --format=srt talk.mp3
python -m asr.align --model=runs/ds2 --manifest=train.jsonl --json
"""

import sys
from pathlib import Path

from absl import flags

from asr.cli import outputs
from asr.cli.flags import corpus_options, define_channel_flag, define_manifest_flags, one_manifest
from asr.inference.transcripts import Transcript
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.data.lists import read_lines
from common.io.errors import BadFile, Refusal

FLAGS = command.new_flags()
define_model_flags(FLAGS)
flags.DEFINE_string("text", None, "What is said in the audio file.", flag_values=FLAGS)
flags.DEFINE_string("text_file", None, "A file that holds that.", flag_values=FLAGS)
define_manifest_flags(FLAGS, "Or a corpus, file or folder, to align all of.", required=False)
define_channel_flag(FLAGS)
outputs.define_flags(FLAGS)


def main(files: list[str]) -> command.Outcome:
    sources = [source for source in (FLAGS.text, FLAGS.text_file, FLAGS.manifest) if source is not None]
    files_wanted = 1 if FLAGS.manifest is None else 0
    if len(sources) != 1 or len(files) != files_wanted:
        raise Refusal("name one audio file with --text or --text_file, or else only a --manifest.")
    from asr.corpus import Utterance, on_channel, read_corpus
    from asr.inference.recognizer import Recognizer

    if FLAGS.manifest is not None:
        utterances = read_corpus(one_manifest(FLAGS), **corpus_options(FLAGS))
    elif FLAGS.text is not None:
        utterances = [Utterance(files[0], FLAGS.text)]
    else:
        text = " ".join(line for _, line in read_lines(Path(FLAGS.text_file).expanduser()))
        utterances = [Utterance(files[0], text)]
    utterances = on_channel(utterances, FLAGS.channel)
    names = [utterance.file for utterance in utterances]
    if FLAGS.output_dir and len(set(names)) < len(names):
        raise Refusal(
            f"{FLAGS.manifest[0]} cuts several clips from one recording, so their outputs would clash. Use --json."
        )
    if FLAGS.output_dir and FLAGS.text_file and FLAGS.format == "text":
        target = Path(FLAGS.output_dir, f"{Path(files[0]).stem}.txt").expanduser()
        if target.resolve() == Path(FLAGS.text_file).expanduser().resolve():
            raise Refusal(f"the result would overwrite the input {target}. Choose another --output_dir.")
    recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), "greedy")

    def align(number: int) -> Transcript:
        utterance = utterances[number]
        if utterance.fault:
            raise BadFile(utterance.fault.file, utterance.fault.kind, utterance.fault.reason)
        return recognizer.align(utterance.clip, utterance.text)

    return outputs.Outputs(FLAGS, names).each(align, _show, as_text=_table)


def _table(transcript: Transcript) -> str:
    return "".join(
        f"{start:.2f}\t{end:.2f}\t{confidence:.2f}\t{word}\n" for word, start, end, confidence in transcript.words
    )


def _show(file: str, transcript: Transcript) -> str:
    return "\n".join(f"{file}\t{line}" for line in _table(transcript).splitlines())


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
