"""Keel's own audio augmentation: the effects of Paddle's augmentation file, then reverberation and noise."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
from ml_collections import ConfigDict

from asr.audio.scanning import measure
from asr.augment import waveform
from asr.corpus import Utterance
from asr.corpus.untranscribed import read_untranscribed
from common.data.findings import Findings
from common.data.lists import Resolver, read_lines
from common.data.transforms import Example
from common.io.console import count
from common.io.errors import BadFile, Refusal, suggest

# The limits of a setting.
_DECIBELS = (-200, 200)
_SPEED = (0.25, 4)
_MILLISECONDS = (-1e6, 1e6)
_PATH = None

# Each type's function, and its settings with their limits. The `Effects` make the change of speed themselves.
_TYPES: dict[str, tuple[Any, dict[str, tuple[float, float] | None]]] = {
    "volume": (waveform.volume, {"min_gain_dBFS": _DECIBELS, "max_gain_dBFS": _DECIBELS}),
    "shift": (waveform.shift, {"min_shift_ms": _MILLISECONDS, "max_shift_ms": _MILLISECONDS}),
    "speed": (None, {"min_speed_rate": _SPEED, "max_speed_rate": _SPEED}),
    "resample": (waveform.resample, {"new_sample_rate": (1000, 384_000)}),
    "bayesian_normal": (
        waveform.bayesian_normal,
        {"target_db": _DECIBELS, "prior_db": _DECIBELS, "prior_samples": (0, 1e12), "startup_delay": (0, 3600)},
    ),
    "noise": (waveform.noise, {"min_snr_dB": _DECIBELS, "max_snr_dB": _DECIBELS, "noise_manifest_path": _PATH}),
    "impulse": (waveform.impulse, {"impulse_manifest_path": _PATH}),
}
_OPTIONAL = {"startup_delay"}


class Effect(NamedTuple):
    """It is a `transform(example, rng)`, as a user's is. Keel's own all share the row's random generator."""

    change: Callable[..., np.ndarray] | None  # None for a change of speed.
    probability: float
    settings: dict[str, Any]

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if not self.change or rng.random() >= self.probability:
            return example
        samples = self.change(example["samples"], example["sample_rate"], rng, **self.settings)
        return example | {"samples": samples.astype(np.float32)}


@dataclasses.dataclass(frozen=True)
class Effects:
    """Speed sets a clip's length, so it is drawn with the batch, and then applied at its place in the chain."""

    chain: tuple[Effect, ...] = ()

    @property
    def speed_range(self) -> tuple[float, float]:
        slowest = 1.0
        fastest = 1.0
        for probability, least, most in self._speeds():
            slowest *= least if probability == 1 else min(least, 1)
            fastest *= most if probability == 1 else max(most, 1)
        return slowest, fastest

    def draw_speeds(self, clips: int, rng: np.random.Generator) -> np.ndarray:
        speeds = np.ones(clips)
        for probability, least, most in self._speeds():
            speeds *= np.where(rng.random(clips) < probability, rng.uniform(least, most, clips), 1)
        return speeds.clip(*self.speed_range)

    def play(self, utterance: Utterance, rate: int, speed: float, rng: np.random.Generator) -> np.ndarray:
        """The augmented samples. Played at `rate`, audio that was resampled to rate / speed runs at that speed."""
        place = next((number for number, effect in enumerate(self.chain) if not effect.change), 0)
        if place == 0 or speed == 1:
            return _apply(self.chain, utterance.read(round(rate / speed)), rate, rng)
        samples = _apply(self.chain[:place], utterance.read(rate), rate, rng)
        sped = soxr.resample(samples, rate, round(rate / speed))
        return _apply(self.chain[place:], sped if len(sped) else samples, rate, rng)

    def _speeds(self) -> list[tuple[float, float, float]]:
        """The (probability, least, most) of each change of speed."""
        return [
            (effect.probability, effect.settings["min_speed_rate"], effect.settings["max_speed_rate"])
            for effect in self.chain
            if not effect.change
        ]


