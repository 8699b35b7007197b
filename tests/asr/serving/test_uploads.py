"""OpenAI's API, through its own client, and how uploads share the device."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import openai
import pytest
from openai.types import Model
from openai.types.audio import Transcription, TranscriptionVerbose

from asr import transcribe
from asr.serving import windows
from asr.serving.windows import Window
from tests.asr.audio.test_media import write
from tests.asr.serving.running import FILES, RATE, ROUTE, encoded, read_all, speech, until


@pytest.fixture
def client(served):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="any", max_retries=0, http_client=http) as client:
        yield client


@contextlib.contextmanager
def compilations():
    found = []

    def note(event, _seconds, **details):
        if "/compile/" in event:
            found.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def text_in(reply):
    assert reply.startswith(b"HTTP/1.1 200")
    return json.loads(reply.partition(b"\r\n\r\n")[2])["text"]


def test_each_format_is_what_transcribe_writes(keel, client, folder, tmp_path):
    long = tmp_path / "long.flac"  # It takes many windows.
    long.write_bytes(encoded(speech(20), kind="FLAC"))
    (expected,) = keel(
        transcribe, f"--model={folder}", "--format=srt", f"--output_dir={tmp_path}", "--json", long
    ).json["results"]
    assert len(expected["words"]) > 5

    def create(**options):
        return client.audio.transcriptions.with_raw_response.create(file=long, model="whisper-1", **options)

    plain = create(language="en", prompt="ignored", temperature=0.2)
    assert plain.headers["content-type"] == "application/json"
    assert Transcription.model_validate_json(plain.text, strict=True).usage.seconds == 20
    assert plain.parse().text == expected["text"]
    assert create(response_format="text").parse() == expected["text"] + "\n"
    subtitles = create(response_format="srt")
    assert subtitles.headers["content-type"] == "text/plain; charset=utf-8"
    assert subtitles.parse() == (tmp_path / "long.srt").read_text()
    assert create(response_format="vtt").parse().startswith("WEBVTT\n\n00:00:0")

    both = create(response_format="verbose_json", timestamp_granularities=["word", "segment"], language="en")
    verbose = TranscriptionVerbose.model_validate_json(both.text, strict=True)
    assert (verbose.task, verbose.language, verbose.duration) == ("transcribe", "en", 20)
    times = [(word["word"], word["start"], word["end"]) for word in expected["words"]]
    assert [(word.word, word.start, word.end) for word in verbose.words] == times
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text == expected["text"]
    assert len(verbose.segments) == subtitles.text.count(" --> ") > 1
    assert create(response_format="verbose_json").parse().words is None
    assert create(response_format="verbose_json", timestamp_granularities=["word"]).parse().segments is None


def test_the_model_is_listed_without_its_path(client):
    (listed,) = client.models.list()
    assert Model.model_validate(listed.model_dump()).id == client.models.retrieve("whisper-1").id == "tiny"


@pytest.mark.parametrize(
    ("options", "param", "says"),
    [
        ({"file": ("a.wav", b"")}, "file", "empty"),
        ({"file": ("a.wav", b"words, not audio")}, "file", "not audio"),
        ({"file": ("a.wav", encoded(np.zeros(RATE))[:9000])}, "file", "truncated"),
        ({"file": ("a.wav", encoded(np.zeros(RATE), 1000))}, "file", "4,000 to 384,000 Hz"),
        ({"file": ("a.wav", encoded(np.full(RATE, 1e30), subtype="FLOAT"))}, "file", "far too large"),
        ({"response_format": "diarized_json"}, "response_format", "Choose from: json, text"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities", "'letter'"),
        ({"stream": True}, "stream", "/v1/stream"),
    ],
)
def test_errors_have_the_apis_shape(client, options, param, says):
    with pytest.raises(openai.BadRequestError) as raised:
        client.audio.transcriptions.create(**{"file": Path(FILES[0]), "model": "any", **options})
    assert set(raised.value.body) == {"message", "type", "param", "code"}
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)
    assert says in raised.value.body["message"] and "keel-upload" not in raised.value.body["message"]


def test_so_do_those_of_requests_that_the_client_would_not_make(served, client):
    with pytest.raises(openai.NotFoundError, match="Audio goes to"):
        client.files.list()
    replies = {
        "Attach the audio": served.http.post(ROUTE, files={"audio": b"x"}),
        "multipart/form-data": served.http.post(ROUTE, json={"file": "/etc/hostname"}),
        "Too many files": served.http.post(ROUTE, files=[("file", b"x"), ("file", b"y")]),
        "boundary": served.http.post(ROUTE, content=b"x", headers={"Content-Type": "multipart/form-data"}),
        "There is no 'GET": served.http.get(ROUTE),
    }
    for says, reply in replies.items():
        assert reply.is_client_error and says in reply.json()["error"]["message"]


def test_a_fault_of_the_server_is_a_500_that_tells_nothing_and_the_next_request_works(start):
    running = start()
    running.service.uploads.batcher._run = lambda _: 1 / 0
    reply = running.post(encoded(speech(1)), headers={"Connection": "close"})
    assert reply.status_code == 500 and reply.json()["error"]["type"] == "server_error" and "zero" not in reply.text
    running.service.uploads.batcher._run = running.service.uploads.windows.run
    assert running.post(encoded(speech(1))).status_code == 200


def test_other_rates_and_containers_give_transcribes_text_whatever_they_are_called(served, tmp_path):
    stereo = np.stack([speech(6), speech(6, first=3)])
    for file in FILES[0], write(tmp_path / "a.webm", "webm", "libopus", stereo):
        assert served.post(Path(file).read_bytes(), "../x.mp3").json()["text"] == served.model.transcribe(file) != ""


def test_nothing_is_compiled_once_it_is_ready(served, hybrid):
    with compilations() as found:
        for seconds in 0.001, 0.3, 1, 2.5, 5.11, 5.13, 6, 6.1, 9:
            assert served.post(encoded(speech(seconds))).status_code == 200
            assert hybrid.post(encoded(speech(seconds))).status_code == (200 if seconds <= 2.5 else 413)
        assert not found
        jax.jit(lambda x: x + 1)(1)
        assert found


def test_a_joint_search_gives_transcribes_text(hybrid, tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded(speech(2)))
    assert hybrid.post(encoded(speech(2))).json()["text"] == hybrid.model.transcribe(tmp_path / "a.wav") != ""


def test_uploads_that_wait_together_share_a_batch_and_keep_their_texts(served):
    audios = [encoded(speech(1 + 0.5 * number, first=number)) for number in range(5)]
    alone = [served.post(audio).json()["text"] for audio in audios]
    assert len(set(alone)) == 5
    with ThreadPoolExecutor(5) as clients, served.device_held() as batches:
        replies = [clients.submit(served.post, audios[0])]
        until(lambda: batches)
        replies += [clients.submit(served.post, audio) for audio in audios[1:]]
        until(lambda: served.waiting == 4)
    assert [reply.result().json()["text"] for reply in replies] == alone
    assert list(map(len, batches)) == [1, 4]


@pytest.mark.parametrize("form", ["cpu", "default"])
def test_no_bit_of_a_windows_emissions_depends_on_its_neighbours(served, monkeypatch, form):
    model = served.model
    batches = served.service.uploads.windows
    if form == "default":  # What an accelerator runs.
        monkeypatch.setattr(windows, "by_platform", lambda _, **forms: forms["default"]())
        batches = windows.Windows(model, 21.0)

    def window(samples):
        features = model.frontend(samples)
        return Window(np.pad(features, [(0, 512 - len(features)), (0, 0)]), len(features), 1.0)

    own = window(speech(2))
    others = [window(speech(4, first=4)), own._replace(features=own.features * np.nan), window(speech(0.1))]
    ((alone, frames),) = batches.run([own])
    for place in range(4):
        assert np.array_equal(batches.run([*others[:place], own, *others[place:]])[place][0], alone)
    np.testing.assert_allclose(alone[:frames], model.emissions(speech(2)), atol=0 if form == "cpu" else 1e-4, rtol=0)


def test_a_short_file_passes_long_ones_that_came_first(served):
    long = encoded(speech(12))
    with served.device_held() as batches:
        connections = [served.start_upload(long) for _ in range(13)]
        until(lambda: batches and len(batches[0]) + served.waiting == 13)
        short = served.start_upload(encoded(speech(1)))
        until(lambda: len(batches[0]) + served.waiting == 14)
    with short:
        assert text_in(read_all(short))
    texts = set()
    for connection in connections:
        with connection:
            texts.add(text_in(read_all(connection)))
    assert len(texts) == 1
    turn = next(turn for turn, batch in enumerate(batches) if any(window.recording_seconds == 1 for window in batch))
    assert turn <= 2 and len(batches) > 12


def test_short_files_that_keep_coming_leave_turns_for_a_long_one(served):
    choose = windows.Windows(served.model, 1.0).choose
    waiting = [Window(np.zeros((512, 1)), 1, seconds) for seconds in (3600, 1, 1)]
    assert [choose(waiting) for _ in range(4)] == [[1], [0], [1], [0]]
