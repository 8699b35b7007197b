"""The limits, the key, other origins, clients that stall or vanish, and Paddle's protocol."""

import gc
import http.server
import os
import socket
import struct
import tempfile
import threading

import av
import numpy as np
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from asr.audio.media import Media
from asr.serving.access import Access
from tests.asr.audio.test_media import write
from tests.asr.serving.running import RATE, encoded, form, read_all, speech, until

KEY = "s3cret/+="


@pytest.fixture(scope="module")
def audio():
    return encoded(speech(1))


def code(reply):
    return reply.status_code, reply.json()["error"]["code"]


def framed(data):
    return struct.pack(">i", len(data)) + data


def paddle(running, data):
    with running.connect(data, running.paddle_port) as connection:
        connection.shutdown(socket.SHUT_WR)
        return read_all(connection).decode()


def test_health_says_ready_only_after_the_warm_up(start, audio):
    warmed = threading.Event()
    running = start(before=lambda service: setattr(service, "warm_up", warmed.wait))
    try:
        health = running.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "warming_up")
        assert code(running.post(audio)) == (503, "warming_up")
    finally:
        warmed.set()
    health = running.ready().http.get("/health")
    assert (health.status_code, health.json()["status"]) == (200, "ready")


def test_a_large_upload_is_refused_before_its_end(start, audio):
    running = start(max_upload_mb=0.1)
    head, body = form(bytes(200_000))
    stated = f"{head}Content-Length: {10**12}\r\n\r\n".encode()
    chunked = f"{head}Transfer-Encoding: chunked\r\n\r\n{150_000:x}\r\n".encode() + body[:150_000]
    for unfinished in stated, chunked:
        with running.connect(unfinished) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
    assert code(running.post(bytes(20_000_000))) == (413, "upload_too_large")  # A client that sends it all hears why.
    assert paddle(running, struct.pack(">i", 200_000)).startswith("error: 413")
    assert running.post(audio).status_code == 200


def test_a_small_file_of_long_audio_is_decoded_only_to_the_limit(start, tmp_path, monkeypatch):
    running = start(max_seconds=2.0)
    write(tmp_path / "live.webm", "webm", "libopus", np.zeros((1, 20 * 48000)), live="1")  # It states no length.
    reads = []
    read = Media.read
    monkeypatch.setattr(Media, "read", lambda *given, **named: reads.append(given[1]) or read(*given, **named))
    with running.device_held() as batches:
        for silence in encoded(np.zeros(300 * RATE), kind="FLAC"), (tmp_path / "live.webm").read_bytes():
            assert code(running.post(silence)) == (413, "audio_too_long")
        assert not batches and sum(reads) == 3 * 48000
    assert running.post(encoded(speech(2))).status_code == 200


def test_a_full_queue_is_a_503_and_a_stalled_upload_takes_no_place_in_it(start, audio):
    running = start(max_queue=1, max_requests=3)
    head, body = form(audio)
    unfinished = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:999]
    with running.connect(unfinished):
        with running.device_held() as batches:
            first = running.start_upload(audio)
            until(lambda: batches)
            busy = running.post(audio)
            assert code(busy) == (503, "busy") and "1 uploads" in busy.text and busy.headers["retry-after"] == "1"
        with first:
            assert read_all(first).startswith(b"HTTP/1.1 200")
        with running.connect(unfinished), running.connect(unfinished):
            until(lambda: "3 requests" in running.http.get("/health").text)
    until(lambda: running.post(audio).status_code == 200)


def test_clients_that_stall_or_trickle_are_timed_out(start, audio):
    running = start(idle_seconds=0.5)
    head, body = form(audio)
    begun = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:999]
    silent = [running.connect(sent) for sent in (b"", b"POST /v1/au", begun)]
    refused = running.connect(f"{head}Content-Length: {10**12}\r\n\r\n".encode())
    on_tcp = running.connect(framed(bytes(400))[:99], running.paddle_port)
    with running.connect(begun) as trickling:
        trickling.settimeout(0.1)
        for _ in range(200):
            try:
                assert trickling.recv(12) == b"HTTP/1.1 408"
                break
            except TimeoutError:
                trickling.sendall(b"x")
        else:
            pytest.fail("a byte every 0.1 s kept it waiting")
    for connection in silent:
        with connection:
            reply = read_all(connection)
            assert reply.startswith(b"HTTP/1.1 408") and b'"timeout"' in reply
    with refused, on_tcp:
        assert read_all(refused).count(b"HTTP/1.1") == 1
        assert read_all(on_tcp).startswith(b"error: 408")


def test_a_vanished_clients_work_is_dropped_and_its_files_are_gone(start, tmp_path, monkeypatch):
    running = start()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    long = encoded(speech(60))  # Large enough to be spooled to the disk.
    head, body = form(long)

    def open_files():
        links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))  # noqa: PTH208
        return [link for link in links if os.path.realpath(link).startswith(str(tmp_path))]

    gc.disable()  # Nothing may be left for the collector to close.
    try:
        with running.connect(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:-999]):
            until(open_files)
        until(lambda: not open_files())
        with running.device_held() as batches:
            with running.start_upload(long):
                until(lambda: batches)
                with running.start_upload(long), running.connect(framed(bytes(64_000)), running.paddle_port) as on_tcp:
                    until(lambda: running.waiting == 2)
                    assert len(list(tmp_path.iterdir())) == 3
                    on_tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # It will reset.
            until(lambda: running.service.queue.taken == 1)
        until(lambda: not running.service.queue.taken and not running.waiting and not open_files())
    finally:
        gc.enable()
    assert len(batches) == 1 and not list(tmp_path.iterdir())
    assert not [one for one in psutil.Process().net_connections() if one.laddr.port == running.port and one.raddr]


