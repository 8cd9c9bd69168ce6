"""Reading a run back."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from .display import to_html
from .folder import E, RunFolder, find_runs
from .progress import Progress
from .records import HANG_REPORT, Cell, Scalars, Status, Table, Text, per_class_table

REPORT_ADVICE = (
    "With `evaluation_report` on, `track` reports on the instances of COCOEvaluator and LVISEvaluator, on "
    "SemSegEvaluator and on COCOPanopticEvaluator. Without `track`, or beside any other evaluator of "
    "instances or of a semantic segmentation, list a TrackingEvaluator."
)


class Run:
    """A run's journal. Every attribute is read when asked for, so a live run stays current.

    Get one from `Run.open` or `track`. That of `track` is empty, with None for `id` and `status`,
    until something has been recorded, and on every rank but the main one.
    """

    def __init__(self, locate: Callable[[], RunFolder | None]) -> None:
        self._locate = locate

    @classmethod
    def open(cls, directory: str | os.PathLike[str], id: str | None = None) -> "Run":
        """The latest run of an output directory or a journal directory, or the one called `id`."""
        folder = find_runs(directory, id)[-1]
        folder.check_format()
        return cls(lambda: folder)

    @property
    def id(self) -> str | None:
        folder = self._folder()
        return folder.id if folder else None

    @property
    def status(self) -> Status | None:
        """One of "running", "completed", "failed" and "stopped"."""
        folder = self._folder()
        return folder.standing().status if folder else None

    @property
    def reason(self) -> str:
        """Why the run failed, stopped or completed early; otherwise empty."""
        folder = self._folder()
        return folder.standing().reason if folder else ""

    @property
    def urls(self) -> dict[str, str]:
        """By tracker, for those that have been reached. TensorBoard's is the folder for `--logdir`."""
        folder = self._folder()
        found = {name: Progress.load(folder, name).url for name in folder.trackers()} if folder else {}
        return {name: url for name, url in found.items() if url}

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The reports of hangs, failures and slowness, oldest first, without those that a resume abandoned.

        Each has `kind`, `rank` (None unless it is about one), `iteration` and `text`.
        """
        return [
            {
                "kind": text.finding or "hang",
                "rank": text.rank,
                "iteration": text.iteration,
                "text": text.text,
            }
            for text in self._events(Text)
            if text.finding or text.name == HANG_REPORT
        ]

    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """`{name: [(iteration, value), ...]}`, without the points that a resume abandoned."""
        series: dict[str, dict[int, float]] = {}
        for record in self._events(Scalars):
            for name, value in record.values.items():
                series.setdefault(name, {})[record.iteration] = value
        return {name: sorted(points.items()) for name, points in series.items()}

    def table(self, name: str) -> list[dict[str, Cell]]:
        """The table of this name at its latest iteration, a dict for each row."""
        tables = {table.name: table for table in sorted(self._events(Table), key=lambda each: each.iteration)}
        if table := tables.get(name):
            return _rows(table)
        raise KeyError(f"This run has no table {name!r}. It has: {', '.join(tables) or 'none'}.")

    def per_class(self, dataset: str, task: str = "bbox") -> list[dict[str, Cell]]:
        """The per-class table of the latest evaluation, a dict for each class."""
        tables = {table.name: table for table in self._events(Table)}
        # A script that evaluates one model may have given its results a name of its own.
        pattern = rf"{re.escape(dataset)}/.*{re.escape(task)}(?!_\d|_TTA).*/per class"
        renamed = [table for name, table in tables.items() if re.fullmatch(pattern, name)]
        if table := tables.get(per_class_table(dataset, task), renamed[0] if len(renamed) == 1 else None):
            return _rows(table)
        suffix = per_class_table("", "").lstrip("/")
        known = [name.removesuffix(f"/{suffix}") for name in tables if name.endswith(f"/{suffix}")]
        raise KeyError(
            f"This run has no per-class table for data set {dataset!r} and task {task!r}. "
            + (f"It has: {', '.join(known)}." if known else f"It has no evaluation report. {REPORT_ADVICE}")
        )

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r})"

    def _repr_html_(self) -> str | None:
        if self.id is None:
            return None
        return to_html(self.id, str(self.status), self.reason, self.urls, self.metrics())

    def _folder(self) -> RunFolder | None:
        folder = self._locate()
        return folder if folder and folder.segments() else None

    def _events(self, kind: type[E]) -> Iterator[E]:
        folder = self._folder()
        return folder.events(kind) if folder else iter(())


def _rows(table: Table) -> list[dict[str, Cell]]:
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows]
