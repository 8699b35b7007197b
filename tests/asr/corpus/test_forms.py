"""One corpus, written in many forms, gives the same examples. What is unclear is refused with a flag that works."""

import csv
import importlib.util
import io
import json
import re
import shlex
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from asr.corpus import read_corpus
from asr.corpus.untranscribed import read_untranscribed
from common.io.errors import BadFile, Refusal

RATE = 8000
SOUNDS = np.random.default_rng(0).integers(-9000, 9000, (4, RATE // 4)).astype(np.int16)
A = "enter six two four"
B = "five five three five"

WORDS = st.sampled_from(["enter", "six", "don't", "été", "yes,", "no;", 'a"b', "два", "wav"])
SENTENCES = st.lists(WORDS, min_size=3, max_size=6).map(" ".join)
SPEAKERS = st.sampled_from(
    [["ann", "bob"], ["Ann Lee", "Bo Li"], ["17", "203"], ["speaker 1", "speaker 2"], ["张三", "李四"]]
)
CORPORA = st.builds(
    lambda texts, speakers: [(n, text, speakers[n % 2]) for n, text in enumerate(texts)],
    st.lists(SENTENCES, min_size=2, max_size=4),
    SPEAKERS,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """wavs/cN.wav are the clips, long.wav is them in turn, and call.wav has the odd ones on its second channel."""
    folder = tmp_path_factory.mktemp("forms")
    (folder / "wavs").mkdir()
    (folder / "txt").mkdir()
    call = np.zeros((*SOUNDS.shape, 2), np.int16)
    for n, sound in enumerate(SOUNDS):
        soundfile.write(folder / f"wavs/c{n}.wav", sound, RATE)
        call[n, :, n % 2] = sound
        call[n, :, 1 - n % 2] = sound[::-1]
    soundfile.write(folder / "long.wav", SOUNDS.ravel(), RATE)
    soundfile.write(folder / "call.wav", call.reshape(-1, 2), RATE)
    return folder


def table(folder, rows, delimiter=",", name="list.csv"):
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows(rows)
    (folder / name).write_text(content.getvalue(), "utf-8")
    return str(folder / name)


def json_lines(folder, records):
    (folder / "list.jsonl").write_text("\n".join(map(json.dumps, records)))
    return str(folder / "list.jsonl")


def parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=3)
    return str(path)


def examples(manifest, **options):
    """(which of the sounds it is, text, speaker) for each utterance, or its fault."""
    found = []
    for one in read_corpus(manifest, **options):
        if one.fault:
            found.append(one.fault.kind)
        else:
            samples = one.read(RATE) * 2**15
            sound = next((n for n, sound in enumerate(SOUNDS) if np.array_equal(samples, sound)), None)
            found.append((sound, one.text, one.speaker))
    return found


def advised(message, which=0):
    return shlex.split(re.findall(r"--columns=(?:'[^']*'|[\w,=]*\w)", message)[which])[0].removeprefix("--columns=")


@settings(max_examples=100)
@given(
    corpus=CORPORA,
    order=st.permutations(range(4)),
    delimiter=st.sampled_from("|\t,;"),
    audio=st.sampled_from(["wavs/c{}.wav", "c{}", "c{}.wav", "wavs\\c{}.wav", "$data_root/wavs/c{}.wav"]),
    more=st.sampled_from(["", "0.25", "c{}"]),
    in_files=st.booleans(),
    top=st.sampled_from([[], [["My corpus"]], [[], ["Recorded in May", "", "", ""]]]),
)
def test_a_list_with_no_header_in_any_order(folder, corpus, order, delimiter, audio, more, in_files, top):
    assume(not (more == "0.25" and corpus[0][2].isdigit()))  # Two columns of numbers could be times, and are refused.
    rows = []
    for n, text, speaker in corpus:
        (folder / f"txt/c{n}.txt").write_text(text + "\n", "utf-8")
        cells = [
            audio.format(n),
            f"txt/c{n}.txt" if in_files else text,
            speaker,
            "" if audio == more else more.format(n),
        ]
        rows.append([cells[place] for place in order])
    manifest = table(folder, top + rows, delimiter)
    assert examples(manifest) == corpus
    assert examples(manifest, columns=",".join(["audio", "text", "speaker", "_"][place] for place in order)) == corpus


SELECTIONS = [
    lambda n: {"wav": f"wavs/c{n}.wav"},
    lambda n: {"wav": f"wavs/c{n}.wav", "channel": 1, "start": "", "end": ""},
    lambda n: {"wav": "long.wav", "offset": n / 4, "duration": 0.25},
    lambda n: {"wav": "long.wav", "start": 2000 * n, "stop": 2000 * n + 2000, "duration": 0.25},
    lambda n: {"wav": "long.wav", "start": 250 * n, "end": 250 * n + 250, "duration": 0.25},
    lambda n: {"wav": "long.wav", "start_sample": 2000 * n, "end_sample": 2000 * n + 2000},
    lambda n: {"wav": "long.wav", "offset_ms": 250 * n, "duration_ms": 250},
    lambda n: {"wav": "long.wav", "Start (s)": n / 4, "End (s)": n / 4 + 0.25, "offsets": 7},
    lambda n: {"wav": "long.wav", "startTime": f"00:00:{n / 4:06.3f}", "endTime": f"0:{n / 4 + 0.25:05.2f}"},
    lambda n: {"wav": "call.wav", "channel": n % 2, "start": n / 4, "end": n / 4 + 0.25},
    lambda n: {"wav": "call.wav", "Channel": "AB"[n % 2], "start": n / 4, "duration": 0.25},
    lambda n: {"wav": "call.wav", "channel_selector": ["left", "right"][n % 2], "start": n / 4, "duration": 0.25},
]


@pytest.mark.parametrize("selection", SELECTIONS)
@settings(max_examples=4)
@given(corpus=CORPORA, key=st.sampled_from(["text", "wrd", "Sentence"]))
def test_named_fields_in_json_a_table_and_parquet(folder, selection, corpus, key):
    records = [{"ID": f"u{n}", **selection(n), "spk_id": speaker, key: text} for n, text, speaker in corpus]
    assert examples(json_lines(folder, records)) == corpus
    assert examples(table(folder, [records[0], *(record.values() for record in records)])) == corpus
    assert examples(parquet(folder / "list.parquet", records)) == corpus


EMBEDDINGS = [
    lambda n, content: {"file": "/gone/c.wav", "audio": {"bytes": content, "path": f"c{n}.wav"}},
    lambda n, content: {"speech / mic": {"bytes": content, "path": None}},
    lambda n, content: {"audio": content},
    lambda n, content: {"audio": {"array": (SOUNDS[n] / 2**15).tolist(), "sampling_rate": RATE}},
]


@pytest.mark.parametrize("embedding", EMBEDDINGS)
def test_parquet_shards_with_embedded_audio(folder, tmp_path, embedding):
    corpus = [(n, f"{A} {n}", str(n % 2)) for n in range(4)]
    records = [
        embedding(n, (folder / f"wavs/c{n}.wav").read_bytes()) | {"transcription": text, "speaker_id": int(speaker)}
        for n, text, speaker in corpus
    ]
    (tmp_path / "data").mkdir()
    (tmp_path / "dataset_info.json").write_text("{}")
    parquet(tmp_path / "data/train-00000-of-00002.parquet", records[:1])
    parquet(tmp_path / "data/train-00001-of-00002.parquet", records[1:])
    assert examples(str(tmp_path)) == corpus
    assert len(read_untranscribed(str(tmp_path))) == 4

    parquet(tmp_path / "data/test-00000-of-00001.parquet", records[:1])
    with pytest.raises(Refusal, match="holds 2 lists") as refused:
        read_corpus(str(tmp_path))
    assert examples(str(refused.value).split()[-1]) == corpus


def test_parquet_whose_names_repeat(folder):
    def read(names):
        pyarrow.parquet.write_table(pyarrow.table([["wavs/c0.wav"], [A], [B], [B]], names), folder / "twice.parquet")
        return examples(str(folder / "twice.parquet"))

    assert read(["wav", "text", "", ""]) == [(0, A, "")]
    with pytest.raises(Refusal, match="two columns named text"):
        read(["wav", "text", "text", "note"])


def test_parquet_that_is_unclear_cut_or_lacks_its_library(folder, tmp_path, monkeypatch):
    content = (folder / "wavs/c0.wav").read_bytes()
    path = parquet(tmp_path / "a.parquet", [{"audio": {"bytes": one}, "caption": A} for one in (content, None)])
    with pytest.raises(Refusal, match=r"no text column. Add --columns=text=NAME, with one of: audio, caption"):
        read_corpus(path)
    whole, empty = read_corpus(path, columns="text=caption")
    assert whole.text == A and len(whole.read(RATE)) == 2000
    with pytest.raises(BadFile, match="holds no audio"):
        empty.read(RATE)
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(Refusal, match="not a whole Parquet file"):
        read_corpus(path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match=r"\[parquet]"):
        read_corpus(path)


@settings(max_examples=20)
@given(CORPORA, st.sampled_from(["fairseq", "ids", "paths"]))
def test_transcripts_in_a_file_beside_the_list(folder, tmp_path_factory, corpus, form):
    here = tmp_path_factory.mktemp("beside")
    lines = [text for _, text, _ in corpus]
    rows = [[f"{folder}/wavs/c{n}.wav"] for n, _, _ in corpus]
    if form == "fairseq":
        rows = [[f"{folder}/wavs"], *([f"c{n}.wav", 2000] for n, _, _ in corpus)]
    if form == "ids":
        lines = [f"c{n} {text}" for n, text, _ in reversed(corpus)]
    companion = here / ("train.wrd" if form == "fairseq" else "train.txt")
    companion.write_text("\n".join(lines), "utf-8")
    manifest = table(here, rows, "\t", "train.tsv")
    assert examples(manifest) == [(n, text, "") for n, text, _ in corpus]

    companion.write_text("\n".join(lines[:-1]), "utf-8")
    if form == "ids":
        assert examples(manifest)[0] == "no transcript"
    else:
        with pytest.raises(Refusal, match="can't be paired"):
            read_corpus(manifest)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"c0|{A}\nc1|{B}", [(0, A, ""), (1, B, "")]),
        (
            "c0|In 1455 he|In fourteen fifty-five he\nc1|Yes.|Yes.",
            [(0, "In fourteen fifty-five he", ""), (1, "Yes.", "")],
        ),
        (f"c0||{A}\nc1||{B}", [(0, A, ""), (1, B, "")]),
        (f"wavs/c0.wav|ann|EN|{A}\nwavs/c1.wav|bob|EN|{B}", [(0, A, "ann"), (1, B, "bob")]),
        (f"clip,caption,mood\nwavs/c0.wav,{A},calm\nwavs/c1.wav,{B},sad", [(0, A, ""), (1, B, "")]),
        (f"id|text\nc0|{A}\nc1|{B}", [(0, A, ""), (1, B, "")]),
        (
            "wavs/c0.wav,txt/lost.txt\nwavs/c1.wav,open my notes.txt",
            ["unreadable transcript", (1, "open my notes.txt", "")],
        ),
        (f"wav,start,end,text\nlong.wav,0,0.25,{A}\nlong.wav,,0.5,{B}", [(0, A, ""), "bad time"]),
        (f"wav,duration,start,stop,text\nlong.wav,0.25,0,2.000,{A}", ["bad time"]),
        (f"wavs/c0.wav,{A},2.5E-01\nwavs/c1.wav,{B},2.5E-01", [(0, A, ""), (1, B, "")]),
        (f"wav,start,end,text\nlong.wav,0,0.25,{A}\nlong.wav,,,{B}", [(0, A, ""), "empty field"]),
        (f"wav,start,end,text\nlong.wav,0,,{A}\nlong.wav,0.25,0.5,{B}", ["empty field", (1, B, "")]),
        (f"wav,start,end,text\nlong.wav,0,0.25,{A}\nlong.wav,0.75,,{B}", [(0, A, ""), (3, B, "")]),
        (f"wav,start,end,text\nwavs/c0.wav,,,{A}\nwavs/c0.wav,,,{A}", [(0, A, "")] * 2),
        (f"wav,start,end,text\nwavs/c0.wav,7,7.25,{A}\nwavs/c1.wav,9,9.25,{B}", [(0, A, ""), (1, B, "")]),
        ("wavs/c0.wav,007\nwavs/c1.wav,12", [(0, "007", ""), (1, "12", "")]),
        ("c0|7|seven\nc1|8|eight\nc2|7|seven", [(0, "seven", ""), (1, "eight", ""), (2, "seven", "")]),
        ("wavs/c0.wav,7,\nwavs/c1.wav,12,", [(0, "7", ""), (1, "12", "")]),
        ("c0|1 2 3|one two three", [(0, "one two three", "")]),
        ("c0|Dr. Li paid $5.|Doctor Li paid five dollars.", [(0, "Doctor Li paid five dollars.", "")]),
        ("c0|我有3个苹果|我有三个苹果", [(0, "我有三个苹果", "")]),
        (f"wav,channel,start,end,text\ncall.wav,0,0,0.25,{A}\ncall.wav,,0.25,0.5,{B}", [(0, A, ""), "empty field"]),
    ],
)
def test_worked_cases(folder, content, expected):
    (folder / "case.csv").write_text(content)
    assert examples(str(folder / "case.csv")) == expected


