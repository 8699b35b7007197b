"""`asr.score`: its totals, the files that it reads, and what it won't pair."""

import json
import subprocess
import sys

import jiwer
import numpy as np
import pytest

from asr import score
from asr.corpus import read_corpus
from asr.metrics import comparison
from benchmarks import semi
from tests.conftest import ROOT

SAID = {"a1": "the cat sat", "a2": "a dog ran off", "b1": "we left at noon"}
HEARD = {"b1": "we left at, at Noon", "a1": "the hat sat", "a2": ""}  # In another order.


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(line) if isinstance(line, dict) else line}\n" for line in lines), "utf-8")
    return path


@pytest.fixture
def scored(keel, tmp_path):
    """Scores systems, each given as its lines. The audio doesn't exist."""
    usual = [
        {"audio_filepath": f"/corpus/test/{name[0]}/{name}.flac", "text": text, "speaker": f"spk_{name[0]}"}
        for name, text in SAID.items()
    ]

    def run(*systems, manifest=usual, flags=("--json",), status=0):
        if isinstance(manifest, list):
            manifest = write(tmp_path / "manifest.jsonl", manifest)
        files = [write(tmp_path / f"system{number}", lines) for number, lines in enumerate(systems)]
        return keel(score, f"--manifest={manifest}", *(f"--hypotheses={file}" for file in files), *flags, status=status)

    return run


def counts(system):
    return [system[kind] for kind in ("substitutions", "insertions", "deletions", "words")]


def test_totals_equal_jiwers_overall_and_by_speaker(scored):
    rng = np.random.default_rng(0)

    def text(least):
        return " ".join(rng.choice(["a", "an", "été", "бы", "it's"], rng.integers(least, 9)))

    manifest = [{"audio_filepath": f"{n}.wav", "text": text(1), "speaker": f"s{n % 7}"} for n in range(60)]
    heard = [[text(0) for _ in manifest] for _ in range(2)]
    data = scored(*([f"{n} {texts[n]}" for n in rng.permutation(60)] for texts in heard), manifest=manifest).json
    for system, texts in zip(data["systems"], heard, strict=True):
        groups = [(slice(None), system), *((slice(n, None, 7), system["speakers"][f"s{n}"]) for n in range(7))]
        for part, totals in groups:
            references = [row["text"] for row in manifest[part]]
            expected = jiwer.process_words(references, texts[part])
            for name in "wer", "substitutions", "insertions", "deletions":
                assert totals[name] == pytest.approx(getattr(expected, name))
            assert totals["cer"] == pytest.approx(jiwer.cer(references, texts[part]))
    assert data["difference"]["wer"]["value"] == pytest.approx(data["systems"][1]["wer"] - data["systems"][0]["wer"])


