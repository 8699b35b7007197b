"""Chooses a dev set from the training data when the user names none."""

import hashlib
from collections.abc import Callable, Iterable

from asr.corpus import Utterance
from common.io.console import count

MAX_HELD_OUT = 2000  # Utterances. More would slow every evaluation and hardly sharpen it.

Sets = dict[str, list[Utterance]]


def split(sets: Sets, fraction: float) -> tuple[Sets, Sets, str]:
    """(training sets, dev sets, a sentence that says what was done).

    The choice rests on speakers, transcripts and file names alone, so it survives a new seed, a
    reordered list and a move to another machine.
    """
    everything = [utterance for utterances in sets.values() for utterance in utterances]
    target = min(int(fraction * len(everything)), MAX_HELD_OUT)
    chosen: list[Utterance] = []
    if all(utterance.speaker for utterance in everything):
        chosen = _choose(everything, lambda utterance: utterance.speaker, target)
    by_speaker = 2 * len(chosen) >= target > 0
    if not by_speaker:
        chosen = _choose(everything, identity, target)

    held = {utterance.digest for utterance in chosen}  # By samples, so that copies go along.
    for utterances in sets.values():
        if all(utterance.digest in held for utterance in utterances):
            held -= {utterance.digest for utterance in utterances}
    dev = [utterance for utterance in everything if utterance.digest in held]
    if not dev:
        why = "there is too little to hold any out" if fraction else "config.data.dev_fraction is 0"
        note = f"No dev set is named and {why}, so scores are on training clips and will flatter."
        return sets, {"training-clips": everything[:MAX_HELD_OUT]}, f"{note} Name one with --dev_manifest."
    train = {name: [u for u in utterances if u.digest not in held] for name, utterances in sets.items()}
    if by_speaker:
        whose = f"all from {count(len({u.speaker for u in chosen}), 'speaker')} that training won't hear"
    else:
        whose = "whose speakers may also be in training"
    note = f"No dev set is named, so Keel held out {count(len(dev), 'utterance')}, {whose}."
    return train, {"held-out": dev}, f"{note} Name your own with --dev_manifest."


def _choose(utterances: list[Utterance], key: Callable[[Utterance], str], target: int) -> list[Utterance]:
    """Whole groups of equal `key`, in the order of its hash, until they hold about `target` utterances."""
    groups: dict[str, list[Utterance]] = {}
    for utterance in utterances:
        groups.setdefault(key(utterance), []).append(utterance)
    chosen: list[Utterance] = []
    for name in by_hash(groups):
        if len(chosen) >= target:
            break
        if len(chosen) + len(groups[name]) <= 1.5 * target:
            chosen += groups[name]
    return chosen


def by_hash(names: Iterable[str]) -> list[str]:
    """An order that looks random, and is the same for any seed, list order or machine."""
    return sorted(names, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())


def identity(utterance: Utterance) -> str:
    return f"{utterance.file.rpartition('/')[2]} {utterance.offset} {utterance.text}"
