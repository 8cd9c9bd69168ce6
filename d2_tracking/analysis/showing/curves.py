"""Curves in a terminal. Each has a chart of its own, since a pipe has no colours to tell them apart."""

from collections.abc import Mapping
from itertools import pairwise

from plotille import Canvas
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ...backends.display import shortened
from ...journal.series import Points, finite
from ...plumbing.text import printable

_ROWS, _NARROWEST, _WIDEST, _GAP = 6, 36, 60, 3
_COLOURS = ("cyan", "green", "yellow", "magenta")
_IN_ASCII = {0x2800 + dots: "*" for dots in range(1, 256)} | {ord("│"): "|"}


def curves(series: Mapping[str, Points], last_iteration: int, console: Console) -> RenderableType | None:
    """Return the charts of the first series, as many as fit side by side."""
    drawable = [(name, finite(points)) for name, points in series.items() if finite(points)]
    shown = drawable[: min(len(_COLOURS), max(1, (console.width + _GAP) // (_NARROWEST + _GAP)))]
    if not shown:
        return None
    width = min(_WIDEST, (console.width + _GAP) // len(shown) - _GAP)
    end = max(1, last_iteration, *(points[-1][0] for _, points in shown))
    letters = _IN_ASCII if console.options.ascii_only else {}
    row = Table.grid(padding=(0, _GAP))
    row.add_row(
        *(_chart(*each, end, width, colour, letters) for each, colour in zip(shown, _COLOURS, strict=False))
    )
    return row


def _chart(name: str, points: Points, end: int, width: int, colour: str, letters: dict[int, str]) -> Text:
    low, high = min(value for _, value in points), max(value for _, value in points)
    if low == high:
        low, high = min(0, low), max(0, high) if high else 1
    labels = [f"{high:.3g}", *[""] * (_ROWS - 2), f"{low:.3g}"]
    margin = max(map(len, labels))
    columns = max(1, width - margin - 1)
    # A character has two dots across and four up. The canvas counts in dots, so that no point falls off.
    canvas = Canvas(columns, _ROWS, 0, 0, 2 * columns, 4 * _ROWS)
    dots: dict[int, list[float]] = {}
    for iteration, value in points:
        dots.setdefault(round(max(0, iteration) / end * (2 * columns - 1)), []).append(
            (value - low) / (high - low)
        )
    means = [(x, round(sum(shares) / len(shares) * (4 * _ROWS - 1))) for x, shares in dots.items()]
    for before, after in pairwise([means[0], *means]):
        canvas.line(*before, *after)
    chart = Text(no_wrap=True, overflow="crop")
    chart.append(f"{'':{margin + 1}}{shortened(printable(name), columns)}\n", "bold")
    for label, line in zip(labels, canvas.plot("\n").replace("\u2800", " ").split("\n"), strict=True):
        chart.append(f"{label:>{margin}}│".translate(letters)).append(f"{line.translate(letters)}\n", colour)
    return chart.append(f"{'':{margin + 1}}0{end:>{max(1, columns - 1)},}")
