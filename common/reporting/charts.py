"""Line charts as inline SVG. Unlike a plotting library's, they take a millisecond and leave every name as text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from common.reporting.markup import Html, join, tag

Points = Sequence[tuple[float, float]]

_COLOURS = "#2f6fce", "#e0761b", "#2a9461", "#c63d53", "#8659c7", "#8a6a4f", "#d063b0", "#5d6b7c"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 170, 50, 342, 8, 150
_MOST_POINTS = 400


def chart(title: str, curves: Mapping[str, Points], *, logarithmic: bool = False, percent: bool = False) -> Html:
    """Each curve is (step, value) points, and keeps its colour if others have none. With no points it is nothing."""
    arrays = {name: np.array(points, float).reshape(-1, 2) for name, points in curves.items()}
    if not (every := np.concatenate([np.zeros((0, 2)), *arrays.values()])).size:
        return Html()
    least, most = every[:, 1].min(), every[:, 1].max()
    if logarithmic := logarithmic and most > 10 * least > 0:
        ends = math.floor(math.log10(least)), math.ceil(math.log10(most))
        levels = 10.0 ** np.arange(ends[0], ends[1] + 1)
    else:
        levels = _ticks(min(least, 0), max(most, 0))
    steps, warp = _ticks(0, max(every[:, 0].max(), 4)), np.log if logarithmic else np.asarray

    def across(step: Any) -> Any:
        return np.interp(step, steps[[0, -1]], (_LEFT, _RIGHT)).round(1)

    def down(value: Any) -> Any:
        return np.interp(warp(value), warp(levels[[0, -1]]), (_BOTTOM, _TOP)).round(1)

    shapes, keys = [], []
    for level in levels[:: -(-len(levels) // 7)]:
        text = f"{100 * level:.3g}%" if percent else f"{level:.4g}"
        shapes.append(tag("path", d=f"M{_LEFT} {down(level)}H{_RIGHT}", stroke="#e6e9ef"))
        shapes.append(tag("text", text, x=_LEFT - 6, y=down(level) + 4, text_anchor="end"))
    shapes += [tag("text", f"{step:,.0f}", x=across(step), y=_HEIGHT - 4, text_anchor="middle") for step in steps]
    for number, (name, points) in enumerate(arrays.items()):
        if len(points):
            colour, points = _COLOURS[number % len(_COLOURS)], _thinned(points)
            places = list(zip(across(points[:, 0]), down(points[:, 1]), strict=True))
            line = " ".join(f"{x},{y}" for x, y in places)
            shapes.append(tag("polyline", points=line, fill="none", stroke=colour, stroke_width=1.6))
            shapes += [tag("circle", cx=x, cy=y, r=2.5, fill=colour) for x, y in places if len(places) <= 20]
            keys.append(key(name, colour))
    drawing = tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{title}, by step")
    return tag("figure", tag("figcaption", tag("b", title), *keys), drawing)


def key(name: str, colour: str) -> Html:
    return join([tag("span", tag("i", style=f"background:{colour}"), name, class_="key"), " "])


def grid(charts: Iterable[Html]) -> Html:
    return tag("div", *charts, class_="charts")


def _ticks(least: float, most: float) -> np.ndarray:
    """About five round numbers that span the range."""
    rough = (most - least) / 5 or 1
    size = next(size for n in (1, 2, 5, 10) if (size := n * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(least / size)
    return size * np.arange(first, max(math.ceil(most / size), first + 1) + 1)


def _thinned(points: np.ndarray) -> np.ndarray:
    """A long curve as the means of its stretches."""
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))])
