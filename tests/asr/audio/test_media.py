"""What FFmpeg decodes, against the signal that was encoded."""

import http.server
import threading
from fractions import Fraction

import av
import numpy as np
import pytest

from asr.audio.files import Clip, measure, read_audio, read_clip, stream_clip, survey
from common.io.errors import BadFile
from tests.asr.audio.test_audio import chirp, encoded, error, fault

RATE = 48000
SECONDS = 4


def write(path, container, codec, samples, *, video=False, gap_at=None, **options):
    """`samples` is (channels, time), or None for no sound. With `gap_at`, the timestamps skip a second there."""
    with av.open(str(path), "w", format=container, options=options) as file:
        picture = file.add_stream("libvpx" if container == "webm" else "mpeg4", rate=1) if video else None
        if video:
            picture.width = picture.height = 16
        if samples is not None:
            sound = file.add_stream(codec, rate=RATE, layout=["mono", "stereo"][len(samples) - 1])
            sound.bit_rate = 128_000
        for _ in range((SECONDS + 2) * video):
            file.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        if video:
            file.mux(picture.encode())
        if samples is not None:
            frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", sound.layout.name)
            frame.sample_rate = RATE
            frame.time_base = Fraction(1, RATE)
            frame.pts = 0
            for packet in [*sound.encode(frame), *sound.encode()]:
                if gap_at and packet.pts * packet.time_base >= gap_at:
                    packet.pts = packet.dts = packet.pts + round(1 / packet.time_base)
                file.mux(packet)
    return str(path)


@pytest.mark.parametrize(
    ("container", "codec", "options", "delay", "states_length"),
    [
        ("ipod", "aac", {}, 0, True),
        ("ipod", "alac", {"movflags": "faststart"}, 0, True),
        ("mp4", "aac", {"video": True, "movflags": "faststart"}, 0, True),
        ("webm", "libopus", {}, 0, True),
        ("webm", "libopus", {"video": True}, 0, True),
        ("webm", "libopus", {"live": "1"}, 0, False),  # As a browser records it: with no length and no index.
        ("adts", "aac", {}, 1024, False),
        ("mpegts", "aac", {}, 1024, False),
    ],
)
def test_each_form_is_read_whole_and_in_part(tmp_path, container, codec, options, delay, states_length):
    signal = chirp(RATE, SECONDS)
    path = write(tmp_path / "any name.wav", container, codec, np.stack([1.5 * signal, 0.5 * signal]), **options)
    whole = read_audio(path, RATE)
    assert error(whole[delay:][: len(signal)], signal) < 0.04
    assert measure(Clip(path))[:2] == (pytest.approx(SECONDS, abs=0.05), RATE)
    assert error(np.concatenate(list(stream_clip(Clip(path), RATE))), whole) == 0

    right = read_clip(Clip(path, channel=1), RATE)
    assert error(right[delay:][: len(signal)], 0.5 * signal) < 0.04
    for offset in 0.5, 3.0:
        part = read_clip(Clip(path, offset, 0.5, channel=1), RATE)
        start = round(offset * RATE)
        shifts = range(-48, 49) if container == "webm" else [0]  # Its timestamps are in whole milliseconds.
        assert min(error(part, right[start + shift :][: RATE // 2]) for shift in shifts) < 0.005
    assert fault(Clip(path, 4.5)) == fault(Clip(path, 60, 1)) == fault(Clip(path, 3, 2)) == "segment past the end"

    if states_length:
        content = (tmp_path / "any name.wav").read_bytes()
        (tmp_path / "any name.wav").write_bytes(content[: len(content) * 3 // 4])
        with pytest.raises(BadFile, match=r"truncated|index is missing"):
            measure(Clip(path))


def test_wma_is_read_whole_and_in_part(tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * np.cumsum(np.repeat([400, 900], RATE)) / RATE)
    path = write(tmp_path / "a.wma", "asf", "wmav2", np.concatenate([tone, tone])[None])
    assert measure(Clip(path)).seconds == pytest.approx(4, abs=0.1)
    for offset, hertz in (0.25, 400), (3.25, 900):
        assert np.abs(np.fft.rfft(read_clip(Clip(path, offset, 0.5), RATE))).argmax() * 2 == hertz


def test_amr_lasts_as_long_as_its_frames(tmp_path):
    frame = b"\x3c" + bytes(range(31))  # 20 ms at 12.2 kbit/s. PyAV has no encoder.
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + 200 * frame)
    assert measure(Clip(str(tmp_path / "a.amr")))[:2] == (4, 8000)
    part = read_clip(Clip(str(tmp_path / "a.amr"), 3, 0.5), 8000)
    assert len(part) == 4000 and part.any()


def test_a_gap_in_the_timestamps_is_silence_so_that_later_times_hold(tmp_path):
    path = write(tmp_path / "call.webm", "webm", "libopus", chirp(RATE, 2)[None], gap_at=1)
    samples = read_audio(path, RATE)
    assert len(samples) / RATE == pytest.approx(3, abs=0.01)
    assert not samples[round(1.1 * RATE) : round(1.9 * RATE)].any() and samples[round(2.1 * RATE) :].std() > 0.3


def test_a_video_with_no_sound_says_so(tmp_path):
    with pytest.raises(BadFile, match="no sound track"):
        measure(Clip(write(tmp_path / "film.mp4", "mp4", None, None, video=True)))


@pytest.mark.parametrize("riff_size", [0, 36])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_wav_whose_sizes_are_zero_has_the_samples_of_a_sound_one(tmp_path, riff_size, subtype):
    content = encoded(chirp(16000, 3), subtype=subtype)
    size_at = content.index(b"data") + 4
    (tmp_path / "sound.wav").write_bytes(content)
    zeroed = b"RIFF" + riff_size.to_bytes(4, "little") + content[8:size_at] + bytes(4) + content[size_at + 4 :]
    (tmp_path / "zero.wav").write_bytes(zeroed)
    for span in (), (2.5, 0.25):
        assert measure(Clip(str(tmp_path / "zero.wav"), *span)) == measure(Clip(str(tmp_path / "sound.wav"), *span))


def test_the_tags_of_an_empty_wav_are_not_taken_for_samples(tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded(np.zeros(0)) + b"LIST\4\0\0\0INFO")
    assert fault(Clip(str(tmp_path / "a.wav"))) == "empty audio"


@pytest.mark.parametrize(("gain", "cancels"), [(-1, True), (-0.6, True), (0, False), (1, False)])
def test_channels_that_cancel_are_noticed(tmp_path, caplog, gain, cancels):
    (tmp_path / "a.wav").write_bytes(encoded(np.stack([chirp(16000), gain * chirp(16000)], axis=1)))
    clip = Clip(str(tmp_path / "a.wav"))
    assert survey(clip)[1] == cancels and not survey(clip._replace(channel=0))[1]
    list(stream_clip(clip, 16000))
    assert ("--channel=0" in caplog.text) == cancels


def test_a_playlist_never_has_a_file_or_an_address_opened(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    write(tmp_path / "part.ts", "mpegts", "aac", chirp(RATE, 0.5)[None])
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        playlists = {
            "local.m3u8": hls.format(tmp_path / "part.ts"),
            "remote.m3u8": hls.format(f"http://127.0.0.1:{server.server_port}/part.ts"),
            "script.m4a": "ffconcat version 1.0\nfile part.ts\n",
        }
        try:
            for name, content in playlists.items():
                (tmp_path / name).write_text(content)
                with pytest.raises(BadFile, match="it is a playlist"):
                    measure(Clip(str(tmp_path / name)))
        finally:
            server.shutdown()
    assert not requests
