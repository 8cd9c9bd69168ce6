"""Converts records to ClearML's events: scalars, console lines, and Plotly figures for interactive plots."""

import html
import json
import math
import textwrap
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from ...journal.folder import RunFolder
from ...journal.overview import findings_in
from ...journal.records import (
    Cell,
    Confusion,
    Curve,
    End,
    Histogram,
    Log,
    PrecisionRecall,
    Record,
    Scalars,
    Summary,
    Table,
    Text,
)
from ...journal.rules import FreeNames, is_per_class
from ...util import strict_json
from .. import display
from . import names
from .api import Json
from .task import TaskClient

_MOST_SERIES = 4000
_LARGEST_CHART = 100  # COCO's 80 classes stay in one chart.
# With this, the boxes and masks of LVIS's 1,203 classes leave room for 50 other charts.
_SERIES_PER_PART = 30

SCALAR = "training_stats_scalar"  # The type of a scalar's event.
_SINGLE_VALUE = -(2**31)  # The iteration that makes a scalar one of the UI's single values.
_FLOAT32_MAX = 3.4028234e38

Plot = Histogram | Table | PrecisionRecall | Confusion
# A plot's name is its title, since the UI draws a title's plots into one figure. The UI prints the series and
# the figure's own title next to that name, so both only say what kind of plot it is.
_PLOT_SERIES = {Histogram: "histogram", Table: "table", PrecisionRecall: "curves", Confusion: "heatmap"}

# In pixels, for the UI's tables and their font of size 12.
_CHARACTER_WIDTH = 8
_CELL_PADDING = 24
_WIDEST_COLUMN = 2400
_TABLE_MARGINS = 50
_UI_COLUMN_WIDTH = 100
# In characters: the length at which lines are wrapped.
_CELL_LINE = 40
_FINDING_LINE = 80


class Charts:
    """Assigns scalar series to charts, and splits a chart that has too many.

    The server returns at most 4,000 series, shared equally among a task's charts.
    """

    def __init__(self, task: TaskClient) -> None:
        self._task = task
        self._sizes: dict[str, int] = {}  # By title, the most series that one record had.

    def places(self, series: Iterable[str]) -> dict[str, names.Place]:
        """Return a title and a series for each name of one record. A large chart is split by the alphabet."""
        places = {name: names.scalar_place(name) for name in series}
        for title, members in _by_title(places).items():
            starts = self._starts_of_parts(title, members)
            if starts:
                for name in members:
                    part = bisect_right(starts, name) + 1
                    places[name] = f"{title} ({part:03d} of {len(starts) + 1})", name
        for title, members in _by_title(places).items():
            self._sizes[title] = max(self._sizes.get(title, 0), len(members))
        if places and max(self._sizes.values()) > _MOST_SERIES // len(self._sizes):
            self._task.notify(
                f"this task has so many charts that the server leaves series out of the larger ones (it "
                f"shares {_MOST_SERIES} among them). Run.metrics() has them all"
            )
        return places

    def _starts_of_parts(self, title: str, members: list[str]) -> list[str]:
        """Return the names at which a chart's second and later parts begin, or [] if it is not split.

        They are remembered, so that no series ever moves to another part.
        """
        memory = self._task.target.memory
        split_charts: dict[str, list[str]] = memory["split_charts"] or {}
        if title in split_charts or len(members) <= _LARGEST_CHART:
            return split_charts.get(title, [])
        starts = sorted(members)[_SERIES_PER_PART::_SERIES_PER_PART]
        memory["split_charts"] = split_charts | {title: starts}
        self._task.notify(
            f"the {len(members)} series of {title!r} are in {len(starts) + 1} charts, in "
            "alphabetical order, since the server returns only part of a large chart"
        )
        return starts


def _by_title(places: dict[str, names.Place]) -> dict[str, list[str]]:
    charts: dict[str, list[str]] = {}
    for name, (title, _) in places.items():
        charts.setdefault(title, []).append(name)
    return charts


