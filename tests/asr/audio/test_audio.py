import io
import os
import sys
import tarfile
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asr.audio.files import Clip, measure, read_audio, read_clip
from common.io.errors import BadFile

FORMS = [
    *(("WAV", width) for width in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
    *((container, None) for container in ("WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "MP3")),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
]


def chirp(rate, seconds=2.0):
    """No stretch of it is like another, so a wrong offset or rate shows."""
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * (200 + 100 * time) * time)


def encoded(samples, rate=16000, container="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, format=container, subtype=subtype)
    return file.getvalue()


def error(got, expected):
    assert got.dtype == np.float32 and got.shape == expected.shape
    return np.sqrt(np.mean((got - expected) ** 2))


def fault(clip):
    """The kind of fault, on which the scan and the training reader must agree."""
    with pytest.raises(BadFile) as scanned:
        measure(clip)
    with pytest.raises(BadFile) as read:
        read_clip(clip, 16000)
    assert str(scanned.value) == str(read.value)
    return read.value.kind


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("audio") / "any name.raw"


@pytest.mark.parametrize(("container", "subtype"), FORMS)
def test_each_form_is_read_whole_and_in_part_and_is_refused_when_cut(path, container, subtype):
    content = encoded(np.stack([1.5 * chirp(48000), 0.5 * chirp(48000)], axis=1), 48000, container, subtype)
    path.write_bytes(content)
    assert error(read_audio(str(path), 16000), chirp(16000)) < 0.03
    assert error(read_audio(str(path), 16000, 0.75, 0.5), chirp(16000)[12000:20000]) < 0.03
    assert measure(Clip(str(path)))[:2] == (2.0, 48000)
    path.write_bytes(content[:-200])
    assert fault(Clip(str(path))) == "truncated audio"


def test_samples_equal_the_standard_librarys(real_data):
    file = str(real_data / "forms/kaldi-wenet/aishell-BAC009S0724W0121.wav")
    with wave.open(file) as plain:
        expected = np.frombuffer(plain.readframes(plain.getnframes()), "<i2") / 32768
    with ThreadPoolExecutor(4) as threads:
        assert all(error(got, expected) == 0 for got in threads.map(read_audio, [file] * 8, [16000] * 8))


def test_sphere_equals_the_same_recording_as_flac(real_data):
    sphere = measure(Clip(str(real_data / "forms/sphere/an406-fcaw-b.sph")))
    assert sphere == measure(Clip(str(real_data / "an4/wav/an4test_clstk/fcaw/an406-fcaw-b.flac")))
    assert sphere.seconds == 4.0


def test_an_mp3_read_in_segments_or_blocks_has_no_seams(path, monkeypatch):
    path.write_bytes(encoded(chirp(16000, 6), container="MP3"))
    whole = read_audio(str(path), 16000)
    assert error(read_audio(str(path), 16000, 4.0), whole[64000:]) < 1e-6
    monkeypatch.setattr("asr.audio.files._BLOCK_SAMPLES", 1000)
    assert error(read_audio(str(path), 16000), whole) == 0


def test_an_mp3_whose_length_is_guessed_short_is_refused(path):
    loud_then_quiet = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 8000), np.zeros(160000)])
    content = encoded(loud_then_quiet, container="MP3")
    path.write_bytes(content[content.index(content[:2], 100) :])  # Without the frame that states the length.
    assert soundfile.info(io.BytesIO(path.read_bytes())).duration < 10
    assert fault(Clip(str(path))) == "unreadable file"


def test_a_wav_written_to_a_pipe_is_not_truncated(path):
    content = encoded(chirp(16000))
    path.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert measure(Clip(str(path))).seconds == 2


def test_many_tags_do_not_hide_truncation(path):
    content, tags = encoded(chirp(16000)), b"JUNK\4\0\0\0...." * 300
    size = (len(content) + len(tags) - 8).to_bytes(4, "little")
    path.write_bytes(b"RIFF" + size + content[8:36] + tags + content[36:-999])
    assert fault(Clip(str(path))) == "truncated audio"