FORMS = {
    "keel": ([], lambda name, text: {"file": f"/corpus/test/{name[0]}/{name}.flac", "hypothesis": text}),
    "nemo": ([], lambda name, text: {"audio_filepath": f"{name}.wav", "text": SAID[name], "pred_text": text}),
    "wenet": ([], lambda name, text: {"key": name, "txt": text}),
    "kaldi": ([], lambda name, text: f"{name} {text}"),
    "transcribe": ([], lambda name, text: f"test/{name[0]}/{name}.flac\t{text}"),
    "quoted": ([], lambda name, text: f'"{name}"\t"{text}"'),
    "sclite": ([], lambda name, text: f"{text} ({name.upper()})"),
    "espnet": ([], lambda name, text: f"{text}\t(spk_{name[0]}-{name})"),
    "sphinx": ([], lambda name, text: f"<s> {text} </s> ({name} -4021)"),
    "csv": (["ID,Reference,Prediction"], lambda name, text: f'{name},{SAID[name]},"{text}"'),
    "titled": (["Results;", "path;hyp"], lambda name, text: f"{name[0]}\\{name}.wav;{text}"),
    "tsv": (["hypothesis\tutt_id"], lambda name, text: f'"{text}\t{name}'),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_tools_file_gives_the_same_counts(scored, form):
    header, line = FORMS[form]
    ran = scored([*header, *(line(*heard) for heard in HEARD.items())])
    assert counts(ran.json["systems"][0]) == [1, 1, 4, 11]
    assert not ran.err and "p_value" not in ran.json


def test_a_folder_of_texts_and_transcribes_json_are_read(scored, tmp_path):
    for name, text in HEARD.items():
        write(tmp_path / f"texts/{name}.flac.txt", text.split(","))
    printed = {"results": [{"file": f"{name}.flac", "text": text, "words": []} for name, text in HEARD.items()]}
    data = scored([printed], flags=["--json", f"--hypotheses={tmp_path / 'texts'}"]).json
    assert list(map(counts, data["systems"])) == [[1, 1, 4, 11]] * 2
    assert data["p_value"] == 1


def test_segments_pair_by_kaldis_ids_and_as_evaluate_writes_them(scored, tmp_path):
    write(tmp_path / "data/wav.scp", ["call call.wav"])
    write(tmp_path / "data/segments", ["a1 call 0 2.5 0", "a2 call 0 2.5 1", "b1 call 2.5 -1 0"])
    write(tmp_path / "data/text", [f"{name} {text}" for name, text in SAID.items()])
    rows = comparison.summarise(read_corpus(str(tmp_path / "data")), [HEARD[name] for name in SAID])["hypotheses"]
    unreferenced = [{name: value for name, value in row.items() if name != "reference"} for row in rows]
    data = scored(unreferenced[::-1], [" ".join(heard) for heard in HEARD.items()], manifest=tmp_path / "data").json
    assert list(map(counts, data["systems"])) == [[1, 1, 4, 11]] * 2
    assert "may be 'a1'" in scored(["call.wav hello"], manifest=tmp_path / "data", status=2).err


def test_references_may_have_ids_and_no_audio(scored):
    manifest = [{"id": "x", "text": "one two"}, {"id": "X", "text": "three"}, {"id": 7, "text": "four"}]
    assert counts(scored(["X three", "7 for", "x one two"], manifest=manifest).json["systems"][0]) == [1, 0, 0, 4]


def test_columns_say_what_the_manifests_are(scored, tmp_path):
    manifest = write(tmp_path / "list.tsv", [f"{name[0]}\t{text}\tnote\t{name}.wav" for name, text in SAID.items()])
    flags = "--json", "--columns=speaker,text,_,audio"
    (system,) = scored([" ".join(heard) for heard in HEARD.items()], manifest=manifest, flags=flags).json["systems"]
    assert counts(system) == [1, 1, 4, 11] and list(system["speakers"]) == ["a", "b"]


def test_whatever_does_not_pair_cleanly_is_named(scored):
    lines = [
        {"file": "/elsewhere/a/a1.wav", "hypothesis": "the cat sat"},
        {"file": "b1.flac", "hypothesis": "we left at noon", "reference": "something else"},
        {"file": "b1.flac", "hypothesis": "We left at noon."},
        {"file": "/elsewhere/b/b1.flac", "hypothesis": "another clip"},
    ]
    ran = scored(lines)
    (system,) = ran.json["systems"]
    assert counts(system) == [0, 0, 4, 11]
    expected = {
        "missing": "/corpus/test/a/a2.flac",
        "extra": "/elsewhere/b/b1.flac",
        "repeated": "b1.flac",
        "inexact": "/elsewhere/a/a1.wav",
        "other_reference": "b1.flac",
    }
    assert {fault: system[fault] for fault in expected} == {fault: [name] for fault, name in expected.items()}
    assert ran.err.count("warning") == 5
    assert "does not hold the references" in scored([" ".join(said) for said in SAID.items()]).err


def test_a_reference_that_has_only_lost_its_markers_is_the_manifests(scored):
    manifest = [{"audio_filepath": "a.wav", "offset": n, "duration": 1, "text": "[noise] Yes"} for n in range(3)]
    copies = "yes", "[noise] Yes", "no"
    lines = [{"file": "a.wav", "offset": n, "reference": copy, "hypothesis": "yet"} for n, copy in enumerate(copies)]
    assert scored(lines, manifest=manifest).json["systems"][0]["other_reference"] == ["a.wav at 2 s"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "holds no hypotheses"),
        (["id,hypothesis"], "holds no hypotheses"),
        (list(SAID.values()), "are for no utterance"),
        (["a1 is a name", "by chance", "and no more"], "2 of the 3 hypotheses"),
        (["the cat sat (None-0)"], "are for no utterance"),
        (["a1 the cat", "a1 the hat"], "different hypotheses"),
        (["a1 1 0.00 0.30 the", "a2 1 0.10 0.20 a"], "CTM"),
        (["a1 A spk_a 0.00 2.30 the cat sat"], "STM"),
        (["1", "00:00:00,000 --> 00:00:01,500", "the cat sat"], "subtitle"),
        (["a1\tthe cat sat\t-1.25"], "over two columns"),
        (["id,hypothesis", "a1,the cat, sat"], "3 cells"),
        (["id,hypothesis", 'a1,"the cat', "a2,a dog"], "quotes"),
        (['[{"id": "a1", "text": ""}]'], "one JSON document"),
        ([{"text": "the cat sat", "segments": []}], "which utterance"),
        ([{"id": "a1", "output": "the cat sat"}], "has no hypotheses"),
        ([{"id": "a1", "sentence": "the cat sat", "transcription": "the hat"}], "both sentence and transcription"),
        ([{"id": "a1", "text": "x", "pred_text": "y"}, {"id": "a2", "text": "z"}], ":2 can't be used"),
        ([{"id": "a2", "audio": "a1.flac", "text": "the cat sat"}], "different utterances"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(scored, lines, message):
    error = scored(lines, status=2).err
    assert message in error and "system0" in error


def test_a_name_that_two_folders_share_is_refused_until_it_has_its_folder(scored):
    manifest = [{"audio_filepath": f"/corpus/{folder}/1.wav", "text": folder} for folder in ("yes", "no")]
    assert "more of its path" in scored(["1.wav yes", "1.wav no"], manifest=manifest, status=2).err
    assert scored(["no/1.wav no", "yes/1.wav yet"], manifest=manifest).json["systems"][0]["wer"] == 0.5


def test_the_commonest_errors_and_the_normalisation(scored):
    manifest = [{"audio_filepath": "1.wav", "text": "The cat, the dog, the end"}, {"audio": "2.wav", "text": "天气好"}]
    lines = ["1 a cat a dog the end now", "2 天汽好"]
    commonest = scored(lines, manifest=manifest).json["systems"][0]["commonest"]
    assert scored(["2 天 汽 好 <unk>"], manifest=manifest[1:]).json["systems"][0]["cer"] == 1 / 3
    assert [tuple(error.values()) for error in commonest["substitutions"]] == [("the", "a", 2), ("气", "汽", 1)]
    assert [tuple(error.values()) for error in commonest["insertions"]] == [("", "now", 1)]
    strict = scored(lines, manifest=manifest, flags=["--json", "--nolowercase", "--nostrip_punctuation"])
    assert strict.json["systems"][0]["substitutions"] == 5


def test_two_systems_are_compared_by_speaker(scored, keel, tmp_path):
    manifest = [{"audio_filepath": f"{n}.wav", "text": "ab cd", "speaker": f"\x1b[2J{n % 6}"} for n in range(12)]
    systems = [[f"{n} {text}" for n in range(12)] for text in ("xb xd", "xb cd")]
    assert scored(*systems, manifest=manifest).json["p_value"] == 2 / 2**6
    printed = scored(*systems, manifest=manifest, flags=()).out
    assert "WER 2 - WER 1: -50.00 points" in printed and "resamples 6 speakers" in printed and "\x1b" not in printed
    flags = f"--baseline={tmp_path}/system0", f"--other={tmp_path}/system0,{tmp_path}/system1"
    assert keel(semi, f"--manifest={tmp_path}/manifest.jsonl", *flags, "--json").json["cut"] == 0.25
    assert "p is too small" in scored(*systems, manifest=[row | {"speaker": ""} for row in manifest]).json["caveat"]
    assert "two systems at a time" in scored(*systems, systems[0], status=2).err


def test_it_needs_no_jax(scored, tmp_path):
    expected = scored([" ".join(heard) for heard in HEARD.items()]).json
    flags = f"--manifest={tmp_path}/manifest.jsonl", f"--hypotheses={tmp_path}/system0", "--json"
    command = [sys.executable, "-X", "importtime", "-m", "asr.score", *flags]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert json.loads(ran.stdout) == expected and "jaxlib" not in ran.stderr