def to_events(records: Iterable[Record], charts: Charts) -> tuple[list[Json], int]:
    """Return the records' events, and the number of values that ClearML cannot store."""
    general = []
    per_class = []
    left_out = 0
    for record in records:
        for name, event in _events(record, charts):
            # The server fails a whole batch for one such value, and the SDK would draw it as 0.
            is_storable = abs(event.get("value", 0)) <= _FLOAT32_MAX  # False for NaN too.
            if not is_storable:
                left_out += 1
                continue
            event["timestamp"] = timestamp(record)
            if is_per_class(name):
                per_class.append(event)
            else:
                general.append(event)
    # The table of last values takes the first 2,000 series that arrive, so per-class series come last.
    return general + per_class, left_out


def timestamp(record: Record) -> int:
    """Return a record's time in milliseconds."""
    return int(record.time * 1000)


def _events(record: Record, charts: Charts) -> Iterator[tuple[str, Json]]:
    """Yield a record's events, each with our name for its series, or with "" if it is not a scalar."""
    if isinstance(record, Scalars):
        for name, place in charts.places(record.values).items():
            yield name, event_at(SCALAR, place, record.iteration, value=record.values[name])
    elif isinstance(record, Summary):
        for name, value in display.summary(record).items():
            yield name, event_at(SCALAR, ("Summary", name), _SINGLE_VALUE, value=value)
    elif isinstance(record, Plot):
        yield "", _plot(record, _PLOT_SERIES[type(record)])
    elif isinstance(record, Log):
        yield "", _console(record.text)
    elif isinstance(record, Text):
        yield "", _console(f"{record.name}, at iteration {record.iteration}:\n{record.text}")
    elif isinstance(record, End) and record.reason:
        yield "", _console(display.ending(record.status, record.reason))


def event_at(kind: str, place: names.Place, iteration: int, **content: object) -> Json:
    """Return the event for a scalar, a plot or an image. The API calls a place `metric` and `variant`."""
    return {"type": kind, "metric": place[0], "variant": place[1], "iter": iteration, **content}


def findings_events(folder: RunFolder) -> list[Json]:
    """Return the event for the table of all of a run's findings, if it has any.

    The UI shows only a plot's highest iteration. So each such table is complete, and sits at the highest
    iteration of any finding, even of one that a resume has abandoned.
    """
    records = [record for segment in folder.segments() for record in segment.records(Text.kind)]
    findings = findings_in(record for record in records if isinstance(record, Text))
    if not findings:
        return []
    kept = findings_in(folder.events(Text))
    rows: list[list[Cell]] = []
    for finding in reversed(findings):
        kind = finding["kind"]
        if finding not in kept:
            kind += "\n(abandoned\nby a resume)"
        row = [finding["iteration"], kind, finding["rank"], _wrapped(finding["text"], _FINDING_LINE)]
        if row not in rows:  # A resume may record a finding again.
            rows.append(row)
    highest = max(finding["iteration"] for finding in findings)
    columns = ["iteration", "kind", "rank", "text"]
    table = Table(iteration=highest, name="findings", columns=columns, rows=rows)
    return [_plot(table, "newest first") | {"timestamp": timestamp(table)}]


def _plot(record: Plot, series: str) -> Json:
    figure = json.dumps(_plotly_figure(record, series), separators=(",", ":"), allow_nan=False)
    return event_at("plot", (record.name, series), record.iteration, plot_str=figure)


def _console(text: str) -> Json:
    # Encoded as it will be stored, so that a line that is sent again can be recognised.
    message = text.removesuffix("\n").encode(errors="replace").decode()
    return {"type": "log", "level": "info", "msg": message}


def _plotly_figure(record: Plot, title: str) -> Json:
    layout: Json = {"title": title}
    match record:
        case Histogram():
            data = [_bars(record)]
            layout["xaxis"] = {"title": "value"}
            layout["yaxis"] = {"title": "count"}
        case Table():
            data = [_table(display.table(record))]
        case PrecisionRecall():
            data = [_curve(curve) for curve in record.curves]
            layout["xaxis"] = {"title": "recall", "range": [0, 1.02]}
            layout["yaxis"] = {"title": "precision", "range": [0, 1.02]}
        case Confusion():
            data = [_heatmap(record)]
            # The threshold goes on the axis, since the UI adds the series to a title that differs from it.
            predicted = "predicted"
            if record.threshold is not None:
                predicted += f", at score > {record.threshold}"
            # Without the type, classes called "1" and "20" would be spaced as numbers.
            axis = {"type": "category", "automargin": True}
            layout["xaxis"] = {"title": predicted, **axis}
            layout["yaxis"] = {"title": "true", "autorange": "reversed", **axis}
    return {"data": data, "layout": layout}


