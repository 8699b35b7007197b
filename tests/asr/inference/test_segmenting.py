"""`asr.segment` on worked cases. The emissions are made up, so the true time of each sentence is known."""

import json
import tracemalloc

import numpy as np
import pytest
import soundfile

import asr
from asr import check
from asr import segment as segment_command
from asr.corpus import read_corpus
from asr.decoding.alignment import Word
from asr.inference import recognizer
from asr.inference.segmenting.options import Limits
from asr.inference.segmenting.pieces import agreement, segment
from asr.inference.segmenting.recordings import hear
from asr.inference.segmenting.sentences import as_written, split_sentences
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from tests.test_onnx import random_model

STORY = [
    "the ferry left the harbour before dawn",
    "nobody on board had slept",
    "a cold wind came down from the hills",
    "by noon the island was in sight",
]
ASIDE = "this recording is in the public domain"
UNREAD = "Quick foxes jump over lazy dogs when summer evenings grow long."
PAUSE = 0.8  # Seconds, before and after each thing that is said.
VOCABULARIES = {
    "characters": (Vocabulary.from_texts(["abcdefghijklmnopqrstuvwxyz '今天气很好我们去公园二十个人来了谢大家"]), 0.02),
    # As Parakeet's: long frames, the blank last, and pieces that start with the space.
    "pieces": (Vocabulary.from_texts([*STORY, ASIDE, UNREAD.lower()], "sentencepiece", True, 60), 0.08),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fields = dict(conv_channels=2, rnn_width=4, rnn_layers=1)
    assets = VOCABULARIES["characters"][0].assets()
    return random_model(tmp_path_factory.mktemp("segment") / "model", "ds2", fields, assets, recognizer.restore)


@pytest.fixture(scope="module", params=VOCABULARIES)
def model(folder, request):
    """It only reads emissions, so its network doesn't matter."""
    model = asr.load(folder, "greedy")
    model.vocabulary, model.frame_seconds = VOCABULARIES[request.param]
    model.decoder = model.decoder._replace(vocabulary=model.vocabulary)
    return model


by_characters = pytest.mark.parametrize("model", ["characters"], indirect=True)


def speak(model, said, pause=PAUSE):
    """The emissions of the texts in turn, and the middles of the pauses around them. A word after ~ is mumbled."""
    vocabulary = model.vocabulary
    half_pause = [(vocabulary.blank, 1.0)] * round(pause / 2 / model.frame_seconds)
    frames = []
    edges = [0.0]
    for text in said:
        frames += half_pause
        for word in text.split():
            spelt = word.removeprefix("~") if vocabulary.model else word.removeprefix("~") + " "
            assert not vocabulary.unknown(spelt)
            for token in vocabulary.encode(spelt):
                frames += [(token, 0.5 if word.startswith("~") else 0.95), (vocabulary.blank, 1.0)]
        frames += half_pause
        edges.append(len(frames) * model.frame_seconds)
    emissions = np.full((len(frames), len(vocabulary)), -9, np.float32)
    tokens, probabilities = zip(*frames, strict=True)
    emissions[np.arange(len(frames)), tokens] = np.log(probabilities)
    return emissions, edges


def sentences_of(text):
    return split_sentences([(number, line) for number, line in enumerate(text.split("\n"), start=1) if line])


def cut(model, said, text, pause=PAUSE, **limits):
    emissions, edges = speak(model, said, pause)
    words, seconds = hear(model, np.array_split(emissions, 3))
    return segment(sentences_of(text), words, seconds, model.normalize, Limits(**limits)), edges


def assert_pieces(result, said, edges, kept):
    """Those of `said` with the numbers `kept`, each cut in the middle of its pauses."""
    assert [piece.text for piece in result.pieces] == [said[number] for number in kept]
    for piece, number in zip(result.pieces, kept, strict=True):
        assert (piece.offset, piece.offset + piece.duration) == pytest.approx(edges[number : number + 2], abs=0.25)


def prose(sentences):
    return " ".join(f"{sentence.capitalize()}." for sentence in sentences)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Stop!" he said. Mr. J. Smith ran... Why?', ['"Stop!" he said.', "Mr. J. Smith ran...", "Why?"]),
        ("It cost $3.50 at 5 p.m. on Monday.[2] So?", ["It cost $3.50 at 5 p.m. on Monday.", "So?"]),
        ("Title\n\nA long line that wraps\nAnna round. Yes.", ["Title", "A long line that wraps Anna round.", "Yes."]),
        ("no stops here\nnor here\n* * *\nI see", ["no stops here", "nor here", "I see"]),
        ("[Door slams]\n<i>Tom</i> &amp; I ran.", ["Tom & I ran."]),
        ("so I went.\nthen I left.", ["so I went.", "then I left."]),
        ("他说：“好。”我们\n走了！", ["他说：“好。”", "我们走了！"]),
        ("यह घर है। वह पेड़ है।", ["यह घर है।", "वह पेड़ है।"]),
    ],
)
def test_sentences(text, expected):
    assert list(map(as_written, sentences_of(text))) == expected


