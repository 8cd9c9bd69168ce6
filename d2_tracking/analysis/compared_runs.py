"""The runs that are compared, and the config keys in which they differ."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..journal.folder import RunFolder
from ..journal.output_dir import Directory, directory_of, labels_of, name_of, own_runs, runs_meant_by
from ..journal.overview import Overview
from ..journal.rules import Point, best
from ..journal.run import Run, folder_of
from ..journal.segment import JOB_METRICS
from .redacted_config import is_same_value

At = Literal["last", "best"]

_OWN_TO_EACH_RUN = re.compile(r"(.*\.)?output_dir", re.IGNORECASE)


@dataclass(frozen=True)
class ComparedRun:
    """One run in a comparison, with the evaluation by which it is judged."""

    label: str  # Its name, with whatever else tells it from the others.
    at: At
    overview: Overview  # A brief one.

    def point(self, series: str) -> Point:
        """Return the point of a headline series by which the run is judged."""
        points = self.overview.series[series]
        return (best(points) if self.at == "best" else None) or points[-1]

    def facts(self) -> dict[str, Any]:
        run, folder = self.overview, self.overview.folder
        points = {name: self.point(name) for name in run.headlines}
        loss = {run.loss: run.series[run.loss][-1][1]} if run.loss else {}
        return {
            "id": folder.id,
            "name": name_of(folder),
            "label": self.label,
            "directory": str(directory_of(folder)),
            "status": folder.run_status().status,
            "iteration": run.iteration,
            "metrics": loss | {name: value for name, (_, value) in points.items()},
            "evaluated_at": {name: iteration for name, (iteration, _) in points.items()},
        }


def compared_runs(runs: Sequence[Run | Directory], at: At) -> list[ComparedRun]:
    folders: list[RunFolder] = []
    for run in runs:
        meant = _meant_by(run, is_alone=len(runs) == 1)
        # A parent may hold a run that was named before it, to make that the baseline.
        named = {folder.path for folder in folders} if len(meant) > 1 else set()
        folders += [folder for folder in meant if folder.path not in named]
    for folder in folders:
        folder.check_format()
    labels = labels_of(folders)
    return [
        ComparedRun(label, at, Overview(each, is_brief=True))
        for label, each in zip(labels, folders, strict=True)
    ]


def untracked_jobs(given: Sequence[Run | Directory], found: Sequence[ComparedRun]) -> list[str]:
    """Return those subdirectories of the given directories that hold a job's metrics and no run."""
    known = {directory_of(run.overview.folder) for run in found}
    parents = (Path(each).expanduser() for each in given if not isinstance(each, Run))
    jobs = {file.parent for parent in parents for file in parent.glob(f"[!.]*/{JOB_METRICS}")}
    return sorted(str(job) for job in jobs if job.resolve() not in known and not own_runs(job))


def differing_keys(runs: Sequence[ComparedRun]) -> dict[str, list[Any]]:
    """Return each key's value in each run. A run that has no config at all makes no key differ."""
    configs = [run.overview.config for run in runs]
    known = [config for config in configs if config]
    return {
        key: [config.get(key) for config in configs]
        for key in sorted({key for config in known for key in config})
        if not _OWN_TO_EACH_RUN.fullmatch(key)
        if not all(is_same_value(key, each.get(key), known[0].get(key)) for each in known)
    }


def _meant_by(run: Run | Directory, is_alone: bool) -> list[RunFolder]:
    """Return a directory's latest run and all runs below it. One that is given alone keeps its older ones."""
    if isinstance(run, Run):
        if folder := folder_of(run):
            return [folder]
        raise ValueError("A run that has recorded nothing cannot be compared.")
    everything = runs_meant_by(run)
    if is_alone:
        return everything
    own = own_runs(run)
    if len({each.output_dir() for each in own}) != 1:  # It is a mere parent, or several jobs' `journal_dir`.
        return everything
    ids = {each.id for each in own}
    return [own[-1], *(each for each in everything if each.id not in ids)]
