"""How well `asr.segment` finds a corpus's clips once they are joined end to end, and its peak memory.

    python -m benchmarks.segment --model=facebook/wav2vec2-base-960h --manifest=dev-clean --foreign=train.jsonl
    python -m benchmarks.segment --model=runs/ds2_an4 --manifest=an4/etc/an4_train.fileids --minutes=6,60

Each seed removes a tenth of the transcripts from the text, and adds some from `--foreign`: half where one was removed,
so that there is speech for them to be mistaken for, and half anywhere. The model runs once for all the seeds.
With `--minutes`, it runs the whole command on recordings of those lengths, for which the clips are repeated.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from absl import flags

import asr
from asr.audio.files import Clip
from asr.corpus import Utterance, read_corpus
from asr.inference.segmenting.options import Limits
from asr.inference.segmenting.pieces import Piece, segment
from asr.inference.segmenting.sentences import letters, split_sentences
from common.cli import command
from common.hardware.capacity import format_size
from common.io.errors import Refusal

FLAGS = command.new_flags()
flags.DEFINE_string("model", None, "A speech model.", required=True, flag_values=FLAGS)
flags.DEFINE_string("manifest", None, "The clips to join.", required=True, flag_values=FLAGS)
flags.DEFINE_string("foreign", "", "JSON lines, whose `text` is not in the recording.", flag_values=FLAGS)
flags.DEFINE_list("seeds", "1,2,3,4,5,6,7,8,9,10", "One for each draw of the text.", flag_values=FLAGS)
flags.DEFINE_string("emissions", "", "A .npy that keeps the model's output for the next time.", flag_values=FLAGS)
flags.DEFINE_list("minutes", "", "Measure the peak memory at these lengths.", flag_values=FLAGS)

RATE = 16000
FOREIGN = 8  # Sentences in each draw.
TOLERANCE = 0.5  # Seconds.


class Line(NamedTuple):
    text: str
    edges: tuple[float, float] | None  # Of its clip in the recording. A foreign one has none.


def join(utterances: Iterable[Utterance], path: Path, seconds: float = np.inf) -> list[Line]:
    lines = []
    with soundfile.SoundFile(path, "w", RATE, 1) as sound:
        for utterance in utterances:
            start = sound.frames / RATE
            if start >= seconds:
                break
            sound.write(utterance.read(RATE))
            lines.append(Line(utterance.text.strip(), (start, sound.frames / RATE)))
    return lines


def draw(clips: Sequence[Line], foreign: Sequence[str], seed: int) -> list[Line]:
    rng = np.random.default_rng(seed)
    removed = rng.choice(len(clips), len(clips) // 10, replace=False)
    places = [*removed[: FOREIGN // 2], *rng.choice(len(clips), FOREIGN // 2)]
    lines = []
    for number, clip in enumerate(clips):
        lines += [Line(foreign[int(rng.integers(len(foreign)))], None) for _ in range(places.count(number))]
        if number not in removed:
            lines.append(clip)
    return lines


def judge(lines: Sequence[Line], pieces: Sequence[Piece]) -> dict[str, int]:
    """A sentence is cut well if one piece has just its text, and both of that piece's edges are near its clip's."""
    by_line = {piece.line: piece for piece in pieces}
    written = "|".join(letters(piece.written) for piece in pieces)
    counts = dict.fromkeys(["sentences", "cut_well", "cut_otherwise", "left_out", "foreign", "foreign_kept"], 0)
    for number, line in enumerate(lines, start=1):
        piece = by_line.get(number)
        is_kept = piece is not None or letters(line.text) in written
        if line.edges is None:
            counts["foreign"] += 1
            counts["foreign_kept"] += is_kept
            continue
        counts["sentences"] += 1
        if piece and letters(piece.written) == letters(line.text) and _edge_error(piece, line.edges) <= TOLERANCE:
            counts["cut_well"] += 1
        else:
            counts["cut_otherwise" if is_kept else "left_out"] += 1
    return counts


def _edge_error(piece: Piece, edges: tuple[float, float]) -> float:
    return max(abs(piece.offset - edges[0]), abs(piece.offset + piece.duration - edges[1]))


def accuracy(folder: Path) -> dict[str, Any]:
    from asr.inference.segmenting.recordings import hear

    audio = folder / "joined.wav"
    clips = join(read_corpus(FLAGS.manifest), audio)
    foreign = [json.loads(line)["text"] for line in Path(FLAGS.foreign).read_text("utf-8").splitlines()]
    recognizer = asr.load(FLAGS.model, "greedy")
    stored = Path(FLAGS.emissions or folder / "emissions.npy")
    if not stored.exists():
        np.save(stored, np.concatenate(list(recognizer.listen(Clip(str(audio))))))
    words, seconds = hear(recognizer, [np.load(stored)])
    results = {}
    for seed in FLAGS.seeds:
        lines = draw(clips, foreign, int(seed))
        sentences = split_sentences(list(enumerate((line.text for line in lines), start=1)))
        results[f"seed {seed}"] = judge(
            lines, segment(sentences, words, seconds, recognizer.normalize, Limits()).pieces
        )
    return results


def memory(folder: Path, minutes: float) -> dict[str, Any]:
    audio = folder / "long.wav"
    text = folder / "long.txt"
    clips = join(itertools.cycle(read_corpus(FLAGS.manifest)), audio, 60 * minutes)
    text.write_text("\n".join(clip.text for clip in clips), "utf-8")
    arguments = f"--model={FLAGS.model}", f"--audio={audio}", f"--text={text}", f"--output_dir={folder}", "--json"
    with subprocess.Popen([sys.executable, "-m", "asr.segment", *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout
        pieces = json.load(process.stdout)["pieces"]
        usage = os.wait4(process.pid, 0)[2]
    cpu_seconds = round(usage.ru_utime + usage.ru_stime)
    return {
        "clips": len(clips),
        "pieces": pieces,
        "peak": format_size(1024 * usage.ru_maxrss),
        "cpu_seconds": cpu_seconds,
    }


def main(_: list[str]) -> command.Outcome:
    if not (FLAGS.minutes or FLAGS.foreign):
        raise Refusal("give --foreign to measure the cuts, or --minutes to measure the memory.")
    with tempfile.TemporaryDirectory() as folder:
        if FLAGS.minutes:
            data = {f"{minutes} minutes": memory(Path(folder), float(minutes)) for minutes in FLAGS.minutes}
        else:
            data = accuracy(Path(folder))
    return command.Outcome(data, "\n".join(f"{name}: {figures}" for name, figures in data.items()))


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