def _escaped(text: str) -> str:
    """Escape a label, in which Plotly would read tags, entities, and TeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _number(value: float) -> float | None:
    """Round to six digits. NaN and infinity, which JSON lacks, become None."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _bars(record: Histogram) -> Json:
    edges = display.bucket_edges(record)
    bars = [bar for bar in zip(edges, edges[1:], record.counts, strict=False) if bar[2]]
    return {
        "type": "bar",
        "x": strict_json([(low + high) / 2 for low, high, _ in bars]),
        "width": [_number(high - low) or None for low, high, _ in bars],
        "y": strict_json([count for _, _, count in bars]),
    }


def _table(record: Table) -> Json:
    columns = list(zip(record.columns, *record.rows, strict=False))  # Each begins with its heading.
    widths = [_column_width(column) for column in columns]
    values = [[_cell(cell) for cell in column[1:]] for column in columns]
    # Plotly takes the widths as shares. The UI makes a table as wide as the window, or 100 pixels for each
    # column if that is more. So a wide table gets its room from further columns, empty and of no width.
    while values and len(values) * _UI_COLUMN_WIDTH < sum(widths) + _TABLE_MARGINS:
        values.append([""] * len(record.rows))
        widths.append(0)
    return {
        "type": "table",
        "columnwidth": widths,
        "header": {"values": [_escaped(name) for name in record.columns], "align": "left"},
        "cells": {"values": values, "align": "left"},
    }


def _column_width(cells: Iterable[Cell]) -> int:
    """Return the pixels that a column needs, so that Plotly cuts off none of its cells."""
    longest = 0
    for text in map(str, cells):
        if "\n" not in text:  # Plotly wraps a cell at its spaces, unless it has line breaks of its own.
            text = _wrapped(text, _CELL_LINE)
        # Counted in bytes, which allows for the wider characters of other scripts.
        longest = max(longest, *map(len, text.encode(errors="replace").split(b"\n")))
    return min(longest * _CHARACTER_WIDTH + _CELL_PADDING, _WIDEST_COLUMN)


def _wrapped(text: str, length: int) -> str:
    """Break a text's lines at spaces where they are longer than `length`. No word or path is split."""
    lines = []
    for line in text.splitlines():
        limit = 2 * length if line.startswith(" ") else length  # A stack reads best with its lines whole.
        lines.append(textwrap.fill(line, limit, break_long_words=False, break_on_hyphens=False))
    return "\n".join(lines)


def _cell(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return _escaped(cell).replace("\n", "<br>")
    if cell is None or not math.isfinite(cell):
        return ""
    return cell


def _curve(curve: Curve) -> Json:
    points = display.curve_points(curve)
    positions = {(point.precision, point.recall) for point in points}
    mode = "lines" if len(positions) > 1 else "markers"  # A line through one point would be invisible.
    return {
        "type": "scatter",
        "mode": mode,
        "name": _escaped(curve["label"]),
        "x": [_number(point.recall) for point in points],
        "y": [_number(point.precision) for point in points],
        "text": [f"score > {point.threshold:.3g}" for point in points],
    }


def _heatmap(record: Confusion) -> Json:
    unique = map(FreeNames().claim, record.labels)  # Equal labels would share a row.
    labels = [_escaped(label) for label in unique]
    # A class without objects has no shares. Its row stays blank.
    shares = [row if any(row) else [None] * len(row) for row in display.row_shares(record)]
    return {
        "type": "heatmap",
        "x": labels,
        "y": labels,
        "z": shares,
        "zmin": 0,
        "zmax": 1,
        "text": record.counts,
        "texttemplate": "%{text}",
        "colorbar": {"title": "share of row", "tickformat": ".0%"},
        "colorscale": [[0, "#f7fbff"], [1, "#08519c"]],
        "hovertemplate": "true: %{y}<br>predicted: %{x}<br>%{text} (%{z:.1%} of the row)<extra></extra>",
    }