@pytest.mark.parametrize(
    ("content", "clip", "kind"),
    [
        (b"", {}, "empty audio"),
        (encoded(np.zeros(0)), {}, "empty audio"),
        (b"<html>Not found</html>", {}, "not audio"),
        (encoded(np.array([0, np.nan, 0]), subtype="FLOAT"), {}, "NaN audio"),
        (encoded(np.array([0, np.inf, 0]), subtype="FLOAT"), {}, "NaN audio"),
        (encoded(np.zeros(3_601_000, np.int16), rate=1000), {}, "over the length limit"),
        (encoded(np.zeros(3000), rate=1), {}, "impossible sample rate"),
        (encoded(np.zeros(3000), rate=2_000_000_000), {}, "impossible sample rate"),
        (encoded(chirp(16000)), {"offset": 2.0}, "segment past the end"),
        (encoded(chirp(16000)), {"offset": 1.0, "duration": 1.6}, "segment past the end"),
        (encoded(chirp(16000)), {"channel": 1}, "missing channel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_told_apart(path, content, clip, kind):
    path.write_bytes(content)
    assert fault(Clip(str(path), **clip)) == kind


def test_odd_paths_are_faults_and_are_never_run(tmp_path):
    assert fault(Clip(str(tmp_path))) == "not audio"
    assert fault(Clip("a\0b")) == "unreadable file"
    assert fault(Clip(f"touch {tmp_path}/ran |")) == "missing file"
    assert not (tmp_path / "ran").exists()


def test_a_rounded_end_and_a_single_sample_are_read(path):
    path.write_bytes(encoded(chirp(16000)))
    assert len(read_audio(str(path), 16000, 1.0, 1.01)) == 16000
    path.write_bytes(encoded(np.array([0.5]), 48000))
    assert len(read_audio(str(path), 16000)) == 1


SAMPLES = [encoded(chirp(8000, 0.1), 8000, container) for container in ("WAV", "FLAC", "NIST", "OGG")]


@given(st.sampled_from(SAMPLES), st.integers(0, 99), st.binary(min_size=1, max_size=4), st.integers(1, 5000))
def test_a_damaged_header_gives_a_fault_or_finite_samples(path, content, at, damage, size):
    path.write_bytes((content[:at] + damage + content[at + len(damage) :])[:size])
    try:
        assert np.isfinite(measure(Clip(str(path))).peak)
    except BadFile as found:
        assert found.file == str(path)


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def test_tar_members_are_read_in_place_until_the_archive_is_cut(tmp_path):
    archive, long_name = tmp_path / "#1.tar", "é" * 90 + "#2.flac"
    write_tar(archive, {"./a.wav": encoded(chirp(16000)), long_name: encoded(-chirp(16000), container="FLAC")})
    assert error(read_audio(f"tar:{archive}#a.wav", 16000, 1.0), chirp(16000)[16000:]) < 1e-4
    assert error(read_audio(f"tar:{archive}#{long_name}", 16000), -chirp(16000)) < 1e-4
    assert fault(Clip(f"tar:{archive}#b.wav")) == "missing file"
    archive.write_bytes(archive.read_bytes()[:70000])
    assert measure(Clip(f"tar:{archive}#a.wav")).seconds == 2
    assert fault(Clip(f"tar:{archive}#{long_name}")) == "truncated audio"
    write_tar(archive, {"a.wav": encoded(chirp(16000))}, "w:gz")
    assert fault(Clip(f"tar:{archive}#a.wav")) == "unreadable archive"


def test_a_command_is_outside_the_jobs_process_group():
    command = f"{sys.executable} -c 'import os; exit(3 + (os.getpgrp() != {os.getpgrp()}))'"
    with pytest.raises(BadFile, match="status 4"):
        measure(Clip(command, command=True))


@pytest.mark.parametrize(
    ("command", "message"), [("echo lost >&2 | cat", "printed no audio: lost"), ("sleep 60 | cat", "ran for over")]
)
def test_a_pipeline_that_fails_says_why(monkeypatch, command, message):
    monkeypatch.setattr("asr.audio.opening._COMMAND_SECONDS", 1)
    with pytest.raises(BadFile, match=message):
        measure(Clip(command, command=True))
