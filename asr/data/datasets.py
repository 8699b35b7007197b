"""From the manifests in a config to utterances that are known to train, and a report on the rest."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from asr.augment.effects import Effects, read_effects
from asr.corpus import Utterance
from asr.data import checks, facts, holdout, unpaired
from asr.data.holdout import Sets
from asr.text.markers import split_around
from asr.text.normalizer import Normalizer
from asr.text.tokenizers import FixedTokenizer, build_tokenizer, resolve
from asr.text.vocabulary import Vocabulary
from common import cluster
from common.config.changes import differences
from common.config.pieces import Piece
from common.data.findings import Finding, Findings
from common.io.console import count
from common.io.errors import Refusal


@dataclasses.dataclass
class SpeechData:
    """Sets by short name, in flag order. Every utterance in them can be read."""

    train: Sets
    dev: Sets
    vocabulary: Vocabulary
    findings: Findings  # Its `usable` counts the training manifests before any of them is held out.
    notes: list[str]
    effects: Effects
    untranscribed: Sets = dataclasses.field(default_factory=dict)  # Audio with no text.
    sentences: Sets = dataclasses.field(default_factory=dict)  # Text with no audio.

    @property
    def texts(self) -> list[str]:
        """All that the run learns to write."""
        return [one.text for one in flatten(self.train) + flatten(self.sentences)]

    @property
    def sounds(self) -> Sets:
        """The released name of `untranscribed`."""
        return self.untranscribed


def flatten(sets: Sets) -> list[Utterance]:
    return list(itertools.chain(*sets.values()))


def load_data(
    config: ConfigDict,
    output_frames: Callable[[float], int],
    inherited: Vocabulary | None = None,
    *,
    hold_out: bool = True,
) -> SpeechData:
    """Reads and checks a run's corpora. What would stop training is in `findings.refusals`, not raised.

    `output_frames(seconds)` is how many frames the model emits for that much audio. The vocabulary is that of
    `config.data.vocab_path`, or else as `build_vocabulary` says. Nothing below this sees the whole config.
    """
    train_names = _names(config.data.train_manifest, "--train_manifest")
    dev_names = _names(config.data.dev_manifest, "--dev_manifest")
    reader = _Reader(config.data, config.tokens, config.augment, Normalizer(**config.text), output_frames)
    findings = reader.findings

    train = {name: reader.training_set(manifest) for name, manifest in train_names.items()}
    findings.usable = sum(map(len, train.values()))
    findings.warnings += checks.duplicates(flatten(train))
    dev = {name: reader.dev_set(manifest, train) for name, manifest in dev_names.items()}
    if hold_out and not dev and findings.usable:
        train, dev, note = holdout.split(train, config.data.dev_fraction)
        reader.notes.append(note)

    data = SpeechData(train, dev, Vocabulary(()), findings, reader.notes, reader.effects)
    if config.unpaired.speech or config.unpaired.sentences:
        reader.add_unpaired(data, config.unpaired.speech, config.unpaired.sentences)
    elif hold_out and config.unpaired.paired_share < 1 and findings.usable:
        _withhold(data, config.unpaired.paired_share)

    characters = facts.count_characters([utterance.text for utterance in flatten(data.train)])
    if findings.usable and not characters:
        findings.refusals.append("every training transcript is empty. Check the list's text field.")
    markers = config.text.markers == "keep"
    data.vocabulary = reader.listed_vocabulary or build_vocabulary(data.texts, config.tokens, inherited, markers)
    if not reader.listed_vocabulary and not isinstance(data.vocabulary.tokenizer, FixedTokenizer):
        # Only now is it known how many tokens each transcript takes.
        data.train = {name: reader.alignable(name, one, data.vocabulary) for name, one in data.train.items()}
    for utterance in flatten(dev):
        finding = checks.unknown_characters(utterance, data.vocabulary, "They will count as errors.")
        if finding:
            findings.warnings.append(finding)
    data.sentences = {
        name: unpaired.short_enough(sentences, data.vocabulary, config.unpaired.max_labels, findings)
        for name, sentences in data.sentences.items()
    }
    findings.facts |= facts.measure(
        train=data.train, dev=dev, unpaired_speech=data.untranscribed, unpaired_text=data.sentences
    )
    findings.facts["characters"] = characters
    return data


def build_vocabulary(
    texts: list[str], tokens: ConfigDict, inherited: Vocabulary | None, markers: bool = False
) -> Vocabulary:
    """That of the model that the run starts from, if it has this tokeniser and can spell every text. Else a new one.

    `tokens` is `config.tokens`. With `markers`, each of those is one symbol.
    """
    kind = resolve(tokens.kind)
    if inherited and differences({"tokens": {"kind": inherited.kind}}, {"tokens": {"kind": kind}}):
        inherited = None
    if inherited:
        inherited = dataclasses.replace(inherited, markers=markers)
    if isinstance(build_tokenizer(kind), FixedTokenizer):
        own = Vocabulary.from_texts(texts, **tokens, markers=markers)
        return inherited if inherited and set(own.symbols) <= set(inherited.symbols) else own
    if inherited and not any(map(inherited.unknown, texts)):
        return inherited
    # Training a tokeniser may give each machine another result.
    assets = cluster.from_leader(lambda: Vocabulary.from_texts(texts, **tokens, markers=markers).assets())
    return Vocabulary.from_assets(assets, kind)


def read_references(manifest: str, data: ConfigDict, normalize: Normalizer) -> tuple[list[Utterance], Findings]:
    """Every reference, in list order. One that can't be read has duration 0 and is among the problems."""
    findings = Findings()
    utterances = _references(manifest, data, normalize, findings)
    findings.usable = len(utterances) - len(findings.problems)
    return utterances, findings


