"""`compare`, and what it returns."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..journal.output_dir import Directory
from ..journal.run import Run
from ..util import printable, strict_json
from . import bootstrap
from .compared_runs import At, compared_runs, untracked_jobs
from .comparison_views import html_body, print_comparison
from .differences import Change, ComparisonData, verdict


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
    found = compared_runs(runs, at)
    return Comparison(found, at, untracked_jobs(runs, found), _progress_bar)


class Comparison(ComparisonData):
    """The result of `compare`. It displays in a notebook, prints, and has `to_dict()`."""

    def to_dict(self) -> dict[str, Any]:
        """Return `runs`, `config`, `differences` and `notes`, in values that JSON has."""
        differences = [
            {
                "run": each.run.overview.folder.id,
                "label": each.run.label,
                "dataset": each.evaluation.dataset,
                "task": each.evaluation.task,
                "metric": each.evaluation.metric,
                **_fields(each.change),
                "per_class": [{"class": name, **_fields(change)} for name, change in each.per_class.items()],
                "verdict": verdict(each, self.baseline),
            }
            for each in self.differences
        ]
        whole = {"runs": self.runs, "config": self.config, "differences": differences, "notes": self.notes}
        return dict(strict_json(whole))

    def __repr__(self) -> str:
        stream = io.StringIO()
        print_comparison(self, Console(file=stream, width=100, force_jupyter=False, force_terminal=False))
        return stream.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return html_body(self)


def _fields(change: Change) -> dict[str, float | None]:
    return {"AP": change.value, "low": change.low, "high": change.high}


@contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int], None]]:
    """Show a bar where a person looks on, and leave nothing behind."""
    console = Console(stderr=True, force_jupyter=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # rich takes a notebook's kernel for a terminal, since that sets FORCE_COLOR, but nothing is erased there.
    is_seen = console.is_terminal and sys.stderr.isatty()
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not is_seen
    ) as bars:
        task = bars.add_task(printable(title), total=bootstrap.RESAMPLES)
        yield lambda count: bars.advance(task, count)
