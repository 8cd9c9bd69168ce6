"""Printing a run's screen, once or for as long as the run goes on."""

import json
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console, Group
from rich.live import Live

from ...journal.folder import RunFolder
from ...journal.overview import Overview
from .. import output
from .facts import facts_of
from .screen import links, screen

_PERIOD_SECONDS = 1


def show(folder: RunFolder, console: Console, watch: bool, as_json: bool) -> None:
    """A watched run is redrawn in a terminal. A pipe gets a new screen, or line of JSON, for each change."""
    run = Overview(folder)
    states = _states(run) if watch else iter([facts_of(run)])
    if watch and console.is_terminal and not console.is_dumb_terminal and not as_json:
        _redraw(run, states, console)
        return
    for number, facts in enumerate(_changes(states)):
        if as_json:
            print(json.dumps(output.strict(facts), indent=None if watch else 2), flush=True)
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
        yield facts_of(run)
        if has_ended:
            return
        time.sleep(_PERIOD_SECONDS)


def _changes(states: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    before = None
    for facts in states:
        if (now := output.strict(facts | {"seconds_since_last_point": None})) != before:
            yield facts
        before = now


def _redraw(run: Overview, states: Iterator[dict[str, Any]], console: Console) -> None:
    """Use the terminal's second screen, and leave the last state on the first, also after Ctrl-C."""
    facts = facts_of(run)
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
