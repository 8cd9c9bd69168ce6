"""`d2-tracking show`: printing a run, once or while it goes on. `compare` shares its cells and tables.

`facts` is always the dict of `facts_of`, which `show --json` prints. Each curve has a chart of its own, since
a pipe has no colours to tell curves apart.
"""

import json
import math
import time
from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise
from typing import Any

from plotille import Canvas
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.style import StyleType
from rich.table import Table
from rich.text import Text

from ..backends.display import reason_line, shortened
from ..journal.folder import RunFolder
from ..journal.overview import Overview
from ..journal.rules import Points, finite
from ..util import printable, strict_json
from .charts import non_finite, outline
from .result import Result, describe_checkpoint, facts_of, metrics_grid

_POLL_SECONDS = 1
_STATUS_STYLES = {"running": "cyan", "completed": "green", "failed": "red", "stopped": "yellow"}
_MOST_SERIES = 10
_MOST_EVALUATIONS = 2
_MOST_FINDINGS = 3
_MOST_MISTAKES = 12
_MOST_CHECKPOINTS = 3
_BAR_WIDTH = 20
_QUIET_SECONDS = 120  # The screen says so if a running job has recorded no point for longer than this.

# The charts' sizes are in characters.
_CHART_HEIGHT = 6
_NARROWEST_CHART = 36
_WIDEST_CHART = 60
_CHART_GAP = 3
_CHART_COLOURS = ("cyan", "green", "yellow", "magenta")
# A table for `str.translate` that replaces the Braille characters and the axis.
_TO_ASCII = {0x2800 + dots: "*" for dots in range(1, 256)} | {ord("│"): "|"}


def show(folder: RunFolder, console: Console, watch: bool, as_json: bool) -> None:
    """Print a run as a screen or as JSON.

    With `watch`, follow the run until it ends. A terminal is redrawn in place, and a pipe gets a new screen
    or a line of JSON for each change.
    """
    run = Overview(folder)
    if watch and console.is_terminal and not console.is_dumb_terminal and not as_json:
        _watch_in_terminal(run, console)
        return
    updates = _changes(run) if watch else [facts_of(Result(run))]
    indent = None if watch else 2
    for number, facts in enumerate(updates):
        if as_json:
            print(json.dumps(strict_json(facts), indent=indent), flush=True)
            continue
        if number > 0:
            console.line()
        _print_screen(run, facts, console)


def _poll(run: Overview) -> Iterator[dict[str, Any]]:
    """Yield a run's facts once a second, until no process writes to it any more."""
    while True:
        # This is checked before reading, so that the last facts include the last records.
        has_ended = all(segment.end() for segment in run.folder.segments())
        if not run.folder.segments():
            raise FileNotFoundError(f"{run.folder.path} has been moved or deleted.")
        run.update()
        yield facts_of(Result(run))
        if has_ended:
            return
        time.sleep(_POLL_SECONDS)


def _changes(run: Overview) -> Iterator[dict[str, Any]]:
    """Yield a run's facts whenever they have changed. The mere passing of time is no change."""
    previous = None
    for facts in _poll(run):
        comparable = strict_json(facts | {"seconds_since_last_point": None})  # NaN would equal nothing.
        if comparable != previous:
            yield facts
        previous = comparable


def _watch_in_terminal(run: Overview, console: Console) -> None:
    """Redraw a run on the terminal's alternate screen. Print its last state at the end, also after Ctrl-C."""
    facts = facts_of(Result(run))
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for facts in _poll(run):
                live.update(Group(*_screen(run, facts, console), *_links(run, facts)), refresh=True)
    finally:
        _print_screen(run, facts, console)


def _print_screen(run: Overview, facts: dict[str, Any], console: Console) -> None:
    console.print(Group(*_screen(run, facts, console)), soft_wrap=False)
    for link in _links(run, facts):
        console.print(link, soft_wrap=True)


def plain_text(content: str, style: StyleType = "") -> Text:
    """Return text in which neither rich's markup nor a control character has any effect."""
    return Text(printable(content), style)


def wrapping_table(headings: list[str], rows: list[list[str]]) -> Table:
    """Return a table whose cells wrap, so that a narrow terminal cuts nothing off."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(plain_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(plain_text, row))
    return table


def _screen(run: Overview, facts: dict[str, Any], console: Console) -> list[RenderableType]:
    """Return the parts of a run's screen, from the top."""
    style = _STATUS_STYLES.get(facts["status"], "")
    header = [plain_text(facts["name"], "bold"), Text(facts["status"], style), Text(facts["id"], "dim")]
    parts: list[RenderableType] = [Text("  ").join(header)]
    if facts["tags"]:
        parts.append(_note("Tags", ", ".join(facts["tags"])))
    if facts["reason"].strip():
        parts.append(plain_text(shortened(reason_line(facts["reason"]), 3 * console.width), style))
    parts.append(_progress(facts, style, console))
    charts = _charts(run, facts["max_iteration"] or 0, console)
    if charts:
        parts += ["", charts]
    if facts["metrics"]:
        parts += ["", *_metrics(facts["metrics"])]
    notes = [
        *(_note(each["name"], each["stands_for"]) for each in facts["evaluations"] if each["stands_for"]),
        *_evaluations(facts["evaluations"]),
        *_findings(facts["findings"], console.width),
        *_other_checkpoints(facts),
    ]
    if notes:
        parts += ["", *notes]
    return parts