@pytest.mark.parametrize(
    ("content", "cause", "expected"),
    [
        (f"c0|{A}|en ter siks\nc1|{B}|faiv faiv", "several columns could be the transcript", (1, B, "")),
        ("wavs/c0.wav|jo|yes\nwavs/c1.wav|al|stop", "no column is plainly", (1, "stop", "al")),
        ("wavs/c0.wav|Jo Li|affirmative\nwavs/c1.wav|Al Wu|negative", "no column is plainly", (1, "negative", "Al Wu")),
        ("c0|john smith|yes\nc1|mary jones|no\nc2|john smith|stop", "no column is plainly", (1, "no", "")),
        ("c0|欧阳娜娜|你好\nc1|司马相如|再见\nc2|欧阳娜娜|谢谢", "no column is plainly", (1, "再见", "")),
        ("c0|Jo de Wit|affirmative\nc1|Al de Wit|negative", "no column is plainly", (1, "negative", "Al de Wit")),
        ("c0|Annabel|yes\nc1|Annabel|no", "no column is plainly", (1, "no", "Annabel")),
        ("wavs/c0.wav,2000\nwavs/c1.wav,2000", "no column of transcripts", (1, "2000", "")),
        ("wavs/c0.wav,c0\nwavs/c1.wav,c1", "no column of transcripts", (1, "c1", "")),
        (f"long.wav,0,0.25,{A}\nlong.wav,0.25,0.5,{B}", "times of segments", (1, B, "")),
        (f"wav,t0,t1,words\nlong.wav,0,0.25,{A}\nlong.wav,0.25,0.5,{B}", "times of segments", (1, B, "")),
        (f"call.wav,0,0,0.25,{A}\ncall.wav,1,0.25,0.5,{B}", "times of segments", (1, B, "")),
        (f"c0|ann|calm|{A}\nc1|bob|sad|{B}", "could be the speaker", (1, B, "bob")),
        (f"wav,channel,start,end,text\ncall.wav,1,0,0.25,{A}\ncall.wav,2,0.25,0.5,{B}", "counts from 1", (1, B, "")),
    ],
)
def test_what_is_unclear_is_refused_with_a_flag_that_then_works(folder, content, cause, expected):
    (folder / "case.csv").write_text(content)
    with pytest.raises(Refusal, match=cause) as refused:
        read_corpus(str(folder / "case.csv"))
    assert examples(str(folder / "case.csv"), columns=advised(str(refused.value)))[1] == expected


