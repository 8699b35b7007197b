"""Infers the role of a table's columns from all that they hold. It never goes by a column's place alone."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PureWindowsPath

from asr.corpus.columns import family
from asr.corpus.folders import is_transcript_name
from asr.corpus.selection import header_of
from asr.corpus.utterance import is_audio_name
from asr.text.normalizer import is_unspaced, split_words

_NUMBER = re.compile(r"-?\d+([.,]\d*)?([eE][-+]\d+)?|\d+(:\d\d)+([.,]\d*)?")
_SIDE = re.compile("[01abrl]|left|right", re.IGNORECASE)
_DECIMAL = re.compile(r"\d+(\.\d*)?")
_ID = re.compile(r"[\d_]")
_PUNCTUATION = re.compile(r"[\W\d_]")  # And digits, which may be spelt out.
_TRIED = 12  # The cells of a column that are looked for on disk.
_MOST_NAME_WORDS = 3


class Unclear(Exception):
    """Why the columns can't be told, and a guess at the role of each place."""


class Column:
    def __init__(self, cells: Sequence[str]) -> None:
        self.cells = [cell.strip() for cell in cells]
        self.filled = [cell for cell in self.cells if cell]

    def mostly(self, test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(cell)) for cell in self.filled) >= len(self.filled) > 0

    @functools.cached_property
    def distinct(self) -> int:
        return len(set(self.filled))

    @functools.cached_property
    def is_numbers(self) -> bool:
        return self.mostly(_NUMBER.fullmatch)

    @functools.cached_property
    def is_prose(self) -> bool:
        """Whether it has sentences. A few short phrases, many times over, may as well be names or classes."""
        is_few_labels = 2 * self.distinct <= len(self.filled) and self.mostly(lambda cell: _size(cell) < 3)
        return self.mostly(_is_phrase) and not is_few_labels