def _links(run: Overview, facts: dict[str, Any]) -> list[Text]:
    """Return lines with the checkpoint's path and the trackers' URLs. To be copied, they must not wrap."""
    places = {"Checkpoint to use": describe_checkpoint(run, facts["checkpoint"]), **facts["urls"]}
    return [_note(title, place) for title, place in places.items() if place]


def _progress(facts: dict[str, Any], style: str, console: Console) -> Text:
    """Return the progress bar and the time left. Without a planned end, there is only the iteration."""
    if facts["iteration"] is None:
        if facts["status"] == "running":
            return Text("No scalars yet.")
        return Text("No scalars.")
    total = facts["max_iteration"]
    if total:
        done = min(facts["iteration"] + 1, total)
        full, empty = "#-" if console.options.ascii_only else "█░"
        filled = full * (_BAR_WIDTH * done // total)
        bar = Text(filled.ljust(_BAR_WIDTH, empty), style)
        line = Text.assemble(bar, f" {100 * done // total} %, {done:,} of {total:,} iterations")
    else:
        line = Text(f"iteration {facts['iteration']:,}")
    if facts["seconds_left"] is not None:
        line.append(f", {_duration(facts['seconds_left'])} left")
    silence = facts["seconds_since_last_point"] or 0
    if silence > _QUIET_SECONDS:
        line.append(f"\nThe last point came {_duration(silence)} ago.", "yellow")
    return line


def _metrics(metrics: dict[str, dict[str, Any]]) -> Iterator[RenderableType]:
    """Yield the table of the series' last and best values."""
    headings, *rows = metrics_grid(metrics, order=("last", "best"))
    table = wrapping_table(headings, rows[:_MOST_SERIES])
    for column in table.columns[1:]:
        column.justify = "right"
        column.no_wrap = True
    yield table
    yield from _more(len(metrics) - _MOST_SERIES, "series")


def _evaluations(evaluations: list[dict[str, Any]]) -> Iterator[Text]:
    """Yield the notes on each evaluation's weakest classes, costliest errors and best score threshold."""
    detailed = [each for each in evaluations if each["weakest_classes"] or each["errors"]]
    for evaluation in detailed[:_MOST_EVALUATIONS]:
        suffix = f" at {evaluation['iteration']:,}"
        if len(evaluations) > 1:
            title = "/".join(filter(None, [evaluation["dataset"], evaluation["task"]]))
            suffix += f" ({title})"
        # A row has the class's name and then its value, under the name of the metric.
        weakest = ["{} {:.1f}".format(*row.values()) for row in evaluation["weakest_classes"]]
        if weakest:
            yield _note(f"Weakest classes{suffix}", ", ".join(weakest))
        errors = [row for row in evaluation["errors"] if row["count"]]
        errors.sort(key=lambda row: -(row["dAP"] or 0))
        if errors:
            yield _note(f"AP50 lost to errors{suffix}", ", ".join(map(_cost, errors)))
        if evaluation["threshold"]:
            yield _note(f"Best threshold{suffix}", _threshold(evaluation["threshold"]))
    yield from _more(len(detailed) - _MOST_EVALUATIONS, "evaluations")


def _threshold(row: dict[str, Any]) -> str:
    text = f"{row['threshold']}, with precision {row['precision']:.1f} % and recall {row['recall']:.1f} %"
    if row["is_lowest_seen"]:
        text += ". The evaluation's own threshold hid the lower ones"
    return text


def _cost(row: dict[str, Any]) -> str:
    """Return a row of the table of errors as text, such as "missed 7.2 (1,200)"."""
    gain = "unknown" if row["dAP"] is None else f"{row['dAP']:.1f}"
    return f"{row['error']} {gain} ({row['count']:,})"


def _findings(findings: list[dict[str, Any]], width: int) -> Iterator[Text]:
    """Yield the latest mistakes in the set-up, and the first line of each of the latest other findings."""
    mistakes = [each for each in findings if each["kind"] == "setup"][-_MOST_MISTAKES:]
    others = [each for each in findings if each["kind"] != "setup"][-_MOST_FINDINGS:]
    for mistake in mistakes:
        yield _note("Set-up", mistake["text"], "bold yellow")
    for finding in others:
        kind = finding["kind"].replace("_", " ").capitalize()
        first_line = finding["text"].strip().partition("\n")[0]
        yield _note(f"{kind} at {finding['iteration']:,}", shortened(first_line, 2 * width), "bold yellow")
    yield from _more(len(findings) - len(mistakes) - len(others), "findings")


def _other_checkpoints(facts: dict[str, Any]) -> Iterator[Text]:
    """Yield a note that names the latest checkpoints besides the one to use, if there are any."""
    others = [each for each in reversed(facts["checkpoints"]) if each != facts["checkpoint"]]
    names = [f"{each['name']} ({each['iteration']:,})" for each in others[:_MOST_CHECKPOINTS]]
    if len(others) > len(names):
        names.append(f"and {len(others) - len(names)} more")
    if names:
        yield _note("Other checkpoints", ", ".join(names))


def _note(title: str, content: str, title_style: str = "bold") -> Text:
    return Text.assemble(plain_text(f"{title}: ", title_style), plain_text(content))


def _more(count: int, things: str) -> Iterator[Text]:
    """Yield a line that says how many things were left out, if any were."""
    if count > 0:
        yield Text(f"More {things}: {count}. --json has all.", "dim")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _charts(run: Overview, max_iteration: int, console: Console) -> RenderableType | None:
    """Return as many charts as fit side by side, the most important first. None if nothing can be drawn."""
    names = dict.fromkeys([run.loss, *run.headlines[:1], *run.validation_losses[:1], *run.headlines[1:]])
    curves = [(name, run.series[name]) for name in names if name and finite(run.series[name])]
    if not curves:
        return None
    available = console.width + _CHART_GAP  # The last chart needs no gap.
    fitting = max(1, available // (_NARROWEST_CHART + _CHART_GAP))
    curves = curves[: min(fitting, len(_CHART_COLOURS))]
    width = min(_WIDEST_CHART, available // len(curves) - _CHART_GAP)
    end = max(1, max_iteration, *(points[-1][0] for _, points in curves))
    translation = _TO_ASCII if console.options.ascii_only else {}
    charts = [
        _chart(name, points, end, width, colour, translation)
        for (name, points), colour in zip(curves, _CHART_COLOURS, strict=False)
    ]
    grid = Table.grid(padding=(0, _CHART_GAP))
    grid.add_row(*charts)
    return grid


def _chart(name: str, points: Points, end: int, width: int, colour: str, translation: dict[int, str]) -> Text:
    """Return one curve with its title and axes. The horizontal axis runs from iteration 0 to `end`.

    A row under the curve marks where it is NaN or infinite.
    """
    values = [value for _, value in finite(points)]
    low = min(values)
    high = max(values)
    if low == high:  # Stretch the range of a flat curve to 0. If the curve is at 0, show 0 to 1.
        low = min(0, low)
        high = max(0, high) if high else 1
    labels = [f"{high:.3g}", *[""] * (_CHART_HEIGHT - 2), f"{low:.3g}"]
    gaps = non_finite(points)
    if gaps:
        _, first = gaps[0]
        labels.append(str(first))
    margin = max(map(len, labels))
    columns = max(1, width - margin - 1)
    scaled = [(max(0, iteration) / end, (value - low) / (high - low)) for iteration, value in points]
    lines = _plot([(x, y) for x, y in scaled if math.isfinite(y)], columns)
    if gaps:
        marked = {_dot_column(x, columns) // 2 for x, y in scaled if not math.isfinite(y)}
        lines.append("".join("x" if column in marked else " " for column in range(columns)))

    indent = " " * (margin + 1)
    chart = Text(no_wrap=True, overflow="crop")
    chart.append(f"{indent}{shortened(printable(name), columns)}\n", "bold")
    for label, line in zip(labels, lines, strict=True):
        chart.append(f"{label:>{margin}}│".translate(translation))
        chart.append(f"{line.translate(translation)}\n", colour)
    return chart.append(f"{indent}0{end:>{max(1, columns - 1)},}")


def _plot(points: list[tuple[float, float]], columns: int) -> list[str]:
    """Draw a line through points whose x and y are from 0 to 1, as rows of Braille characters.

    The line passes through every point, so a column of dots spans from its lowest to its highest.
    """
    # A character has two dots across and four up. The canvas counts in dots, so that no point falls off.
    dots_up = 4 * _CHART_HEIGHT
    canvas = Canvas(columns, _CHART_HEIGHT, 0, 0, 2 * columns, dots_up)
    dots = outline((_dot_column(x, columns), round(y * (dots_up - 1))) for x, y in points)
    for before, after in pairwise([dots[0], *dots]):  # The first is repeated, so that a lone point is drawn.
        canvas.line(*before, *after)
    plot: str = canvas.plot("\n")
    return plot.replace("\u2800", " ").split("\n")


def _dot_column(x: float, columns: int) -> int:
    return round(x * (2 * columns - 1))
