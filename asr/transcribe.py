"""Prints the text of each audio file, after its name and a tab. It takes folders too, and audio of any length.

python -m asr.transcribe --model=runs/ds2 one.wav two.flac
python -m asr.transcribe --model=facebook/wav2vec2-base-960h --format=srt --output_dir=subtitles talks/
arecord -f S16_LE -r 16000 | python -m asr.transcribe --model=runs/conformer-streaming --chunk_ms=640 -

`-` is standard input. If it is the only input and is streamed, each utterance is printed as it ends.
"""

import contextlib
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

from absl import flags

from asr.cli import outputs, search_flags
from asr.cli.flags import define_channel_flag, define_chunk_flag, refuse_joint_streaming
from asr.decoding.options import Search
from asr.inference.transcripts import Transcript, joined
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.io.console import print_result
from common.io.errors import Refusal
from common.io.files import claim_outputs, expand_folders, walk, writing_in

if TYPE_CHECKING:
    import numpy as np

    from asr.audio.files import Clip
    from asr.audio.piped import Pcm
    from asr.inference.recognizer import Recognizer

_PIPE = "-"

FLAGS = command.new_flags()
define_model_flags(FLAGS)
define_channel_flag(FLAGS)
define_chunk_flag(FLAGS)
flags.DEFINE_integer(
    "sample_rate", None, "Standard input is raw mono 16-bit PCM at this rate.", 1000, 1_000_000, flag_values=FLAGS
)
outputs.define_flags(FLAGS)
search_flags.define_flags(FLAGS)
flags.DEFINE_integer("nbest", 1, "List up to this many texts, with their scores.", 1, 10_000, flag_values=FLAGS)
flags.DEFINE_string(
    "emissions_dir", "", "Also write <stem>.npy here: (frames, symbols) log-probabilities.", flag_values=FLAGS
)


def main(arguments: list[str]) -> command.Outcome:
    _refuse_conflicts(arguments)
    import numpy as np

    from asr.corpus.folders import audio_files
    from asr.decoding.beam import BeamDecoder
    from asr.inference.recognizer import Recognizer

    files = expand_folders(arguments, lambda folder: audio_files(walk(folder)), "audio files")
    recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), FLAGS.decoder, **search_flags.given(FLAGS))
    if FLAGS.nbest > 1 and not (recognizer.joint or isinstance(recognizer.decoder, BeamDecoder)):
        recognizer.decoder = BeamDecoder(recognizer.vocabulary, recognizer.normalize, Search())
    streams = FLAGS.chunk_ms is not None
    if streams:
        recognizer.stream(FLAGS.chunk_ms)  # It refuses before any audio is read.
    folder = Path(FLAGS.emissions_dir).expanduser() if FLAGS.emissions_dir else None
    if folder:
        claim_outputs([folder], files, ".npy", "--emissions_dir")
    if streams and files == [_PIPE] and FLAGS.format == "text" and not (FLAGS.json or FLAGS.output_dir or folder):
        return _print_live(recognizer)

    def transcribe(number: int) -> Transcript:
        kept: list[np.ndarray] = []
        with _open(files[number]) as audio:
            transcript = _hear(recognizer, audio, kept if folder else None)
        if folder:
            emissions = np.concatenate(kept)[:, : len(recognizer.vocabulary)]
            with writing_in(folder, "--emissions_dir"):
                np.save(folder / f"{Path(files[number]).stem}.npy", emissions)
        return transcript

    symbols = {"symbols": recognizer.vocabulary.symbols, "blank": recognizer.vocabulary.blank} if folder else {}
    return outputs.Outputs(FLAGS, files).each(transcribe, _show, facts=symbols)


def _refuse_conflicts(arguments: list[str]) -> None:
    if not arguments:
        raise Refusal("name one or more audio files or folders to transcribe, or - for standard input.")
    if FLAGS.nbest > 1 and FLAGS.decoder == "greedy":
        raise Refusal("--nbest needs a beam search. Leave out --decoder=greedy.")
    if FLAGS.nbest > 1 and FLAGS.chunk_ms is not None:
        raise Refusal("a stream gives one text. Leave out --nbest or --chunk_ms.")
    refuse_joint_streaming(FLAGS)
    if arguments.count(_PIPE) > 1:
        raise Refusal("standard input can be read only once. Give one -.")
    if _PIPE in arguments and (sys.stdin is None or sys.stdin.isatty()):
        raise Refusal("- reads audio from standard input, and none is piped in. Add `< one.wav`, or name the file.")
    if FLAGS.sample_rate and _PIPE not in arguments:
        raise Refusal("--sample_rate is for raw samples on standard input. A file states its own: leave the flag out.")


def _open(file: str) -> contextlib.AbstractContextManager["Clip | Pcm"]:
    from asr.audio.files import Clip
    from asr.audio.piped import open_pipe

    channel = FLAGS.channel if FLAGS.channel >= 0 else None
    if file == _PIPE:
        return open_pipe(cast(io.BufferedIOBase, sys.stdin.buffer), FLAGS.sample_rate, channel)
    return contextlib.nullcontext(Clip(file, channel=channel))


def _hear(recognizer: "Recognizer", audio: "Clip | Pcm", kept: list["np.ndarray"] | None) -> Transcript:
    """The emissions go into `kept`, if there is one."""
    from asr.audio.piped import Pcm
    from asr.inference.streaming.recordings import utterances_of

    if FLAGS.chunk_ms is not None:
        keep = None if kept is None else kept.append
        return joined(list(utterances_of(recognizer, audio, FLAGS.chunk_ms, keep)))
    whole = audio.read_all(recognizer.frontend.sample_rate) if isinstance(audio, Pcm) else audio
    parts = recognizer.listen(whole, encoded=True)
    if kept is not None:
        kept += parts
        parts = kept
    return recognizer.read(parts, FLAGS.nbest)


def _print_live(recognizer: "Recognizer") -> command.Outcome:
    from asr.inference.streaming.recordings import utterances_of

    printed = False
    with _open(_PIPE) as audio:
        for utterance in utterances_of(recognizer, audio, FLAGS.chunk_ms):
            print_result(_show(_PIPE, utterance))
            printed = True
    return command.Outcome({}, "" if printed else _show(_PIPE, joined([])))


def _show(file: str, transcript: Transcript) -> str:
    if not transcript.nbest:
        return f"{file}\t{transcript.text}"
    return "\n".join(f"{file}\t{text}\t{score:.2f}" for text, score in transcript.nbest)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__, takes_arguments=True))
