"""`d2-tracking show`: gathering the facts of a run, and printing them once or for as long as it goes on."""

import json
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group
from rich.live import Live

from ..journal.checkpoints import existing_checkpoints
from ..journal.folder import RunFolder
from ..journal.output_dir import directory_of, name_of
from ..journal.overview import Overview, findings_in
from ..journal.progress import urls_of
from ..journal.records import Scalars, Text
from ..journal.rules import best
from ..util import strict_json
from .evaluations import RecordedEvaluation, evaluations_of
from .screen import links, screen

_PERIOD_SECONDS = 1

_WEAKEST = 5
_PACE_SECONDS = 3600  # The time left follows the pace of about so long.


def show(folder: RunFolder, console: Console, watch: bool, as_json: bool) -> None:
    """A watched run is redrawn in a terminal. A pipe gets a new screen, or line of JSON, for each change."""
    run = Overview(folder)
    states = _states(run) if watch else iter([_facts_of(run)])
    if watch and console.is_terminal and not console.is_dumb_terminal and not as_json:
        _redraw(run, states, console)
        return
    for number, facts in enumerate(_changes(states)):
        if as_json:
            print(json.dumps(strict_json(facts), indent=None if watch else 2), flush=True)
        else:
            console.line(min(number, 1))
            _print(run, facts, console)


def _states(run: Overview) -> Iterator[dict[str, Any]]:
    """Yield the facts again and again, the last time once no process writes to the run."""
    while True:
        # In this order, so that the last screen has the last records.
        has_ended = all(segment.end() for segment in run.folder.segments())
        if not run.folder.segments():
            raise FileNotFoundError(f"{run.folder.path} has been moved or deleted.")
        run.update()
        yield _facts_of(run)
        if has_ended:
            return
        time.sleep(_PERIOD_SECONDS)


def _changes(states: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    before = None
    for facts in states:
        if (now := strict_json(facts | {"seconds_since_last_point": None})) != before:
            yield facts
        before = now


def _redraw(run: Overview, states: Iterator[dict[str, Any]], console: Console) -> None:
    """Use the terminal's second screen, and leave the last state on the first, also after Ctrl-C."""
    facts = _facts_of(run)
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for facts in states:
                live.update(Group(*screen(run, facts, console), *links(facts)), refresh=True)
    finally:
        _print(run, facts, console)


def _print(run: Overview, facts: dict[str, Any], console: Console) -> None:
    console.print(Group(*screen(run, facts, console)), soft_wrap=False)
    for link in links(facts):
        console.print(link, soft_wrap=True)


def _facts_of(run: Overview) -> dict[str, Any]:
    """Return what `show` says of a run. `show --json` prints it as it is."""
    folder, run_status = run.folder, run.folder.run_status()
    losses = [name for name in (run.loss, *run.validation_losses) if name]
    scores = [name for each in run.headlines for name in (each, f"{each}50") if name in run.series]
    trainings = folder.trainings()
    points = run.records(Scalars, trainings[-1]) if trainings and run_status.status == "running" else []
    return {
        "id": folder.id,
        "name": name_of(folder),
        "directory": str(directory_of(folder)),
        "status": run_status.status,
        "reason": run_status.reason,
        "iteration": run.iteration,
        "max_iteration": run.max_iteration,
        "seconds_left": _seconds_left(points, run.max_iteration),
        "seconds_since_last_point": max(0, time.time() - points[-1].time) if points else None,
        "metrics": {name: _best_and_last(run, name, name in losses) for name in losses + scores},
        "evaluations": [_evaluation(each) for each in evaluations_of(run)],
        "findings": findings_in(run.records(Text)),
        "checkpoints": existing_checkpoints(run),
        "urls": urls_of(folder),
    }


def _seconds_left(points: list[Scalars], max_iteration: int | None) -> float | None:
    """Go by the clock, and not by the step time, so that evaluations and saves count."""
    if not points or not max_iteration:
        return None
    last = max(points, key=lambda point: point.iteration)
    earlier = [point for point in points if point.iteration < last.iteration]
    first = next((point for point in earlier if last.time - point.time < _PACE_SECONDS), None)
    if (first := first or (earlier[-1] if earlier else None)) is None or last.time <= first.time:
        return None
    pace = (last.time - first.time) / (last.iteration - first.iteration)
    return pace * max(0, max_iteration - 1 - last.iteration)


def _best_and_last(run: Overview, name: str, is_loss: bool) -> dict[str, Any]:
    points = run.series[name]
    # Only a sample of the training loss is read, and its lowest value is luck anyway.
    top = (None if name == run.loss else best(points, is_loss)) or (None, None)
    return {"last": points[-1][1], "last_iteration": points[-1][0], "best": top[1], "best_iteration": top[0]}


def _evaluation(evaluation: RecordedEvaluation) -> dict[str, Any]:
    iteration = evaluation.run.series[evaluation.series][-1][0]
    weakest = sorted(evaluation.per_class(iteration).items(), key=lambda pair: pair[1])[:_WEAKEST]
    return {
        "dataset": evaluation.dataset,
        "task": evaluation.task,
        "iteration": iteration,
        "weakest_classes": [{"class": name, evaluation.class_metric: value} for name, value in weakest],
        "errors": evaluation.errors(iteration),
    }
