"""Audio from a pipe, against soundfile's reading of the same bytes."""

import io
import os
import struct

import numpy as np
import pytest
import soundfile

from asr.audio.files import read_clip
from asr.audio.piped import Pcm, open_pipe
from common.io.errors import BadFile

STEREO = np.random.default_rng(0).integers(-30_000, 30_000, (5000, 2), np.int16)


def encoded(samples=STEREO, kind="WAV", subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, 8000, subtype, format=kind)
    return file.getvalue()


def with_sizes(wav, size):
    """As a recorder that can't go back writes its header."""
    return wav[:4] + struct.pack("<I", min(size + 36, 2**32 - 1)) + wav[8:40] + struct.pack("<I", size) + wav[44:]


def read(data, raw_rate=None, channel=None):
    with open_pipe(io.BytesIO(data), raw_rate, channel) as audio:
        return audio.read_all(8000) if isinstance(audio, Pcm) else read_clip(audio, 8000)


FORMS = {
    "wav": encoded(),
    "a tag after the samples": encoded() + b"LIST\x04\0\0\0INFO",
    "a tag before the samples": with_sizes(encoded(), 0xFFFFFFFF).replace(b"data", b"LIST\x04\0\0\0INFOdata", 1),
    "24 bits": encoded(subtype="PCM_24"),
    "flac": encoded(kind="FLAC"),
    **{
        f"a size of {size:x}": with_sizes(encoded(), size)
        for size in (0, 0x7F000000, 0x7FFFF000, 0x80000000, 0xFFFFFFFF)
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_samples(form):
    np.testing.assert_array_equal(read(FORMS[form]), (STEREO / 32768).mean(1))
    np.testing.assert_array_equal(read(FORMS[form], channel=1), STEREO[:, 1] / 32768)


def test_channels_that_cancel_are_warned_of(caplog):
    read(encoded())
    assert not caplog.text
    read(encoded(STEREO[:, :1] * np.int16([1, -1])))
    assert "opposite phase" in caplog.text


@pytest.mark.parametrize("raw", [False, True])
def test_samples_are_given_before_the_pipe_closes_though_one_is_split(raw):
    mono = STEREO[:, 0]
    header = b"" if raw else with_sizes(encoded(mono), 0x80000000)[:44]
    data = mono.tobytes()
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as pipe, os.fdopen(writer, "wb", buffering=0) as source:
        source.write(header + data[:101])
        with open_pipe(pipe, 8000 if raw else None) as audio:
            first = next(audio.blocks)
            source.write(data[101:])
            source.close()
            assert len(first) == 50
            np.testing.assert_array_equal(np.concatenate([first, *audio.blocks]), mono / 32768)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", {}, "empty"),
        (b"", {"raw_rate": 8000}, "empty"),
        (encoded()[:-100], {}, "truncated"),
        (encoded(), {"channel": 2}, "no channel 2"),
        (encoded(kind="FLAC"), {"raw_rate": 8000}, "Leave out --sample_rate"),
        (b"\0\0\0\x20ftypM4A " + bytes(99), {"raw_rate": 8000}, "Leave out --sample_rate"),
        (bytes(4000), {}, "add --sample_rate"),
    ],
    ids=range(7),
)
def test_faults_name_standard_input(data, options, message):
    with pytest.raises(BadFile, match=message) as caught:
        read(data, **options)
    assert caught.value.file == "-"
