"""Time and memory to check a large corpus, on a first start and on a second.

    python benchmarks/scan.py [UTTERANCES ...]     # by default 30000 300000

Each utterance is a WAV file of its own with a 180-character transcript, as long as LibriSpeech's.
The clips last 0.1 s, so this measures the cost of each file. Decoding adds to a first start only.
It needs 4 kB of temporary disk for each utterance.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from asr.audio import scanning
from asr.data.datasets import load_data
from configs import ds2

WORDS = "It was the first great sorrow of his life, and he didn't so much as look at the cotton.".split()  # noqa: SIM905


def write_corpus(folder: Path, size: int) -> Path:
    random = np.random.default_rng(0)
    with (folder / "train.jsonl").open("w") as manifest:
        for index in range(size):
            path = folder / f"audio/{index // 250:05}/{index:08}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            with wave.open(str(path), "wb") as clip:
                clip.setparams((1, 2, 16000, 0, "NONE", ""))
                clip.writeframes(random.bytes(3200))
            text = " ".join(WORDS[word] for word in random.integers(len(WORDS), size=50))[:180]
            name = str(path.relative_to(folder))
            speaker = path.parent.name
            record = {"audio_filepath": name, "duration": 0.1, "text": text, "speaker": speaker}
            manifest.write(json.dumps(record) + "\n")
    return folder / "train.jsonl"


def start(manifest: Path, size: int) -> tuple[float, float, float]:
    """Seconds in all, seconds of that in the scan of the audio, and the process's peak megabytes."""
    scan = scanning.scan
    scan_seconds = []

    def timed_scan(*arguments, **options):  # type: ignore[no-untyped-def]
        began = time.perf_counter()
        results = scan(*arguments, **options)
        scan_seconds.append(time.perf_counter() - began)
        return results

    scanning.scan = timed_scan
    config = ds2.get_config()
    config.data.train_manifest = (str(manifest),)
    began = time.perf_counter()
    data = load_data(config, lambda seconds: int(seconds * 3000))  # As many frames as 12 s would give.
    seconds = time.perf_counter() - began
    assert data.findings.usable == size, data.findings.summary()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return seconds, sum(scan_seconds), peak


def main(sizes: list[int]) -> None:
    print("| utterances | start | seconds | of that, the scan | µs an utterance | peak MB |\n" + "|---" * 6 + "|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["KEEL_CACHE"] = f"{folder}/cache"
            manifest = write_corpus(Path(folder), size)
            for name in "first", "second":
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, scanning, peak = fresh.submit(start, manifest, size).result()
                each = seconds / size * 1e6
                print(
                    f"| {size:,} | {name} | {seconds:.1f} | {scanning:.1f} | {each:.0f} | {peak:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [30_000, 300_000])
