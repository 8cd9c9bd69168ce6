"""Showing a run as HTML in a notebook. Curves are inline SVG, which needs no script, library or network."""

import math
from collections.abc import Iterable, Mapping
from html import escape
from itertools import chain, groupby
from operator import itemgetter

from .meanings import EvaluationNames
from .output_dir import name_of
from .overview import Overview
from .progress import urls_of
from .rules import Points, finite, is_headline, is_training_loss, stem_of

# Each colour is legible on both a light and a dark page.
COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#17becf", "#e377c2", "#8c564b", "#bcbd22", "#7f7f7f"),
)

# The size of a chart's plot area and the margins around it, in pixels.
_WIDTH = 330
_HEIGHT = 170
_LEFT = 50
_TOP = 10
_RIGHT = 25
_BOTTOM_EDGE = _TOP + _HEIGHT

_MAX_DOTS = 30  # A curve with up to this many points has a dot on each. A longer one has a dot on its last.


def to_html(run: Overview) -> str:
    """Return a run's name, status and links, with charts of its losses and evaluations."""
    folder = run.folder
    run_status = folder.run_status()
    parts = [f"<p>Run <b>{escape(name_of(folder))}</b> ({folder.id}): {escape(run_status.status)}</p>"]
    if run_status.reason:
        parts.append(f"<pre>{escape(run_status.reason)}</pre>")
    for tracker, url in urls_of(folder).items():
        text = escape(url)
        if url.startswith(("http://", "https://")):
            link = f'<a href="{text}">{text}</a>'
        else:
            link = f"<code>{text}</code>"
        parts.append(f"<div>{escape(tracker)}: {link}</div>")
    # The totals come first, since a chart leaves out the series beyond its last colour.
    terms = filter(is_training_loss, run.series)
    names = list(dict.fromkeys(name for name in [run.loss, *run.validation_losses, *terms] if name))
    run.read_extremes(filter(is_training_loss, names[: len(COLOURS)]))
    losses = {name: run.series[name] for name in names}
    scores = {name: points for name, points in run.series.items() if is_headline(name.removesuffix("50"))}
    parts += [chart("Loss", losses), chart("Evaluation", scores)]
    evaluation_names = EvaluationNames(folder)
    for name in map(stem_of, run.headlines):
        explanation = evaluation_names.explain(name, run.headlines)
        if explanation:
            parts.append(f"<div>{escape(name)}: {escape(explanation)}</div>")
    return f"<div>{''.join(parts)}</div>"


def chart(title: str, series: Mapping[str, Points]) -> str:
    """Return an HTML figure with a curve for each series and a legend, or "" if there are no points.

    A series' position in `series` decides its colour, also if a series before it is empty. The series beyond
    the last colour are left out. Crosses at the top mark where a series is NaN or infinite.
    """
    curves = {}
    legend = []
    for colour, (name, points) in zip(COLOURS, series.items(), strict=False):
        if points:
            curves[colour] = points
            legend.append(_legend_entry(name, colour, points))
    if not curves:
        return ""
    if len(series) > len(COLOURS):
        legend.append(f"<div>{len(series) - len(COLOURS)} more are not drawn.</div>")
    width = _LEFT + _WIDTH + _RIGHT
    return (
        f'<figure style="display:inline-block;vertical-align:top;margin:8px 0;width:{width}px">'
        f'<figcaption style="margin-left:{_LEFT}px"><b>{escape(title)}</b></figcaption>'
        f'<svg width="{width}" height="{_BOTTOM_EDGE + 36}" font-size="11" fill="currentColor">'
        f"{_plot(curves)}</svg>"
        f'<div style="margin-left:{_LEFT}px;font-size:12px;overflow-wrap:anywhere">{"".join(legend)}</div>'
        "</figure>"
    )


def non_finite(points: Points) -> Points:
    return [point for point in points if not math.isfinite(point[1])]


def outline(pixels: Iterable[tuple[int, float]]) -> list[tuple[int, float]]:
    """Thin out a line without changing how it looks: keep each column's first, lowest, highest and last."""
    kept = []
    for x, column in groupby(pixels, key=itemgetter(0)):
        ys = [y for _, y in column]
        kept += [(x, y) for y, _ in groupby([ys[0], min(ys), max(ys), ys[-1]])]
    return kept


def _legend_entry(name: str, colour: str, points: Points) -> str:
    """Return a series' colour, name and last value, and where it is first NaN or infinite."""
    _, last = points[-1]
    text = f"{escape(name)}: {last:.4g}"
    for iteration, value in non_finite(points)[:1]:
        text += f" (&#215; first {value} at {iteration:,})"
    return f'<div><span style="color:{colour}">&#9632;</span> {text}</div>'


def _plot(curves: dict[str, Points]) -> str:
    """Return the SVG elements of the axes and the curves, which are given by colour."""
    everything = list(chain(*curves.values()))
    values = [value for _, value in finite(everything)]
    x_ticks = _ticks(0, max(4, *(iteration for iteration, _ in everything)))
    y_ticks = _ticks(min([0, *values]), max(values, default=1))

    def to_x(iteration: float) -> int:
        return round(_LEFT + _WIDTH * iteration / x_ticks[-1])

    def to_y(value: float) -> float:
        share = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(_TOP + _HEIGHT * (1 - share), 1)

    svg = ""
    for tick in y_ticks:
        y = to_y(tick)
        svg += f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="currentColor" opacity="0.15"/>'
        svg += f'<text x="{_LEFT - 5}" y="{y + 4}" text-anchor="end">{tick:.3g}</text>'
    for tick in x_ticks:
        svg += f'<text x="{to_x(tick)}" y="{_BOTTOM_EDGE + 15}" text-anchor="middle">{tick:,.0f}</text>'
    svg += f'<text x="{_LEFT + _WIDTH / 2}" y="{_BOTTOM_EDGE + 30}" text-anchor="middle">iteration</text>'
    for colour, points in curves.items():
        pixels = outline((to_x(iteration), to_y(value)) for iteration, value in finite(points))
        path = " ".join(f"{x},{y}" for x, y in pixels)
        svg += f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        dots = pixels if len(pixels) <= _MAX_DOTS else pixels[-1:]
        for x, y in dots:
            svg += f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>'
        for x in sorted({to_x(iteration) for iteration, _ in non_finite(points)}):
            svg += f'<text x="{x}" y="{_TOP}" text-anchor="middle" fill="{colour}">&#215;</text>'
    return svg


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers at even distances, which enclose the range."""
    quarter = max((high - low) / 4, 1e-12)
    power = 10 ** math.floor(math.log10(quarter))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= 0.66 * quarter)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [n * step for n in range(first, last + 1)]
