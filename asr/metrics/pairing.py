"""Pairs a file's hypotheses with a corpus's utterances, by audio file or by id, and never by position."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from asr.corpus.utterance import Utterance, is_audio_name
from asr.metrics.hypotheses import ID_FIELDS, Entry, Hypotheses
from common.data.lists import read_lines
from common.io.errors import Refusal

_SAME_TIME = 0.011  # Seconds. Some tools round a time to hundredths.
_KALDI_LISTS = ("wav.scp", "segments", "text")

_Parts = tuple[str, ...]


class Paired(NamedTuple):
    texts: list[str]  # One for each utterance. A missing one is empty.
    missing: list[str]  # The utterances that have no hypothesis.
    extra: list[str]  # The hypotheses that are for no utterance.
    repeated: list[str]  # Those that only repeat an earlier one.
    inexact: list[str]  # Those that were paired though the corpus has no audio of quite their name.
    other_reference: list[str]  # Those that come with a reference, which is not the corpus's.


class _Match(NamedTuple):
    numbers: list[int]  # Of the utterances.
    is_exact: bool = True


class Index:
    """Finds a corpus's utterances by any name that another tool, on another machine, may have given them."""

    def __init__(self, utterances: Sequence[Utterance], normalize: Callable[[str], str]) -> None:
        self.utterances = utterances
        self.normalize = normalize
        self._ids = _listed_ids(utterances)
        self._by_name = collections.defaultdict(list)
        self._by_alias = collections.defaultdict(list)
        self._by_tail = collections.defaultdict(list)
        self._by_inner_path = collections.defaultdict(list)
        paths = [_parts(utterance.file) for utterance in utterances]
        root = _shared_folders(paths)
        for number, (utterance, ids, path) in enumerate(zip(utterances, self._ids, paths, strict=True)):
            for name in {utterance.file, *ids}:
                self._by_name[name].append(number)
            # ESPnet's .trn puts the speaker before each id.
            with_speaker = [f"{utterance.speaker}-{name}" for name in ids or path[-1:] if utterance.speaker]
            for alias in set(map(_folded, ids + with_speaker)):
                self._by_alias[alias].append(number)
            for start in range(len(path)):
                self._by_tail[path[start:]].append(number)
            self._by_inner_path[path[root:]].append(number)

    def name(self, number: int) -> str:
        utterance = self.utterances[number]
        if self._ids[number]:
            return self._ids[number][0]
        return utterance.file + (f" at {utterance.offset:g} s" if utterance.length or utterance.offset else "")

    def find(self, entry: Entry) -> _Match:
        """The utterances that it may be for. Its names, and a segment's offset and channel, must all agree."""
        matches = list(map(self._named, entry.names))
        known = [set(match.numbers) for match in matches if match.numbers]
        if not known:
            return _Match([])
        numbers = sorted(set.intersection(*known))
        if not numbers:
            raise Refusal(
                f"{entry.where} names {' and '.join(map(repr, entry.names))}, which are different utterances in the "
                "manifest. Remove the field that is wrong."
            )
        if entry.offset is not None:
            numbers = [n for n in numbers if abs(self.utterances[n].offset - entry.offset) <= _SAME_TIME]
        if entry.channel.isdecimal():
            numbers = [n for n in numbers if self.utterances[n].channel in (None, int(entry.channel))]
        return _Match(numbers, matches[0].is_exact)

    def contradicts(self, entry: Entry, number: int) -> bool:
        """Whether it has a reference that is not the utterance's, either as listed or as it is scored."""
        text = self.utterances[number].text
        forms = _letters(text), _letters(self.normalize(text))
        return entry.reference is not None and _letters(entry.reference) not in forms

    def _named(self, name: str) -> _Match:
        """A name is an id, or a path or the end of one. Or, inexactly, it ends in the path from the corpus's top."""
        path = _parts(name)
        if name in self._by_name:
            return _Match(self._by_name[name])
        numbers = {*self._by_alias.get(_folded(name), ()), *self._by_tail.get(path, ())}
        if numbers:
            return _Match(sorted(numbers))
        for start in range(len(path)):
            if path[start:] in self._by_inner_path:
                return _Match(self._by_inner_path[path[start:]], is_exact=False)
        return _Match([], is_exact=False)


