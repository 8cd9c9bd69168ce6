"""The public function `compare`, and its `Comparison`: as a dict, in a terminal, as HTML and as CSV."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..journal.output_dir import Directory
from ..journal.overview import Overview
from ..journal.page import COLOURS, chart
from ..journal.run import Run
from ..util import no_formula, printable, strict_json
from . import bootstrap
from .compared_runs import At, compared_runs, untracked_jobs
from .differences import Change, ComparisonData, Difference, details, heading, verdict
from .screen import format_iteration, format_number, plain_text, wrapping_table

Grid = list[list[str]]  # A table. The first row has the headings, and the first column names each row.

_MOST_CONFIG_COLUMNS = 4  # So many differing keys always fit beside the results.
_COLUMN_GAP = 2

_CELL_STYLE = 'style="text-align:left;padding:4px 12px 4px 0;border-bottom:1px solid #8884"'
_PAGE_STYLE = (
    ":root{color-scheme:light dark}"
    "body{font:15px/1.45 system-ui,sans-serif;max-width:1240px;margin:24px auto;padding:0 16px}"
)


def compare(*runs: Run | Directory, at: At = "last") -> "Comparison":
    """Compare runs with the first of them, at each one's "last" or "best" evaluation.

    A directory stands for its latest run and for every run below it. Given alone, it stands for its earlier
    runs too. The result displays in a notebook, prints, and has `to_dict()`.
    """
    if at not in ("last", "best"):
        raise ValueError(f'`at` must be "last" or "best", not {at!r}.')
    if not runs:
        raise ValueError("Give the runs or directories to compare.")
    if any(isinstance(run, list | tuple) for run in runs):
        raise TypeError("Give each run as an argument of its own, as in compare(*runs).")
    compared = compared_runs(runs, at)
    return Comparison(compared, at, untracked_jobs(runs, compared), _progress_bar)


class Comparison(ComparisonData):
    """The result of `compare`. It displays in a notebook, prints, and has `to_dict()`."""

    def to_dict(self) -> dict[str, Any]:
        """Return `runs`, `config`, `differences` and `notes` in JSON's types. NaN becomes None."""
        differences = [_difference_as_dict(each, self.baseline) for each in self.differences]
        content = {"runs": self.runs, "config": self.config, "differences": differences, "notes": self.notes}
        return dict(strict_json(content))

    def __repr__(self) -> str:
        stream = io.StringIO()
        print_comparison(self, Console(file=stream, width=100, force_jupyter=False, force_terminal=False))
        return stream.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return html_body(self)


def _difference_as_dict(difference: Difference, baseline: str) -> dict[str, Any]:
    per_class = [{"class": name, **_change_as_dict(change)} for name, change in difference.per_class.items()]
    return {
        "run": difference.run.overview.folder.id,
        "label": difference.run.label,
        "dataset": difference.evaluation.dataset,
        "task": difference.evaluation.task,
        "metric": difference.evaluation.metric,
        **_change_as_dict(difference.change),
        "per_class": per_class,
        "verdict": verdict(difference, baseline),
    }


def _change_as_dict(change: Change) -> dict[str, float | None]:
    return {"AP": change.value, "low": change.low, "high": change.high}


@contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int], None]]:
    """Show the progress of resampling if stderr is a terminal, and erase the bar afterwards."""
    console = Console(stderr=True, force_jupyter=False)
    title_column = TextColumn("{task.description}", markup=False)
    columns = [title_column, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
    # rich takes a notebook's kernel for a terminal, since that sets FORCE_COLOR, but nothing is erased there.
    is_terminal = console.is_terminal and sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, disable=not is_terminal) as progress:
        task = progress.add_task(printable(title), total=bootstrap.RESAMPLES)
        yield lambda count: progress.advance(task, count)


def _grids(comparison: ComparisonData) -> list[Grid]:
    """Return the table of runs, with a column for each config key that differs.

    If there are many such keys, they get a second table instead, with a row for each key.
    """
    runs = comparison.runs
    metrics = dict.fromkeys(name for run in runs for name in run["metrics"])
    table = [["run", "status", "iteration", *metrics]]
    for run in runs:
        results = [_format_result(run, name) for name in metrics]
        table.append([run["label"], run["status"], format_iteration(run["iteration"]), *results])

    config_rows = [[key, *map(_format_setting, values)] for key, values in comparison.config.items()]
    if len(config_rows) > max(_MOST_CONFIG_COLUMNS, len(runs)):
        config_headings = ["config", *(run["label"] for run in runs)]
        return [table, [config_headings, *config_rows]]
    for index, row in enumerate(table):
        row.extend(config_row[index] for config_row in config_rows)
    return [table]


