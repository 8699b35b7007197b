"""The chain of changes that training makes to the audio: Paddle's augmentation file, then any recipe's own."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
from ml_collections import ConfigDict

from asr.augment import waveform
from asr.corpus import Utterance
from asr.corpus.untranscribed import read_sounds
from asr.data import checks
from common.data.findings import Findings
from common.data.lists import Resolver, read_lines
from common.io.console import count
from common.io.errors import BadFile, Refusal, suggest

_DECIBELS, _SPEED, _MILLISECONDS, _PATH = (-200, 200), (0.25, 4), (-1e6, 1e6), None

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
    change: Callable[..., np.ndarray] | None  # None for a change of speed.
    probability: float
    settings: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Effects:
    """Speed sets a clip's length, so it is drawn with the batch, and then made at its place in the chain."""

    chain: tuple[Effect, ...] = ()

    @property
    def speed_range(self) -> tuple[float, float]:
        ranges = [(min(least, 1), max(most, 1)) if p < 1 else (least, most) for p, least, most in self._speeds()]
        least, most = np.prod([(1.0, 1.0), *ranges], 0).tolist()
        return least, most

    def draw_speeds(self, clips: int, rng: np.random.Generator) -> np.ndarray:
        drawn = [np.where(rng.random(clips) < p, rng.uniform(a, b, clips), 1) for p, a, b in self._speeds()]
        return np.prod([np.ones(clips), *drawn], 0).clip(*self.speed_range)

    def play(self, utterance: Utterance, rate: int, speed: float, rng: np.random.Generator) -> np.ndarray:
        """Played at `rate`, audio that was resampled to rate / speed runs at that speed."""
        place = next((n for n, effect in enumerate(self.chain) if not effect.change), 0)
        before, after = self.chain[:place], self.chain[place:]
        if not before or speed == 1:
            return _apply(self.chain, utterance.read(round(rate / speed)), rate, rng)
        samples = _apply(before, utterance.read(rate), rate, rng)
        sped = soxr.resample(samples, rate, round(rate / speed))
        return _apply(after, sped if len(sped) else samples, rate, rng)

    def _speeds(self) -> list[tuple[float, float, float]]:
        speeds = [effect for effect in self.chain if not effect.change]
        return [(p, settings["min_speed_rate"], settings["max_speed_rate"]) for _, p, settings in speeds]


def _apply(chain: tuple[Effect, ...], samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    for change, probability, settings in chain:
        if change and rng.random() < probability:
            samples = change(samples, rate, rng, **settings).astype(np.float32)
    return samples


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
        if fault := _fault(entry):
            raise Refusal(f"entry {number} of {name} {fault}")
        for key, path in entry["params"].items():
            if isinstance(path, str) and not Path(path).exists():
                entry["params"][key] = resolve.find(path) or path
    return json.dumps(entries)


def load_effects(config: ConfigDict, findings: Findings, notes: list[str]) -> Effects:
    """Reads and checks the sounds that `config.augment` names. What is wrong with them goes into `findings`."""
    augment = config.augment
    entries = json.loads(inline_effects(augment.effects or "[]"))
    listed = [(entry["type"], entry["prob"], entry["params"]) for entry in entries]
    if augment.impulse_manifest:
        listed.append(("impulse", augment.impulse_probability, {"impulse_manifest_path": augment.impulse_manifest}))
    if augment.noise_manifest:
        settings = dict(zip(_TYPES["noise"][1], (*augment.noise_snr, augment.noise_manifest), strict=True))
        listed.append(("noise", augment.noise_probability, settings))
    chain, shown = [], []
    for kind, probability, settings in listed:
        if probability:
            if source := settings.pop(f"{kind}_manifest_path", ""):
                settings["sounds"] = _usable_sounds(source, config, findings)
            chain.append(Effect(_TYPES[kind][0], probability, settings))
            among = f" from {count(len(settings['sounds']), 'clip')}" if source else ""
            shown.append(f"{kind}{among} ({probability:.0%})")
    notes += [f"Effects: {', '.join(shown)}"] if shown else []
    return Effects(tuple(chain))


def _usable_sounds(source: str, config: ConfigDict, findings: Findings) -> list[Utterance]:
    sounds = read_sounds(source, config.data.root)
    problems, readable, usable = [s.fault for s in sounds if s.fault], [s for s in sounds if not s.fault], []
    for sound, result in zip(readable, checks.measure([sound.clip for sound in readable]), strict=True):
        if isinstance(result, BadFile):
            problems.append(sound.finding(result.kind, result.reason))
        elif not result[2]:
            problems.append(sound.finding("silence", "it is all zeros, so it is of no use as noise or an impulse."))
        else:
            usable.append(dataclasses.replace(sound, duration=result[0]))
    findings.problems += problems
    findings.limit_unusable(source, problems, len(sounds), config.data.max_unusable)
    return usable


def _fault(entry: Any) -> str:
    if not (isinstance(entry, dict) and entry.keys() >= {"type", "params", "prob"}):
        return "must have a type, params and prob."
    kind, params = str(entry["type"]), entry["params"]
    if kind not in _TYPES:
        return f"has the type {kind!r}. {suggest(kind, _TYPES)}"
    limits = _TYPES[kind][1]
    if not (isinstance(params, dict) and limits.keys() - _OPTIONAL <= params.keys() <= limits.keys()):
        return f"({kind}) must have the params {', '.join(limits)}."
    for key, value in [("prob", entry["prob"]), *params.items()]:
        if (limit := limits.get(key, (0, 1))) is _PATH:
            if not (isinstance(value, str) and value):
                return f"({kind}) has {value!r} for {key}. Give a path."
        elif type(value) not in (int, float) or not limit[0] <= value <= limit[1]:
            return f"({kind}) has {value!r} for {key}. Give a number from {limit[0]:g} to {limit[1]:g}."
    if crossed := [key for key in params if key.startswith("min_") and params[key] > params[f"max_{key[4:]}"]]:
        return f"({kind}) has a {crossed[0]} above its maximum. Swap them."
    return ""
