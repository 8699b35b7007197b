"""From the manifests in a config to utterances that are known to train, and a report on the rest."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from asr.augment.effects import Effects, load_effects
from asr.corpus import Utterance
from asr.data import checks, facts, holdout
from asr.data import unpaired as sources
from asr.text.vocabulary import PIECES, SPLITS, Vocabulary
from common import cluster
from common.data.findings import Findings
from common.io.console import count
from common.io.errors import Refusal


@dataclasses.dataclass
class SpeechData:
    """Sets by short name, in flag order. Every utterance in them can be read."""

    train: dict[str, list[Utterance]]
    dev: dict[str, list[Utterance]]
    vocabulary: Vocabulary
    findings: Findings  # Its `usable` counts the training manifests before any of them is held out.
    notes: list[str]
    effects: Effects
    sounds: dict[str, list[Utterance]] = dataclasses.field(default_factory=dict)  # The unpaired sets.
    sentences: dict[str, list[Utterance]] = dataclasses.field(default_factory=dict)

    @property
    def texts(self) -> list[str]:
        """All that the run learns to write."""
        return [one.text for one in itertools.chain(*self.train.values(), *self.sentences.values())]


def load_data(
    config: ConfigDict,
    output_frames: Callable[[float], int],
    inherited: Vocabulary | None = None,
    *,
    hold_out: bool = True,
) -> SpeechData:
    """Reads and checks a run's corpora. What would stop training is in `findings.refusals`, not raised.

    `output_frames(seconds)` is how many frames the model emits for that much audio. The
    vocabulary is that of `config.data.vocab_path`, or else as `choose_vocabulary` says.
    """
    train_names = _names(config.data.train_manifest, "--train_manifest")
    dev_names = _names(config.data.dev_manifest, "--dev_manifest")
    vocabulary = Vocabulary.from_file(config.data.vocab_path, **config.tokens) if config.data.vocab_path else None
    findings = Findings(facts={"outside_duration_range": 0})
    notes: list[str] = []

    frames, effects = functools.cache(output_frames), load_effects(config, findings, notes)
    speed = findings.facts["fastest_speed"] = max(config.augment.speeds, default=1.0) * effects.speed_range[1]
    train = {
        name: _training_set(manifest, config, frames, speed, vocabulary, findings, notes)
        for name, manifest in train_names.items()
    }
    findings.usable = sum(map(len, train.values()))
    findings.warnings += checks.duplicates(itertools.chain(*train.values()))
    dev = {}
    for name, manifest in dev_names.items():
        dev[name] = [utterance for utterance in _references(manifest, config, findings) if not utterance.fault]
        findings.warnings += checks.overlap(itertools.chain(*train.values()), dev[name])
    if hold_out and not dev and findings.usable:
        train, dev, note = holdout.split(train, config.data.dev_fraction)
        notes.append(note)

    data = SpeechData(train, dev, vocabulary or Vocabulary(()), findings, notes, effects)
    _add_unpaired(data, config, frames, speed, vocabulary, withhold=hold_out)

    train, texts = data.train, data.texts
    characters = facts.count_characters([utterance.text for utterance in itertools.chain(*train.values())])
    if findings.usable and not characters:
        findings.refusals.append("every training transcript is empty. Check the list's text field.")
    if not vocabulary:
        vocabulary = choose_vocabulary(texts, config, inherited)
        if vocabulary.model:  # Only now is it known how many pieces each transcript takes.
            train = {name: _alignable(name, one, config, vocabulary, frames, findings) for name, one in train.items()}
    for utterance in itertools.chain(*dev.values()):
        if finding := checks.unknown_characters(utterance, vocabulary, "They will count as errors."):
            findings.warnings.append(finding)
    sentences = {
        name: sources.short_enough(one, vocabulary, config.unpaired.max_labels, findings)
        for name, one in data.sentences.items()
    }
    data = dataclasses.replace(data, train=train, vocabulary=vocabulary, sentences=sentences)
    findings.facts |= facts.measure(train=train, dev=dev, unpaired_speech=data.sounds, unpaired_text=sentences)
    findings.facts["characters"] = characters
    return data


def _add_unpaired(
    data: SpeechData,
    config: ConfigDict,
    output_frames: Callable[[float], int],
    speed: float,
    vocabulary: Vocabulary | None,
    *,
    withhold: bool,
) -> None:
    audio, text = (
        _names(config.unpaired.speech, "--unpaired_speech"),
        _names(config.unpaired.sentences, "--unpaired_text"),
    )
    findings, dev = data.findings, list(itertools.chain(*data.dev.values()))
    if not (audio or text):
        if withhold and config.unpaired.paired_share < 1 and findings.usable:
            data.train, sounds, sentences, note = sources.withhold(data.train, config.unpaired.paired_share)
            data.sounds, data.sentences = ({"withheld": one} if one else {} for one in (sounds, sentences))
            data.notes.append(note)
        return
    for name, source in audio.items():
        data.sounds[name] = _training_set(source, config, output_frames, speed, None, findings, data.notes, False)
    data.sentences = {name: sources.read_sentences(one, config, vocabulary, findings) for name, one in text.items()}
    sounds = list(itertools.chain(*data.sounds.values()))
    findings.warnings += [*checks.duplicates(sounds), *checks.overlap(sounds, dev)]
    findings.warnings += sources.repeated(itertools.chain(*data.sentences.values()), dev)


def choose_vocabulary(texts: list[str], config: ConfigDict, inherited: Vocabulary | None) -> Vocabulary:
    """That of the model that the run starts from, in its order, if it can spell every text. Else the texts' own."""
    if config.tokens.kind == PIECES:
        if inherited and inherited.model and not any(map(inherited.unknown, texts)):
            return inherited
        assets = cluster.from_leader(lambda: Vocabulary.from_texts(texts, **config.tokens).assets())
        return Vocabulary.from_assets(assets)
    own = Vocabulary.from_texts(texts, **config.tokens)
    return inherited if inherited and inherited.kind == own.kind and {*own.symbols} <= {*inherited.symbols} else own


