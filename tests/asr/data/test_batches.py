import itertools

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asr.audio.features import Frontend
from asr.corpus import Utterance
from asr.data.batches import EvaluationBatches, TrainingBatches
from asr.data.buckets import fit_buckets
from asr.text.vocabulary import Vocabulary
from common.io.errors import BadFile
from configs import ds2

FRONTEND, VOCABULARY = Frontend("linear", 16000, 20, 10, 40), Vocabulary.from_texts(["ab"])
DURATIONS = np.random.default_rng(0).uniform(0.5, 9, 101)
UTTERANCES = [Utterance(f"{n}.wav", "ab" * int(5 * seconds), seconds) for n, seconds in enumerate(DURATIONS)]


def training(utterances, sortagrad=True, batch_seconds=0, shuffle="buckets", buckets=3, **augment):
    options = dict(batch_seconds=batch_seconds, weights=(), batch_size=8, buckets=buckets, sortagrad=sortagrad, seed=0)
    options["shuffle"] = shuffle
    return TrainingBatches(
        [utterances], FRONTEND, VOCABULARY, augment={**ds2.get_config().augment, **augment}, **options
    )


def epoch(batches, number):
    return [batches.plan(number * len(batches) + place) for place in range(len(batches))]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=25), st.integers(1, 4))
def test_buckets_leave_the_least_padding_of_any_choice(lengths, buckets):
    def frames(edges):
        return sum(min(edge for edge in edges if edge >= length) for length in lengths)

    choices = (sorted(edges) for edges in itertools.combinations(range(8, 97, 8), buckets))
    edges = fit_buckets(np.array(lengths), buckets).tolist()
    assert len(edges) <= buckets and edges == sorted(edges)
    assert frames(edges) == min(frames(choice) for choice in choices if choice[-1] >= max(lengths))


def test_each_epoch_has_every_clip_once_in_few_shapes_that_hold_it():
    batches, shapes = training(UTTERANCES), set()
    for number in range(4):
        plans = epoch(batches, number)
        assert sorted(clip.file for plan in plans for clip in plan.items) == sorted(u.file for u in UTTERANCES)
        assert {clip.speed for plan in plans for clip in plan.items} == {0.9, 1.0, 1.1}
        for plan in plans:
            frames, labels = len(plan.blank["features"]), len(plan.blank["labels"])
            assert all(clip.frames <= frames and len(clip.utterance.text) <= labels for clip in plan.items)
            shapes.add((frames, labels))
    assert len(shapes) == 3


@pytest.mark.parametrize(("sortagrad", "number", "ordered"), [(True, 0, True), (True, 1, False), (False, 0, False)])
def test_sortagrad_orders_the_first_epoch_only(sortagrad, number, ordered):
    frames = [clip.frames for plan in epoch(training(UTTERANCES, sortagrad), number) for clip in plan.items]
    assert (frames == sorted(frames)) == ordered


def test_evaluation_has_every_clip_once():
    plans = epoch(EvaluationBatches(UTTERANCES, FRONTEND, VOCABULARY, 3, devices=2), 0)
    assert sorted(clip.file for plan in plans for clip in plan.items) == sorted(u.file for u in UTTERANCES)
    assert len({(plan.rows, plan.blank["features"].shape) for plan in plans}) == 3


@pytest.mark.parametrize(("rate", "speed"), [(16000, 1.0), (44100, 1.25), (8000, 0.8)])
def test_speed_scales_the_length_and_the_pitch_at_any_sample_rate(tmp_path, rate, speed):
    time = np.arange(2 * rate) / rate
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 1000 * time) * (time < 0.2), rate)
    batches = training(
        [Utterance(str(tmp_path / "a.wav"), "ab", 2.0)], speeds=(speed,), frequency_masks=0, time_masks=0
    )
    clip = batches.plan(0).items[0]
    features = batches.load(clip, np.random.default_rng(0))["features"]
    assert len(features) == pytest.approx(201 / speed, abs=1)
    assert np.flatnonzero(features[8] > 2).mean() * 50 == pytest.approx(1000 * speed, abs=50)

    soundfile.write(tmp_path / "a.wav", np.zeros(rate), rate)
    with pytest.raises(BadFile):
        batches.load(clip, np.random.default_rng(0))


def test_batches_by_duration_keep_to_it_and_hold_every_clip_once_an_epoch():
    batches = training(UTTERANCES, batch_seconds=42)
    plans = [batches.plan(index) for index in range(6 * len(batches))]
    files = [clip.file for plan in plans for clip in plan.items]
    for start in range(0, 505, 101):
        assert sorted(files[start : start + 101]) == sorted(u.file for u in UTTERANCES)
    shapes = {(plan.rows, len(plan.blank["features"])) for plan in plans}
    assert len(shapes) == len(dict(shapes)) == 3 and all(3000 < rows * frames <= 4201 for rows, frames in shapes)
    assert all(len(plan.items) <= plan.rows for plan in plans)
    assert training(UTTERANCES, batch_seconds=42).plan(len(plans) - 1).items == plans[-1].items


@pytest.mark.parametrize("shuffle", ["instance_shuffle", "batch_shuffle", "batch_shuffle_clipped"])
def test_paddles_orders(shuffle):
    ranks = {u.file: rank for rank, u in enumerate(sorted(UTTERANCES, key=lambda u: u.duration))}
    spaced = [Utterance(u.file, u.text, 1 + ranks[u.file] / 10) for u in UTTERANCES]
    batches = training(spaced, shuffle=shuffle, speeds=(1.0,))
    dealt = [[ranks[clip.file] for clip in batches.plan(index).items] for index in range(26)]
    assert sum(dealt[:13], []) == list(range(101)) and len(dealt[12]) == 5  # noqa: RUF017
    runs = [batch == list(range(batch[0], batch[0] + 8)) for batch in dealt[13:]]
    later = list(itertools.chain(*dealt[13:]))
    if shuffle == "batch_shuffle_clipped":
        assert all(runs) and len(set(later[:88])) == 88 and len({first % 8 for first in later[:88:8]}) == 1
    else:
        assert sorted(later) == list(range(101)) and sum(runs) in ((11, 12) if shuffle == "batch_shuffle" else (0,))
    assert later[:88] != sorted(later[:88])
    assert len(training(spaced[:3], False, shuffle=shuffle).plan(5).items) == 3


def test_given_buckets_are_used_and_still_hold_the_longest_clip():
    edges = training(UTTERANCES, buckets=(10, 200, 300, 800), speeds=(1.0,)).edges
    assert edges.tolist() == [200, 300, 800, FRONTEND.frames(DURATIONS.max())]
