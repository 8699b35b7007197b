"""Markers, apostrophes and ß, and the rules of the first release."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.text.normalizer import Normalizer, split_words
from asr.text.vocabulary import Vocabulary

FIRST = {"markers": "text", "version": 1}


@pytest.mark.parametrize(
    ("text", "dropped", "kept"),
    [
        ("GO <PERIOD>", "go", "go <period>"),
        ("[noise] five<unk>five.", "five five", "[noise] five <unk> five"),
        ("so [ Door slams ] {BREATH} ++UM++ yes", "so yes", "so [door_slams] {breath} ++um++ yes"),
        ('un<font color="#fff">real</font><br/>R&amp;D', "unreal r d", "un <font> real </font> <br/> r d"),
        ("don&#39;t &lt;unk&gt; caf&eacute;", "don't café", "don't <unk> café"),
        ("你好[噪音]世界", "你好世界", "你好 [噪音] 世界"),
        ("a < b and c > d, <3", "a < b and c > d <3", "a < b and c > d <3"),
    ],
)
def test_markers_are_dropped_or_kept(text, dropped, kept):
    keeping = Normalizer(markers="keep")
    assert Normalizer()(text) == dropped == Normalizer()(kept.replace("un <font> ", "un").replace(" [噪音] ", ""))
    assert keeping(text) == kept == keeping(kept)


@pytest.mark.parametrize("kind", ["characters", "bigraphemes", "sentencepiece"])
def test_a_kept_marker_is_one_symbol_under_any_tokeniser(kind):
    texts = ["[noise] five five <unk>", "nine [noise] [noise] one"]
    trained = Vocabulary.from_texts(texts, kind, size=20, markers=True)
    vocabulary = pickle.loads(pickle.dumps(Vocabulary.from_assets(trained.assets())))
    assert [symbol for symbol in vocabulary.symbols if "[" in symbol] == ["[noise]"]
    for text in texts:
        assert vocabulary.decode(vocabulary.encode(text)).split() == text.split()
    assert vocabulary.unknown("five [cough]") == {"[cough]"}
    assert split_words("你好 [噪音]") == ["你", "好", "[噪音]"]


@given(st.lists(st.sampled_from("'’ʼ‘`´′＇"), min_size=3, max_size=3))
def test_an_apostrophe_is_one_character_however_it_was_typed(marks):
    assert Normalizer()("п{}ять l{}eau dog{}s".format(*marks)) == "п'ять l'eau dog's"


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("bog‘ bogʻ bog O‘zbek", "", "bogʻ bogʻ bog oʻzbek"),
        ("bog' bog’ oʼzbek ma’no", "uz", "bogʻ bogʻ oʻzbek ma'no"),
        ("ʻŌlelo Hawaiʻi", "", "ʻōlelo hawaiʻi"),
        ("‘Ōlelo Hawai'i", "haw", "ʻōlelo hawaiʻi"),
        ("haʼ ꞌa", "", "haʼ ꞌa"),
        ("‚Guten Tag‘, ‘big dog’", "", "guten tag big dog"),
    ],
)
def test_an_apostrophe_that_is_a_letter_stays(text, language, expected):
    assert Normalizer(language=language)(text) == expected


def test_capitals_keep_the_sharp_s():
    assert Normalizer(uppercase=True)("Maße Masse MAẞE") == "MAßE MASSE MAßE"
    assert Normalizer().sparing("MASEß")("Maße") == "MAßE"
    assert Normalizer().sparing("MASEẞ")("Maße") == "MAẞE"
    assert Normalizer().sparing("aʼ")("aʼa") == "aʼa"


def test_the_first_rules_stay_as_they_were():
    text = "[noise] Maße <PERIOD> пʼять bog‘ R&amp;D"
    assert Normalizer(**FIRST)(text) == "noise maße <period> пʼять bog r amp d"
    assert Normalizer(uppercase=True, **FIRST)("Maße") == "MASSE"
    assert Vocabulary.from_texts(["<a>"]).assets() == {
        "symbols": ["<blank>", *"<>a"],
        "blank": 0,
        "tokens": "characters",
    }
