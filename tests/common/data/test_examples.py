"""What a resumed run makes of the examples that it finds."""

import dataclasses
import gzip

import pytest

from common.data.examples import ExampleIndex
from common.io.errors import BadFile


@dataclasses.dataclass
class Letter:
    file: str

    @property
    def identity(self):
        return self.file.upper()


def settle(index, train, dev, broken=""):
    def load(letter):
        if letter.file in broken:
            raise BadFile(letter.file, "missing file", "it is gone.")

    sets = index.settle({"train": list(map(Letter, train)), "dev": list(map(Letter, dev))}, load)
    return ["".join(letter.file for letter in letters) for letters in sets.values()]


@pytest.mark.parametrize(
    ("train", "dev", "broken", "change"),
    [
        ("cba", "d", "", ""),
        ("ad", "c", "b", ""),
        ("ac", "d", "", "no longer used; first: b"),
        ("abce", "d", "", "1 example new or changed; first: e"),
        ("ab", "cd", "", "another set"),
        ("abcc", "d", "", "another number of times"),
    ],
)
def test_only_what_the_user_changed_is_a_change(train, dev, broken, change):
    first = ExampleIndex()
    changes = []
    settle(first, "abc", "d")
    second = ExampleIndex(first.digest, lambda: gzip.decompress(first.contents()).decode(), changes.extend)
    assert settle(second, train, dev, broken) == ([train, dev] if change else ["abc", "d"])
    assert len(changes) == bool(change) and change in "".join(changes)


@pytest.mark.parametrize(("allowed", "broken", "kept"), [(False, "e", "de"), (True, "e", "d"), (True, "c", "de")])
def test_a_broken_dev_example_is_let_go_only_where_a_change_is_allowed(allowed, broken, kept):
    first = ExampleIndex()
    settle(first, "abc", "de")
    second = ExampleIndex(first.digest, lambda: gzip.decompress(first.contents()).decode(), list, allowed)
    assert settle(second, "abc".replace(broken, ""), "de".replace(broken, ""), broken) == ["abc", kept]
