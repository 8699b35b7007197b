"""Each change to the audio against a worked case, and the file that lists them."""

import json

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asr.audio.features import build_frontend
from asr.augment.effects import inline_effects, read_effects
from asr.corpus import Utterance
from asr.corpus.untranscribed import read_untranscribed
from asr.data.batches import TrainingBatches
from asr.text.vocabulary import Vocabulary
from common.data.findings import Findings
from common.io.errors import Refusal
from configs import ds2, ds2_paddle

RATE = 16000
TIME = np.arange(RATE) / RATE
TONES = (0.2 * np.sin(2 * np.pi * 500 * TIME) + 0.2 * np.sin(2 * np.pi * 6000 * TIME)).astype(np.float32)


def entry(kind, prob=1.0, **params):
    return {"type": kind, "params": params, "prob": prob}


def write(path, samples, rate=RATE):
    soundfile.write(path, samples, rate, "FLOAT")
    return str(path)


def effects_of(*entries, findings=None, **augment):
    config = ds2.get_config()
    config.augment.update(effects=json.dumps(entries), **augment)
    return read_effects(config.augment, config.data.root, config.data.max_unusable, findings or Findings(), [])


@pytest.fixture
def play(tmp_path):
    def run(*entries, samples=TONES, speed=1.0, seed=0, **augment):
        clip = Utterance(write(tmp_path / "clip.wav", samples))
        return effects_of(*entries, **augment).play(clip, RATE, speed, np.random.default_rng(seed))

    return run


def test_volume_happens_as_often_as_it_should(play):
    louder = entry("volume", 0.25, min_gain_dBFS=20, max_gain_dBFS=20)
    gains = [round(play(louder, seed=seed).max() / TONES.max()) for seed in range(100)]
    assert set(gains) == {1, 10} and 12 < gains.count(10) < 38


@pytest.mark.parametrize(("ms", "expected"), [(0.125, [3, 4, 0, 0]), (-0.0625, [0, 1, 2, 3]), (900, [0, 0, 0, 0])])
def test_shift(play, ms, expected):
    assert play(entry("shift", min_shift_ms=ms, max_shift_ms=ms), samples=[1.0, 2, 3, 4]).tolist() == expected


def test_resampling_takes_away_the_band_above(play):
    spectrum = np.abs(np.fft.rfft(play(entry("resample", new_sample_rate=8000)))) / (RATE / 2)
    assert (spectrum[500], spectrum[6000]) == pytest.approx((0.2, 0), abs=1e-3)


def test_bayesian_normal_equals_a_loop(play):
    samples = TONES[:50]
    heard = [samples[: max(n, 16) + 1] for n in range(50)]
    levels = [10 * np.log10((np.sum(part**2) + 30 * 0.001) / (len(part) + 30)) for part in heard]
    change = entry("bayesian_normal", target_db=-20, prior_db=-30, prior_samples=30, startup_delay=0.001)
    np.testing.assert_allclose(play(change, samples=samples), samples * 10 ** ((-20 - np.array(levels)) / 20), 1e-5)


@pytest.mark.parametrize("seconds", [0.3, 5])
def test_noise_comes_at_its_ratio_from_a_manifest_with_no_text(play, tmp_path, seconds):
    write(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.01, int(8000 * seconds)), 8000)
    (tmp_path / "noise.jsonl").write_text(json.dumps({"audio_filepath": "noise.wav", "duration": seconds}))
    manifest = str(tmp_path / "noise.jsonl")
    by_file = play(entry("noise", min_snr_dB=7, max_snr_dB=7, noise_manifest_path=manifest))
    by_recipe = play(noise_manifest=manifest, noise_probability=1.0, noise_snr=(7.0, 7.0))
    np.testing.assert_array_equal(by_file, by_recipe)
    assert 20 * np.log10(TONES.std() / (by_file - TONES).std()) == pytest.approx(7, abs=0.01)


def test_an_impulse_adds_its_echo_and_no_delay(play, tmp_path):
    room = write(tmp_path / "room.wav", [0, 0, 0.8, 0, 0.6])
    heard = play(entry("impulse", impulse_manifest_path=room), samples=[0, 1.0, 0, 0, 0])
    np.testing.assert_allclose(heard, [0, 0.8, 0, 0.6, 0], atol=1e-6)


