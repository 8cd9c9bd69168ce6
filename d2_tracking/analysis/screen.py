"""The facts of a run as one screen.

Each curve has a chart of its own, since a pipe has no colours to tell curves apart.
"""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

from plotille import Canvas
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..backends.display import reason_line, shortened
from ..journal.checkpoints import is_named_best
from ..journal.overview import Overview
from ..journal.rules import Points, finite
from ..util import printable
from . import output

_STYLES = {"running": "cyan", "completed": "green", "failed": "red", "stopped": "yellow"}
_MOST_SERIES, _MOST_EVALUATIONS, _MOST_FINDINGS, _MOST_CHECKPOINTS = 10, 2, 3, 3
_BAR = 20
_QUIET_SECONDS = 120  # A running job's silence is mentioned from then on.

_ROWS, _NARROWEST, _WIDEST, _GAP = 6, 36, 60, 3
_COLOURS = ("cyan", "green", "yellow", "magenta")
_IN_ASCII = {0x2800 + dots: "*" for dots in range(1, 256)} | {ord("│"): "|"}


def screen(run: Overview, facts: dict[str, Any], console: Console) -> list[RenderableType]:
    """Return the screen's parts, from the top. `facts` are the run's."""
    name, status = output.text(facts["name"], "bold"), Text(facts["status"], _STYLES.get(facts["status"], ""))
    parts: list[RenderableType] = [Text("  ").join([name, status, Text(facts["id"], "dim")])]
    if facts["reason"].strip():
        parts.append(output.text(shortened(reason_line(facts["reason"]), 3 * console.width), status.style))
    parts.append(_progress(facts, console))
    if charts := _curves(_charted(run), facts["max_iteration"] or 0, console):
        parts += ["", charts]
    if facts["metrics"]:
        parts += ["", *_metrics(facts["metrics"])]
    if notes := [*_evaluations(facts), *_findings(facts, console.width), *_checkpoints(facts)]:
        parts += ["", *notes]
    return parts


def links(facts: dict[str, Any]) -> list[Text]:
    """Return the lines that go below the screen. Print them unbroken, so that they can be copied."""
    return [_note(tracker, url) for tracker, url in facts["urls"].items()]


def _progress(facts: dict[str, Any], console: Console) -> Text:
    if facts["iteration"] is None:
        return Text("No scalars yet." if facts["status"] == "running" else "No scalars.")
    line, total = Text(f"iteration {facts['iteration']:,}"), facts["max_iteration"]
    if total:
        done = min(facts["iteration"] + 1, total)
        full, empty = "#-" if console.options.ascii_only else "█░"
        bar = Text((full * (_BAR * done // total)).ljust(_BAR, empty), _STYLES.get(facts["status"], ""))
        line = Text.assemble(bar, f" {100 * done // total} %, {done:,} of {total:,} iterations")
    if facts["seconds_left"] is not None:
        line.append(f", {_duration(facts['seconds_left'])} left")
    if (facts["seconds_since_last_point"] or 0) > _QUIET_SECONDS:
        line.append(f"\nThe last point came {_duration(facts['seconds_since_last_point'])} ago.", "yellow")
    return line


def _charted(run: Overview) -> dict[str, Points]:
    names = [run.loss, *run.headlines[:1], *run.validation_losses[:1], *run.headlines[1:]]
    return {name: run.series[name] for name in names if name}


def _metrics(metrics: dict[str, dict[str, Any]]) -> Iterator[RenderableType]:
    table = output.table("", "last", "at", "best", "at")
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    for name, values in list(metrics.items())[:_MOST_SERIES]:
        cells = [name]
        for which in ("last", "best"):
            iteration = values[f"{which}_iteration"]
            cells += [output.number(values[which]), "" if iteration is None else f"{iteration:,}"]
        table.add_row(*map(output.text, cells))
    yield table
    yield from _more(len(metrics) - _MOST_SERIES, "series")


def _evaluations(facts: dict[str, Any]) -> Iterator[Text]:
    detailed = [each for each in facts["evaluations"] if each["weakest_classes"] or each["errors"]]
    for each in detailed[:_MOST_EVALUATIONS]:
        which = "/".join(filter(None, [each["dataset"], each["task"]]))
        which = f" ({which})" if len(facts["evaluations"]) > 1 else ""
        if weakest := ["{} {:.1f}".format(*row.values()) for row in each["weakest_classes"]]:
            yield _note(f"Weakest classes{which}", ", ".join(weakest))
        errors = sorted((row for row in each["errors"] if row["count"]), key=lambda row: -(row["dAP"] or 0))
        if costs := [f"{row['error']} {row['dAP'] or 0:.1f} ({row['count']:,})" for row in errors]:
            yield _note(f"AP50 lost to errors{which}", ", ".join(costs))
    yield from _more(len(detailed) - _MOST_EVALUATIONS, "evaluations")


def _findings(facts: dict[str, Any], width: int) -> Iterator[Text]:
    for finding in facts["findings"][-_MOST_FINDINGS:]:
        title = f"{finding['kind'].replace('_', ' ').capitalize()} at {finding['iteration']:,}"
        yield _note(title, shortened(finding["text"].strip().partition("\n")[0], 2 * width), "bold yellow")
    yield from _more(len(facts["findings"]) - _MOST_FINDINGS, "findings")


def _checkpoints(facts: dict[str, Any]) -> Iterator[Text]:
    everything = facts["checkpoints"]
    ranked = sorted(everything, key=lambda each: (is_named_best(Path(each["path"])), each["iteration"]))
    shown = ranked[-_MOST_CHECKPOINTS:]
    names = [f"{each['name']} ({each['iteration']:,})" for each in reversed(shown)]
    if names:
        more = f", and {len(everything) - len(shown)} more" if len(everything) > len(shown) else ""
        yield _note("Checkpoints", ", ".join(names) + more)


def _note(title: str, content: str, style: str = "bold") -> Text:
    return Text.assemble(output.text(f"{title}: ", style), output.text(content))


def _more(count: int, things: str) -> Iterator[Text]:
    if count > 0:
        yield Text(f"More {things}: {count}. --json has all.", "dim")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _curves(series: Mapping[str, Points], last_iteration: int, console: Console) -> RenderableType | None:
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
