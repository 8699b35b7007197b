import base64

import pytest

from asr.text.vocabulary import Vocabulary
from common.io.errors import Refusal

TEXTS = ["the cat sat on the mat", "the thin cat", "", "naïve 中国"] * 5


def test_pieces_spell_every_text_and_are_the_same_each_time():
    vocabulary = Vocabulary.from_texts(TEXTS, "sentencepiece", size=24)
    assert len(vocabulary) <= 24 and vocabulary == Vocabulary.from_texts(TEXTS, "sentencepiece", size=24)
    assert [vocabulary.decode(vocabulary.encode(text)).strip() for text in TEXTS] == TEXTS
    assert len(vocabulary.encode(TEXTS[0])) < len(TEXTS[0]) and vocabulary.unknown("the 91 zed") == {*"91zd"}
    assert Vocabulary.from_assets(vocabulary.assets()) == vocabulary


def test_a_model_file_is_read_and_a_size_too_small_is_refused(tmp_path):
    vocabulary = Vocabulary.from_texts(TEXTS, "sentencepiece", blank_last=True)
    (path := tmp_path / "spm.model").write_bytes(base64.b64decode(vocabulary.model))
    assert Vocabulary.from_file(path, "sentencepiece", blank_last=True) == vocabulary
    with pytest.raises(Refusal, match="kind=sentencepiece"):
        Vocabulary.from_file(path)
    path.write_text("a\nb\n")
    with pytest.raises(Refusal, match="not a SentencePiece model"):
        Vocabulary.from_file(path, "sentencepiece")
    with pytest.raises(Refusal, match=r"tokens\.size from 5 to 16"):
        Vocabulary.from_texts(TEXTS, "sentencepiece", size=5)
