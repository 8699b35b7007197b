import collections

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr.metrics.rates import edits, error_rates


def sentences(least):
    return st.lists(st.text("abé한", min_size=1, max_size=3), min_size=least, max_size=6).map(" ".join)


@given(st.lists(st.tuples(sentences(1), sentences(0)), min_size=1, max_size=5))
def test_a_sets_error_rates_equal_jiwer(pairs):
    totals = collections.Counter()
    for pair in pairs:
        totals.update(edits(*pair))
    references, hypotheses = map(list, zip(*pairs, strict=True))
    expected = {"wer": jiwer.wer(references, hypotheses), "cer": jiwer.cer(references, hypotheses)}
    assert error_rates(totals) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "errors", "characters"),
    [
        ("今天 天气 很 好", "今天天气很好", 0, 6),
        ("用 my phone 吧", "用myphone 吧", 1, 10),
        ("ไปไหน มา", "ไป ไหนมา", 0, 7),
    ],
)
def test_spaces_do_not_count_in_an_unspaced_script(reference, hypothesis, errors, characters):
    sums = edits(reference, hypothesis)
    assert (sums["character_errors"], sums["characters"]) == (errors, characters)
