"""Reads and checks the unpaired sets, or makes them from a paired corpus for an experiment.

Both kinds are `Utterance`s. A sentence from a file has no duration, and its `file` is that list.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from asr.corpus import Utterance
from asr.corpus.utterance import is_audio_name
from asr.data import checks
from asr.data.holdout import Sets, by_hash, identity
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.data.findings import Finding, Findings
from common.data.lists import read_lines
from common.io.console import count
from common.io.errors import Refusal

_TELLING_WORDS = 4  # A shorter sentence may well be in the text and the dev set by chance.


def needs_teacher(unpaired: ConfigDict) -> bool:
    """Whether there will be pseudo-labels to make. Here and below, `unpaired` is `config.unpaired`."""
    has_audio = unpaired.speech or unpaired.paired_share < 1
    return bool(has_audio and unpaired.pseudo)


def trains_on_audio(unpaired: ConfigDict, has_text: bool) -> bool:
    return bool(unpaired.pseudo or (unpaired.domain and has_text))


def trains_on_text(unpaired: ConfigDict, has_audio: bool) -> bool:
    """For a hybrid. No other model can."""
    return bool(unpaired.text or (unpaired.domain and has_audio))


def read_text(
    source: str, normalize: Normalizer, vocabulary: Vocabulary | None, max_unusable: float, findings: Findings
) -> list[Utterance]:
    """The usable lines of `source`, normalised. The others are added to `findings`."""
    path = Path(source).expanduser().absolute()
    if path.is_dir() or is_audio_name(path.name):
        raise Refusal(f"--unpaired_text takes a text file of one sentence a line, and {source} is not one.")
    top = [line for _, line in itertools.islice(read_lines(path), 5)]
    is_kaldis = path.name == "text" and path.with_name("wav.scp").exists()
    if is_kaldis or any(line.startswith('{"') or any(map(is_audio_name, re.split(r'[\s,;|"]', line))) for line in top):
        raise Refusal(f"{source} looks like a manifest. --unpaired_text takes one plain sentence a line.")
    advice = "Mend the sentence, or the vocabulary if it comes from --vocab_path."
    usable = []
    problems = []
    for number, line in read_lines(path):
        sentence = Utterance(str(path), normalize(line), where=f"{path}:{number}")
        problem = checks.unknown_characters(sentence, vocabulary, advice) if vocabulary else None
        if not sentence.text:
            problems.append(sentence.finding("empty sentence", f"nothing is left of {line[:40]!r} once normalised."))
        elif problem:
            problems.append(problem)
        else:
            usable.append(sentence)
    if not usable and not problems:
        findings.refusals.append(f"{source} is empty. --unpaired_text takes one sentence a line.")
    findings.problems += problems
    findings.limit_unusable(source, problems, len(usable) + len(problems), max_unusable)
    return usable


def short_enough(sentences: list[Utterance], vocabulary: Vocabulary, most: int, findings: Findings) -> list[Utterance]:
    """Those of at most so many labels. Like clips over --max_duration, the others don't count against their set."""
    kept = []
    for sentence in sentences:
        labels = len(vocabulary.split(sentence.text))
        if labels <= most:
            kept.append(sentence)
        else:
            advice = f"Put one sentence on a line, or raise config.unpaired.max_labels from {most}."
            findings.problems.append(sentence.finding("long sentence", f"it has {labels:,} labels. {advice}"))
    if sentences and not kept:
        findings.refusals.append(f"every unpaired sentence is too long; last: {findings.problems[-1]}")
    return kept


def repeated(sentences: Iterable[Utterance], dev: Iterable[Utterance]) -> Iterator[Finding]:
    """Sentences that are there twice, and those that are a dev transcript."""
    transcripts = {utterance.text: utterance for utterance in dev}
    seen: dict[str, Utterance] = {}
    for sentence in sentences:
        if len(sentence.text.split()) < _TELLING_WORDS:
            continue
        first = seen.setdefault(sentence.text, sentence)
        other = transcripts.get(sentence.text)
        if first is not sentence:
            yield sentence.finding("duplicate", f"it is a duplicate of {first.where}.")
        elif other:
            reason = f"this is the transcript of the dev clip {other.file}, so that clip's score will flatter."
            yield sentence.finding("train/dev overlap", reason)


def withhold(sets: Sets, share: float) -> tuple[Sets, list[Utterance], list[Utterance], str]:
    """(paired sets, untranscribed audio, sentences, a note). `share` of the speakers stay paired.

    As with a held-out dev set, the choice doesn't depend on the seed. Without speakers, it is of utterances.
    Each stays whole, so that a resumed run knows it in any role. The batches take only its audio or its text.
    """
    everything = list(itertools.chain(*sets.values()))
    by_speaker = all(one.speaker for one in everything) and len({one.speaker for one in everything}) >= 3
    key: Callable[[Utterance], str] = (lambda one: one.speaker) if by_speaker else identity
    groups = by_hash(set(map(key, everything)))
    kept = max(round(share * len(groups)), 1)
    paired = set(groups[:kept])
    audio_only = set(groups[kept::2])
    text_only = set(groups[kept + 1 :: 2])
    untranscribed = [one for one in everything if key(one) in audio_only]
    sentences = [one for one in everything if key(one) in text_only and one.text]
    sets = {name: [one for one in utterances if key(one) in paired] for name, utterances in sets.items()}
    for name, utterances in sets.items():
        if not utterances:
            raise Refusal(f"config.unpaired.paired_share={share:g} leaves nothing of {name} paired. Raise it.")
    note = (
        f"No unpaired data is named, so of {count(len(groups), 'speaker' if by_speaker else 'utterance')}, {kept:,} "
        f"stay paired, {len(audio_only):,} give only audio and {len(text_only):,} only text. "
        "--config.unpaired.paired_share=1 keeps all paired."
    )
    return sets, untranscribed, sentences, note
