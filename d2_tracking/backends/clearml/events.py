"""Records as ClearML's events: scalars, console lines, and Plotly figures, which ClearML draws interactively.

The server returns at most 4,000 series, shared equally among a task's charts, so `Charts` keeps within that.
"""

import html
import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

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

_SCALAR = "training_stats_scalar"
_SINGLE_VALUE = -(2**31)  # The iteration that makes a scalar one of the UI's single values.
_FLOAT32_MAX = 3.4028234e38

Plot = Histogram | Table | PrecisionRecall | Confusion


class Charts:
    """Gives each series its chart, and splits a chart that has too many."""

    def __init__(self, task: TaskClient) -> None:
        self._task = task
        self._sizes: dict[str, int] = {}

    def places(self, series: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Return a title and a series for each name of one record. A large chart is split by the alphabet."""
        places = {name: names.scalar_place(name) for name in series}
        for title, members in _by_title(places).items():
            if starts := self._starts_of_parts(title, members):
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
        """Return the first name of each part but the first. They are remembered, so no series ever moves."""
        memory = self._task.target.memory
        known: dict[str, list[str]] = memory["split_charts"] or {}
        if title not in known and len(members) > _LARGEST_CHART:
            memory["split_charts"] = known = known | {
                title: sorted(members)[_SERIES_PER_PART::_SERIES_PER_PART]
            }
            self._task.notify(
                f"the {len(members)} series of {title!r} are in {len(known[title]) + 1} charts, in "
                "alphabetical order, since the server returns only part of a large chart"
            )
        return known.get(title, [])


def _by_title(places: dict[str, tuple[str, str]]) -> dict[str, list[str]]:
    charts: dict[str, list[str]] = {}
    for name, (title, _) in places.items():
        charts.setdefault(title, []).append(name)
    return charts


def to_events(records: Iterable[Record], charts: Charts) -> tuple[list[Json], Counter[str]]:
    """The events, and a count of the values that ClearML cannot store, by reason."""
    first: list[Json] = []
    last: list[Json] = []
    left_out: Counter[str] = Counter()
    for record in records:
        for name, event in _events(record, charts):
            # The server fails a whole batch for one such value, and the SDK would draw it as 0.
            if not abs(event.get("value", 0)) <= _FLOAT32_MAX:
                left_out["NaN, infinite or beyond 32-bit floats, which ClearML cannot store"] += 1
                continue
            # The table of last values takes the first 2,000 series that arrive, so classes come last.
            (last if is_per_class(name) else first).append(event | {"timestamp": timestamp(record)})
    return first + last, left_out


def timestamp(record: Record) -> int:
    return int(record.time * 1000)


def _events(record: Record, charts: Charts) -> Iterator[tuple[str, Json]]:
    if isinstance(record, Scalars):
        for name, place in charts.places(record.values).items():
            yield name, placed(_SCALAR, place, record.iteration) | {"value": record.values[name]}
    elif isinstance(record, Summary):
        for name, value in display.summary(record).items():
            yield name, placed(_SCALAR, ("Summary", name), _SINGLE_VALUE) | {"value": value}
    elif isinstance(record, Plot):
        figure = json.dumps(_plotly_figure(record), separators=(",", ":"), allow_nan=False)
        yield "", placed("plot", names.plot_place(record.name), record.iteration) | {"plot_str": figure}
    elif isinstance(record, Log):
        yield "", _console(record.text)
    elif isinstance(record, Text):
        yield "", _console(f"{record.name}, at iteration {record.iteration}:\n{record.text}")
    elif isinstance(record, End) and record.reason:
        yield "", _console(display.ending(record.status, record.reason))


def placed(type: str, place: tuple[str, str], iteration: int) -> Json:
    return {"type": type, "metric": place[0], "variant": place[1], "iter": iteration}


def _console(text: str) -> Json:
    # Encoded as it will be stored, so that a line that is sent again can be recognised.
    return {"type": "log", "level": "info", "msg": text.removesuffix("\n").encode(errors="replace").decode()}


def _plotly_figure(record: Plot) -> Json:
    layout: Json
    match record:
        case Histogram():
            data, layout = [_bars(record)], {"xaxis": {"title": "value"}, "yaxis": {"title": "count"}}
        case Table():
            data, layout = [_table(display.table(record))], {}
        case PrecisionRecall():
            data = [_curve(curve) for curve in record.curves]
            layout = {
                "xaxis": {"title": "recall", "range": [0, 1.02]},
                "yaxis": {"title": "precision", "range": [0, 1.02]},
            }
        case Confusion():
            data = [_heatmap(record)]
            axis = {"type": "category", "automargin": True}  # Or classes called "1" and "20" would be spaced.
            # On the axis, since the UI adds the name once more to a title that differs from it.
            from_score = "" if record.threshold is None else f", at score ≥ {record.threshold:.3g}"
            layout = {
                "xaxis": {"title": f"predicted{from_score}", **axis},
                "yaxis": {"title": "true", "autorange": "reversed", **axis},
            }
    return {"data": data, "layout": {"title": _text(record.name), **layout}}


def _text(text: str) -> str:
    """Plotly reads tags and entities in every label, and TeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _number(value: float) -> float | None:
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
    columns = [[_cell(cell) for cell in column] for column in zip(*record.rows, strict=False)]
    return {
        "type": "table",
        "header": {"values": [_text(name) for name in record.columns], "align": "left"},
        "cells": {"values": columns or [[] for _ in record.columns], "align": "left"},
    }


def _cell(cell: Cell) -> Any:
    if isinstance(cell, str):
        return _text(cell)
    return "" if cell is None or not math.isfinite(cell) else cell


def _curve(curve: Curve) -> Json:
    points = display.curve_points(curve)
    return {
        "type": "scatter",
        "mode": "lines" if len({(point.precision, point.recall) for point in points}) > 1 else "markers",
        "name": _text(curve["label"]),
        "x": [_number(point.recall) for point in points],
        "y": [_number(point.precision) for point in points],
        "text": [f"score ≥ {point.threshold:.3g}" for point in points],
    }


def _heatmap(record: Confusion) -> Json:
    unique = map(FreeNames().claim, record.labels)  # Equal labels would share a row.
    labels = [_text(label) for label in unique]
    return {
        "type": "heatmap",
        "x": labels,
        "y": labels,
        "z": display.row_shares(record),
        "zmin": 0,
        "zmax": 1,
        "text": record.counts,
        "texttemplate": "%{text}",
        "colorbar": {"title": "share of row", "tickformat": ".0%"},
        "colorscale": [[0, "#f7fbff"], [1, "#08519c"]],
        "hovertemplate": "true: %{y}<br>predicted: %{x}<br>%{text} (%{z:.1%} of the row)<extra></extra>",
    }
