"""Line charts as inline SVG. Unlike a plotting library's, they take a millisecond and leave every name as text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from common.reporting.markup import Html, macros, render

Points = Sequence[tuple[float, float]]

_COLOURS = "#2f6fce", "#e0761b", "#2a9461", "#c63d53", "#8659c7", "#8a6a4f", "#d063b0", "#5d6b7c"
_MOST_POINTS = 400
_MOST_Y_TICKS = 7

# In pixels: the drawing, and the edges of the plot inside it.
_WIDTH = 360
_HEIGHT = 170
_LEFT = 50
_RIGHT = 342
_TOP = 8
_BOTTOM = 150


class _Axis(NamedTuple):
    ticks: np.ndarray  # The first and the last are its ends.
    ends: tuple[int, int]  # In pixels.
    logarithmic: bool = False

    def pixels(self, values: np.ndarray) -> list[float]:
        limits = self.ticks[[0, -1]]
        if self.logarithmic:
            values = np.log(values)
            limits = np.log(limits)
        return np.interp(values, limits, self.ends).round(1).tolist()


class _Line(NamedTuple):
    name: str
    colour: str
    points: Points  # In pixels.


def chart(title: str, curves: Mapping[str, Points], *, logarithmic: bool = False, percent: bool = False) -> Html:
    """Each curve is (step, value) points, and keeps its colour if others have none. With no points it is nothing."""
    arrays = {name: np.array(points, float).reshape(-1, 2) for name, points in curves.items()}
    if not any(map(len, arrays.values())):
        return Html()
    steps, values = np.concatenate(list(arrays.values())).T
    x_axis = _Axis(_ticks(0, max(steps.max(), 4)), (_LEFT, _RIGHT))
    y_axis = _value_axis(values.min(), values.max(), logarithmic)

    lines = []
    for number, (name, points) in enumerate(arrays.items()):
        if len(points):
            steps, values = _thinned(points).T
            pixels = list(zip(x_axis.pixels(steps), y_axis.pixels(values), strict=True))
            lines.append(_Line(name, _COLOURS[number % len(_COLOURS)], pixels))

    levels = y_axis.ticks[:: math.ceil(len(y_axis.ticks) / _MOST_Y_TICKS)]
    y_labels = [f"{100 * level:.3g}%" if percent else f"{level:.4g}" for level in levels]
    x_labels = [f"{step:,.0f}" for step in x_axis.ticks]
    return render(
        "chart.html",
        title=title,
        lines=lines,
        x_ticks=zip(x_axis.pixels(x_axis.ticks), x_labels, strict=True),
        y_ticks=zip(y_axis.pixels(levels), y_labels, strict=True),
        width=_WIDTH,
        height=_HEIGHT,
        left=_LEFT,
        right=_RIGHT,
    )


def key(name: str, colour: str) -> Html:
    """An entry of a legend."""
    return macros().key(name, colour)


def grid(charts: Iterable[Html]) -> Html:
    return macros().grid(charts)


def _value_axis(least: float, most: float, logarithmic: bool) -> _Axis:
    """It is logarithmic only if the values are positive, and span over a factor of ten. Otherwise it takes in 0."""
    if logarithmic and most > 10 * least > 0:
        powers = np.arange(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
        return _Axis(10.0**powers, (_BOTTOM, _TOP), logarithmic=True)
    return _Axis(_ticks(min(least, 0), max(most, 0)), (_BOTTOM, _TOP))


def _ticks(least: float, most: float) -> np.ndarray:
    """About five round numbers that span the range."""
    rough_spacing = (most - least) / 5 or 1
    power_of_ten = 10.0 ** math.floor(math.log10(rough_spacing))
    spacing = next(n * power_of_ten for n in (1, 2, 5, 10) if n * power_of_ten >= rough_spacing)
    first = math.floor(least / spacing)
    last = max(math.ceil(most / spacing), first + 1)
    return spacing * np.arange(first, last + 1)


def _thinned(points: np.ndarray) -> np.ndarray:
    """A long curve as the means of its stretches."""
    stretches = np.array_split(points, min(len(points), _MOST_POINTS))
    return np.array([stretch.mean(0) for stretch in stretches])
