"""A run as HTML for notebooks, with curves as inline SVG, which needs no script, library or network."""

import math
from collections.abc import Mapping
from html import escape

from .output_dir import name_of
from .overview import Overview
from .progress import urls_of
from .rules import Points, finite, is_headline, is_training_loss

# Each can be read on a light and on a dark page.
COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#17becf", "#e377c2", "#8c564b", "#bcbd22", "#7f7f7f"),
)
_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT = 330, 170, 50, 10, 25
_MOST_DOTS = 30  # A curve with no more points than this shows each.


def to_html(run: Overview) -> str:
    folder, run_status = run.folder, run.folder.run_status()
    parts = [f"<p>Run <b>{escape(name_of(folder))}</b> ({folder.id}): {escape(run_status.status)}</p>"]
    if run_status.reason:
        parts.append(f"<pre>{escape(run_status.reason)}</pre>")
    for tracker, url in urls_of(folder).items():
        text = escape(url)
        link = (
            f'<a href="{text}">{text}</a>'
            if url.startswith(("http://", "https://"))
            else f"<code>{text}</code>"
        )
        parts.append(f"<div>{escape(tracker)}: {link}</div>")
    # The totals come first, since a chart has room for only so many.
    terms = filter(is_training_loss, run.series)
    losses = {name: run.series[name] for name in [run.loss, *run.validation_losses, *terms] if name}
    scores = {name: points for name, points in run.series.items() if is_headline(name.removesuffix("50"))}
    return f"<div>{''.join(parts)}{chart('Loss', losses)}{chart('Evaluation', scores)}</div>"


def chart(title: str, series: Mapping[str, Points]) -> str:
    """Return a figure with a legend, or nothing if no value is finite.

    A series gets the colour of its place, so an empty one keeps the colours of the next ones as they are.
    Those beyond the last colour are left out.
    """
    listed = zip(COLOURS, series.items(), strict=False)
    shown = [
        (colour, name, finite(points), points[-1][1]) for colour, (name, points) in listed if finite(points)
    ]
    if not shown:
        return ""
    everything = [point for _, _, points, _ in shown for point in points]
    across = _ticks(0, max(4, *(x for x, _ in everything)))
    up = _ticks(min(0, *(y for _, y in everything)), max(y for _, y in everything))

    def place(x: float, y: float) -> tuple[float, float]:
        share = (y - up[0]) / (up[-1] - up[0])
        return round(_LEFT + _WIDTH * x / across[-1], 1), round(_TOP + _HEIGHT * (1 - share), 1)

    shapes, legend, bottom = [], [], _TOP + _HEIGHT
    for tick in up:
        y = place(0, tick)[1]
        shapes += [
            f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="currentColor" opacity="0.15"/>',
            f'<text x="{_LEFT - 5}" y="{y + 4}" text-anchor="end">{tick:.3g}</text>',
        ]
    for tick in across:
        shapes.append(
            f'<text x="{place(tick, 0)[0]}" y="{bottom + 15}" text-anchor="middle">{tick:,.0f}</text>'
        )
    shapes.append(f'<text x="{_LEFT + _WIDTH / 2}" y="{bottom + 30}" text-anchor="middle">iteration</text>')
    for colour, name, points, last in shown:
        xy = [place(*point) for point in points]
        path = " ".join(f"{x},{y}" for x, y in xy)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        dots = xy if len(xy) <= _MOST_DOTS else xy[-1:]
        shapes += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in dots]
        legend.append(f'<div><span style="color:{colour}">&#9632;</span> {escape(name)}: {last:.4g}</div>')
    if len(series) > len(COLOURS):
        legend.append(f"<div>{len(series) - len(COLOURS)} more are not drawn.</div>")
    width = _LEFT + _WIDTH + _RIGHT
    return (
        f'<figure style="display:inline-block;vertical-align:top;margin:8px 0;width:{width}px">'
        f'<figcaption style="margin-left:{_LEFT}px"><b>{escape(title)}</b></figcaption>'
        f'<svg width="{width}" height="{bottom + 36}" font-size="11" fill="currentColor">'
        f"{''.join(shapes)}</svg>"
        f'<div style="margin-left:{_LEFT}px;font-size:12px;overflow-wrap:anywhere">{"".join(legend)}</div>'
        "</figure>"
    )


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers at even distances, which enclose the range."""
    quarter = max((high - low) / 4, 1e-12)
    power = 10 ** math.floor(math.log10(quarter))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= 0.66 * quarter)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
