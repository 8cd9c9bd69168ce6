"""A comparison in a terminal, as HTML that needs no network, and as CSV with a row for each run."""

import csv
import json
from collections.abc import Iterator
from html import escape
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding

from ..journal.overview import Overview
from ..journal.page import COLOURS, chart
from ..util import no_formula, printable, strict_json
from . import output
from .differences import ComparisonData, details, heading

Grid = list[list[str]]  # The first row has the headings, and the first column says what each row is about.
_MOST_KEYS_BESIDE = 4

_GAP = 2

_CELL_STYLE = 'style="text-align:left;padding:4px 12px 4px 0;border-bottom:1px solid #8884"'
_PAGE_STYLE = (
    ":root{color-scheme:light dark}"
    "body{font:15px/1.45 system-ui,sans-serif;max-width:1240px;margin:24px auto;padding:0 16px}"
)


def _grids(comparison: ComparisonData) -> list[Grid]:
    """Return the table of runs. Many differing keys get a table of their own, with a row for each key."""
    runs, config = comparison.runs, comparison.config
    metrics = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    table = [["run", "status", "iteration", *metrics]]
    for run in runs:
        iteration = "" if run["iteration"] is None else f"{run['iteration']:,}"
        table.append([run["label"], run["status"], iteration, *(_result(run, name) for name in metrics)])
    keys = [[key, *map(_setting, values)] for key, values in config.items()]
    if len(keys) > max(_MOST_KEYS_BESIDE, len(runs)):
        return [table, [["config", *(run["label"] for run in runs)], *keys]]
    return [[[*row, *(key[place] for key in keys)] for place, row in enumerate(table)]]


def _setting(value: Any) -> str:
    """Return a config's value as text."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _result(run: dict[str, Any], name: str) -> str:
    """Return a value, with its iteration unless that is the run's last."""
    iteration = run["evaluated_at"].get(name)
    is_earlier = iteration is not None and iteration < (run["iteration"] or 0)
    return output.number(run["metrics"].get(name)) + (f" at {iteration:,}" if is_earlier else "")


def print_comparison(comparison: ComparisonData, console: Console) -> None:
    """Print the table first, and then each difference as soon as it is known."""
    parts = [part for grid in _grids(comparison) for part in _fitted(grid, console.width)]
    for number, (headings, *rows) in enumerate(parts):
        table = output.table(*headings)
        for row in rows:
            table.add_row(*map(output.text, row))
        console.line(min(number, 1))
        console.print(table, soft_wrap=False)
    for place in range(len(comparison.runs)):
        for difference in comparison.differences_of(place):
            console.line()
            console.print(output.text(heading(difference, comparison.baseline), "bold"), soft_wrap=False)
            for detail in details(difference, comparison.baseline):
                console.print(Padding(output.text(detail), (0, 0, 0, 2), expand=False), soft_wrap=False)
    if notes := comparison.notes:
        console.line()
        console.print(output.text(" ".join(notes), "dim"), soft_wrap=False)


def _fitted(grid: Grid, width: int) -> Iterator[Grid]:
    """Split a table that is too wide into several, each of which begins with the first column."""
    widths = [
        min(max(cell_len(printable(cell)) for cell in column), width // 2)
        for column in zip(*grid, strict=True)
    ]
    chosen = [0]
    for place in range(1, len(widths)):
        if len(chosen) > 1 and sum(widths[each] + _GAP for each in chosen) + widths[place] > width:
            yield [[row[each] for each in chosen] for row in grid]
            chosen = [0]
        chosen.append(place)
    yield [[row[each] for each in chosen] for row in grid]


def html_page(comparison: ComparisonData) -> str:
    """Return a comparison as a file that needs no network."""
    title = escape(f"Runs compared with {comparison.baseline}")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"/>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"/>'
        f"<title>{title}</title><style>{_PAGE_STYLE}</style></head>"
        f"<body><h2>{title}</h2>{html_body(comparison)}</body></html>\n"
    )


def html_body(comparison: ComparisonData) -> str:
    """Return a comparison as HTML, for a notebook or for `html_page`."""
    parts = [*map(_table, _grids(comparison)), f"<div>{''.join(_charts(comparison))}</div>"]
    for difference in comparison.differences:
        lines = [f"<b>{escape(heading(difference, comparison.baseline))}</b>"]
        lines += map(escape, details(difference, comparison.baseline))
        parts.append(f"<p>{'<br/>'.join(lines)}</p>")
    parts.append(f'<p style="opacity:0.7">{escape(" ".join(comparison.notes))}</p>')
    # A notebook would read what stands between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(grid: Grid) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag} {_CELL_STYLE}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row(grid[0], "th") + "".join(row(cells, "td") for cells in grid[1:])
    table = f'<table style="border-collapse:collapse">{rows}</table>'
    return f'<div style="overflow-x:auto;margin:12px 0">{table}</div>'


def _charts(comparison: ComparisonData) -> Iterator[str]:
    """Overlay the runs in one chart for each series. A run has the same colour in all of them."""
    drawn = {run.label: Overview(run.overview.folder) for run in comparison.compared_runs[: len(COLOURS)]}
    losses = [name for run in drawn.values() for name in (run.loss, *run.validation_losses) if name]
    for name in dict.fromkeys([*losses, *(name for run in drawn.values() for name in run.headlines)]):
        yield chart(name, {label: run.series.get(name, []) for label, run in drawn.items()})
    if len(comparison.compared_runs) > len(COLOURS):
        yield f"<p>The charts show the first {len(COLOURS)} runs.</p>"


def write_csv(comparison: ComparisonData, stream: TextIO) -> None:
    """Write a comparison with a row for each run."""
    rows = []
    for place, run in enumerate(comparison.runs):
        row = {
            "run": run["label"],
            **{key: run[key] for key in ("id", "status", "iteration")},
            **run["metrics"],
        }
        row |= {
            f"config.{key}" if key in row else key: values[place] for key, values in comparison.config.items()
        }
        for each in comparison.differences_of(place):
            change, series = each.change, each.evaluation.series
            row |= {
                f"{series} difference": change.value,
                f"{series} low": change.low,
                f"{series} high": change.high,
            }
        rows.append(strict_json(row))
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(stream, lineterminator="\n").writerows([_cell(value) for value in line] for line in lines)


def _cell(value: Any) -> Any:
    return value if type(value) in (int, float) else no_formula(printable(_setting(value)))
