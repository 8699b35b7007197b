"""CPU time and memory to read a speech corpus's list in each form, and to refuse a line that is past a limit.

    python benchmarks/lists.py [UTTERANCES ...]     # by default 30000 300000

It reads the list, warns of its transcripts and normalises them. Each has 180 characters. `scan.py` times the audio.
"""

import io
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from asr.corpus import read_corpus
from asr.data import transcripts
from asr.text.normalizer import Normalizer
from common.io.errors import Refusal

FILES = 1000
SENTENCE = "It was the first great sorrow of his life, [noise] and he didn't so much as look at the cotton. " * 2
MEMORY_CAP = 2**30


def write_lists(folder: Path, size: int) -> dict[str, Path]:
    import pyarrow
    import pyarrow.parquet

    wav = io.BytesIO()
    soundfile.write(wav, np.zeros(400), 16000, format="WAV")
    (folder / "wavs").mkdir()
    for number in range(FILES):
        (folder / f"wavs/c{number}.wav").write_bytes(wav.getvalue())
    rows = [(f"c{n % FILES}", f"{n} {SENTENCE}"[:180], f"s{n // 250}") for n in range(size)]
    lines = {
        "JSON lines": (json.dumps({"wav": f"wavs/{name}.wav", "text": text}) for name, text, _ in rows),
        "bars, no header": (f"{name}|{speaker}|{text}" for name, text, speaker in rows),
        "times in samples": ["wav|start|stop|duration|wrd", *(f"{name}|0|400|0.025|{text}" for name, text, _ in rows)],
    }
    lists = {form: folder / f"{number}.list" for number, form in enumerate(lines)}
    for form, path in lists.items():
        path.write_text("\n".join(lines[form]))
    records = [{"audio": {"bytes": wav.getvalue(), "path": name}, "text": text} for name, text, _ in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet", row_group_size=100)
    return lists | {"Parquet": folder / "a.parquet"}


def write_lines(folder: Path) -> dict[str, Path]:
    lines = {f"a line of {size:,} characters": f"a.wav|{'é' * (size - 6)}" for size in (10**5, 10**6, 10**8)}
    lines["JSON nested 900,000 deep"] = '{"text": ' + "[" * 900_000
    lists = {form: folder / f"{number}.line" for number, form in enumerate(lines)}
    for form, path in lists.items():
        path.write_text(lines[form], "utf-8")
    return lists


def read(manifest: Path) -> tuple[str, float, float]:
    """The outcome, the CPU seconds, and the process's peak megabytes."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    normalize = Normalizer()
    began = time.process_time()
    try:
        utterances = read_corpus(str(manifest))
        list(transcripts.warnings(utterances, normalize))
        texts = [normalize(utterance.text) for utterance in utterances if not utterance.fault]
    except Refusal:
        texts = []
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return f"{len(texts):,} read" if texts else "refused", time.process_time() - began, peak


def in_new_process(function, *arguments):  # type: ignore[no-untyped-def]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def main(sizes: list[int]) -> None:
    print("| list | outcome | CPU seconds | peak MB |\n|---|---|---|---|")
    for write, *arguments in [*((write_lists, size) for size in sizes), (write_lines,)]:
        with tempfile.TemporaryDirectory() as folder:
            for form, manifest in in_new_process(write, Path(folder), *arguments).items():
                outcome, seconds, peak = in_new_process(read, manifest)
                print(f"| {form} | {outcome} | {seconds:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [30_000, 300_000])