@pytest.mark.parametrize(
    ("record", "columns", "which"),
    [
        ({"wav": "long.wav", "start": 2000, "stop": 4000, "text": B}, "", 0),
        ({"wav": "long.wav", "start": 250, "stop": 500, "text": B}, "", 1),
        ({"wav": "long.wav", "start_frame": 2000, "end_frame": 4000, "text": B}, "", 0),
        ({"clip": "long.wav", "from": 2000, "to": 4000, "said": B}, "audio=clip,start=from,end=to,text=said", 0),
    ],
)
def test_times_in_an_unstated_unit_get_a_flag_that_then_works(folder, record, columns, which):
    lists = [(json_lines(folder, [record]), columns), (table(folder, [record.values()]), "audio,start,end,text")]
    for manifest, given_columns in lists:
        (utterance,) = read_corpus(manifest, columns=given_columns)
        assert examples(manifest, columns=advised(utterance.fault.reason, which)) == [(1, B, "")]


@pytest.mark.parametrize("name", ["7", "a", "don't", "नमस्ते"])
def test_a_clip_may_be_named_for_what_it_says_and_lie_in_wav(tmp_path, name):
    (tmp_path / "wav").mkdir()
    soundfile.write(tmp_path / f"wav/{name}.wav", SOUNDS[0], RATE)
    assert examples(table(tmp_path, [[f"{name}.wav", name]])) == [(0, name, "")]


