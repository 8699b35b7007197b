"""An ARPA model by its definition, with none of Keel's code."""

import math
import re
from pathlib import Path


class PlainModel:
    def __init__(self, path):
        self.entries = {}
        sections = re.split(
            r"\n\\(\d)-grams:", Path(path).read_text().rpartition("\\data\\")[2].partition("\\end\\")[0]
        )
        for order, section in zip(map(int, sections[1::2]), sections[2::2], strict=True):
            for fields in filter(None, map(str.split, section.splitlines())):
                self.entries[tuple(fields[1 : order + 1])] = float(fields[0]), float([*fields, 0][order + 1])
        self.order = max(map(len, self.entries))
        self.words = {gram[0] for gram in self.entries if len(gram) == 1}

    def word(self, context, word):
        context = tuple(context)[max(len(context) - self.order + 1, 0) :]
        if (*context, word) in self.entries:
            return math.log(10) * self.entries[*context, word][0]
        return math.log(10) * self.entries.get(context, (0, 0))[1] + self.word(context[1:], word)

    def sentence(self, words):
        words = ["<s>", *(word if word in self.words else "<unk>" for word in words), "</s>"]
        return sum(self.word(words[:n], words[n]) for n in range(1, len(words)))