def _format_setting(value: Any) -> str:
    """Format a config's value. None, as for a missing key, gives an empty text."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _format_result(run: dict[str, Any], name: str) -> str:
    """Format a run's metric, and add its iteration if that is before the run's last."""
    text = format_number(run["metrics"].get(name))
    iteration = run["evaluated_at"].get(name)
    if iteration is not None and iteration < (run["iteration"] or 0):
        text += f" at {iteration:,}"
    return text


def print_comparison(comparison: ComparisonData, console: Console) -> None:
    """Print the tables first, and then each difference as soon as it has been computed."""
    grids = [part for grid in _grids(comparison) for part in _split_to_fit(grid, console.width)]
    for number, (headings, *rows) in enumerate(grids):
        table = wrapping_table(*headings)
        for row in rows:
            table.add_row(*map(plain_text, row))
        if number > 0:
            console.line()
        console.print(table, soft_wrap=False)
    for index in range(len(comparison.runs)):
        for difference in comparison.differences_of(index):
            console.line()
            console.print(plain_text(heading(difference, comparison.baseline), "bold"), soft_wrap=False)
            for detail in details(difference, comparison.baseline):
                console.print(Padding(plain_text(detail), (0, 0, 0, 2), expand=False), soft_wrap=False)
    notes = comparison.notes
    if notes:
        console.line()
        console.print(plain_text(" ".join(notes), "dim"), soft_wrap=False)


def _split_to_fit(grid: Grid, width: int) -> Iterator[Grid]:
    """Split a table that is wider than `width` into several, each of which repeats the first column."""
    widths = []
    for cells in zip(*grid, strict=True):
        longest = max(cell_len(printable(cell)) for cell in cells)
        widths.append(min(longest, width // 2))  # A longer cell is wrapped.
    parts = [[0]]  # Each part's columns.
    for column in range(1, len(widths)):
        used = sum(widths[each] + _COLUMN_GAP for each in parts[-1])
        if len(parts[-1]) > 1 and used + widths[column] > width:
            parts.append([0])
        parts[-1].append(column)
    for columns in parts:
        yield [[row[column] for column in columns] for row in grid]


def html_page(comparison: ComparisonData) -> str:
    """Return a comparison as a whole HTML document that needs no network."""
    title = escape(f"Runs compared with {comparison.baseline}")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"/>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"/>'
        f"<title>{title}</title><style>{_PAGE_STYLE}</style></head>"
        f"<body><h2>{title}</h2>{html_body(comparison)}</body></html>\n"
    )


def html_body(comparison: ComparisonData) -> str:
    """Return a comparison as a fragment of HTML, for a notebook or for `html_page`."""
    parts = [*map(_html_table, _grids(comparison)), f"<div>{''.join(_html_charts(comparison))}</div>"]
    for difference in comparison.differences:
        lines = [f"<b>{escape(heading(difference, comparison.baseline))}</b>"]
        lines += map(escape, details(difference, comparison.baseline))
        parts.append(f"<p>{'<br/>'.join(lines)}</p>")
    parts.append(f'<p style="opacity:0.7">{escape(" ".join(comparison.notes))}</p>')
    # Without these classes, a notebook would render what stands between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_table(grid: Grid) -> str:
    rows = [_html_row(grid[0], "th"), *(_html_row(cells, "td") for cells in grid[1:])]
    table = f'<table style="border-collapse:collapse">{"".join(rows)}</table>'
    return f'<div style="overflow-x:auto;margin:12px 0">{table}</div>'


def _html_row(cells: list[str], tag: str) -> str:
    content = "".join(f"<{tag} {_CELL_STYLE}>{escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def _html_charts(comparison: ComparisonData) -> Iterator[str]:
    """Yield a chart for each loss and headline, with the runs overlaid. A run has one colour in all."""
    # The runs are read again, since their brief overviews lack the curves.
    runs = {run.label: Overview(run.overview.folder) for run in comparison.compared_runs[: len(COLOURS)]}
    losses = []
    headlines = []
    for run in runs.values():
        losses += [name for name in (run.loss, *run.validation_losses) if name]
        headlines += run.headlines
    for name in dict.fromkeys(losses + headlines):
        yield chart(name, {label: run.series.get(name, []) for label, run in runs.items()})
    if len(comparison.compared_runs) > len(COLOURS):
        yield f"<p>The charts show the first {len(COLOURS)} runs.</p>"


def write_csv(comparison: ComparisonData, stream: TextIO) -> None:
    """Write a comparison as CSV, with a row for each run."""
    rows = [strict_json(_csv_row(comparison, index)) for index in range(len(comparison.runs))]
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    for row in rows:
        writer.writerow(_csv_cell(row.get(column)) for column in columns)


def _csv_row(comparison: ComparisonData, index: int) -> dict[str, Any]:
    """Return one run's values by column: its facts, its metrics, the config keys and its differences."""
    run = comparison.runs[index]
    row = {"run": run["label"], "id": run["id"], "status": run["status"], "iteration": run["iteration"]}
    row |= run["metrics"]
    taken = set(row)
    for key, values in comparison.config.items():
        column = f"config.{key}" if key in taken else key
        row[column] = values[index]
    for difference in comparison.differences_of(index):
        series = difference.evaluation.series
        row[f"{series} difference"] = difference.change.value
        row[f"{series} low"] = difference.change.low
        row[f"{series} high"] = difference.change.high
    return row


def _csv_cell(value: Any) -> Any:
    """Return a number as it is, and any other value as text that a spreadsheet will not compute."""
    if type(value) in (int, float):
        return value
    return no_formula(printable(_format_setting(value)))
