"""Turning the arguments of `compare` into runs, and finding the config keys and data that differ."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ..journal.folder import RunFolder, RunStatus
from ..journal.output_dir import Directory, directory_of, labels_of, name_of, own_runs, runs_meant_by, tags_of
from ..journal.overview import Overview
from ..journal.records import Dataset
from ..journal.rules import Point, best, is_same_value
from ..journal.segment import JOB_METRICS
from .evaluations import RecordedEvaluation, evaluations_of
from .run import Run, folder_of

At = Literal["last", "best"]  # Which of its evaluations a run is judged by.

OUTPUT_DIR_KEY = re.compile(r"(.*\.)?output_dir", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """One run in a comparison."""

    label: str  # The run's name, with its directory or id if another run has the same name.
    at: At
    overview: Overview  # Made with `is_brief`, so it lacks the curves.

    @cached_property
    def status(self) -> RunStatus:
        return self.overview.folder.run_status()

    @cached_property
    def loss(self) -> str | None:
        """The name of the training loss. Finding it takes a look at every series."""
        return self.overview.loss

    @cached_property
    def iteration(self) -> int | None:
        return self.overview.iteration

    @cached_property
    def evaluations(self) -> list[RecordedEvaluation]:
        return evaluations_of(self.overview)

    @property
    def is_stopped_early(self) -> bool:
        return self.status.status == "completed" and self.status.reason.startswith("stopped early")

    def point(self, series: str) -> Point:
        """Return the point of a headline series by which the run is judged. With no best, it is the last."""
        points = self.overview.series[series]
        if self.at == "best":
            return best(points) or points[-1]
        return points[-1]

    def facts(self) -> dict[str, Any]:
        """Return the run's entry in a comparison's `runs`."""
        run = self.overview
        metrics = {}
        evaluated_at = {}
        if self.loss:
            metrics[self.loss] = run.series[self.loss][-1][1]
        for name in run.headlines:
            iteration, value = self.point(name)
            metrics[name] = value
            evaluated_at[name] = iteration
        return {
            "id": run.folder.id,
            "name": name_of(run.folder),
            "label": self.label,
            "tags": tags_of(run.folder),
            "directory": str(directory_of(run.folder)),
            "status": self.status.status,
            "iteration": self.iteration,
            "metrics": metrics,
            "evaluated_at": evaluated_at,
        }


def compared_runs(arguments: Sequence[Run | Directory], at: At) -> list[ComparedRun]:
    """Return the runs that the arguments of `compare` stand for. The first is the baseline."""
    folders: list[RunFolder] = []
    for argument in arguments:
        new = _folders_of(argument, is_alone=len(arguments) == 1)
        if len(new) > 1:
            # A parent directory may hold a run that was already named, to make that the baseline.
            listed = {folder.path for folder in folders}
            new = [folder for folder in new if folder.path not in listed]
        folders += new
    for folder in folders:
        folder.check_format()
    return [
        ComparedRun(label, at, Overview(folder, is_brief=True))
        for label, folder in zip(labels_of(folders), folders, strict=True)
    ]


def untracked_jobs(arguments: Sequence[Run | Directory], runs: Sequence[ComparedRun]) -> list[str]:
    """Return those subdirectories of the given directories that hold a job's `metrics.json` and no run."""
    tracked = {directory_of(run.overview.folder) for run in runs}
    jobs: set[Path] = set()
    for argument in arguments:
        if not isinstance(argument, Run):
            jobs.update(file.parent for file in Path(argument).expanduser().glob(f"[!.]*/{JOB_METRICS}"))
    return sorted(str(job) for job in jobs if job.resolve() not in tracked and not own_runs(job))


def differing_keys(runs: Sequence[ComparedRun]) -> dict[str, list[Any]]:
    """Return the config keys that differ between the runs, each with its value in every run.

    The output directory is left out. A run that has no config at all makes no key differ.
    """
    configs = [run.overview.config for run in runs]
    recorded = [config for config in configs if config]
    differing = {}
    for key in sorted(set().union(*recorded)):
        if OUTPUT_DIR_KEY.fullmatch(key):
            continue
        if not all(is_same_value(key, config.get(key), recorded[0].get(key)) for config in recorded):
            differing[key] = [config.get(key) for config in configs]
    return differing


def differing_data(runs: Sequence[ComparedRun]) -> dict[str, list[Dataset | None]]:
    """Return the data sets that differ between the runs, each with its record in every run that has it.

    A run that has recorded no training set, or no test set, makes none of that split differ.
    """
    datasets = [run.overview.datasets for run in runs]
    splits = {name: dataset.split for own in datasets for name, dataset in own.items()}
    differing = {}
    for name, split in splits.items():
        digests = set()
        for own in datasets:
            if name in own:
                digests.add(own[name].digest)
            elif any(dataset.split == split for dataset in own.values()):
                digests.add("")
        if len(digests) > 1:
            differing[name] = [own.get(name) for own in datasets]
    return differing


def _folders_of(argument: Run | Directory, is_alone: bool) -> list[RunFolder]:
    """Return the runs that one argument stands for.

    A directory stands for its latest run and all runs below it. If it is the only argument, it stands for
    its earlier runs too.
    """
    if isinstance(argument, Run):
        folder = folder_of(argument)
        if not folder:
            raise ValueError("A run that has recorded nothing cannot be compared.")
        return [folder]
    all_runs = runs_meant_by(argument)
    if is_alone:
        return all_runs
    own = own_runs(argument)
    if len({run.output_dir() for run in own}) != 1:  # It is a mere parent, or several jobs' `journal_dir`.
        return all_runs
    own_ids = {run.id for run in own}
    return [own[-1], *(run for run in all_runs if run.id not in own_ids)]
