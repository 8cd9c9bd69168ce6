"""A run as HTML, for notebooks. The curves are inline SVG, so they need no script and no library."""

import math
from html import escape

from .records import is_headline

Series = dict[str, list[tuple[int, float]]]

_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")
_WIDTH, _HEIGHT, _LEFT, _TOP = 300, 150, 50, 25
_MOST_POINTS = 600


def to_html(id: str, status: str, reason: str, urls: dict[str, str], metrics: Series) -> str:
    parts = [f"<p>Run <b>{escape(id)}</b>: {escape(status)}</p>"]
    if reason:
        parts.append(f"<pre>{escape(reason)}</pre>")
    for tracker, url in urls.items():
        text = escape(url)
        link = (
            f'<a href="{text}">{text}</a>'
            if url.startswith(("http://", "https://"))
            else f"<code>{text}</code>"
        )
        parts.append(f"<div>{escape(tracker)}: {link}</div>")
    losses = {name: metrics[name] for name in metrics if "loss" in name}
    scores = {name: metrics[name] for name in metrics if is_headline(name.removesuffix("50"))}
    return f"<div>{''.join(parts)}{_chart('Loss', losses)}{_chart('Evaluation', scores)}</div>"


def _chart(title: str, series: Series) -> str:
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items()}
    shown = [(name, points) for name, points in finite.items() if points][: len(_COLOURS)]
    if not shown:
        return ""
    last = max(points[-1][0] for _, points in shown) or 1
    low = min(0.0, *(value for _, points in shown for _, value in points))
    high = max(low + 1e-12, *(value for _, points in shown for _, value in points))
    bottom = _TOP + _HEIGHT
    shapes = [
        f'<text x="{_LEFT}" y="14" font-weight="bold">{title}</text>',
        f'<path d="M{_LEFT} {_TOP}V{bottom}h{_WIDTH}" fill="none" stroke="currentColor"/>',
        f'<text x="{_LEFT - 4}" y="{_TOP + 8}" text-anchor="end">{high:.3g}</text>',
        f'<text x="{_LEFT - 4}" y="{bottom}" text-anchor="end">{low:.3g}</text>',
        f'<text x="{_LEFT + _WIDTH}" y="{bottom + 14}" text-anchor="end">iteration {last}</text>',
    ]
    for row, ((name, points), colour) in enumerate(zip(shown, _COLOURS, strict=False)):
        thinned = [*points[:: 1 + len(points) // _MOST_POINTS], points[-1]]
        xy = [(_LEFT + _WIDTH * x / last, bottom - _HEIGHT * (y - low) / (high - low)) for x, y in thinned]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in xy)
        shapes += [
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>',
            f'<circle cx="{xy[-1][0]:.1f}" cy="{xy[-1][1]:.1f}" r="2.5" fill="{colour}"/>',
            f'<text x="{_LEFT}" y="{bottom + 30 + 14 * row}" fill="{colour}">'
            f"{escape(name)}: {points[-1][1]:.4g}</text>",
        ]
    size = f'width="{_LEFT + _WIDTH + 10}" height="{bottom + 24 + 14 * len(shown)}"'
    return (
        f'<svg {size} font-size="11" fill="currentColor" style="vertical-align:top">{"".join(shapes)}</svg>'
    )
