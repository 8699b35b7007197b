"""PaperRobot's data: JSON lines with the word lists `title`, `terms`, `abs` and `words`."""

import dataclasses
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from common import Finding, Refusal, read_lines

_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # Control characters, and halves of surrogate pairs.


@dataclasses.dataclass(frozen=True)
class Paper:
    file: str  # With its line, as train.txt:12.
    title: list[str]
    terms: list[str]
    abstract: list[str] = dataclasses.field(default_factory=list)
    words: list[str] = dataclasses.field(default_factory=list)  # What it counts towards the vocabulary.

    @property
    def identity(self) -> Any:
        """A resumed run is refused if this has changed."""
        return [self.title, self.terms, self.abstract, self.words]


def read_papers(folder: str, split: str, lower: bool = False) -> tuple[list[Paper], list[Finding]]:
    """The papers in `folder`/`split`.txt, and what is wrong with each line that is none."""
    path = Path(folder, f"{split}.txt").expanduser()
    papers = []
    problems = []
    for number, line in read_lines(path):
        place = f"{path}:{number}"
        try:
            papers.append(_parse(place, line, lower))
        except (ValueError, RecursionError) as error:
            problems.append(Finding(place, "bad line", f"{error}. Mend the line or remove it."))
    if not (papers or problems):
        raise Refusal(f"{path} is empty. Give it one JSON object a line, with title, terms and abs.")
    return papers, problems


def _parse(place: str, line: str, lower: bool) -> Paper:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, column {error.colno})") from error
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    title = _word_list(record, "title", lower)
    terms = _word_list(record, "terms", lower)
    abstract = _word_list(record, "abs", lower)
    if not (title and abstract):
        raise ValueError(f"its {'abs' if title else 'title'} is empty")
    words = _word_list(record, "words", lower) if "words" in record else title + terms + abstract
    return Paper(place, title, terms, abstract, words)


def _word_list(record: dict[str, Any], key: str, lower: bool) -> list[str]:
    if key not in record:
        raise ValueError(f"it has no {key}")
    if not isinstance(record[key], list):
        raise ValueError(f'its {key} must be a list of words, as ["a", "b"], not {record[key]!r:.40}')
    for word in record[key]:
        if not isinstance(word, str) or not word.strip():
            raise ValueError(f"its {key} has {word!r:.40}, which is not a word in quotes")
        if _NOT_TEXT.search(word):
            raise ValueError(f"its {key} has {word!r:.40}, which holds a control character or half of a character")
    words = [unicodedata.normalize("NFC", word.strip()) for word in record[key]]
    return [word.lower() for word in words] if lower else words
