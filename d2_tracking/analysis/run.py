"""`Run`, the public class for reading a recorded or live run from its journal."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ..journal.checkpoints import existing_checkpoints
from ..journal.folder import E, NewerFormatError, RunFolder, find_runs, oldest_first
from ..journal.output_dir import Directory, name_of, runs_below, with_id
from ..journal.overview import Overview, findings_in, rows_of
from ..journal.progress import urls_of
from ..journal.records import (
    PER_CLASS,
    Cell,
    Dataset,
    Image,
    Scalars,
    Status,
    Summary,
    Table,
    Text,
    is_own_table,
    per_class_table,
)
from ..journal.rules import as_series, best_and_last, datasets_by_name, stem_of
from ..util import warn_once

REPORT_ADVICE = (
    "With `evaluation_report` on, `track` reports on the instances of COCOEvaluator and LVISEvaluator, on "
    "SemSegEvaluator and on COCOPanopticEvaluator. Without `track`, or beside any other evaluator of "
    "instances or of a semantic segmentation, list a TrackingEvaluator."
)


class Run:
    """A read-only view of one run: its status, config, metrics, tables and checkpoints.

    Get a run from `Run.open`, `Run.find` or `track`. Reading it needs no tracker, torch or detectron2::

        >>> from d2_tracking import Run
        >>> run = Run.open("output/lr0.02")
        >>> run.status
        'completed'
        >>> run.config["SOLVER.BASE_LR"]
        0.02
        >>> run.metrics()["total_loss"]
        [(19, 1.93), (39, 1.59)]
        >>> run.summary["bbox/AP_best"]
        42.69
        >>> [run.name for run in Run.find("output")]
        ['lr0.02', 'lr0.005']

    Every member reads the journal when it is used, so a live run stays current. What a resume has abandoned
    is left out.

    The run that `track` yields is empty until something has been recorded, and stays empty on every rank but
    the main one. An empty run has None for `id`, `name` and `status`.
    """

    def __init__(self, locate: Callable[[], RunFolder | None]) -> None:
        self._locate = locate

    @classmethod
    def open(cls, directory: Directory, id: str | None = None) -> "Run":
        """Return the latest run of an output directory or a journal directory.

        With `id`, return the run of that id. Any part of an id will do, if only one run has it.
        """
        return cls._at(with_id(find_runs(directory), id, [directory])[-1])

    @classmethod
    def find(cls, *directories: Directory) -> list["Run"]:
        """Return every run in or below these directories, once each and oldest first.

        A run in a newer format than this version reads is left out, with a warning.
        """
        folders = [folder for directory in directories for folder in runs_below(directory)]
        runs = []
        for folder in oldest_first(folders):
            try:
                runs.append(cls._at(folder))
            except NewerFormatError as error:
                warn_once(str(error))
        return runs

    @classmethod
    def _at(cls, folder: RunFolder) -> "Run":
        folder.check_format()
        return cls(lambda: folder)

    @property
    def id(self) -> str | None:
        """The name of the run's folder in the journal. Ids sort by age."""
        folder = self._folder()
        return folder.id if folder else None

    @property
    def name(self) -> str | None:
        """The name that the run was given, or else that of its output directory."""
        folder = self._folder()
        return name_of(folder) if folder else None

    @property
    def config(self) -> dict[str, Any]:
        """The latest training's config by dotted key, such as "SOLVER.BASE_LR", with secrets hidden."""
        folder = self._folder()
        return Overview(folder, is_brief=True).config if folder else {}

    @property
    def datasets(self) -> dict[str, dict[str, Any]]:
        """The data sets that were trained or tested on, by name.

        Each has its number of `images` and `objects`, the names of its `classes`, and a `digest` of its
        labels. If the labels of a name have changed within the run, the later ones are under "NAME (2)".
        """
        return {
            name: {
                "images": dataset.images,
                "objects": dataset.objects,
                "classes": dataset.classes,
                "digest": dataset.digest,
            }
            for name, dataset in datasets_by_name(self._events(Dataset)).items()
        }

    @property
    def origin(self) -> dict[str, str]:
        """The `command`, git `repository`, `commit` and uncommitted `diff` of the latest training.

        What is not known is an empty text. Outside a git checkout, `diff` is the script's whole text.
        """
        folder = self._folder()
        if folder is None:
            return {}
        origin = folder.origin()
        return {
            "command": origin.command_line(),
            "repository": origin.repository,
            "commit": origin.commit,
            "diff": origin.diff,
        }

    @property
    def summary(self) -> dict[str, float]:
        """The last value of each series under its name, and what the trackers' summaries hold.

        That is the parameter counts and, for a series such as "bbox/AP", also "bbox/AP_best",
        "bbox/AP_best_iteration" and "bbox/AP_last".
        """
        folder = self._folder()
        if folder is None:
            return {}
        latest: dict[str, tuple[int, float]] = {}
        for record in folder.events(Scalars):
            for name, value in record.values.items():
                if name not in latest or record.iteration >= latest[name][0]:
                    latest[name] = record.iteration, value
        values = {name: value for name, (_, value) in latest.items()}
        overview = Overview(folder, is_brief=True)
        for summary in overview.records(Summary):
            values |= summary.values
        for name in overview.headlines:
            values |= best_and_last(name, overview.series[name])
        return values

    @property
    def checkpoints(self) -> list[dict[str, Any]]:
        """The checkpoints that the run saved and that are still on disk, the earliest first.

        Each has `name` (such as "model_final"), `path`, `iteration` and `metrics`.
        """
        folder = self._folder()
        return existing_checkpoints(Overview(folder)) if folder else []

    @property
    def status(self) -> Status | None:
        """One of "running", "completed", "failed" and "stopped"."""
        folder = self._folder()
        return folder.run_status().status if folder else None

    @property
    def reason(self) -> str:
        """Why the run failed, stopped or completed early; otherwise empty."""
        folder = self._folder()
        return folder.run_status().reason if folder else ""

    @property
    def urls(self) -> dict[str, str]:
        """The run's address in each tracker that was reached. TensorBoard's is the folder for `--logdir`."""
        folder = self._folder()
        return urls_of(folder) if folder else {}

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The reports of hangs, failures and slowness, oldest first, without those that a resume abandoned.

        Each has `kind`, `rank` (None unless one rank is blamed), `iteration` and `text`.
        """
        return findings_in(self._events(Text))

    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Return `{name: [(iteration, value), ...]}`, without the points that a resume abandoned."""
        return as_series(self._events(Scalars))

    def images(self) -> list[dict[str, Any]]:
        """Return the `name`, `iteration` and file's `path` of each picture, in the order of recording."""
        folder = self._folder()
        if folder is None:
            return []
        return [
            {"name": image.name, "iteration": image.iteration, "path": str(folder.path / image.path)}
            for image in folder.events(Image)
        ]

    def table(self, name: str) -> list[dict[str, Cell]]:
        """Return a table at its latest iteration, as a dict for each row. Raise `KeyError` without one.

        "val/bbox/errors" also finds "val/bbox_2/errors", if that is of the data set's only evaluation.
        """
        tables = {table.name: table for table in sorted(self._events(Table), key=lambda each: each.iteration)}
        table = self._find_table(tables, name)
        if table is None:
            raise KeyError(f"This run has no table {name!r}. It has: {', '.join(tables) or 'none'}.")
        return rows_of(table)

    def per_class(self, dataset: str, task: str = "bbox") -> list[dict[str, Cell]]:
        """Return the latest evaluation's results, as a dict for each class. Raise `KeyError` without any.

        "bbox" also finds a data set's only evaluation of boxes, whatever its name or number.
        """
        tables = {table.name: table for table in self._events(Table)}
        table = self._find_table(tables, per_class_table(dataset, task))
        if table:
            return rows_of(table)
        known = [name.removesuffix(PER_CLASS) for name in tables if name.endswith(PER_CLASS)]
        problem = f"This run has no per-class table for data set {dataset!r} and task {task!r}."
        if known:
            raise KeyError(f"{problem} It has: {', '.join(known)}.")
        raise KeyError(f"{problem} It has no evaluation report. {REPORT_ADVICE}")

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r})"

    def _repr_html_(self) -> str | None:
        from .run_page import run_page  # Every tracked job imports `Run`, and few need Jinja.

        folder = self._folder()
        return run_page(folder).fragment if folder else None

    def _folder(self) -> RunFolder | None:
        """Return the run's folder, or None while the run is empty."""
        folder = self._locate()
        if folder and folder.segments():
            return folder
        return None

    def _find_table(self, tables: dict[str, Table], name: str) -> Table | None:
        """Return the table of this name, or else that of the only evaluation that the name can stand for.

        An evaluation that the script has named, such as "ema/bbox", comes before one with a number or TTA.
        """
        if name in tables or not is_own_table(name) or name.count("/") < 2:
            return tables.get(name)
        dataset, task, chart = name.rsplit("/", 2)
        pattern = rf"{re.escape(dataset)}/.*{re.escape(task)}(?P<ending>|\D.*)/{re.escape(chart)}"
        found = list(filter(None, (re.fullmatch(pattern, each) for each in tables)))
        unnumbered = [each for each in found if not re.match(r"_\d|_TTA", each["ending"])]
        if unnumbered or self._has_evaluated(dataset, task):
            found = unnumbered
        return tables[found[0].string] if len(found) == 1 else None

    def _has_evaluated(self, dataset: str, task: str) -> bool:
        """Return whether the run has results of a data set under this very task, with a report or without."""
        folder = self._folder()
        if folder is None:
            return False
        name = task if folder.test_sets() == [dataset] else f"{dataset}/{task}"
        return name in map(stem_of, Overview(folder, is_brief=True).headlines)

    def _events(self, kind: type[E]) -> Iterator[E]:
        folder = self._folder()
        if folder:
            yield from folder.events(kind)


def folder_of(run: Run) -> RunFolder | None:
    """Return where a run's files are, or None while it is empty."""
    return run._folder()