def load_references(manifest: str, config: ConfigDict) -> tuple[list[Utterance], Findings]:
    """Every reference, in list order. One that can't be read has duration 0 and is among the problems."""
    findings = Findings()
    utterances = _references(manifest, config, findings)
    findings.usable = len(utterances) - len(findings.problems)
    return utterances, findings


def _references(manifest: str, config: ConfigDict, findings: Findings) -> list[Utterance]:
    utterances = checks.read_checked(manifest, config, findings.warnings, training=False)
    problems = [utterance.fault for utterance in utterances if utterance.fault]
    findings.problems += problems
    findings.warnings += checks.duplicates(utterances)
    findings.limit_unusable(manifest, problems, len(utterances), config.data.max_unusable)
    return utterances


def _training_set(
    manifest: str,
    config: ConfigDict,
    output_frames: Callable[[float], int],
    speed: float,
    vocabulary: Vocabulary | None,
    findings: Findings,
    notes: list[str],
    transcribed: bool = True,
) -> list[Utterance]:
    """The usable utterances of `manifest`. The others are added to `findings` and `notes`."""
    shortest, longest = config.data.min_duration, config.data.max_duration
    split = vocabulary.split if vocabulary else SPLITS[config.tokens.kind]
    advice = "Mend the transcript, or the vocabulary if it comes from --vocab_path."
    utterances = checks.read_checked(manifest, config, findings.warnings, training=True, transcribed=transcribed)
    usable, problems, outside = [], [], []
    for utterance in utterances:
        if not utterance.fault and not shortest <= utterance.duration <= longest:
            outside.append(utterance.duration)
        elif problem := (
            utterance.fault
            or (checks.unknown_characters(utterance, vocabulary, advice) if vocabulary else None)
            or checks.too_few_frames(utterance, split, output_frames, speed)
        ):
            problems.append(problem)
        else:
            usable.append(utterance)

    findings.problems += problems
    findings.limit_unusable(manifest, problems, len(utterances), config.data.max_unusable)
    if outside:
        findings.facts["outside_duration_range"] += len(outside)
        note = (
            f"{manifest} has {count(len(outside), 'clip')} ({min(outside):.2f} to {max(outside):.2f} s) "
            f"outside --min_duration={shortest:g} and --max_duration={longest:g}"
        )
        notes.append(f"{note}, which training leaves out.")
        if not usable:
            findings.refusals.append(f"{note}, and nothing else to train on. Widen that range.")
    return usable


def _alignable(
    name: str,
    utterances: list[Utterance],
    config: ConfigDict,
    vocabulary: Vocabulary,
    output_frames: Callable[[float], int],
    findings: Findings,
) -> list[Utterance]:
    speed = findings.facts["fastest_speed"]
    faults = [checks.too_few_frames(utterance, vocabulary.split, output_frames, speed) for utterance in utterances]
    problems = [fault for fault in faults if fault]
    findings.problems += problems
    findings.usable -= len(problems)
    findings.limit_unusable(name, problems, len(utterances), config.data.max_unusable)
    return [utterance for utterance, fault in zip(utterances, faults, strict=True) if not fault]


def _names(manifests: Sequence[str] | str, flag: str) -> dict[str, str]:
    """Each manifest by the shortest end of its path that tells it from the others."""
    manifests = [manifests] if isinstance(manifests, str) else manifests
    paths = [Path(manifest).expanduser().absolute() for manifest in manifests]
    real = [path.resolve() for path in paths]
    for manifest, path in zip(manifests, real, strict=True):
        if real.count(path) > 1:
            raise Refusal(f"{flag} names {manifest} twice. Name it once.")

    def choices(path: Path) -> list[str]:
        stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
        tails = [path.parts[-depth:-1] for depth in range(1, len(path.parts))]
        return [*("-".join([*tail, last]) for tail in tails for last in (stem, path.name)), str(path)]

    taken = collections.Counter(name for path in paths for name in set(choices(path)))
    names = [next(name for name in choices(path) if taken[name] == 1) for path in paths]
    return dict(zip(names, manifests, strict=True))


def describe(data: SpeechData) -> list[str]:
    return facts.as_lines(data.findings.facts)
