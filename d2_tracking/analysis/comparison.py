"""The public function `compare`, and the `Comparison` that it returns."""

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
from .differences import Change, ComparisonData, Difference, verdict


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
    compared = compared_runs(runs, at)
    return Comparison(compared, at, untracked_jobs(runs, compared), _progress_bar)


class Comparison(ComparisonData):
    """The result of `compare`. It displays in a notebook, prints, and has `to_dict()`."""

    def to_dict(self) -> dict[str, Any]:
        """Return `runs`, `config`, `differences` and `notes` in JSON's types. NaN becomes None."""
        differences = [_difference_as_dict(each, self.baseline) for each in self.differences]
        content = {"runs": self.runs, "config": self.config, "differences": differences, "notes": self.notes}
        return dict(strict_json(content))

    def __repr__(self) -> str:
        stream = io.StringIO()
        print_comparison(self, Console(file=stream, width=100, force_jupyter=False, force_terminal=False))
        return stream.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return html_body(self)


def _difference_as_dict(difference: Difference, baseline: str) -> dict[str, Any]:
    per_class = [{"class": name, **_change_as_dict(change)} for name, change in difference.per_class.items()]
    return {
        "run": difference.run.overview.folder.id,
        "label": difference.run.label,
        "dataset": difference.evaluation.dataset,
        "task": difference.evaluation.task,
        "metric": difference.evaluation.metric,
        **_change_as_dict(difference.change),
        "per_class": per_class,
        "verdict": verdict(difference, baseline),
    }


def _change_as_dict(change: Change) -> dict[str, float | None]:
    return {"AP": change.value, "low": change.low, "high": change.high}


@contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[int], None]]:
    """Show the progress of resampling if stderr is a terminal, and erase the bar afterwards."""
    console = Console(stderr=True, force_jupyter=False)
    title_column = TextColumn("{task.description}", markup=False)
    columns = [title_column, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
    # rich takes a notebook's kernel for a terminal, since that sets FORCE_COLOR, but nothing is erased there.
    is_terminal = console.is_terminal and sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, disable=not is_terminal) as progress:
        task = progress.add_task(printable(title), total=bootstrap.RESAMPLES)
        yield lambda count: progress.advance(task, count)
