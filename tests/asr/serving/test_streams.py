"""The WebSocket."""

import contextlib
import json
import socket
import threading

import numpy as np
import pytest
import soxr
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.asr.serving.running import RATE, encoded, read_all, speech, until
from tests.asr.serving.test_uploads import compilations

END = '{"type": "end"}'


def pcm(samples):
    return (samples * 32767).astype("<i2")


def opened(running, query=""):
    return connect(running.stream_url + query, proxy=None, max_queue=None)


def rest(stream):
    """Each message until it closes."""
    messages = []
    with contextlib.suppress(ConnectionClosed):
        while True:
            messages.append(json.loads(stream.recv(30)))
    return messages


def refusal(stream):
    last = rest(stream)[-1]
    assert stream.close_code == 4000 + last["status"]
    return last["status"], last["error"]["code"]


def finals(messages):
    return " ".join(message["text"] for message in messages if message["type"] == "final" and message["text"])


def alone(model, samples, rate=RATE):
    stream = model.stream(sample_rate=rate)
    stream.feed(samples)
    return stream.finish()


def test_two_at_once_each_get_the_text_of_the_stream_alone_with_nothing_compiled(served):
    first = pcm(speech(5))
    second = soxr.resample(speech(4, first=3), RATE, 8000).astype("<f4")
    with compilations() as found, opened(served) as one, opened(served, "?sample_rate=8000&encoding=f32le") as other:
        for start in range(0, first.nbytes, 3001):  # Which cuts samples in two.
            one.send(first.tobytes()[start : start + 3001])
            other.send(second.tobytes()[start : start + 3001])
        one.send(END)
        other.send(END)
        heard = [rest(one), rest(other)]
    assert not found and one.close_code == other.close_code == 1000
    expected = [alone(served.model, first), alone(served.model, second, 8000)]
    for messages, text, seconds in zip(heard, expected, [5, 4], strict=True):
        assert messages[0]["type"] == "ready"
        assert messages[-1] == {"type": "done", "text": text, "seconds": seconds}
        assert finals(messages) == text != ""
        assert any(message["type"] == "partial" and message["text"] and message["seconds"] < 2 for message in messages)
        words = [word for message in messages for word in message.get("words", ())]
        assert [word["word"] for word in words] == text.split() and seconds / 2 < words[-1]["end"] < seconds + 0.1


def test_a_stream_goes_on_while_uploads_wait_for_the_device(served):
    with served.device_held() as batches:
        upload = served.start_upload(encoded(speech(1)))
        until(lambda: batches)
        with opened(served) as stream:
            stream.send(pcm(speech(2)).tobytes())
            stream.send(END)
            assert rest(stream)[-1]["text"]
    with upload:
        assert read_all(upload).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("query", "message", "code"),
    [
        ("?sample_rate=16", None, "invalid_value"),
        ("?rate=8000", None, "unknown_parameter"),
        ("?encoding=opus", None, "invalid_value"),
        ("?encoding=f32le", np.array([0, np.nan], "<f4").tobytes(), "invalid_audio"),
        ("?encoding=f32le", np.array([9000], "<f4").tobytes(), "invalid_audio"),
        ("", "hello", "invalid_value"),
        pytest.param("", encoded(np.zeros(99), 8000), "invalid_audio", id="a WAV file"),
        pytest.param("", b"\x1a\x45\xdf\xa3" + bytes(96), "invalid_audio", id="a browser's WebM"),
    ],
)
def test_bad_input_is_told_why(served, query, message, code):
    with opened(served, query) as stream:
        if message:
            stream.send(message)
        assert refusal(stream) == (400, code)


def test_a_model_that_does_not_stream_says_so(hybrid):
    with opened(hybrid) as stream:
        assert refusal(stream) == (400, "model_does_not_stream")


def test_one_too_many_is_refused_and_one_that_vanishes_frees_its_place(served):
    until(lambda: not served.service.streams.taken)
    with opened(served) as one, opened(served) as other:
        assert "ready" in one.recv() and "ready" in other.recv()
        with opened(served) as third:
            assert refusal(third) == (503, "busy")
        one.send(pcm(speech(9)).tobytes())
        one.socket.shutdown(socket.SHUT_RDWR)
        until(lambda: served.service.streams.taken == 1)
        other.send(bytes(2**20 + 2))
        rest(other)
        assert other.close_code in (1009, 1006)  # The unread bytes may reset it first.
    until(lambda: not served.service.streams.taken)


def test_a_stream_that_idles_or_runs_too_long_keeps_its_text(start):
    running = start(idle_seconds=0.5, max_stream_seconds=1.5)
    samples = pcm(speech(1))
    for repeats, status in (1, 408), (2, 413):
        with opened(running) as stream:
            for _ in range(repeats):
                stream.send(samples.tobytes())
            messages = rest(stream)
        within = np.tile(samples, repeats)[: round(1.5 * RATE)]
        assert messages[-1]["status"] == status and messages[-2]["seconds"] == len(within) / RATE
        assert finals(messages) == alone(running.model, within)


def test_stopping_finishes_an_open_streams_text(start, monkeypatch):
    monkeypatch.setattr("asr.serving.server.STREAMS_GRACE", 0.1)
    running = start()
    samples = pcm(speech(1))
    with opened(running) as stream:
        stream.send(samples.tobytes())
        messages = [json.loads(stream.recv()) for _ in range(2)]
        threading.Thread(target=running.stop).start()
        messages += rest(stream)
    assert messages[-1]["error"]["code"] == "stopping" and finals(messages) == alone(running.model, samples)