def test_punctuated_prose_is_cut_in_its_pauses(model):
    text = '"The ferry left the harbour -- before dawn!" Nobody, on board, had\nslept. A cold wind came down '
    result, edges = cut(model, STORY, text + "from the hills… By noon the island was in sight?")
    assert_pieces(result, STORY, edges, range(4))
    assert [(piece.score, piece.line) for piece in result.pieces] == [(1, 1), (1, 1), (1, 2), (1, 2)]
    assert result.pieces[1].written == "Nobody, on board, had slept."
    assert not result.left_text and not result.left_audio


@pytest.mark.parametrize("unwritten", [None, 0, 2, 4])
@pytest.mark.parametrize("unread", [None, 0, 2, 4])
def test_unread_text_and_unwritten_speech_are_listed_at_the_start_middle_and_end(model, unread, unwritten):
    said = STORY if unwritten is None else [*STORY[:unwritten], ASIDE, *STORY[unwritten:]]
    text = prose(STORY) if unread is None else f"{prose(STORY[:unread])} {UNREAD} {prose(STORY[unread:])}"
    result, edges = cut(model, said, text)
    assert_pieces(result, said, edges, [number for number in range(len(said)) if number != unwritten])
    left_text = {left.text: left.reason for left in result.left_text}
    assert left_text == ({} if unread is None else {UNREAD: "not found in the audio"})
    left_audio = {left.heard: left.reason for left in result.left_audio}
    assert left_audio == ({} if unwritten is None else {ASIDE: "not in the text"})
    for left in result.left_audio:
        assert (left.offset, left.offset + left.duration) == pytest.approx(edges[unwritten : unwritten + 2], abs=0.25)


@pytest.mark.parametrize(
    "spoken", ["a cold wind", "a cold wind hills", f"a cold wind {ASIDE} came down from the hills"]
)
def test_a_sentence_that_was_read_otherwise_is_left_out(model, spoken):
    said = [*STORY[:2], spoken, STORY[3]]
    result, edges = cut(model, said, prose(STORY))
    assert_pieces(result, said, edges, [0, 1, 3])
    assert len(result.left_text) == 1 and " ".join(left.heard for left in result.left_audio) == spoken


def test_the_models_own_slips_lower_the_score_and_leave_the_text_alone(model):
    said = ["the fery left the harbor before down", *STORY[1:]]
    result, edges = cut(model, said, prose(STORY))
    assert_pieces(result, STORY, edges, range(4))
    assert result.pieces[0].score == round(1 - 3 / 22, 3)  # Three errors in 32 letters, less 10.
    assert cut(model, said, prose(STORY), min_score=0.9)[0].left_text[0].reason == "differs from the speech"


def test_a_score_is_that_of_the_worst_stretch():
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 400))
    assert agreement(text, text[:200] + "x" * 20 + text[200:]) == 0.5
    assert agreement("goodnight", "goodnighs") == pytest.approx(1 - 1 / 4.5)


def test_a_retake_is_cut_once(model):
    said = [STORY[0], "nobody on bread", *STORY[1:]]
    result, edges = cut(model, said, prose(STORY))
    assert_pieces(result, said, edges, [0, 2, 3, 4])


def test_numbers_symbols_and_abbreviations_are_written_as_they_were_heard(model):
    said = [
        "twelve sailors left the harbour in nineteen eighty four",
        "doctor lee and son paid three dollars fifty for the whole boat",
        "by noon some ~forty gulls were in sight",
        "chapter four",
        STORY[1],
    ]
    text = "12 sailors left the harbour in 1984. Dr. Lee & Son paid $3.50 for the whole boat. "
    result, edges = cut(
        model, said, text + "By noon some 40 gulls were in sight.\n\nChapter IV\n\n17\n\n" + prose(said[4:])
    )
    assert_pieces(result, said, edges, [0, 1, 3, 4])
    assert result.pieces[0].written == "12 sailors left the harbour in 1984."
    assert [left.reason for left in result.left_text] == [
        "a number or symbol was not heard clearly",
        "only numbers or symbols",
    ]


@by_characters
def test_an_unspaced_script(model):
    said = ["谢谢大家", "今天天气很好", "二十个人来了公园", "我们去公园"]
    result, edges = cut(model, said, "今天天气很好。20个人来了公园！这句话没有读。“我们，去公园。”")
    assert_pieces(result, said, edges, [1, 2, 3])
    assert [left.text for left in result.left_text] == ["这句话没有读。"]
    assert [left.heard for left in result.left_audio] == ["谢谢大家"]


@by_characters
def test_no_cut_is_made_without_a_pause(model):
    said = [" ".join(STORY[:2]), f"{STORY[2]} {ASIDE}", STORY[3]]
    result, edges = cut(model, said, prose(STORY))
    assert_pieces(result, said, edges, [0, 2])
    assert [left.reason for left in result.left_text] == ["runs into speech that is not in the text"]