def pair(index: Index, hypotheses: Hypotheses) -> Paired:
    """Refuses a hypothesis that may be for several utterances, and two different ones for the same."""
    utterances = index.utterances
    matches = {entry: index.find(entry) for entry in hypotheses.entries}
    named_exactly = {number for match in matches.values() if match.is_exact for number in match.numbers}
    chosen: dict[int, Entry] = {}
    extra = []
    repeated = []
    for entry in hypotheses.entries:
        numbers, is_exact = matches[entry]
        # Beside the file itself, one of the same name in another folder is another file.
        numbers = _one_clip(index, entry, [number for number in numbers if is_exact or number not in named_exactly])
        if not numbers:
            extra.append(entry)
            continue
        first = chosen.get(numbers[0], entry)
        if index.normalize(first.text) != index.normalize(entry.text):
            name = index.name(numbers[0])
            raise Refusal(f"{entry.where} and {first.where} are different hypotheses for {name!r}. Keep one.")
        if len(numbers) == 1 and numbers[0] in chosen:
            repeated.append(entry)
        for number in numbers:
            chosen.setdefault(number, entry)

    if 2 * len(extra) > len(hypotheses.entries) and 2 * len(chosen) < len(utterances):
        raise _unrelated(index, hypotheses, extra)
    return Paired(
        texts=[chosen[number].text if number in chosen else "" for number in range(len(utterances))],
        missing=[index.name(number) for number in range(len(utterances)) if number not in chosen],
        extra=[entry.name for entry in extra],
        repeated=[entry.name for entry in repeated],
        inexact=[entry.name for entry in chosen.values() if not matches[entry].is_exact],
        other_reference=[entry.name for number, entry in chosen.items() if index.contradicts(entry, number)],
    )


def _one_clip(index: Index, entry: Entry, numbers: list[int]) -> list[int]:
    """Narrows the candidates to one clip and transcript, which a corpus may list more than once."""
    utterances = index.utterances
    if len(numbers) > 1:
        numbers = [number for number in numbers if not index.contradicts(entry, number)] or numbers
    distinct = list({(utterances[n].clip, _letters(utterances[n].text)): n for n in numbers}.values())
    if len(distinct) > 1:
        first, second = (f"{index.name(number)!r} ({utterances[number].where})" for number in distinct[:2])
        raise Refusal(
            f"{entry.where} is for {entry.names[0]!r}, which may be {first} or {second}. "
            "Give it more of its path, its id, or a segment's offset."
        )
    return numbers


def _unrelated(index: Index, hypotheses: Hypotheses, extra: Sequence[Entry]) -> Refusal:
    """The few that do pair are likely to do so by chance, as when a text with no id starts with a file's name."""
    return Refusal(
        f"{len(extra):,} of the {len(hypotheses.entries):,} hypotheses in {hypotheses.path} are for no utterance of "
        f"the manifest. It was read as {hypotheses.form}, so {extra[0].where} is for {extra[0].names[0][:200]!r}, "
        f"and the manifest starts with {index.name(0)!r}.\n"
        "  Give each hypothesis its audio file or its id. A table needs a header, such as id,hypothesis."
    )


def _letters(text: str) -> str:
    """With its digits. The tool that wrote a file had its own normalisation of the rest."""
    return "".join(filter(str.isalnum, _folded(text)))


def _listed_ids(utterances: Sequence[Utterance]) -> list[list[str]]:
    """The values of each utterance's id fields. In a Kaldi folder, the word that starts its line."""

    @functools.cache
    def first_words(file: str) -> dict[str, str]:
        return {str(number): line.split()[0] for number, line in read_lines(Path(file))}

    ids = []
    for utterance in utterances:
        file, _, line = utterance.where.rpartition(":")
        if Path(file).name in _KALDI_LISTS:
            ids.append([first_words(file)[line]])
        else:
            fields = utterance.extra or {}
            ids.append([str(fields[name]) for name in ID_FIELDS if name in fields])
    return ids


def _parts(name: str) -> _Parts:
    """A path's folders and its stem, so that a corpus may have been converted from FLAC to WAV."""
    stem = name.rpartition(".")[0] if is_audio_name(name) else name
    return tuple(part for part in re.split(r"[/\\#]", _folded(stem)) if part not in ("", ".", ".."))


def _shared_folders(paths: Sequence[_Parts]) -> int:
    """How many folders all the paths start with."""
    columns = zip(*(path[:-1] for path in paths), strict=False)
    shared = [len(set(column)) == 1 for column in columns]
    return [*shared, False].index(False)


def _folded(name: str) -> str:
    """sclite puts ids in lower case, and a Mac decomposes accents."""
    return unicodedata.normalize("NFKC", name).casefold()
