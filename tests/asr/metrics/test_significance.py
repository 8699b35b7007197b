"""The paired test, against SciPy's and by simulation."""

import numpy as np
import pytest
import scipy.stats

from asr.metrics.significance import paired_test

TRIALS = 400
MOST_FALSE_ALARMS = scipy.stats.binom.ppf(0.999, TRIALS, 0.05)


def corpus(rng, speakers, gain=0.0):
    """Two systems' errors. Each suits some speakers better than the other does, and speakers differ in size."""
    speaker = np.repeat(np.arange(speakers), rng.integers(3, 20, speakers))
    words = rng.integers(3, 30, len(speaker))
    rates = rng.uniform(0.1, 0.3, speakers) + rng.uniform(-0.07, 0.07, (2, speakers)) - np.array([[0], [gain]])
    first, second = rng.binomial(words, rates.clip(0)[:, speaker])
    return second - first, words, speaker.astype(str).tolist()


@pytest.mark.parametrize("speakers", [2, 5, 9])
def test_the_p_value_is_that_of_scipys_exact_test_on_the_speakers_totals(speakers):
    differences, words, names = corpus(np.random.default_rng(speakers), speakers, gain=0.03)
    totals = [differences[np.array(names) == name].sum() for name in sorted(set(names))]
    expected = scipy.stats.permutation_test([totals], np.sum, permutation_type="samples", n_resamples=np.inf)
    assert paired_test(differences, words, names).p_value == pytest.approx(expected.pvalue)


def test_drawn_exchanges_give_the_sign_tests_p_value():
    differences = np.repeat([1, -1, 0], [35, 20, 45])
    result = paired_test(differences, np.full(100, 10), [""] * 100)
    assert result.p_value == pytest.approx(scipy.stats.binomtest(35, 55).pvalue, abs=0.008)
    assert (result.unit, result.groups, result.value) == ("utterance", 100, 0.015)


@pytest.mark.parametrize("speakers", [8, 20])
def test_equal_systems_raise_a_false_alarm_one_time_in_twenty(speakers):
    rng = np.random.default_rng(0)
    results = [paired_test(*corpus(rng, speakers)) for _ in range(TRIALS)]
    assert 0.02 * TRIALS <= sum(result.p_value < 0.05 for result in results) <= MOST_FALSE_ALARMS
    for result in results:
        assert (result.p_value <= 0.05) == (not result.interval[0] <= 0 <= result.interval[1])


def test_ignoring_the_speakers_would_raise_far_more():
    rng = np.random.default_rng(0)
    corpora = [corpus(rng, 6) for _ in range(60)]
    alarms = [paired_test(errors, words, [""] * len(words)).p_value < 0.05 for errors, words, _ in corpora]
    assert np.mean(alarms) > 0.15


def test_a_real_gain_is_found_and_its_interval_covers_it():
    rng = np.random.default_rng(0)
    results = [paired_test(*corpus(rng, 12, gain=0.07)) for _ in range(TRIALS)]
    assert np.mean([result.p_value < 0.05 for result in results]) > 0.7
    assert sum(not result.interval[0] <= -0.07 <= result.interval[1] for result in results) <= MOST_FALSE_ALARMS


def test_too_few_speakers_bound_no_interval_and_one_speaker_is_resampled_by_utterance():
    ones = np.ones(10)
    assert paired_test(ones, ones, list("aabbccddee"))[1:] == (None, 2 / 2**5, "speaker", 5)
    assert paired_test(ones, ones, ["a"] * 10)[1:] == ([1, 1], 2 / 2**10, "utterance", 10)
    assert paired_test(0 * ones, ones, [*"aabbccdd", "", ""])[2:] == (1, "speaker", 6)
