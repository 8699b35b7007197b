"""Loads a real `asr.serve` on loopback: mixed uploads, of which a tenth are bad or cut off, then real-time streams.

    python -m benchmarks.serving --model=runs/conformer_an4-streaming --manifest=an4/etc/an4_test.fileids

Every good upload must get `asr.transcribe`'s text, every bad one its status, and every stream `model.stream()`'s text.
The server's memory, descriptors, threads and temporary files are read after each fifth of the uploads.
A stream's delay runs from when the last audio that a chunk needs is spoken until that chunk's text arrives.
"""

import asyncio
import collections
import contextlib
import http.client
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import soundfile
import soxr
from absl import flags
from websockets.asyncio.client import connect

import asr
from asr.corpus import read_corpus
from asr.serving.service import IDLE_AFTER
from common.cli import command
from common.io.errors import CRASHED, DONE, Refusal

FLAGS = command.new_flags()
flags.DEFINE_string("model", None, "A speech model.", required=True, flag_values=FLAGS)
flags.DEFINE_string("manifest", None, "The clips to send.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("requests", 1000, "Uploads in all.", 10, flag_values=FLAGS)
flags.DEFINE_integer("clients", 16, "Uploads at once.", 1, flag_values=FLAGS)
flags.DEFINE_integer("streams", 16, "Streams at once, if the model streams.", 1, flag_values=FLAGS)
flags.DEFINE_float("stream_seconds", 30, "The audio in each stream.", 2, flag_values=FLAGS)

RATE = 16000
MOST_CLIPS = 130
ROUNDS = 5
LONG_SECONDS = 120
LONG_EVERY = 100  # Of the uploads.
PACKET_SECONDS = 0.04
CONTAINERS = [("WAV", 16000), ("FLAC", 16000), ("WAV", 44100), ("MP3", 22050), ("OGG", 16000)]
FORMATS = ["json", "text", "verbose_json"]
# Each fault, with the status that it must get. A client that leaves gets none.
FAULTS = {"not audio": 400, "truncated": 400, "playlist": 400, "too large": 413, "cut off": None, "vanished": None}


class Recording(NamedTuple):
    data: bytes
    seconds: float
    text: str


class Upload(NamedTuple):
    kind: str  # "short", "long", or one of FAULTS.
    recording: Recording
    format: str


class Reply(NamedTuple):
    kind: str
    is_right: bool
    seconds: float


def record(model: "asr.Recognizer", samples: np.ndarray, container: str, rate: int, folder: Path) -> Recording:
    file = io.BytesIO()
    soundfile.write(file, np.clip(soxr.resample(samples, RATE, rate), -1, 1), rate, format=container)
    (folder / "clip").write_bytes(file.getvalue())
    return Recording(file.getvalue(), len(samples) / RATE, model.transcribe(folder / "clip"))


def mix(shorts: Sequence[Recording], long: Recording) -> list[Upload]:
    """Every tenth is bad, and every hundredth long."""
    rng = np.random.default_rng(0)
    uploads = []
    for number in range(FLAGS.requests):
        kind = "long" if number % LONG_EVERY == 0 else "short"
        if number % 10 == 9:
            kind = list(FAULTS)[number // 10 % len(FAULTS)]
        recording = shorts[int(rng.integers(len(shorts)))] if kind == "short" else long
        uploads.append(Upload(kind, recording, FORMATS[rng.integers(len(FORMATS))]))
    return uploads


def send(port: int, upload: Upload) -> Reply:
    data = upload.recording.data
    spoilt = {"not audio": data[1000:9000], "truncated": data[: len(data) // 2], "playlist": b"#EXTM3U\nclip.wav\n"}
    part = '--boundary\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    head = part.format("response_format", "") + f"{upload.format}\r\n" + part.format("file", '; filename="clip"')
    body = head.encode() + spoilt.get(upload.kind, data) + b"\r\n--boundary--\r\n"
    length = 10**10 if upload.kind == "too large" else len(body)
    if upload.kind in ("cut off", "too large"):
        body = body[: len(body) // 2]
    headers = {"Content-Type": "multipart/form-data; boundary=boundary", "Content-Length": str(length)}

    started = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", "/v1/audio/transcriptions", body, headers)
        status = FAULTS.get(upload.kind, 200)
        if status is None:
            time.sleep(0.2)  # So that the server is at work on it.
            return Reply(upload.kind, True, 0)
        response = connection.getresponse()
        text = response.read().decode()
    is_right = response.status == status
    if is_right and status == 200:
        heard = text.removesuffix("\n") if upload.format == "text" else json.loads(text)["text"]
        is_right = heard == upload.recording.text
    return Reply(upload.kind, is_right, time.monotonic() - started)


async def stream(port: int, samples: np.ndarray, wait: float) -> tuple[str, list[float]]:
    """The text, and each chunk's delay. `samples` are 16-bit."""
    await asyncio.sleep(wait)
    async with connect(f"ws://127.0.0.1:{port}/v1/stream?sample_rate={RATE}", proxy=None) as socket:
        await socket.recv()
        started = time.monotonic()

        async def speak() -> None:
            packet = round(PACKET_SECONDS * RATE)
            for start in range(0, len(samples), packet):
                block = samples[start : start + packet]
                await asyncio.sleep(started + (start + len(block)) / RATE - time.monotonic())
                await socket.send(block.tobytes())
            await socket.send(json.dumps({"type": "end"}))

        speaking = asyncio.create_task(speak())
        delays = []
        async for received in socket:
            message = json.loads(received)
            if message["type"] == "partial":
                delays.append(time.monotonic() - started - message["seconds"])
        await speaking
    return message["text"], delays


def measure_uploads(port: int, server: psutil.Process, uploads: list[Upload], temporary: Path) -> dict[str, Any]:
    replies: list[Reply] = []
    states = []
    busy_seconds = 0.0
    with ThreadPoolExecutor(FLAGS.clients) as clients:
        for numbers in np.array_split(np.arange(len(uploads)), ROUNDS):
            started = time.monotonic()
            replies += clients.map(lambda number: send(port, uploads[number]), numbers)
            busy_seconds += time.monotonic() - started
            states.append({"after": len(replies), **state_of(port, server, temporary)})
    audio_seconds = sum(upload.recording.seconds for upload in uploads if upload.kind not in FAULTS)
    return {
        "sent": dict(collections.Counter(reply.kind for reply in replies)),
        "wrong": dict(collections.Counter(reply.kind for reply in replies if not reply.is_right)),
        "seconds": round(busy_seconds, 1),
        "audio_seconds": round(audio_seconds),
        "short_latency": spread([reply.seconds for reply in replies if reply.kind == "short"]),
        "long_latency": spread([reply.seconds for reply in replies if reply.kind == "long"]),
        "refusal_latency": spread([reply.seconds for reply in replies if FAULTS.get(reply.kind)]),
        "server": states,
    }


def measure_streams(port: int, server: psutil.Process, model: "asr.Recognizer", speech: np.ndarray) -> dict[str, Any]:
    """Each hears another part of `speech`. They start within a second, at random."""
    length = round(FLAGS.stream_seconds * RATE)
    starts = np.linspace(0, len(speech), FLAGS.streams, endpoint=False).astype(int)
    audios = [(32767 * np.resize(np.roll(speech, -start), length).clip(-1, 1)).astype("<i2") for start in starts]
    waits = np.random.default_rng(0).uniform(0, 1, FLAGS.streams)

    async def run_all() -> list[tuple[str, list[float]]]:
        return await asyncio.gather(*(stream(port, audio, wait) for audio, wait in zip(audios, waits, strict=True)))

    cpu_before = sum(server.cpu_times()[:2])
    results = asyncio.run(run_all())
    cpu_seconds = sum(server.cpu_times()[:2]) - cpu_before
    wrong = 0
    for audio, (text, _) in zip(audios, results, strict=True):
        alone = model.stream(sample_rate=RATE)
        alone.feed(audio)
        wrong += text != alone.finish()
    return {
        "streams": FLAGS.streams,
        "wrong": wrong,
        "delay": spread([delay for _, delays in results for delay in delays]),
        "delay_at_end": spread([delays[-1] for _, delays in results]),
        "server_cores": round(cpu_seconds / FLAGS.stream_seconds, 2),
    }


def spread(seconds: Sequence[float]) -> dict[str, int]:
    percentiles = {"median_ms": 50, "p95_ms": 95, "most_ms": 100}
    return {name: round(1000 * float(np.percentile(seconds, percent))) for name, percent in percentiles.items()}


def state_of(port: int, server: psutil.Process, temporary: Path) -> dict[str, int]:
    """Its memory now, and the rest once it has been idle for long enough to tidy up."""
    busy_memory = server.memory_info().rss
    while True:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            is_idle = not json.load(connection.getresponse())["uploads"]
        time.sleep(IDLE_AFTER + 0.3)
        if is_idle:
            return {
                "busy_memory_mib": round(busy_memory / 2**20),
                "idle_memory_mib": round(server.memory_info().rss / 2**20),
                "descriptors": server.num_fds(),
                "threads": server.num_threads(),
                "temporary_files": len(list(temporary.iterdir())),
            }


@contextlib.contextmanager
def serving(log: Path, temporary: Path) -> Iterator[tuple[subprocess.Popen, int]]:
    """The server's process and its port, once it is ready. It ends with SIGTERM."""
    arguments = [sys.executable, "-m", "asr.serve", f"--model={FLAGS.model}", "--port=0"]
    arguments += [f"--max_streams={FLAGS.streams}"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    environment.pop("KEEL_API_KEY", None)
    with log.open("w") as file, subprocess.Popen(arguments, stdout=file, stderr=file, env=environment) as process:
        try:
            ready = None
            while not ready:
                if process.poll() is not None:
                    raise Refusal(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.2)
                ready = re.search(r"Ready at http://[\d.]+:(\d+),", log.read_text())
            yield process, int(ready[1])
        finally:
            process.terminate()


def main(_: list[str]) -> command.Outcome:
    model = asr.load(FLAGS.model)
    utterances = list(read_corpus(FLAGS.manifest))[: min(MOST_CLIPS, FLAGS.requests)]
    clips = [utterance.read(RATE) for utterance in utterances]
    speech = np.concatenate(clips)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        temporary = folder / "server"
        temporary.mkdir()
        shorts = [record(model, clip, *CONTAINERS[n % len(CONTAINERS)], folder) for n, clip in enumerate(clips)]
        long = record(model, np.resize(speech, LONG_SECONDS * RATE), "WAV", RATE, folder)
        started = time.monotonic()
        with serving(folder / "log", temporary) as (process, port):
            server = psutil.Process(process.pid)
            data: dict[str, Any] = {"start_seconds": round(time.monotonic() - started, 1)}
            data["at_start"] = state_of(port, server, temporary)
            data["uploads"] = measure_uploads(port, server, mix(shorts, long), temporary)
            if model.streams:
                data["streams"] = measure_streams(port, server, model, speech)
            data["at_end"] = state_of(port, server, temporary)
        data["exit_status"] = process.returncode
        data["tracebacks"] = (folder / "log").read_text().count("Traceback")
    failed = (
        data["uploads"]["wrong"] or data.get("streams", {}).get("wrong") or process.returncode or data["tracebacks"]
    )
    return command.Outcome(data, json.dumps(data, indent=1), CRASHED if failed else DONE)


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