@pytest.mark.parametrize(("speed_first", "quiet"), [(True, 0.1), (False, 0.05)])
def test_effects_come_in_their_order(play, speed_first, quiet):
    chain = [entry("speed", min_speed_rate=2, max_speed_rate=2), entry("shift", min_shift_ms=-100, max_shift_ms=-100)]
    heard = play(*(chain if speed_first else chain[::-1]), speed=2.0)
    assert len(heard) == RATE / 2 and np.argmax(abs(heard) > 0.05) / RATE == pytest.approx(quiet, abs=0.001)


def test_each_drawn_speed_fits_its_batch(tmp_path):
    config, effects = ds2_paddle.get_config(), effects_of(entry("speed", 0.5, min_speed_rate=0.7, max_speed_rate=0.9))
    frontend = build_frontend(**config.features, statistics={"mean": [0], "std": [1]})
    clips = [Utterance(write(tmp_path / f"{n}.wav", TONES[: 400 * n]), "a", n / 40) for n in range(1, 41)]
    options = dict(weights=(), batch_size=4, buckets=3, sortagrad=False, seed=0, augment=config.augment)
    batches = TrainingBatches([clips], frontend, Vocabulary.from_texts("a"), effects=effects, **options)
    played = [(clip, plan.blank) for plan in map(batches.plan, range(10)) for clip in plan.items]
    slowed = [clip.speed for clip, _ in played if clip.speed != 1]
    assert 10 < len(set(slowed)) < 30 and min(slowed) >= 0.7 and max(slowed) <= 0.9
    for clip, blank in played:
        frames = batches.load(clip, np.random.default_rng(0))["frames"]
        assert clip.frames - 1 <= frames <= clip.frames <= len(blank["features"])


def test_sounds_come_from_a_folder_or_a_list_and_bad_ones_are_named(tmp_path):
    files = [write(tmp_path / "a b.wav", TONES), write(tmp_path / "zeros.wav", np.zeros(9))]
    (tmp_path / "list.txt").write_text("a b.wav\r\n\r\nzeros.wav\r\n", "utf-16")
    for source in tmp_path, tmp_path / "list.txt":
        assert [sound.file for sound in read_untranscribed(str(source))] == files
    findings = Findings()
    effects_of(noise_manifest=str(tmp_path), findings=findings)
    assert "1 of 2" in findings.refusals[0] and "zeros.wav" in findings.refusals[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[\n\n{]", "not JSON.*line 3"),
        ("{}", "must be a list"),
        (json.dumps([entry("sped")]), "entry 1 of .*a.json has the type 'sped'. Did you mean speed"),
        (json.dumps([entry("shift", min_shift_ms=1)]), "min_shift_ms, max_shift_ms"),
        (json.dumps([entry("shift", min_shift_ms=1, max_shift_ms=0)]), "above its maximum"),
        (json.dumps([entry("resample", 50, new_sample_rate=8000)]), "50 for prob"),
        (json.dumps([entry("speed", min_speed_rate=0, max_speed_rate=1)]), "0 for min_speed_rate"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(Refusal, match=message):
        inline_effects(str(tmp_path / "a.json"))


ANYTHING = st.one_of(st.none(), st.floats(), st.integers(), st.text(max_size=3), st.lists(st.integers(), max_size=1))
KINDS = st.sampled_from(["resample", "impulse"]) | ANYTHING
PARAMS = st.dictionaries(st.sampled_from(["new_sample_rate", "impulse_manifest_path"]), ANYTHING) | ANYTHING


@given(st.lists(st.fixed_dictionaries({"type": KINDS, "params": PARAMS, "prob": ANYTHING}) | ANYTHING, max_size=2))
def test_any_json_is_taken_as_it_is_or_refused(entries):
    try:
        assert len(json.loads(inline_effects(json.dumps(entries)))) == len(entries)
    except Refusal as refusal:
        assert str(refusal).startswith("entry ")


def test_a_gain_is_drawn_for_each_clip(tmp_path):
    config = ds2.get_config()
    assert not read_effects(config.augment, "", 0, Findings(), []).chain
    config.augment.gain_db = (-6.0, 12.0)
    effects = read_effects(config.augment, "", 0, Findings(), [])
    clip = Utterance(write(tmp_path / "a.wav", TONES), "a")
    rng = np.random.default_rng(0)
    gains = [20 * np.log10(effects.play(clip, RATE, 1, rng).std() / TONES.std()) for _ in range(50)]
    assert -6 <= min(gains) < -4 and 10 < max(gains) <= 12
