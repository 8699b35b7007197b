"""Cuts a long recording into sentences by its untimed text, and writes a manifest to train on.

python -m asr.segment --model=nvidia/parakeet-ctc-0.6b --audio=chapter.mp3 --text=chapter.txt --output_dir=chapter
"""

import collections
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from asr.cli.flags import define_channel_flag
from asr.inference.segmenting.options import Limits
from common.cli import command
from common.cli.config_flags import define_model_flags, start_hardware
from common.io.console import clock, count
from common.io.errors import REFUSED
from common.io.files import claim_output

FLAGS = command.new_flags()
define_model_flags(FLAGS)
define_channel_flag(FLAGS)
for _name, _about in {
    "audio": "The recording.",
    "text": "A file of what is read in it: running prose, or one sentence a line.",
    "output_dir": "The folder for manifest.jsonl and left_out.jsonl.",
}.items():
    flags.DEFINE_string(_name, None, _about, required=True, flag_values=FLAGS)
_about = "Leave out a piece whose text agrees less than this with what the model heard."
flags.DEFINE_float("min_score", Limits().min_score, _about, lower_bound=0, upper_bound=1, flag_values=FLAGS)
_about = "Split a sentence that lasts more seconds than this."
flags.DEFINE_float("max_duration", Limits().max_duration, _about, lower_bound=1, flag_values=FLAGS)


def main(_: list[str]) -> command.Outcome:
    from asr.audio.files import Clip, stream_clip
    from asr.inference.recognizer import Recognizer
    from asr.inference.segmenting import recordings
    from asr.inference.segmenting.pieces import segment
    from asr.inference.segmenting.sentences import read_sentences

    audio = Clip(str(Path(FLAGS.audio).expanduser().absolute()), channel=None if FLAGS.channel < 0 else FLAGS.channel)
    folder = Path(FLAGS.output_dir).expanduser()
    sentences = read_sentences(Path(FLAGS.text).expanduser())
    next(stream_clip(audio, 16000))  # A wrong file is refused before a model is fetched.
    for name in recordings.MANIFEST, recordings.LEFT_OUT:
        claim_output(folder / name, [audio.path, FLAGS.text], "--output_dir")
    recordings.spare_other_manifest(folder, audio)

    recognizer = Recognizer(FLAGS.model, start_hardware(FLAGS), "greedy")
    words, seconds = recordings.hear(recognizer, recognizer.listen(audio))
    result = segment(sentences, words, seconds, recognizer.normalize, Limits(FLAGS.min_score, FLAGS.max_duration))
    recordings.write(folder, audio, result)

    left_seconds: dict[str, float] = collections.defaultdict(float)
    for left in result.left_audio:
        left_seconds[left.reason] = round(left_seconds[left.reason] + left.duration, 3)
    data = {
        "manifest": str(folder / recordings.MANIFEST) if result.pieces else None,
        "left_out": str(folder / recordings.LEFT_OUT),
        "pieces": len(result.pieces),
        "seconds": seconds,
        "kept_seconds": round(sum(piece.duration for piece in result.pieces), 3),
        "left_out_sentences": collections.Counter(left.reason for left in result.left_text),
        "left_out_seconds": left_seconds,
    }
    text = "\n".join(_summary(data))
    if result.pieces:
        return command.Outcome(data, text)
    error = (
        f"no sentence of {FLAGS.text} was kept. {data['left_out']} has what the model heard. Check that the text is "
        "this recording's, and that the model knows its language. A weak model needs a lower --min_score."
    )
    return command.Outcome(data | {"error": error}, text, REFUSED, error)


def _summary(data: dict[str, Any]) -> Iterator[str]:
    kept = f"{clock(data['kept_seconds'])} of {clock(data['seconds'])}"
    where = f"in {data['manifest']}" if data["manifest"] else "so no manifest is written"
    yield f"{count(data['pieces'], 'piece')}, {kept}, {where}"
    if data["left_out_sentences"] or data["left_out_seconds"]:
        yield f"Left out, as listed in {data['left_out']}:"
    for reason, sentences in data["left_out_sentences"].items():
        yield f"  {count(sentences, 'sentence')}: {reason}"
    for reason, seconds in data["left_out_seconds"].items():
        yield f"  {clock(seconds)} of audio: {reason}"


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