@by_characters
def test_a_text_with_no_stops_is_split_in_pauses_and_around_what_does_not_match(model):
    result, edges = cut(model, STORY, " ".join(STORY), max_duration=3)
    assert_pieces(result, STORY, edges, range(4))
    said = [STORY[0], ASIDE, *STORY[1:]]
    result, edges = cut(model, said, " ".join([*STORY[:3], UNREAD.lower()[:-1], STORY[3]]), max_duration=3)
    assert_pieces(result, said, edges, [0, 2, 3, 4])


@by_characters
def test_a_long_silence_is_listed_and_is_in_no_piece(model):
    result, _ = cut(model, STORY[:2], prose(STORY[:2]), pause=6)
    assert all(piece.duration < 3 for piece in result.pieces) and len(result.pieces) == 2
    assert [left.reason for left in result.left_audio] == ["no speech"] * 3
    assert sum(part.duration for part in result.pieces + result.left_audio) == pytest.approx(result.seconds)


def book(rng, sentences):
    """Sentences of made-up words, of which a few are common, as in any language."""
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 8))) for _ in range(2000)]
    return [" ".join(words[n % 2000] for n in rng.zipf(1.2, rng.integers(8, 25))) for _ in range(sentences)]


def test_an_hour_with_whole_chapters_missing_on_each_side_needs_no_large_table():
    rng = np.random.default_rng(0)
    sentences = book(rng, 900)
    unread = {*range(100), *range(300, 400), *range(850, 900), *range(105, 850, 17)}
    unwritten = {*range(400, 480), *range(600, 680), *range(110, 850, 13)} - unread
    words = []
    starts = {}
    clock = 0.0
    for number in sorted(set(range(900)) - unread):
        starts[number + 1] = clock
        clock += 0.25
        for word in sentences[number].split():
            spelt = "".join("x" if rng.random() < 0.03 else letter for letter in word)
            words.append(Word(spelt, clock + 0.025, clock + 0.325, 1.0))
            clock += 0.35
        clock += 0.25
    text = split_sentences([(n + 1, sentence) for n, sentence in enumerate(sentences) if n not in unwritten])
    segment(text[:1], words[:1], clock, Normalizer(), Limits())  # It compiles.
    tracemalloc.start()
    result = segment(text, words, clock, Normalizer(), Limits())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = {number + 1 for number in set(range(900)) - unread - unwritten}
    found = {piece.line for piece in result.pieces}
    assert clock > 3600 and found <= expected and len(found) >= 0.99 * len(expected)
    assert all(piece.offset == pytest.approx(starts[piece.line], abs=0.01) for piece in result.pieces)
    assert peak < 30e6  # The whole table would have 2.5e9 cells.


def test_the_command_writes_a_manifest_that_training_reads(keel, folder, tmp_path, monkeypatch):
    emissions, edges = speak(asr.load(folder), [ASIDE, *STORY])
    monkeypatch.setattr(recognizer.Recognizer, "listen", lambda *_: [emissions])
    monkeypatch.chdir(tmp_path)
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, round(16000 * edges[-1])).astype(np.float32)
    soundfile.write("talk.wav", samples, 16000, "FLOAT")
    (tmp_path / "talk.txt").write_text(f"{prose(STORY)}\r\n\r\n{UNREAD}", "utf-16")

    def run(*flags, status=0):
        usual = f"--model={folder}", "--audio=talk.wav", "--text=talk.txt", "--output_dir=out"
        return keel(segment_command, *usual, *flags, status=status)

    assert "4 pieces" in run().out
    data = run("--json").json
    assert data["left_out_sentences"] == {"not found in the audio": 1}
    left_out = list(map(json.loads, (tmp_path / "out/left_out.jsonl").read_text().splitlines()))
    assert (left_out[0]["line"], left_out[0]["text"], left_out[1]["heard"]) == (3, UNREAD, ASIDE)
    utterances = read_corpus(data["manifest"])
    assert [utterance.text for utterance in utterances] == STORY
    for utterance, start, end in zip(utterances, edges[1:], edges[2:], strict=False):
        first = round(16000 * utterance.offset)
        clip = utterance.read(16000)
        np.testing.assert_array_equal(clip, samples[first : first + len(clip)])
        assert (utterance.offset, len(clip) / 16000) == pytest.approx((start, end - start), abs=0.1)
    assert keel(check, f"--manifest={data['manifest']}", "--json").json["usable"] == 4

    soundfile.write("call.wav", np.stack([0 * samples, samples], 1), 16000)
    assert "its own --output_dir" in run("--audio=call.wav", status=2).err
    run("--audio=call.wav", "--channel=1", "--output_dir=right")
    assert [utterance.channel for utterance in read_corpus("right/manifest.jsonl")] == [1] * 4
    assert "absent.wav" in run("--audio=absent.wav", status=2).err
    wrong_texts = {"": "holds no words", "00:00:01,000 --> 00:00:02,000": "subtitle", UNREAD: "no sentence of"}
    for text, message in wrong_texts.items():
        (tmp_path / "talk.txt").write_text(text)
        assert message in run(status=2).err
    assert read_corpus(data["manifest"]) == utterances
