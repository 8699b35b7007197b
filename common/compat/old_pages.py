"""The released `Html`, which unlike MarkupSafe's escapes nothing that is added to it or formatted into it."""

import functools
from collections.abc import Callable
from typing import Any

from common.reporting import charts, markup


class Html(str):
    def __html__(self) -> str:
        return self


def _giving_html(function: Callable[..., str]) -> Callable[..., Html]:
    @functools.wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Html:
        return Html(function(*arguments, **options))

    return wrapped


join = _giving_html(markup.join)
tag = _giving_html(markup.tag)
section = _giving_html(markup.section)
file_heading = _giving_html(markup.file_heading)
note = _giving_html(markup.note)
table = _giving_html(markup.table)
picture = _giving_html(markup.picture)
chart = _giving_html(charts.chart)
key = _giving_html(charts.key)
grid = _giving_html(charts.grid)
