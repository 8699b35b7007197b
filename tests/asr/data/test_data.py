import json
import shutil
import zlib

import numpy as np
import pytest
import soundfile

from asr.corpus import Utterance
from asr.data.datasets import describe, load_data, read_references
from asr.data.holdout import split
from asr.text.normalizer import Normalizer
from common.io.errors import Refusal
from configs import ds2


def frames(seconds):
    return int(seconds * 25)


@pytest.fixture
def clip(tmp_path):
    """Writes noise that depends on its name, and returns its manifest line."""

    def write(name, text="ab", seconds=1.0, level=0.1, **fields):
        noise = np.random.default_rng(zlib.crc32(str(name).encode())).normal(0, level, int(8000 * seconds))
        soundfile.write(tmp_path / f"{name}.wav", noise, 8000)
        return {"audio_filepath": f"{name}.wav", "text": text, **fields}

    return write


@pytest.fixture
def manifest(tmp_path):
    def write(records, name="train.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return str(tmp_path / name)

    return write


def load(*train, dev=(), hold_out=False, speeds=(1.0,), **fields):
    config = ds2.get_config()
    config.data.update(train_manifest=train, dev_manifest=dev, **fields)
    config.augment.speeds = speeds
    return load_data(config, frames, hold_out=hold_out)


def kinds(findings):
    return sorted((int(finding.where.rpartition(":")[2]), finding.kind) for finding in findings)


def test_each_fault_is_named_with_its_line_and_the_rest_only_warns(clip, manifest, tmp_path):
    records = [
        clip(1, "Ab, BA!", duration=1.02),
        {"audio_filepath": "lost.wav", "text": "a"},
        clip(3, duration=1000),
        clip(4, "a" * 14),
        clip(5, "abc"),
        clip(6, level=0),
        clip(7, "..."),
        {"audio_filepath": "copy.wav", "text": "b"},
        clip(9, "c" * 999, seconds=3),
    ]
    shutil.copy(tmp_path / "1.wav", tmp_path / "copy.wav")
    path = manifest(records)
    (tmp_path / "vocab.txt").write_text("a\n \nb\n")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    data = load(path, vocab_path=str(tmp_path / "vocab.txt"), max_duration=2.0)
    faults = ["missing file", "wrong duration", "too few frames", "characters outside the vocabulary"]
    assert kinds(data.findings.problems) == list(enumerate(faults, start=2))
    assert kinds(data.findings.warnings) == [(6, "silence"), (7, "empty transcript"), (8, "duplicate")]
    assert [(u.text, u.duration) for u in data.train["train"]] == [("ab ba", 1), ("ab", 1), ("", 1), ("b", 1)]
    report = json.loads(json.dumps(data.findings.to_json()))
    assert (report["usable"], report["outside_duration_range"], report["hours"]) == (4, 1, 4 / 3600)
    assert report["characters"] == {"b": 4, "a": 3, " ": 1}
    assert "4 of 9 examples" in report["refusals"][0]
    assert "1 to 2 s         4 #" in "\n".join(describe(data))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_frames_are_counted_at_the_fastest_speed_with_repeats(clip, manifest):
    path = manifest([clip(1, "ab" * 10), clip(2, "ab" * 10 + "a"), clip(3, "a" * 13), clip(4, "a" * 13 + "b")])
    assert kinds(load(path).findings.problems) == [(4, "too few frames")]
    assert [line for line, _ in kinds(load(path, speeds=(0.9, 1.25, 1.0)).findings.problems)] == [2, 3, 4]


def test_a_tenth_may_be_unusable_and_no_more(clip, manifest):
    records = [{"audio_filepath": "lost.wav", "text": "a"}, *map(clip, range(9))]
    assert not load(manifest(records)).findings.refusals
    assert "max_unusable" in load(manifest(records[:9])).findings.refusals[0]
    assert not load(manifest(records[:9]), max_unusable=0.2).findings.refusals


def test_nothing_to_learn_from_is_a_refusal(clip, manifest):
    too_long = load(manifest([clip(1)]), max_duration=0.5, hold_out=True)
    assert "--max_duration=0.5" in too_long.findings.refusals[0] and describe(too_long)
    assert "transcript is empty" in load(manifest([clip(1, "")])).findings.refusals[0]


def test_a_dev_set_is_not_filtered_but_its_overlap_and_new_characters_warn(clip, manifest):
    long = clip("long", seconds=9)
    train = manifest([clip(1), long | {"offset": 0, "duration": 2, "text": "ba"}])
    spans = [long | {"offset": offset, "duration": 2} for offset in (0.5, 1.9)]
    dev = manifest([clip(1), *spans, clip(4, "z" * 999, seconds=3)], "dev.jsonl")
    data = load(train, dev=(dev,), max_duration=2.5)
    assert len(data.dev["dev"]) == 4 and not data.findings.problems and "z" not in data.vocabulary.symbols
    warned = [(1, "train/dev overlap"), (2, "train/dev overlap"), (4, "characters outside the vocabulary")]
    assert kinds(data.findings.warnings) == warned


def test_evaluation_keeps_every_reference(clip, manifest):
    path = manifest([clip(1, "A!", duration=9), {"wav": "lost.wav", "text": "B", "duration": 1}, {"text": "C"}])
    references, findings = read_references(path, ds2.get_config().data, Normalizer())
    assert [(u.text, u.duration) for u in references] == [("a", 1), ("b", 0), ("c", 0)]
    assert kinds(findings.problems) == [(2, "missing file"), (3, "malformed line")]
    assert (findings.usable, kinds(findings.warnings)) == (1, [(1, "wrong duration")])


def test_a_command_runs_only_when_allowed(clip, tmp_path):
    clip(1)
    (tmp_path / "wav.scp").write_text(f"a touch {tmp_path}/ran; cat {tmp_path}/1.wav |\nb false |")
    (tmp_path / "text").write_text("a a\nb b")
    assert "allow_commands" in load(str(tmp_path)).findings.refusals[0]
    assert not (tmp_path / "ran").exists()
    data = load(str(tmp_path), allow_commands=True)
    assert kinds(data.findings.problems) == [(2, "failed command")]
    assert np.array_equal(data.train[tmp_path.name][0].read(8000), soundfile.read(tmp_path / "1.wav")[0])


def test_sets_get_short_distinct_names(clip, manifest, tmp_path):
    clip(1)
    record = {"wav": str(tmp_path / "1.wav"), "text": "a"}
    paths = [manifest([record], name) for name in ("z/train.jsonl", "a/train.jsonl", "extra.jsonl")]
    assert list(load(*paths).train) == ["z-train", "a-train", "extra"]
    with pytest.raises(Refusal, match="twice"):
        load(paths[2], f"{tmp_path}/a/../extra.jsonl")


def test_one_utterance_trains_and_is_scored_with_a_caveat(clip, manifest):
    data = load(manifest([clip(1)]), hold_out=True)
    assert list(data.train.values()) == list(data.dev.values()) and "training clips" in data.notes[0]


def corpus(size, speakers, root="/here", copies=1):
    return [
        Utterance(f"{root}/{n}.wav", "a", 1.0, f"s{n % speakers}" if speakers else "", digest=str(n // copies))
        for n in range(size)
    ]


def test_whole_speakers_are_held_out_wherever_the_corpus_lies():
    train, dev, note = split({"a": corpus(200, 20)}, 0.1)
    assert (len(train["a"]), len(dev["held-out"])) == (180, 20) and "2 speakers" in note
    assert not {u.speaker for u in train["a"]} & {u.speaker for u in dev["held-out"]}
    for speakers in 20, 0:
        here = split({"a": corpus(200, speakers)}, 0.1)[1]["held-out"]
        there = split({"b": corpus(200, speakers, "/there")[::-1]}, 0.1)[1]["held-out"]
        assert {u.digest for u in here} == {u.digest for u in there}


@pytest.mark.parametrize(("size", "speakers", "held"), [(200, 2, 20), (10, 0, 1), (25_000, 0, 2000)])
def test_utterances_are_held_out_when_speakers_are_few_or_unknown(size, speakers, held):
    train, dev, _ = split({"a": corpus(size, speakers)}, 0.1)
    assert (len(train["a"]), len(dev["held-out"])) == (size - held, held)


@pytest.mark.parametrize("speakers", [0, 20])
def test_copies_never_straddle_the_split_and_no_set_is_emptied(speakers):
    sets = {str(n): [u] for n, u in enumerate(corpus(40, speakers, copies=2))} | {
        "all": corpus(200, speakers, copies=2)
    }
    train, dev, _ = split(sets, 0.1)
    assert all(train.values())
    assert not {u.digest for part in train.values() for u in part} & {u.digest for u in dev["held-out"]}