def test_a_run_of_the_first_release_has_the_third_of_three_columns_and_no_speakers(folder):
    for first, second in (A, B), ("yes", "no"):
        manifest = table(folder, [["c0", "ann", first], ["c1", "bob", second]], "|")
        assert examples(manifest, first_release=True) == [(0, first, ""), (1, second, "")]


def test_times_on_a_shared_recording_are_never_taken_for_a_cut_clips(folder):
    manifest = json_lines(folder, [{"wav": "long.wav", "offset": n, "duration": 1, "text": A} for n in (2, 3)])
    assert [one.offset for one in read_corpus(manifest)] == [2, 3]


def test_a_broadcaster_for_each_recording_is_no_channel(tmp_path):
    for n in range(5):
        soundfile.write(tmp_path / f"{n}.wav", np.stack([SOUNDS[0]] * 2, axis=1), RATE)
    records = [{"wav": f"{n}.wav", "channel_id": f"UC{n}", "text": A} for n in range(5)]
    assert examples(json_lines(tmp_path, records)) == [(0, A, "")] * 5
    records.append(records[0] | {"channel_id": "agent"})
    assert examples(json_lines(tmp_path, records)) == ["bad channel"] * 6


def test_times_that_are_dates_get_a_flag_that_skips_them(folder):
    manifest = json_lines(folder, [{"wav": "wavs/c0.wav", "startTime": "2021-03-04T10:00", "text": A}])
    assert examples(manifest, columns=advised(read_corpus(manifest)[0].fault.reason)) == [(0, A, "")]


