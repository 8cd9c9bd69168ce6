"""Scaling curves to the pixels of a chart. `templates/parts.html` draws the result as inline SVG."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter

from ..journal.rules import Point, Points, finite

# Each colour is legible on both a light and a dark page.
COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#17becf", "#e377c2", "#8c564b", "#bcbd22", "#7f7f7f"),
)

_MAX_DOTS = 30  # A curve with up to this many points has a dot on each. A longer one has a dot on its last.

Pixel = tuple[int, float]


@dataclass(frozen=True)
class Line:
    """One series in a chart."""

    name: str
    colour: str
    last: Point
    first_non_finite: Point | None
    pixels: list[Pixel]
    dots: list[Pixel]
    crosses: list[int]  # The columns in which the series is NaN or infinite.


class Chart:
    """A line for each series that has points, with the ticks of two axes. It is false without any line.

    A series' position in `series` decides its colour, also if a series before it is empty. The series beyond
    the last colour are left out. Pixels count from the top left corner of the plot area.
    """

    width = 330
    height = 170

    def __init__(self, title: str, series: Mapping[str, Points]) -> None:
        self.title = title
        self.left_out = max(0, len(series) - len(COLOURS))
        drawn = dict(zip(COLOURS, series.items(), strict=False))
        everything = list(chain.from_iterable(points for _, points in drawn.values()))
        values = [value for _, value in finite(everything)]
        self.x_ticks = _ticks(0, max([4, *(iteration for iteration, _ in everything)]))
        self.y_ticks = _ticks(min([0, *values]), max(values, default=1))
        self.lines = [self._line(name, colour, points) for colour, (name, points) in drawn.items() if points]

    def __bool__(self) -> bool:
        return bool(self.lines)

    def x(self, iteration: float) -> int:
        return round(self.width * iteration / self.x_ticks[-1])

    def y(self, value: float) -> float:
        share = (value - self.y_ticks[0]) / (self.y_ticks[-1] - self.y_ticks[0])
        return round(self.height * (1 - share), 1)

    def _line(self, name: str, colour: str, points: Points) -> Line:
        pixels = outline((self.x(iteration), self.y(value)) for iteration, value in finite(points))
        gaps = non_finite(points)
        return Line(
            name=name,
            colour=colour,
            last=points[-1],
            first_non_finite=next(iter(gaps), None),
            pixels=pixels,
            dots=pixels if len(pixels) <= _MAX_DOTS else pixels[-1:],
            crosses=sorted({self.x(iteration) for iteration, _ in gaps}),
        )


def non_finite(points: Points) -> Points:
    return [point for point in points if not math.isfinite(point[1])]


def outline(pixels: Iterable[Pixel]) -> list[Pixel]:
    """Thin out a line without changing how it looks: keep each column's first, lowest, highest and last."""
    kept = []
    for x, column in groupby(pixels, key=itemgetter(0)):
        ys = [y for _, y in column]
        kept += [(x, y) for y, _ in groupby([ys[0], min(ys), max(ys), ys[-1]])]
    return kept


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers at even distances, which enclose the range."""
    quarter = max((high - low) / 4, 1e-12)
    power = 10 ** math.floor(math.log10(quarter))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= 0.66 * quarter)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [n * step for n in range(first, last + 1)]