def _apply(chain: tuple[Effect, ...], samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    example: Example = {"samples": samples, "sample_rate": rate}
    for effect in chain:
        example = effect(example, rng)
    return example["samples"]


def inline_effects(source: str) -> str:
    """The checked JSON of the file `source`, or of `source` itself. In the config, it shows a resume any change."""
    inline = source.lstrip().startswith("[")
    name = "config.augment.effects" if inline else source
    lines = {1: source} if inline else dict(read_lines(Path(source).expanduser()))
    try:
        entries = json.loads("\n".join(lines.get(number + 1, "") for number in range(max(lines, default=0))))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{name} is not JSON: {error}. Write a list of {{type, params, prob}}.") from error
    if not isinstance(entries, list):
        raise Refusal(f"{name} must be a list of {{type, params, prob}}, in square brackets.")
    resolve = Resolver(Path() if inline else Path(source).expanduser().parent)
    for number, entry in enumerate(entries, start=1):
        fault = _fault(entry)
        if fault:
            raise Refusal(f"entry {number} of {name} {fault}")
        for key, path in entry["params"].items():
            if isinstance(path, str) and not Path(path).exists():
                entry["params"][key] = resolve.find(path) or path
    return json.dumps(entries)


def read_effects(
    augment: ConfigDict, data_root: str, max_unusable: float, findings: Findings, notes: list[str]
) -> Effects:
    """Reads and checks the noises and impulses that `config.augment` names. Their faults go into `findings`."""
    entries = json.loads(inline_effects(augment.effects or "[]"))
    listed = [(entry["type"], entry["prob"], entry["params"]) for entry in entries]
    if any(augment.gain_db):
        least, most = augment.gain_db
        listed.append(("volume", 1.0, {"min_gain_dBFS": least, "max_gain_dBFS": most}))
    if augment.impulse_manifest:
        listed.append(("impulse", augment.impulse_probability, {"impulse_manifest_path": augment.impulse_manifest}))
    if augment.noise_manifest:
        least, most = augment.noise_snr
        settings = {"min_snr_dB": least, "max_snr_dB": most, "noise_manifest_path": augment.noise_manifest}
        listed.append(("noise", augment.noise_probability, settings))
    chain = []
    shown = []
    for kind, probability, settings in listed:
        if not probability:
            continue
        source = settings.pop(f"{kind}_manifest_path", "")
        among = ""
        if source:
            settings["sounds"] = _usable_clips(source, data_root, max_unusable, findings)
            among = f" from {count(len(settings['sounds']), 'clip')}"
        chain.append(Effect(_TYPES[kind][0], probability, settings))
        shown.append(f"{kind}{among} ({probability:.0%})")
    if shown:
        notes.append(f"Effects: {', '.join(shown)}")
    return Effects(tuple(chain))


def _usable_clips(source: str, data_root: str, max_unusable: float, findings: Findings) -> list[Utterance]:
    listed = read_untranscribed(source, data_root)
    problems = [one.fault for one in listed if one.fault]
    readable = [one for one in listed if not one.fault]
    usable = []
    for one, measurement in zip(readable, measure([one.clip for one in readable]), strict=True):
        if isinstance(measurement, BadFile):
            problems.append(one.finding(measurement.kind, measurement.reason))
            continue
        seconds, _, peak, _ = measurement
        if peak:
            usable.append(dataclasses.replace(one, duration=seconds))
        else:
            problems.append(one.finding("silence", "it is all zeros, so it is of no use as noise or an impulse."))
    findings.problems += problems
    findings.limit_unusable(source, problems, len(listed), max_unusable)
    return usable


def _fault(entry: Any) -> str:
    """What is wrong with an entry of the augmentation file, if anything."""
    if not (isinstance(entry, dict) and entry.keys() >= {"type", "params", "prob"}):
        return "must have a type, params and prob."
    kind = str(entry["type"])
    params = entry["params"]
    if kind not in _TYPES:
        return f"has the type {kind!r}. {suggest(kind, _TYPES)}"
    limits = _TYPES[kind][1]
    if not (isinstance(params, dict) and limits.keys() - _OPTIONAL <= params.keys() <= limits.keys()):
        return f"({kind}) must have the params {', '.join(limits)}."
    for key, value in [("prob", entry["prob"]), *params.items()]:
        limit = limits.get(key, (0, 1))
        if limit is _PATH:
            if not (isinstance(value, str) and value):
                return f"({kind}) has {value!r} for {key}. Give a path."
        elif type(value) not in (int, float) or not limit[0] <= value <= limit[1]:
            return f"({kind}) has {value!r} for {key}. Give a number from {limit[0]:g} to {limit[1]:g}."
    for key in params:
        if key.startswith("min_") and params[key] > params[key.replace("min_", "max_", 1)]:
            return f"({kind}) has a {key} above its maximum. Swap them."
    return ""
