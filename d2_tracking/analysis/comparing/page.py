"""A comparison as HTML, for a notebook or as a file that needs no network."""

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING

from ...journal.chart import COLOURS, chart
from ...journal.overview import Overview
from . import verdicts
from .grid import Grid, grids

if TYPE_CHECKING:
    from .comparison import Comparison

_CELL = 'style="text-align:left;padding:4px 12px 4px 0;border-bottom:1px solid #8884"'
_STYLE = (
    ":root{color-scheme:light dark}"
    "body{font:15px/1.45 system-ui,sans-serif;max-width:1240px;margin:24px auto;padding:0 16px}"
)


def document(comparison: "Comparison") -> str:
    title = escape(f"Runs compared with {comparison.baseline}")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"/>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"/>'
        f"<title>{title}</title><style>{_STYLE}</style></head>"
        f"<body><h2>{title}</h2>{body(comparison)}</body></html>\n"
    )


def body(comparison: "Comparison") -> str:
    parts = [*map(_table, grids(comparison)), f"<div>{''.join(_charts(comparison))}</div>"]
    for difference in comparison.differences:
        lines = [f"<b>{escape(verdicts.heading(difference, comparison.baseline))}</b>"]
        lines.append(escape(verdicts.verdict(difference, comparison.baseline)))
        if moved := verdicts.moved_most(difference):
            lines.append(f"Moved most: {escape(moved)}")
        parts.append(f"<p>{'<br/>'.join(lines)}</p>")
    parts.append(f'<p style="opacity:0.7">{escape(" ".join(comparison.notes))}</p>')
    # A notebook would read what stands between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(grid: Grid) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag} {_CELL}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row(grid[0], "th") + "".join(row(cells, "td") for cells in grid[1:])
    table = f'<table style="border-collapse:collapse">{rows}</table>'
    return f'<div style="overflow-x:auto;margin:12px 0">{table}</div>'


def _charts(comparison: "Comparison") -> Iterator[str]:
    """Overlay the runs in one chart for each series. A run has the same colour in all of them."""
    drawn = {run.label: Overview(run.overview.folder) for run in comparison.contenders[: len(COLOURS)]}
    losses = [name for run in drawn.values() for name in (run.loss, *run.validation_losses) if name]
    for name in dict.fromkeys([*losses, *(name for run in drawn.values() for name in run.headlines)]):
        yield chart(name, {label: run.series.get(name, []) for label, run in drawn.items()})
    if len(comparison.contenders) > len(COLOURS):
        yield f"<p>The charts show the first {len(COLOURS)} runs.</p>"
