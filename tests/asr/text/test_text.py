import dataclasses
import itertools
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary, frames_needed
from common.io.errors import Refusal
from configs import ds2

AWKWARD = st.text(st.sampled_from("aIİiıΣß '’·.-,\u0301\u0307\u200c\u200d\u00adｶﾞか中、՞׳1") | st.characters())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Hello,\tWORLD!\n", "hello world"),
        ("‘Don’t,’ said the well-known dogs' owner", "don't said the well known dogs owner"),
        ("Straße STRAẞE", "straße straße"),
        ("CAFE\u0301 ﬁn", "café fin"),
        ("İstanbul", "istanbul"),
        ("ΟΔΟΣ;", "οδος"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("น้ำ ทำงาน", "น้ำ ทำงาน"),
        ("\u200fمی\u200cخواهم؟", "می\u200cخواهم"),
        ("ශ්\u200dරී", "ශ්\u200dරී"),
        ("你好，世界。ＡＢＣ１２　ｶﾞｰ", "你好世界 abc12 ガー"),
        ("안녕, 세상", "안녕 세상"),
        ("\x1b[32mgreen\x1b[0m", "green"),
        ("Col·legi", "col·legi"),
        ("Ինչպե՞ս", "ինչպես"),
        ("soft\u00adware 10²", "software 10²"),
    ],
)
def test_normalising_keeps_each_scripts_spelling(text, expected):
    assert Normalizer()(text) == expected


def test_settings():
    assert dataclasses.asdict(Normalizer()) == ds2.get_config().text.to_dict()
    assert Normalizer(language="tr-TR")("IŞIK İÇİN") == "ışık için"
    assert Normalizer(keep="-%'")("Well-known: 5% 'em") == "well-known 5% 'em"
    assert Normalizer(lowercase=False, strip_punctuation=False)(" Hi,  E\u0301va! ") == "Hi, Éva!"


@settings(max_examples=300)
@given(AWKWARD, st.builds(Normalizer, st.booleans(), st.booleans(), language=st.sampled_from(["", "tr"])))
def test_normalising_twice_or_from_nfd_changes_nothing(text, normalize):
    once = normalize(text)
    assert normalize(once) == once == normalize(unicodedata.normalize("NFD", text))


@given(st.text("ab c"), st.integers(0, 3))
def test_encoding_never_yields_the_blank_wherever_it_is(text, blank):
    symbols = ["a", "b", " "]
    symbols.insert(blank, "c")
    vocabulary = Vocabulary(tuple(symbols), blank)
    assert set(vocabulary.encode(text)) <= set(range(4)) - {blank}
    assert vocabulary.decode([blank, *vocabulary.encode(text)]) == text.replace("c", "")
    assert vocabulary.unknown(text) == set(text) & {"c"}


def test_a_vocabulary_file_keeps_its_order_and_its_space(tmp_path):
    path = tmp_path / "vocab.txt"
    path.write_bytes("'\r\n \r\nb\r\na\r\n\r\n".encode("utf-16"))
    assert Vocabulary.from_file(path) == Vocabulary(("<blank>", "'", " ", "b", "a"), 0)
    path.write_text("<unk>\n<space>\na\n<blank>\n")
    assert Vocabulary.from_file(path) == Vocabulary(("<unk>", " ", "a", "<blank>"), 3)
    assert Vocabulary.from_texts(["b a", "c"]).symbols == ("<blank>", " ", "a", "b", "c")


@pytest.mark.parametrize(("text", "message"), [("a\nb\na", ":3 repeats 'a'"), ("a 1", ":1 holds"), ("", "no symbols")])
def test_a_bad_vocabulary_file_is_refused(tmp_path, text, message):
    (tmp_path / "vocab.txt").write_text(text)
    with pytest.raises(Refusal, match=message):
        Vocabulary.from_file(tmp_path / "vocab.txt")


@given(st.text("ab", max_size=4))
def test_frames_needed_is_the_length_of_the_shortest_alignment(text):
    paths = (path for frames in range(8) for path in itertools.product("ab_", repeat=frames))
    aligned = (path for path in paths if "".join(key for key, _ in itertools.groupby(path) if key != "_") == text)
    assert frames_needed(text) == len(next(aligned))


def test_bigraphemes_pair_the_letters_of_each_word_and_spell_out_unseen_pairs():
    vocabulary = Vocabulary.from_texts(["the cats sat"], "bigraphemes")
    assert vocabulary.split("the cats sat") == ["th", "e", " ", "ca", "ts", " ", "sa", "t"]
    assert vocabulary.split("hats") == ["h", "a", "ts"] and vocabulary.unknown("hats ox") == {"o", "x"}


@given(st.text("abc ", max_size=12), st.text("abc ", max_size=12))
def test_bigraphemes_decode_to_the_text(seen, text):
    vocabulary = Vocabulary.from_texts([seen, "a b c"], "bigraphemes")
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_a_normaliser_spares_what_a_vocabulary_can_write():
    assert Normalizer().sparing(["<UNK>", "a", "'", " "]) == Normalizer()
    assert Normalizer().sparing(["A", "b", "-"])("A-b, C") == "A-b C"
    assert Normalizer().sparing(["A", "<unk>"])("A-b, c") == "A B C"


def test_markers_in_a_vocabulary_are_not_taken_for_capitals():
    assert Normalizer().sparing(["a", "b", "[UNK]", "<S>"]) == Normalizer()
