"""Picks the worst examples of an evaluation, and has the task draw them."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator
from typing import Any

from common import cluster
from common.data.plans import Row
from common.io.console import log
from common.reporting.markup import Html, note, section
from common.task import Gallery, Sums

_SHOWN = 5


@contextlib.contextmanager
def drawing(what: str) -> Iterator[None]:
    """No picture is worth a run."""
    try:
        yield
    except Exception as error:
        log.warning(f"{what} could not be drawn, which doesn't affect training: {error or type(error).__name__}")


class Worst:
    """Watches one evaluation. It holds the arrays of only the worst examples so far."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery, self._numbers = gallery, itertools.count()
        self._heap: list[tuple[float, int, Any, Row, Row]] = []
        self.totals: Sums = {}

    def see(self, item: Any, row: Row, output: Row, sums: Sums) -> None:
        with drawing("an example"):
            badness = self._gallery.badness(sums)
            if badness > (self._heap[0][0] if len(self._heap) == _SHOWN else 0):
                copies = ({name: array.copy() for name, array in arrays.items()} for arrays in (row, output))
                push = heapq.heapreplace if len(self._heap) == _SHOWN else heapq.heappush
                push(self._heap, (badness, -next(self._numbers), item, next(copies), next(copies)))

    def sections(self, about: str) -> list[Html]:
        """Every process draws its own examples, so all must call it."""
        drawn, overview = [], []
        for badness, _, item, row, output in self._heap:
            with drawing(item.file):
                drawn.append((badness, self._gallery.draw(item, row, output)))
        with drawing("the overview of an evaluation"):
            overview = self._gallery.overview(self.totals)
        worst = heapq.nlargest(_SHOWN, (tuple(one) for own in cluster.gather(drawn) for one in own))
        examples = [Html(html) for _, html in worst] or [note("There is no error to show.")]
        return [*overview, section(self._gallery.title, note(about), *examples)]
