"""Records as Plotly figures, which ClearML draws interactively."""

import html
import math
from collections import Counter
from typing import Any

from ...journal.records import Cell, Confusion, Curve, Histogram, PrecisionRecall, Table
from .. import display
from .api import Json

Plot = Histogram | Table | PrecisionRecall | Confusion


def figure(record: Plot) -> Json:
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
    # The outer buckets may reach far beyond the data.
    right = [max(record.minimum, min(edge, record.maximum)) for edge in record.edges]
    bars = [bar for bar in zip([record.minimum, *right], right, record.counts, strict=False) if bar[2]]
    return {
        "type": "bar",
        "x": [(low + high) / 2 if math.isfinite(low + high) else None for low, high, _ in bars],
        "width": [_number(high - low) or None for low, high, _ in bars],
        "y": [count if math.isfinite(count) else None for _, _, count in bars],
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
    points = [p for p in zip(curve["thresholds"], curve["tp"], curve["fp"], strict=True) if p[1] + p[2]]
    points = points[::-1] if curve["positives"] else []
    return {
        "type": "scatter",
        "mode": "lines" if len({point[1:] for point in points}) > 1 else "markers",
        "name": _text(curve["label"]),
        "x": [_number(tp / curve["positives"]) for _, tp, _ in points],
        "y": [_number(tp / (tp + fp)) for _, tp, fp in points],
        "text": [f"score ≥ {threshold:.3g}" for threshold, _, _ in points],
    }


def _heatmap(record: Confusion) -> Json:
    seen: Counter[str] = Counter()
    labels = []
    for label in record.labels:  # Equal labels would share a row.
        seen[label] += 1
        labels.append(_text(label if seen[label] == 1 else f"{label} ({seen[label]})"))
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
