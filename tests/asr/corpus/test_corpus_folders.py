"""The readers of folders: Kaldi, Sphinx, LibriSpeech, and transcripts beside their audio."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.audio.files import Clip
from asr.corpus import read_corpus
from common.io.errors import Refusal

TEXTS = st.lists(st.lists(st.text("aé中'\"", min_size=1), max_size=3).map(" ".join), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    def write(files):
        folder = tmp_path_factory.mktemp("tree")
        for name, lines in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("\n".join(lines), encoding="utf-8")
        return folder

    return write


def pairs(manifest):
    got = read_corpus(str(manifest))
    return [(u.file.rpartition("/")[2], u.fault.kind if u.fault else u.text.strip()) for u in got]


@given(TEXTS, st.sampled_from([" ", "\t", "  "]))
def test_kaldi_files_pair_by_id_in_any_order(tree, texts, gap):
    backwards = range(len(texts))[::-1]
    folder = tree(
        {
            "text": [f"u{n}{gap}{text}" for n, text in enumerate(texts)],
            "segments": [gap.join([f"u{n}", f"r{n % 2}", f"{n}.5", f"{n + 2}"]) for n in backwards],
            "utt2spk": [f"u{n}{gap}s{n}" for n in backwards],
            "wav.scp": [f"r1{gap}my 1.wav", f"r0{gap}my 0.wav"],
        }
    )
    assert [(u.clip, u.text, u.speaker) for u in read_corpus(str(folder))] == [
        (Clip(f"{folder}/my {n % 2}.wav", n + 0.5, 1.5), text, f"s{n}") for n, text in enumerate(texts)
    ]


def test_kaldi_entries_that_do_not_pair_are_faults(tree):
    segments = ["a r 1 -1", "b r 2 1", "c r 1", "d lost 0 1", "f r 0 1"]
    folder = tree({"wav.scp": ["r r.wav"], "text": [f"{key} hi" for key in "abcde"], "segments": segments})
    kinds = ["hi", "bad time", "bad time", "no audio", "no audio", "no transcript"]
    assert [kind for _, kind in pairs(folder / "wav.scp")] == kinds
    with pytest.raises(Refusal, match=r"wav.scp:2 and .*wav.scp:1 give a different values"):
        pairs(tree({"wav.scp": ["a 1.wav", "a 2.wav"], "text": ["a hi"]}))


@given(TEXTS, st.data())
def test_a_lost_sphinx_transcript_shifts_no_other(tree, texts, data):
    lost = data.draw(st.integers(0, len(texts)))
    transcripts = [f"<s> {text} ++UM++ </s> (u{n})" for n, text in enumerate(texts) if n != lost]
    audio = {f"wav/ann/u{n}.sph": [] for n in range(len(texts))}
    names = [f"ann/u{n}" for n in range(len(texts))]
    folder = tree({"etc/a.fileids": names, "etc/a.transcription": transcripts, **audio})
    expected = [(f"u{n}.sph", "no transcript" if n == lost else text) for n, text in enumerate(texts)]
    assert pairs(folder / "etc/a.fileids") == expected


@given(TEXTS)
def test_librispeech_and_sidecar_folders_give_the_same_pairs(tree, texts):
    audio = {f"7/1/7-1-{n}.flac": [] for n in range(len(texts) + 1)}
    listed = {"7/1/7-1.trans.txt": [f"7-1-{n} {text}" for n, text in enumerate(texts)]}
    beside = {f"7/1/7-1-{n}.{('txt', 'LAB')[n % 2]}": text.split() for n, text in enumerate(texts)}
    clutter = {"README.txt": ["hello"], "7/1/._7-1-0.flac": []}
    expected = [(f"7-1-{n}.flac", text) for n, text in enumerate([*texts, "no transcript"])]
    assert pairs(tree(audio | listed | clutter)) == pairs(tree(audio | beside | clutter)) == expected


def test_sidecars_that_are_timed_doubled_or_orphaned(tree):
    texts = {"a.TXT": ["0 46797 She had"], "b.txt": ["yes"], "b.lab": ["no"], "c.lab": ["lost"]}
    folder = tree({"a.WAV": [], "b.wav": [], **texts})
    (folder / "loop").symlink_to(folder)
    assert pairs(folder) == [("a.WAV", "She had"), ("b.wav", "two transcripts"), ("c.lab", "missing file")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/1/2/1-2.trans.txt", "test/3/4/3-4.trans.txt"], "several splits: test, train"),
        (["train.tsv", "test.tsv"], "holds 2 lists"),
        (["a.wav"], "holds no corpus"),
        (["wav.scp"], "no file named text"),
    ],
)
def test_an_unclear_folder_is_refused(tree, names, message):
    with pytest.raises(Refusal, match=message):
        pairs(tree(dict.fromkeys(names, ())))


@pytest.mark.parametrize(
    ("manifest", "size", "speakers", "text"),
    [
        ("an4/etc/an4_train.fileids", 948, 74, "YES"),
        ("an4/etc/an4_test.fileids", 130, 10, "RUBOUT G M E F THREE NINE"),
        ("librispeech/dev-clean", 160, 40, None),
        (
            "forms/common-voice-en/validated.tsv",
            20,
            20,
            "What is the forecast in Kentucky for temperate weather",
        ),
        ("forms/kaldi-wenet", 2, 1, "广州市房地产中介协会分析"),
        ("forms/kaldi-wenet/data.list", 2, 1, "广州市房地产中介协会分析"),
    ],
)
def test_published_corpora(real_data, manifest, size, speakers, text):
    got = read_corpus(str(real_data / manifest), data_root=str(real_data / "forms/kaldi-wenet"))
    assert (len(got), len({u.speaker for u in got})) == (size, speakers)
    assert not any(u.fault for u in got) and text in (None, got[0].text.strip())
    assert len(got[-1].read(16000)) > 8000


def test_kaldi_ids_pair_across_unicode_forms(tmp_path):
    files = {"wav.scp": "\xe9 a.wav", "segments": "e\u03011 e\u0301 1 3", "text": "\xe91 hi"}
    for name, content in files.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    assert [(u.text, u.offset, u.length, u.fault) for u in read_corpus(str(tmp_path))] == [("hi", 1, 2, None)]