def test_videos_beside_a_folder_of_clips_are_no_utterances(tmp_path):
    soundfile.write(tmp_path / "a.wav", SOUNDS[0], RATE)
    (tmp_path / "a.txt").write_text(A)
    (tmp_path / "source.mp4").touch()
    assert examples(str(tmp_path)) == [(0, A, "")]


def test_a_channel_that_is_no_number_is_refused_unless_the_audio_has_only_one(folder):
    manifest = json_lines(folder, [{"wav": name, "channel": "BBC", "text": A} for name in ("wavs/c0.wav", "call.wav")])
    mono, stereo = read_corpus(manifest)
    assert not mono.fault and stereo.fault.kind == "bad channel"
    assert not any(one.fault for one in read_corpus(manifest, columns=advised(stereo.fault.reason)))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("audio,txet", "Did you mean text"),
        ("audio,text,text_file", "gives the text twice"),
        ("audio,text=a", "mixes two forms"),
        ("text=caption", "names 'caption', which"),
        ("_,text,speaker", "the role audio"),
        ("audio,text,speaker,_", "4 roles, and .* has 3 columns"),
    ],
)
def test_a_wrong_flag_is_refused(folder, columns, message):
    with pytest.raises(Refusal, match=message):
        read_corpus(table(folder, [["wavs/c0.wav", A, "ann"]]), columns=columns)


def test_columns_overrule_a_header_of_their_own_width_only(folder):
    manifest = table(folder, [["wav", "text", "fixed"], ["wavs/c0.wav", A, B]])
    assert examples(manifest, columns="audio,_,text") == examples(manifest, columns="text=Fixed") == [(0, B, "")]
    assert examples(manifest, columns="text,audio") == [(0, A, "")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"wav": "a.wav", "text": "a", "x": ' + "[" * 33 + "]" * 33 + "}", "nested over 32 deep"),
        ('{"wav": "a.wav", "text": ' + "[" * 900_000, "nested over 32 deep"),
        ('{"text": "' + "a" * 9_000_000, "longer than 1,000,000 characters"),
        ("a.wav" + "," * 900_000 + "b", "at most 1,000"),
        ('{"wav": "' + "a/" * 400_000 + 'a.wav"}', "no text field"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_line_past_a_limit_is_refused_in_little_memory(folder, line, message):
    (folder / "vast").write_text(line)
    tracemalloc.start()
    try:
        said = read_corpus(str(folder / "vast"))[0].fault.reason
    except Refusal as refusal:
        said = str(refusal)
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert message in said and peak < 50e6