def test_an_upload_never_has_a_file_or_an_address_opened(served, tmp_path):
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write((tmp_path / "secret.ts").read_bytes())

    write(tmp_path / "secret.ts", "mpegts", "aac", speech(3)[None])
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        address = f"http://127.0.0.1:{own.server_port}/secret.ts"
        playlists = {
            "local.m3u8": hls.format(tmp_path / "secret.ts"),
            "remote.m3u8": hls.format(address),
            "script.ffconcat": "ffconcat version 1.0\nfile secret.ts\n",
        }
        try:
            for name, playlist in playlists.items():  # FFmpeg, left to itself, follows each of them.
                (tmp_path / name).write_text(playlist)
                with av.open(tmp_path / name, options={"protocol_whitelist": "file,http,tcp"}) as container:
                    assert next(container.decode(audio=0)).samples
            assert fetched
            fetched.clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tempfile, "tempdir", str(tmp_path))  # So that a relative name would be found.
                for name, playlist in playlists.items():
                    for prefix in b"", b"ID3\3\0\0\0\0\0\0":
                        assert code(served.post(prefix + playlist.encode(), name)) == (400, "invalid_audio")
                for name in address, str(tmp_path / "secret.ts"), f"concat:{tmp_path / 'secret.ts'}":
                    assert code(served.post(name.encode(), name)) == (400, "invalid_audio")
        finally:
            own.shutdown()
    assert not fetched


def test_the_key_is_needed_on_every_protocol(start, audio):
    running = start(key=KEY)
    for wrong in None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é".encode():
        headers = {"Authorization": wrong} if wrong else {}
        assert code(running.post(audio, headers=headers)) == (401, "invalid_api_key")
    assert running.http.get("/v1/models").status_code == 401
    assert running.post(audio, headers={"Authorization": f"Bearer {KEY}"}).status_code == 200
    assert running.http.get("/health").status_code == running.http.get("/").status_code == 200

    for wrong in None, ["keel", "key.00"], ["keel", "key.0"]:
        with pytest.raises(InvalidStatus, match="401"):
            connect(running.stream_url, subprotocols=wrong, proxy=None)
    by_header = {"additional_headers": {"Authorization": f"Bearer {KEY}"}}
    for right in by_header, {"subprotocols": ["keel", f"key.{KEY.encode().hex()}"]}:
        with connect(running.stream_url, proxy=None, **right) as stream:
            assert "ready" in stream.recv()

    for wrong in b"", framed(b"other"):
        assert paddle(running, wrong + framed(bytes(64_000))).startswith("error: 401")
    assert not paddle(running, framed(KEY.encode()) + framed(bytes(64_000))).startswith("error")


def test_other_origins_and_rebound_names_are_refused(start, audio):
    running = start(hosts=["ASR.example"])
    for origin in "http://other.example", "null", f"http://127.0.0.1:{running.paddle_port}":
        reply = running.post(audio, headers={"Origin": origin})
        assert code(reply) == (403, "origin_not_allowed") and "access-control-allow-origin" not in reply.headers
        with pytest.raises(InvalidStatus, match="403"):
            connect(running.stream_url, origin=origin, proxy=None)
    for host in "other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "":
        rebound = {"Host": host, "Origin": f"http://{host}"}
        assert code(running.post(audio, headers=rebound)) == (403, "host_not_allowed")
    with running.connect() as connection, pytest.raises(InvalidStatus, match="403"):
        connect("ws://other.example/v1/stream", sock=connection, origin="http://other.example")
    for host in "localhost:9", "[::1]:8000", "asr.example":
        assert running.post(audio, headers={"Host": host, "Origin": f"https://{host}"}).status_code == 200


@pytest.mark.parametrize(("address", "key", "warns"), [("0.0.0.0", None, 1), ("0.0.0.0", KEY, 0), ("::1", None, 0)])
def test_an_open_address_with_no_key_is_warned_of(caplog, address, key, warns):
    class Listener:
        def getsockname(self):
            return address, 8000

    Access(key).warn_if_open(Listener())
    assert caplog.text.count("has no key") == warns


def test_paddles_protocol_gives_the_text_of_its_pcm(served, hybrid):
    samples = (speech(2) * 2**31).astype("<i4")
    for running in served, hybrid:
        with running.connect(framed(samples.tobytes()), running.paddle_port) as connection:
            assert read_all(connection).decode() == running.model.transcribe(samples) != ""
    assert "bytes short" in paddle(served, framed(samples.tobytes())[:999])
    assert "no whole number" in paddle(served, framed(bytes(7)))
    assert "empty" in paddle(served, framed(b""))
    assert paddle(served, b"POST / HTTP/1.1\r\n\r\n").startswith("error: 413")  # As another site's page would send.