def audio_columns(table: Sequence[Column], find: Callable[[str], str | None]) -> list[int]:
    """The places of those that have audio files' names, or failing that, ids by which such files are found."""
    named = [place for place, column in enumerate(table) if column.mostly(_is_one_audio_name)]
    if named:
        return named
    found = []
    for place, column in enumerate(table):
        tried = column.filled[:: len(column.filled) // _TRIED + 1]
        if Column(tried).mostly(lambda cell: is_audio_name(find(cell) or "")):
            found.append(place)
    return found


def infer(
    table: Sequence[Column],
    known: Mapping[int, str],
    find: Callable[[str], str | None],
    *,
    has_header: bool,
    needs_text: bool,
    has_companion: bool,
) -> dict[int, str]:
    """The role of each place that has one, with those that are `known`. Raises `Unclear`.

    With `has_companion`, a file beside the list may hold the transcripts.
    """
    roles = dict(known)
    doubts = []
    if "audio" not in roles.values():
        first, *others = audio_columns(table, find) or [0]
        roles[first] = "audio"
        doubts += ["several columns name audio files"] * bool(others)
    audio = table[next(place for place, role in roles.items() if role == "audio")]
    left = [place for place, column in enumerate(table) if place not in roles and column.filled]
    is_pairs = len(left) == 1 and needs_text and not has_header and not has_companion
    if is_pairs and not doubts:  # Nothing else could be the text. If it looks like counts or labels, the check warns.
        return roles | {place: "text" for place in left if _could_be_speech(table[place], audio, find)}
    left = [place for place in left if not _repeats_names(table[place], audio)]

    if needs_text:
        left = _without_twins(table, left)
        place, doubt = _text(table, left, has_header, has_companion)
        if place is not None:
            roles[place] = "text"
            left.remove(place)
        doubts.append(doubt)
    left = [place for place in left if not (table[place].is_prose or table[place].mostly(is_transcript_name))]
    doubts.append(_add_selection(table, left, roles, audio, find))
    # Under a header, a name that Keel doesn't know is some other field's. Without text, a number is fairseq's length.
    if not has_header and "text" in roles.values():
        doubts.append(_add_speaker(table, [place for place in left if place not in roles], roles))
    if any(doubts):
        raise Unclear(next(filter(None, doubts)), roles)
    return roles


def _text(table: Sequence[Column], left: list[int], has_header: bool, has_companion: bool) -> tuple[int | None, str]:
    """The place of the transcripts, or of their files, and any doubt about it."""
    likely = [place for place in left if table[place].is_prose or table[place].mostly(is_transcript_name)]
    words = [place for place in left if not table[place].is_numbers]
    if len(likely) == 1:
        rivals = [place for place in words if place not in likely and _could_name(table[likely[0]], table[place])]
        most_varied = max(likely + rivals, key=lambda place: table[place].distinct)
        return most_varied, "no column is plainly the transcript" if rivals else ""
    varied = [place for place in words if 2 * table[place].distinct > len(table[place].filled)]  # Speakers repeat.
    longest = max(likely or varied or words or left, key=lambda place: sum(map(len, table[place].filled)), default=None)
    if likely:
        return longest, "several columns could be the transcript"
    if not left or (has_companion and (len(left) > 1 or not words)):
        return None, ""
    if len(left) == 1 and not has_header and words:
        return longest, ""
    return longest, "no column is plainly the transcript"


def _could_name(phrases: Column, words: Column) -> bool:
    """Whether short `phrases` may be the speakers of single `words`, as "john smith" or 欧阳娜娜 may."""
    if words.distinct < phrases.distinct or words.mostly(_ID.search) or phrases.mostly(is_transcript_name):
        return False
    return all(_size(cell) <= 2 for cell in phrases.filled)


def _size(cell: str) -> float:
    """In words, of which an unspaced script has about one for two characters."""
    return sum(0.5 if is_unspaced(word[0]) else 1 for word in split_words(cell))


def _add_selection(
    table: Sequence[Column], left: list[int], roles: dict[int, str], audio: Column, find: Callable[[str], str | None]
) -> str:
    """A channel or times are never taken on trust. It adds its guess at them to `roles`, and returns the doubt."""
    taken = set(map(family, roles.values()))
    shares_files = audio.distinct < len(audio.filled)
    sides = [place for place in left if all(map(_SIDE.fullmatch, table[place].filled))]
    header = header_of(find(audio.filled[0]) or "") if sides and audio.filled and "channel" not in taken else None
    doubt = ""
    if header and header.channels > 1:
        roles[sides[0]] = "channel"
        doubt = "one column could be the channel or the speaker"

    numbers = [place for place in left if table[place].is_numbers and place not in roles]
    if "start" not in taken and (len(numbers) > 1 or (numbers and shares_files)):
        roles |= dict(zip(numbers[-2:], ["start", "end"], strict=False))
        doubt = "its numbers could be the times of segments"
    return doubt


def _add_speaker(table: Sequence[Column], left: list[int], roles: dict[int, str]) -> str:
    """And any duration. Returns any doubt."""
    labels = []
    for place in left:
        column = table[place]
        if column.is_numbers and not column.mostly(str.isdecimal):
            roles[place] = "duration"  # It selects nothing, and is checked against the audio.
        elif column.distinct <= max(_TRIED, 0.75 * len(column.filled)):  # Else they are ids or counts.
            labels.append(place)
    speakers = [place for place in labels if table[place].distinct > 1] or labels[:1]
    if speakers:
        roles[speakers[0]] = "speaker"
    return "several columns could be the speaker" if len(speakers) > 1 else ""


def _without_twins(table: Sequence[Column], places: list[int]) -> list[int]:
    """LJSpeech has each transcript as printed and as spoken. The one with fewer digits stays, or else the later."""
    words = [place for place in places if not table[place].is_numbers]
    for first, second in itertools.pairwise(words):
        pairs = list(zip(table[first].cells, table[second].cells, strict=True))
        if 2 * sum(_are_twins(*pair) for pair in pairs) > len(pairs):
            digits = [sum(map(str.isdigit, "".join(table[place].filled))) for place in (first, second)]
            printed = first if digits[0] >= digits[1] else second
            return [place for place in places if place != printed]
    return places


def _are_twins(one: str, other: str) -> bool:
    """Whether they differ only in case, in punctuation and in how numbers are written."""
    words, others = (re.findall(r"\w+", text.casefold()) for text in (one, other))
    if words == others:
        return bool(words)
    fewer, more = sorted((set(filter(str.isalpha, each)) for each in (words, others)), key=len)
    return bool(fewer) and fewer <= more and bool(re.search(r"\d", one)) != bool(re.search(r"\d", other))


def spells_out(printed: Column, spoken: Column) -> bool:
    """Whether they could be LJSpeech's two transcripts. This allows more than `_are_twins`, such as Dr. for doctor."""
    pairs = list(zip(printed.cells, spoken.cells, strict=True))
    if printed.is_numbers:  # A speaker's number would go with several transcripts.
        return len(set(pairs)) == printed.distinct == spoken.distinct < len(pairs) or printed.cells == spoken.cells
    return 2 * sum(_share_words(*pair) for pair in pairs) > len(pairs)


def _share_words(printed: str, spoken: str) -> bool:
    words = set(split_words(_PUNCTUATION.sub(" ", printed.casefold())))
    others = set(split_words(_PUNCTUATION.sub(" ", spoken.casefold())))
    return bool(printed and others) and 2 * len(words & others) >= len(words)


def _could_be_speech(column: Column, audio: Column, find: Callable[[str], str | None]) -> bool:
    """Unless it has the clips' lengths or ids. A word, a letter or a number may be its own clip's name."""
    if column.is_numbers:
        return not _has_lengths(column, audio, find)
    return not (_repeats_names(column, audio) and column.mostly(_ID.search))


def _has_lengths(column: Column, audio: Column, find: Callable[[str], str | None]) -> bool:
    """Whether its first numbers are their clips' seconds, milliseconds or samples."""
    matches = []
    for cell, name in zip(column.cells[:_TRIED], audio.cells, strict=False):
        header = header_of(find(name) or "")
        if header and _DECIMAL.fullmatch(cell):
            lengths = (header.seconds * rate for rate in (1, 1000, header.sample_rate))
            matches.append(any(math.isclose(float(cell), length, rel_tol=0.02) for length in lengths))
    return bool(matches) and all(matches)


def _repeats_names(column: Column, audio: Column) -> bool:
    """Whether it has the audio files' names again, as ids. A word may be its own clip's name, and is no id."""
    pairs = zip(column.cells, audio.cells, strict=True)
    return all(cell == PureWindowsPath(name).stem for cell, name in pairs) and not column.mostly(_is_words)


def _is_words(cell: str) -> bool:
    return len(cell) > 1 and cell.replace(" ", "").isalpha()


def _is_one_audio_name(cell: str) -> bool:
    return is_audio_name(cell) and "|" not in cell and "\t" not in cell


def _is_phrase(cell: str) -> bool:
    """Several words, and no name such as Jan van Dyke, speaker 12 or 张三."""
    words = split_words(cell)
    if len(words) > _MOST_NAME_WORDS:
        return True
    if len(words) < 2 or any(is_unspaced(word[0]) for word in words):
        return False
    is_name = words[0].istitle() and words[-1].istitle()
    return not (is_name or (len(words) == 2 and words[1].isdecimal()))
