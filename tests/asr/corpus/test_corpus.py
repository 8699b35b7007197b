"""The readers of lists: JSON lines, Lhotse cuts and tables."""

import csv
import gzip
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.audio.files import Clip
from asr.corpus import read_corpus
from common.io.errors import Refusal

TEXTS = st.lists(st.text("ab é中\"',;|\\{}:", min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "sources"]), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


def read(folder, content, name="list"):
    (folder / name).write_text(content, encoding="utf-8", newline="")
    return read_corpus(str(folder / name))


def lines(*records):
    return "\n".join(map(json.dumps, records))


def pairs(utterances):
    return [(u.file.rpartition("/")[2], u.fault.kind if u.fault else u.text) for u in utterances]


@given(
    TEXTS,
    st.sampled_from(
        [
            lambda path, text: {"audio_filepath": path, "duration": 1.5, "text": text},
            lambda path, text: {"key": path, "duration": "1.5", "text": text},
            lambda path, text: {"key": "id", "wav": path, "txt": text},
            lambda path, text: {"file_name": path, "Transcription": text},
            lambda path, text: {"audio": {"path": path, "bytes": None}, "sentence": text},
        ]
    ),
)
def test_each_toolkits_json_keys_give_the_same_utterances(folder, texts, record):
    got = read(folder, lines(*(record(f"a {n}.wav", text) for n, text in enumerate(texts))))
    assert [(u.clip, u.text, u.where) for u in got] == [
        (Clip(f"{folder}/a {n}.wav"), text, f"{folder}/list:{n + 1}") for n, text in enumerate(texts)
    ]


def test_a_duration_selects_audio_only_beside_an_offset(folder):
    times = [{"duration": 2}, {"offset": 0, "duration": 2}, {"offset": 1}, {"start": 1, "end": 3}]
    got = read(folder, lines(*({"wav": "a.wav", "text": 7} | time for time in times)))
    assert [(u.duration, u.offset, u.length) for u in got] == [
        (2, 0, None),
        (0, 0, 2),
        (0, 1, None),
        (0, 1, 2),
    ]
    assert got[0].text == "7"


def test_a_bad_json_line_costs_only_itself(folder):
    good = {"wav": "a.wav", "text": "a"}
    bad = [[1], {"text": "a"}, good | {"text": None}, good | {"offset": -1}, good | {"duration": "1 s"}]
    got = read(folder, "\n".join(['{"wav": "a', "[" * 9999, lines(*bad, good)]))
    kinds = ["malformed line"] * 4 + ["no transcript", "bad time", "bad time", "a"]
    assert [kind for _, kind in pairs(got)] == kinds


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(["wav", "text", "offset", "end", "supervisions", "recording"]), JSON))
def test_any_json_object_is_one_entry(folder, record):
    (got,) = read(folder, lines(record))
    assert got.fault or (isinstance(got.text, str) and got.offset >= 0)


