"""Words as ids. Those past the vocabulary's size stand for the unknown words of one paper's title and terms."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from common import Row
from examples.paper_writer.data import Paper

END = 0  # It also starts a text, and pads one.
UNKNOWN = 1
_SPECIALS = ["</s>", "<unk>"]
_WORD = re.compile(r"\w+(?:[-./]\w+)*|[^\s\x00-\x1f\x7f-\x9f]")  # As "t-cell", "0.5" or one mark.


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: number for number, word in enumerate(words, len(_SPECIALS))}

    @classmethod
    def from_papers(cls, papers: Iterable[Paper], min_count: int) -> Self:
        counts = collections.Counter(word for paper in papers for word in paper.words)
        return cls(sorted(word for word, count in counts.items() if count >= min_count))

    def __len__(self) -> int:
        return len(_SPECIALS) + len(self.words)

    def ids(self, words: Sequence[str], copyable: Sequence[str] = ()) -> np.ndarray:
        extra = {word: number for number, word in enumerate(copyable, len(self))}
        return np.array([self._ids.get(word, extra.get(word, UNKNOWN)) for word in words], np.int32)

    def encode(self, paper: Paper) -> Row:
        """The `target` is the abstract and then END."""
        copyable = self._copyable(paper)
        target = np.append(self.ids(paper.abstract, copyable), END)
        return {
            "title": self.ids(paper.title, copyable),
            "terms": self.ids(paper.terms, copyable),
            "target": target,
            "is_target": np.ones(len(target), bool),
        }

    def decode(self, ids: np.ndarray, paper: Paper) -> list[str]:
        symbols = _SPECIALS + self.words + self._copyable(paper)
        return [symbols[number] for number in ids if number != END]

    def split(self, text: str) -> list[str]:
        """Typed text as words. It is lower-cased, unless the vocabulary has capitals."""
        text = unicodedata.normalize("NFC", text.strip())
        if all(word == word.lower() for word in self.words):
            text = text.lower()
        return [text] if text in self._ids else _WORD.findall(text)

    def _copyable(self, paper: Paper) -> list[str]:
        return [word for word in dict.fromkeys(paper.title + paper.terms) if word not in self._ids]
