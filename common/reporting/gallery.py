"""Picks the worst examples of an evaluation, and has the task draw them."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from common import cluster
from common.data.plans import Row
from common.io.console import log
from common.reporting.markup import Html, join, note, section
from common.task import Gallery, Sums

_SHOWN = 5


@contextlib.contextmanager
def drawing(what: str) -> Iterator[None]:
    """Turns any error into a warning, since a picture that fails must not end the run."""
    try:
        yield
    except Exception as error:
        log.warning(f"{what} could not be drawn, which doesn't affect training: {error or type(error).__name__}")


class _Example(NamedTuple):
    badness: float
    tie_break: int  # Of two that are as bad, the later is dropped first.
    item: Any
    row: Row
    output: Row


class Worst:
    """Watches one evaluation. It holds the arrays of only the worst examples so far."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._numbers = itertools.count()
        self._heap: list[_Example] = []  # The least bad is first.
        self.totals: Sums = {}

    def see(self, item: Any, row: Row, output: Row, sums: Sums) -> None:
        with drawing("an example"):
            badness = self._gallery.badness(sums)
            is_full = len(self._heap) == _SHOWN
            threshold = self._heap[0].badness if is_full else 0
            if badness > threshold:
                example = _Example(badness, -next(self._numbers), item, _copied(row), _copied(output))
                if is_full:
                    heapq.heapreplace(self._heap, example)
                else:
                    heapq.heappush(self._heap, example)

    def sections(self, about: str) -> list[Html]:
        """Every process draws its own examples, so all must call it."""
        drawn = []
        for example in self._heap:
            with drawing(example.item.file):
                part = self._gallery.draw(example.item, example.row, example.output)
                drawn.append((example.badness, join([part])))  # Escaped now, since gathering forgets what is Html.
        overview = []
        with drawing("the overview of an evaluation"):
            overview = self._gallery.overview(self.totals)
        of_all_processes = [(badness, html) for own in cluster.gather(drawn) for badness, html in own]
        examples = [Html(html) for _, html in heapq.nlargest(_SHOWN, of_all_processes)]
        if not examples:
            examples = [note("There is no error to show.")]
        return [*overview, section(self._gallery.title, note(about), *examples)]


def _copied(arrays: Row) -> Row:
    """A row is a view, which would keep its whole batch in memory."""
    return {name: array.copy() for name, array in arrays.items()}
