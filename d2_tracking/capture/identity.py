"""Which run a training or an evaluation belongs to."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..journal.folder import (
    DEFAULT_JOURNAL,
    NewerFormatError,
    RunFolder,
    Save,
    horizons_of,
    is_abandoned,
    oldest_first,
    point_to,
    runs_in,
    runs_pointed_to,
)
from ..journal.progress import Progress
from ..journal.records import Checkpoint, Event, TrackerSettings
from ..plumbing.messages import logger, warn_once


@dataclass(frozen=True)
class Place:
    """An output directory, and where its journal is."""

    output_dir: str
    journal_dir: str | None

    def __post_init__(self) -> None:
        if self.journal_dir is None and "://" in self.output_dir:
            raise ValueError(
                f"The output directory {self.output_dir} is remote, and the journal needs a local one. "
                "Give journal_dir, or set D2_TRACKING_JOURNAL_DIR."
            )

    @property
    def journal(self) -> Path:
        return Path(self.journal_dir or Path(self.output_dir, DEFAULT_JOURNAL))

    def new_run(self) -> RunFolder:
        run = RunFolder.new(self.journal)
        if self.journal_dir and "://" not in self.output_dir:
            with suppress(OSError):
                point_to(run, Path(self.output_dir))
        return run

    def last_checkpoint(self) -> Path | None:
        with suppress(OSError, ValueError):
            return Path(self.output_dir, Path(self.output_dir, "last_checkpoint").read_text().strip())
        return None

    def holds(self, checkpoint: Path) -> bool:
        """Also in a subfolder, unless that is another job's output directory."""
        folder, own = checkpoint.parent.resolve(), Path(self.output_dir)
        # A subfolder may be a link to a scratch disk.
        above = (parent.resolve() for parent in Path(os.path.abspath(checkpoint)).parents)
        is_inside = folder.is_relative_to(own) or own in above
        return is_inside and (folder == own or not (folder / DEFAULT_JOURNAL).is_dir())

    def saved_at(self, checkpoint: Path) -> int:
        """The iteration at which a run saved it, which the file itself need not say."""
        run = self.run_of(checkpoint)
        return run.saved(checkpoint.name).iteration if run else 0

    def saves_of(self, weights: str) -> list[Save]:
        """Those of the latest run that has saved these weights, by iteration."""
        for run in reversed(self._runs() if weights else []):
            if saves := [save for save in run.saves() if save.weights == weights]:
                return sorted(saves, key=lambda save: (save.iteration, save.name))
        return []

    def run_of(self, checkpoint: Path | None) -> RunFolder | None:
        """The run that last saved this file, or else the latest."""
        if not (runs := self._runs()):
            return None
        run = max(reversed(runs), key=lambda run: run.saved(checkpoint.name).time if checkpoint else 0)
        try:
            run.check_format()
        except NewerFormatError as error:
            warn_once(f"{error} Until then, this job records into a new run.")
            return None
        return run

    def _runs(self) -> list[RunFolder]:
        runs = []
        with suppress(OSError):
            runs = runs_in(self.journal, self.output_dir if self.journal_dir else None)
            runs += [run for run in runs_pointed_to(Path(self.output_dir)) if run.path.parent == self.journal]
        return oldest_first(runs)


def resumption(run: RunFolder | None, checkpoint: Path | None, start: int) -> tuple[int | None, list[Event]]:
    """From which iteration on the run's events are abandoned, and which of those are to be recorded anew."""
    if run is None or not run.segments():
        logger.info("Training resumes at iteration %d, but finds no run to continue. It begins one.", start)
        return None, []
    _warn_of_original(run)
    rewind = _rewind_for(run, start)
    return _revived(run, checkpoint, start, rewind) if checkpoint else (rewind, [])


def _rewind_for(run: RunFolder, start: int) -> int:
    """A finished training stamps its final evaluation with the iteration at which a longer one resumes.

    That evaluation is of the very weights that are resumed, so it stays.
    """
    ends = (segment.written_end() for segment in run.segments() if segment.start.role == "training")
    return start + any(end and end.status == "completed" and end.iteration == start for end in ends)


def _revived(run: RunFolder, checkpoint: Path, start: int, rewind: int) -> tuple[int, list[Event]]:
    """A resume from further back may have come in between, and abandoned this very checkpoint's history."""
    save = run.saved(checkpoint.name)
    segments = run.segments()
    detours = {
        segment.number: segment.start.rewind
        for segment in segments
        if segment.start.time > save.time
        and segment.start.rewind is not None
        and segment.start.rewind < start
    }
    if not detours or not save.time or save.iteration + 1 != start:
        return rewind, []
    before, branch = [each for each in segments if each.number < min(detours)], min(detours.values())
    horizons = horizons_of(before)
    return branch, [
        entry.record
        for segment in before
        for _, entries in segment.read()
        for entry in entries
        if isinstance(entry.record, Event)
        and not isinstance(entry.record, Checkpoint)
        and branch <= entry.record.iteration < rewind
        and not is_abandoned(entry, horizons)
    ]


def _warn_of_original(run: RunFolder) -> None:
    """A copied output directory carries the trackers' ids along."""
    with suppress(OSError):
        original = Path(run.segments()[-1].start.output_dir, DEFAULT_JOURNAL, run.id)
        if original.is_dir() and not original.samefile(run.path):
            warn_once(
                f"This job continues the run of {original.parents[1]}, from which its output directory was "
                "copied. If both go on, their curves mix. "
                f"For a separate run, copy it without {DEFAULT_JOURNAL}/."
            )


def reports_elsewhere(run: RunFolder, trackers: dict[str, TrackerSettings]) -> bool:
    """Whether the user has opened a run of some tracker other than the one that `run` reports to."""
    return any(
        "id" in settings and Progress.load(run, name).id not in (None, settings["id"])
        for name, settings in trackers.items()
    )
