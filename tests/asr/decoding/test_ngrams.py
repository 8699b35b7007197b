import collections
import gzip
import math

import numpy as np
import pytest

from asr import lm
from asr.decoding import ngrams
from asr.decoding.arpa import encode_arpa
from asr.decoding.kneser_ney import estimate
from asr.decoding.search import word_score
from common.io.errors import Refusal
from tests.asr.decoding.plain import PlainModel

RNG = np.random.default_rng(0)
SENTENCES = [[f"w{min(n, 150)}" for n in RNG.zipf(1.4, RNG.integers(1, 9))] for _ in range(300)]
# Pruning has left `b a c` without its context `b a`, and without its suffix `a c`.
PRUNED = """\\data\\
ngram 1=5
ngram 2=2
ngram 3=1

\\1-grams:
-99 <s> -0.5
-0.7 </s>
-0.5 a -0.2
-0.6 b -0.3
-0.9 c -0.1

\\2-grams:
-0.2 <s> b -0.15
-0.4 c a -0.25

\\3-grams:
-0.1 b a c

\\end\\
"""


def sentence_score(model, words):
    state, total = model.grams.marks[0], 0
    for word in [*words, "</s>"]:
        score, state = word_score(model.grams, state, model.words.index(word))
        total += score
    return total


def test_scores_follow_the_definition_where_pruning_left_gaps(tmp_path):
    (path := tmp_path / "lm.arpa").write_text(PRUNED)
    model, plain = ngrams.load(path), PlainModel(path)
    for words in (RNG.choice(list("abc"), n).tolist() for n in RNG.integers(0, 7, 200)):
        assert sentence_score(model, words) == pytest.approx(plain.sentence(words), abs=1e-4)


def test_real_models_load(real_data):
    for path in real_data / "an4/etc/an4.lm", *(real_data / "forms/mfa").rglob("*.arpa"):
        model, plain = ngrams.load(path), PlainModel(path)
        grams = [gram for gram in plain.entries if not {"<s>", "</s>"} & set(gram)]
        for words in (grams[one] + grams[other] for one, other in RNG.integers(len(grams), size=(50, 2))):
            assert sentence_score(model, words) == pytest.approx(plain.sentence(words), abs=1e-3)


def test_a_gzipped_windows_copy_reads_alike_and_then_comes_from_the_cache(tmp_path, monkeypatch):
    (path := tmp_path / "lm.gz").write_bytes(gzip.compress(("\ufeffNotes\n" + PRUNED).replace("\n", "\r\n").encode()))
    first = sentence_score(ngrams.load(path), "bac")
    assert first == pytest.approx(math.log(10) * (-0.2 + (-0.15 - 0.3 - 0.5) - 0.1 + (-0.1 - 0.7)))
    with monkeypatch.context() as patch:
        patch.setattr(ngrams, "read_arpa", None)
        assert sentence_score(ngrams.load(path), "bac") == first
    path.write_text(PRUNED.replace("-0.1 b", "-1.1 b"))
    assert sentence_score(ngrams.load(path), "bac") == pytest.approx(first - math.log(10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("one sentence\n", "python -m asr.lm"),
        (PRUNED[:-20], "cut off|is no 3-gram"),
        (PRUNED.replace("\\end\\", ""), "cut off"),
        (PRUNED.replace("ngram 2=2", "ngram 2=3"), "has 2 2-grams, and its header says 3"),
        (PRUNED.replace("c a -0.25", "c d"), ":15 has the word 'd'"),
        (PRUNED.replace("-0.6 b", "-0,6 b"), ":10 is no 1-gram"),
        (PRUNED.replace("-0.6 b", "nan b"), "NaN"),
        ("mmap lm http\0\0", "KenLM's binary format"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "lm.arpa").write_text(text)
    with pytest.raises(Refusal, match=message):
        ngrams.load(tmp_path / "lm.arpa")


def kneser_ney(sentences, order):
    """Chen and Goodman's equations, a word at a time."""
    padded = [("<s>", *sentence, "</s>") for sentence in sentences]
    raw = collections.Counter(s[i : i + n] for s in padded for n in range(1, order + 1) for i in range(len(s) - n + 1))
    follows = collections.Counter(gram[1:] for gram in raw)
    counts = {g: n if len(g) == order or g[0] == "<s>" else follows[g] for g, n in raw.items() if g != ("<s>",)}

    def probability(context, word):
        seen = collections.Counter(n for gram, n in counts.items() if len(gram) == len(context) + 1)
        y = seen[1] / (seen[1] + 2 * seen[2])
        discount = [0, *(k - (k + 1) * y * seen[k + 1] / seen[k] for k in (1, 2, 3))]
        after = {gram[-1]: n for gram, n in counts.items() if gram[:-1] == context}
        lower = probability(context[1:], word) if context else 1 / (len(after) + 1)
        spared, own = sum(discount[min(n, 3)] for n in after.values()), after.get(word, 0)
        return (own - discount[min(own, 3)] + spared * lower) / sum(after.values()) if after else lower

    return probability


def test_estimates_equal_the_equations_and_sum_to_one(tmp_path):
    (path := tmp_path / "lm.arpa").write_bytes(encode_arpa(estimate(SENTENCES, 3), gzipped=False))
    model, expected = PlainModel(path), kneser_ney(SENTENCES, 3)
    for context in ("<s>",), ("<s>", "w1"), ("w1", "w2"), ("w7", "w9"), ("w3",):
        assert sum(math.exp(model.word(context, word)) for word in model.words) == pytest.approx(1, abs=1e-4)
        for word in "w1", "w5", "</s>", "<unk>":
            assert math.exp(model.word(context, word)) == pytest.approx(expected(context, word), rel=1e-4)


def test_one_command_builds_a_model_from_text(keel, tmp_path):
    (text := tmp_path / "text.txt").write_text("Hello, world!\n\n<s> 你好 </s>\n")
    ran = keel(lm, f"--text={text}", f"--output={tmp_path / 'new/lm.arpa.gz'}", "--order=6", "--json")
    assert ran.json["ngrams"] == [7, 6, 4, 2]
    assert ngrams.load(tmp_path / "new/lm.arpa.gz").words[3:] == ["hello", "world", "你", "好"]
    assert "overwrite the input" in keel(lm, f"--text={text}", f"--output={text}", status=2).err
    text.write_text("...\n")
    assert "there is no word" in keel(lm, f"--text={text}", f"--output={tmp_path / 'lm.arpa'}", status=2).err