def test_lhotse_times_add_up_and_channels_pick_their_source(folder):
    sources = [{"type": "file", "channels": c, "source": f"{len(c)}.wav"} for c in ([0], [1, 2])]
    spoken = [{"start": n, "duration": 0.5, "channel": n, "text": "ab"[n // 2]} for n in (0, 2)]
    cut = {"start": 10, "duration": 3, "supervisions": spoken, "recording": {"sources": sources}}
    sped = cut | {"recording": {"sources": sources, "transforms": [{"name": "Speed"}]}}
    piped = cut | {"recording": {"sources": [{"type": "command", "channels": [0, 2], "source": "cat a"}]}}
    (folder / "cuts.jsonl.gz").write_bytes(gzip.compress(lines(cut, sped, {"tracks": []}, piped).encode()))
    got = read_corpus(str(folder / "cuts.jsonl.gz"))
    assert [u.clip for u in got[:2]] == [
        Clip(f"{folder}/1.wav", 10, 0.5),
        Clip(f"{folder}/2.wav", 12, 0.5, 1),
    ]
    assert [kind for _, kind in pairs(got)] == ["a", "b", *["unusable cut"] * 3, *["command not allowed"] * 2]


def test_a_nemo_tarred_set_finds_each_member_in_its_shard(tmp_path):
    for shard in 0, 1:
        with tarfile.open(tmp_path / f"audio_{shard}.tar", "w") as tar:
            tar.addfile(tarfile.TarInfo("_a.wav"))
    names = [("_a.wav", 1), ("_a-sub1.wav", 0)]
    records = ({"audio_filepath": name, "text": "a", "shard_id": shard} for name, shard in names)
    (tmp_path / "tarred_audio_manifest.json").write_text(lines(*records))
    assert [u.file for u in read_corpus(str(tmp_path))] == [f"tar:{tmp_path}/audio_{n}.tar#_a.wav" for n in (1, 0)]


@settings(max_examples=200)
@given(
    texts=TEXTS,
    broken=st.booleans(),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.permutations(["wav_filename", "Transcript", "DURATION", "notes"]),
    title=st.sampled_from(["", "sep=;\r\n", "My corpus, 2024\r\n\r\n"]),
)
def test_a_table_reads_as_the_csv_module_wrote_it(folder, texts, broken, delimiter, quoting, header, title):
    texts = [text + "\nmore" * broken for text in texts]
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerow(header)
    for n, text in enumerate(texts):
        row = {"wav_filename": f"a {n}.wav", "Transcript": text, "DURATION": "1,5", "notes": ""}
        writer.writerows([[row[name] for name in header], [""] * 4])
    assert [(u.file, u.text.split(), u.duration) for u in read(folder, title + content.getvalue())] == [
        (f"{folder}/a {n}.wav", text.split(), 1.5) for n, text in enumerate(texts)
    ]


@settings(max_examples=200)
@given(TEXTS, st.sampled_from([".mp3", ""]), st.sampled_from(["", "\t2"]))
def test_a_transcripts_own_quotes_never_swallow_a_row(folder, texts, suffix, votes):
    rows = "".join(f"\n{n}{suffix}\t{text}{votes}" for n, text in enumerate(texts))
    got = read(folder, "path\tsentence" + "\tvotes" * bool(votes) + rows)
    assert [(name, text.replace('"', "").strip()) for name, text in pairs(got)] == [
        (f"{n}{suffix}", text.replace('"', "").strip()) for n, text in enumerate(texts)
    ]


def test_an_unquoted_delimiter_never_shortens_a_transcript(folder):
    got = read(folder, "path,text,\na.wav,fine,\nb.wav,yes, please\nc.wav,no, thanks,\nd.wav")
    assert [kind for _, kind in pairs(got)] == ["fine", *["malformed line"] * 3]


def test_a_comma_that_could_mark_thousands_is_not_guessed_at(folder):
    assert read(folder, "path;text;offset\na.wav;a;1,250")[0].offset == 1.25
    assert "offset 1,250 could be" in read(folder, 'path,text,offset\na.wav,a,"1,250"')[0].fault.reason


def test_tables_without_a_header(tmp_path):
    assert pairs(read(tmp_path, "a.wav\tyes, please\nb.wav\tno")) == [
        ("a.wav", "yes, please"),
        ("b.wav", "no"),
    ]
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/LJ1.wav").touch()
    assert pairs(read(tmp_path, 'LJ1|"In 1455|"In fourteen fifty-five')) == [("LJ1.wav", '"In fourteen fifty-five')]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "lists no utterances"),
        ("path,text\n", "lists no utterances"),
        ("path,words\na.wav,b", "no column is plainly the transcript"),
        ("some,words\nand,more", "no header with an audio column"),
        ("path,text,Text\na.wav,b,c", ":1 has two columns named Text"),
        ('[{"wav": "a.wav", "text": "a"}]', "one JSON document"),
    ],
)
def test_what_is_unclear_is_refused_with_the_cause(folder, content, message):
    with pytest.raises(Refusal, match=message):
        read(folder, content)


@pytest.mark.parametrize("times", ["start,stop", "begin,end", "begin_time,end_time", "start_time,stop_time"])
def test_each_name_for_a_segments_ends_selects_it(folder, times):
    [utterance] = read(folder, f"feat,text,{times}\na.wav,hi,0.5,2")
    assert utterance.clip == Clip(str(folder / "a.wav"), 0.5, 1.5)


def test_pairs_may_follow_a_title_but_not_an_unknown_header(folder):
    assert pairs(read(folder, "My corpus,\na.wav,hi\nb.wav,yo")) == [("a.wav", "hi"), ("b.wav", "yo")]
    with pytest.raises(Refusal, match="no column of transcripts"):
        read(folder, "clip,speaker\na.wav,ann")
