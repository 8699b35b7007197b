"""Tiny models with random weights, and a real server on a thread and a loopback port."""

import contextlib
import io
import socket
import threading
import time

import httpx
import numpy as np
import soundfile

from asr.audio.files import read_audio
from asr.inference import recognizer
from asr.serving.access import Access
from asr.serving.limits import Limits
from asr.serving.process import listen
from asr.serving.server import Server
from asr.serving.service import READY, Service
from asr.text.vocabulary import Vocabulary
from common.config.recipes import load_recipe
from common.exporting.folders import write_export
from common.runs.stored import StoredModel
from tests.asr.test_commands import CLIPS
from tests.toy import some_weights

RATE = 16000
FILES = [clip["audio_filepath"] for clip in CLIPS]
ROUTE = "/v1/audio/transcriptions"
LIMITS = Limits(max_streams=2, batch_seconds=21.0)  # Four of the shortest windows fill a batch.


def export(folder, recipe, window_seconds=2.0):
    config = load_recipe(f"configs/{recipe}")
    config.model.update(conv_channels=4, rnn_width=16, rnn_layers=1)
    config.decoder.window_seconds = window_seconds
    config.stream.longest_seconds = 2.0
    assets = Vocabulary.from_texts(["ab cd"]).assets()
    bins = config.features.mels
    assets["statistics"] = {"mean": [-45.0] * bins, "std": [5.0] * bins}
    weights = some_weights(recognizer.restore(StoredModel("", config, assets, {}))[-1]).named()
    weights = {name: array * 0 if name.endswith("bias") else array for name, array in weights.items()}
    folder.mkdir()
    write_export(folder, config, assets, weights, [])
    return folder


def speech(seconds, first=0):
    clips = [read_audio(file, RATE) for file in FILES[first : first + 3]]
    return np.resize(np.concatenate(clips), round(seconds * RATE))


def encoded(samples, rate=RATE, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def form(audio):
    """The headers of an upload, less its length, and its body."""
    request = httpx.Request("POST", "http://127.0.0.1", files={"file": ("a.wav", audio)})
    return (
        f"POST {ROUTE} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {request.headers['content-type']}\r\n",
        request.read(),
    )


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


class Running:
    """It is listening once made. `compiled` is an earlier one for the same model, whose batches it needn't compile."""

    def __init__(self, model, compiled=None, *, key=None, hosts=(), port=0, before=None, **limits):
        self.model = model
        self.service = Service(model, LIMITS._replace(**limits), Access(key, hosts))
        if compiled:
            self.service.uploads.windows.forward = compiled.service.uploads.windows.forward
        if before:
            before(self.service)
        listeners = listen("127.0.0.1", port, "--port"), listen("127.0.0.1", 0, "--paddle_port")
        self.port, self.paddle_port = (listener.getsockname()[1] for listener in listeners)
        self.url = f"http://127.0.0.1:{self.port}"
        self.stream_url = f"ws://127.0.0.1:{self.port}/v1/stream"
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=60)
        self.server = Server(self.service, *listeners)
        self.thread = threading.Thread(target=self.server.run, daemon=True)
        self.thread.start()

    def ready(self):
        until(lambda: self.service.status == READY or not self.thread.is_alive())
        assert self.thread.is_alive()
        return self

    def stop(self):
        self.server.should_exit = True
        self.thread.join(60)
        assert not self.thread.is_alive()
        self.service.close()
        self.http.close()

    def post(self, audio, name="a.wav", headers=None, **fields):
        return self.http.post(ROUTE, files={"file": (name, audio)}, data=fields, headers=headers)

    def connect(self, data=b"", port=None):
        connection = socket.create_connection(("127.0.0.1", port or self.port), timeout=30)
        connection.sendall(data)
        return connection

    def start_upload(self, audio):
        head, body = form(audio)
        return self.connect(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    @contextlib.contextmanager
    def device_held(self):
        """The first batch waits for the block's end. It gives the batches, which it goes on recording."""
        batches = []
        released = threading.Event()
        run = self.service.uploads.windows.run

        def held(windows):
            batches.append(windows)
            released.wait()
            return run(windows)

        self.service.uploads.batcher._run = held
        try:
            yield batches
        finally:
            released.set()

    @property
    def waiting(self):
        return len(self.service.uploads.batcher._waiting)
