"""`d2-tracking show`: gathering the facts of a run, and printing them once or for as long as it goes on."""

import json
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group
from rich.live import Live

from ..journal.folder import RunFolder
from ..journal.output_dir import directory_of, name_of, tags_of
from ..journal.overview import Overview, findings_in
from ..journal.progress import urls_of
from ..journal.records import Scalars, Text
from ..journal.rules import best, is_validation_total
from ..util import strict_json
from .evaluations import RecordedEvaluation
from .result import Result
from .screen import links, screen

_POLL_SECONDS = 1
_MOST_WEAK_CLASSES = 5
_PACE_SECONDS = 3600  # The time left is estimated from the pace over about so long.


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
                live.update(Group(*screen(run, facts, console), *links(run, facts)), refresh=True)
    finally:
        _print_screen(run, facts, console)


def _print_screen(run: Overview, facts: dict[str, Any], console: Console) -> None:
    console.print(Group(*screen(run, facts, console)), soft_wrap=False)
    for link in links(run, facts):
        console.print(link, soft_wrap=True)


def facts_of(result: Result) -> dict[str, Any]:
    """Return all that `show` says about a run, but for its curves. `show --json` prints this dict."""
    run = result.run
    folder = run.folder
    run_status = folder.run_status()
    trainings = folder.trainings()
    live_points = []  # Those of the attempt that is running now.
    if trainings and run_status.status == "running":
        live_points = run.records(Scalars, trainings[-1])
    silence = max(0, time.time() - live_points[-1].time) if live_points else None
    return {
        "id": folder.id,
        "name": name_of(folder),
        "tags": tags_of(folder),
        "directory": str(directory_of(folder)),
        "status": run_status.status,
        "reason": run_status.reason,
        "iteration": run.iteration,
        "max_iteration": run.max_iteration,
        "seconds_left": _seconds_left(live_points, run.max_iteration),
        "seconds_since_last_point": silence,
        "metrics": _metrics(run),
        "evaluations": [_evaluation(each, result.iteration_to_show(each)) for each in result.evaluations],
        "findings": findings_in(run.records(Text)),
        "checkpoint": result.checkpoint,
        "checkpoints": result.checkpoints,
        "urls": urls_of(folder),
    }


def _seconds_left(points: list[Scalars], max_iteration: int | None) -> float | None:
    """Estimate the time to the end of training, or return None if the points do not tell.

    The pace comes from the points' timestamps, not from the step time, so that evaluations and saves count.
    """
    if not points or not max_iteration:
        return None
    last = max(points, key=lambda point: point.iteration)
    earlier = [point for point in points if point.iteration < last.iteration]
    if not earlier:
        return None
    first = next((point for point in earlier if last.time - point.time < _PACE_SECONDS), earlier[-1])
    if last.time <= first.time:
        return None
    seconds_per_step = (last.time - first.time) / (last.iteration - first.iteration)
    return seconds_per_step * max(0, max_iteration - 1 - last.iteration)


def _metrics(run: Overview) -> dict[str, dict[str, Any]]:
    """Return the last and the best point of the losses, of each headline, and of any AP50 beside it."""
    names = [run.loss, *run.validation_losses]
    for headline in run.headlines:
        names += [headline, f"{headline}50"]
    return {name: _best_and_last(run, name) for name in names if name in run.series}


def _best_and_last(run: Overview, name: str) -> dict[str, Any]:
    points = run.series[name]
    # The training loss gets no best value. Only a sample of it is read, and its lowest value is luck anyway.
    best_point = None if name == run.loss else best(points, is_validation_total(name))
    best_iteration, best_value = best_point or (None, None)
    last_iteration, last_value = points[-1]
    return {
        "last": last_value,
        "last_iteration": last_iteration,
        "best": best_value,
        "best_iteration": best_iteration,
    }


def _evaluation(evaluation: RecordedEvaluation, iteration: int) -> dict[str, Any]:
    """Return what a task's name stands for, and its weakest classes, error kinds and best threshold."""
    weakest = sorted(evaluation.per_class(iteration).items(), key=lambda pair: pair[1])[:_MOST_WEAK_CLASSES]
    return {
        "dataset": evaluation.dataset,
        "task": evaluation.task,
        "name": evaluation.name,
        "stands_for": evaluation.explanation,
        "iteration": iteration,
        "weakest_classes": [{"class": name, evaluation.class_metric: value} for name, value in weakest],
        "errors": evaluation.rows("errors", iteration),
        "threshold": evaluation.best_threshold(iteration),
    }