def describe(data: SpeechData) -> list[str]:
    return facts.as_lines(data.findings.facts)


class _Reader:
    """Reads a run's sets, and gathers what is wrong with them. Its arguments are sections of the config."""

    def __init__(
        self,
        data: ConfigDict,
        tokens: ConfigDict,
        augment: ConfigDict,
        normalize: Normalizer,
        output_frames: Callable[[float], int],
    ) -> None:
        self._data = data
        self._normalize = normalize
        self._output_frames = functools.cache(output_frames)
        markers = normalize.markers == "keep"
        self.listed_vocabulary = None
        self._split = _fewest_tokens(tokens.kind, markers)
        if data.vocab_path:
            self.listed_vocabulary = Vocabulary.from_file(data.vocab_path, **tokens, markers=markers)
            self._split = self.listed_vocabulary.split
        self.findings = Findings(facts={"outside_duration_range": 0})
        self.notes: list[str] = []
        self.effects = read_effects(augment, data.root, data.max_unusable, self.findings, self.notes)
        self._fastest = max(augment.speeds, default=1.0) * self.effects.speed_range[1]
        self.findings.facts["fastest_speed"] = self._fastest

    def training_set(self, manifest: str, transcribed: bool = True) -> list[Utterance]:
        """The usable utterances of `manifest`."""
        utterances = checks.read_utterances(
            manifest, self._data, self._normalize, self.findings.warnings, training=True, transcribed=transcribed
        )
        usable = []
        problems = []
        outside = []
        for utterance in utterances:
            if not utterance.fault and not self._data.min_duration <= utterance.duration <= self._data.max_duration:
                outside.append(utterance.duration)
                continue
            problem = self._problem(utterance)
            if problem:
                problems.append(problem)
            else:
                usable.append(utterance)
        self.findings.problems += problems
        self.findings.limit_unusable(manifest, problems, len(utterances), self._data.max_unusable)
        if outside:
            self._note_outside(manifest, outside, has_others=bool(usable))
        return usable

    def dev_set(self, manifest: str, train: Sets) -> list[Utterance]:
        references = _references(manifest, self._data, self._normalize, self.findings)
        usable = [utterance for utterance in references if not utterance.fault]
        self.findings.warnings += checks.overlap(flatten(train), usable)
        return usable

    def add_unpaired(self, data: SpeechData, speech: Sequence[str], sentences: Sequence[str]) -> None:
        speech_names = _names(speech, "--unpaired_speech")
        text_names = _names(sentences, "--unpaired_text")
        for name, source in speech_names.items():
            data.untranscribed[name] = self.training_set(source, transcribed=False)
        for name, source in text_names.items():
            data.sentences[name] = unpaired.read_text(
                source, self._normalize, self.listed_vocabulary, self._data.max_unusable, self.findings
            )
        dev = flatten(data.dev)
        self.findings.warnings += checks.duplicates(flatten(data.untranscribed))
        self.findings.warnings += checks.overlap(flatten(data.untranscribed), dev)
        self.findings.warnings += unpaired.repeated(flatten(data.sentences), dev)

    def alignable(self, name: str, utterances: list[Utterance], vocabulary: Vocabulary) -> list[Utterance]:
        faults = [
            checks.too_few_frames(one, vocabulary.split, self._output_frames, self._fastest) for one in utterances
        ]
        problems = [fault for fault in faults if fault]
        self.findings.problems += problems
        self.findings.usable -= len(problems)
        self.findings.limit_unusable(name, problems, len(utterances), self._data.max_unusable)
        return [utterance for utterance, fault in zip(utterances, faults, strict=True) if not fault]

    def _problem(self, utterance: Utterance) -> Finding | None:
        if utterance.fault:
            return utterance.fault
        if self.listed_vocabulary:
            advice = "Mend the transcript, or the vocabulary if it comes from --vocab_path."
            unknown = checks.unknown_characters(utterance, self.listed_vocabulary, advice)
            if unknown:
                return unknown
        return checks.too_few_frames(utterance, self._split, self._output_frames, self._fastest)

    def _note_outside(self, manifest: str, durations: list[float], has_others: bool) -> None:
        self.findings.facts["outside_duration_range"] += len(durations)
        note = (
            f"{manifest} has {count(len(durations), 'clip')} ({min(durations):.2f} to {max(durations):.2f} s) "
            f"outside --min_duration={self._data.min_duration:g} and --max_duration={self._data.max_duration:g}"
        )
        self.notes.append(f"{note}, which training leaves out.")
        if not has_others:
            self.findings.refusals.append(f"{note}, and nothing else to train on. Widen that range.")


def _fewest_tokens(kind: str, markers: bool) -> Callable[[str], Sequence[str]]:
    """A split into no more tokens than the trained tokeniser will give. Of a user's, nothing is known yet."""
    if isinstance(resolve(kind), Piece):
        return lambda text: ()
    split = build_tokenizer(kind).split
    return functools.partial(split_around, split) if markers else split


def _withhold(data: SpeechData, paired_share: float) -> None:
    data.train, untranscribed, sentences, note = unpaired.withhold(data.train, paired_share)
    if untranscribed:
        data.untranscribed = {"withheld": untranscribed}
    if sentences:
        data.sentences = {"withheld": sentences}
    data.notes.append(note)


def _references(manifest: str, data: ConfigDict, normalize: Normalizer, findings: Findings) -> list[Utterance]:
    utterances = checks.read_utterances(manifest, data, normalize, findings.warnings, training=False)
    problems = [utterance.fault for utterance in utterances if utterance.fault]
    findings.problems += problems
    findings.warnings += checks.duplicates(utterances)
    findings.limit_unusable(manifest, problems, len(utterances), data.max_unusable)
    return utterances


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
