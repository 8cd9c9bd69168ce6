"""The facts of a run as one screen."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from ...backends.display import reason_line, shortened
from ...journal.checkpoints import is_named_best
from ...journal.overview import Overview
from ...journal.series import Points
from .. import output
from .curves import curves

_STYLES = {"running": "cyan", "completed": "green", "failed": "red", "stopped": "yellow"}
_MOST_SERIES, _MOST_EVALUATIONS, _MOST_FINDINGS, _MOST_CHECKPOINTS = 10, 2, 3, 3
_BAR = 20
_QUIET_SECONDS = 120  # A running job's silence is mentioned from then on.


def screen(run: Overview, facts: dict[str, Any], console: Console) -> list[RenderableType]:
    """Return the screen's parts, from the top. `facts` are the run's."""
    name, status = output.text(facts["name"], "bold"), Text(facts["status"], _STYLES.get(facts["status"], ""))
    parts: list[RenderableType] = [Text("  ").join([name, status, Text(facts["id"], "dim")])]
    if facts["reason"].strip():
        parts.append(output.text(shortened(reason_line(facts["reason"]), 3 * console.width), status.style))
    parts.append(_progress(facts, console))
    if charts := curves(_charted(run), facts["max_iteration"] or 0, console):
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
