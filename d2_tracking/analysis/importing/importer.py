"""Bringing one output directory's runs up to date with its files."""

import os
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ...delivery.lease import DirectoryLease
from ...journal.folder import RunFolder, oldest_first, pointers
from ...journal.place import Place
from ...journal.records import End, Log, Start, TrackerSettings, naming_of
from .attempts import Attempt, numbered_iteration
from .directory import JobDirectory
from .endings import ending
from .results import RunResults
from .transcript import lacking_records
from .writing import AttemptWriter, segments_of, take_lease


@dataclass(frozen=True)
class Request:
    """What the user has asked for."""

    to: tuple[str, ...] = ()
    naming: TrackerSettings = field(default_factory=TrackerSettings)
    journal_dir: str | None = None
    checkpoints: str = "best"

    def trackers(self, run: RunFolder) -> dict[str, TrackerSettings]:
        """Return the trackers of a run's next segment. Those that it has already keep their settings."""
        earlier = run.trackers()
        naming = naming_of(next(iter(earlier.values()), TrackerSettings())) | self.naming
        return dict.fromkeys(self.to or earlier or ["tensorboard"], naming) | earlier


class Importer:
    """Imports one directory. Call `update` as often as wanted, and then `close`."""

    def __init__(self, directory: Path, request: Request, note: Callable[[str], None]) -> None:
        self.place = Place(str(directory.resolve()), request.journal_dir)
        self.run_of: dict[str, RunFolder] = {}  # By the attempt's id.
        self.writers: dict[str, AttemptWriter] = {}  # Likewise. A tracked attempt has none.
        self.job = JobDirectory(directory.resolve(), cache(note), cache(self._was_joined))
        self._request = request
        self._lease: DirectoryLease | None = None
        self._ends: list[End | None] = []

    @property
    def runs(self) -> list[RunFolder]:
        """Those that hold imported attempts, oldest first."""
        return oldest_first([writer.folder for writer in self.writers.values()])

    def update(self, settle_seconds: float = 0) -> bool:
        """Append what the runs lack, and return whether the job is over.

        An attempt ends only once it has written nothing for `settle_seconds`.
        """
        job = self.job
        has_changed = job.read()
        ends = [ending(job, attempt, settle_seconds) for attempt in job.attempts]
        if has_changed or ends != self._ends:
            self._ends = ends
            for lost in self.writers.keys() - {attempt.id for attempt in job.attempts}:
                self.writers.pop(lost).close()
                del self.run_of[lost]
            results: dict[str, RunResults] = defaultdict(RunResults)  # By the run's id.
            for attempt, end in zip(job.attempts, ends, strict=True):
                # A tracked job has opened its run by then.
                if attempt.prints or attempt.rows or (end and (attempt.trains or attempt.has_evaluated)):
                    self._import(attempt, end, results)
        for writer in self.writers.values():
            writer.pulse()
        return bool(ends) and all(ends)

    def close(self) -> None:
        for writer in self.writers.values():
            writer.close()
        if self._lease:
            self._lease.release()

    def _import(self, attempt: Attempt, end: End | None, results_by_run: dict[str, RunResults]) -> None:
        if attempt.id not in self.run_of:
            self._choose_run(attempt, results_by_run)
        run = self.run_of[attempt.id]
        results = results_by_run[run.id]
        logged = results.add(self.job, attempt, end)  # Those of a tracked attempt take names too.
        writer = self.writers.get(attempt.id)
        if writer:
            policy = self._request.checkpoints
            writer.add(lacking_records(self.job, attempt, end, writer, logged, results, policy), end)
            if writer.added and any(results.test_sets) and results.test_sets != run.test_sets():
                run.note_test_sets(results.test_sets)

    def _choose_run(self, attempt: Attempt, results_by_run: dict[str, RunResults]) -> None:
        """Enter an attempt in `run_of`, and give it a writer unless it was tracked while it ran."""
        tracked = not self._imported_run(attempt) and self._tracked_run(attempt)
        if tracked:
            self.run_of[attempt.id] = tracked
            return
        self._lease = self._lease or take_lease(self.place)  # Another import may have run until just now.
        run = self._imported_run(attempt) or self._run_to_join(attempt) or self._new_run(attempt)
        self.run_of[attempt.id] = run
        run.check_format()
        start = Start(
            time=self.job.began(attempt),
            role="evaluation",
            iteration=attempt.weights.iteration,
            trackers=self._request.trackers(run),
            output_dir=self.place.directory,
        )
        if attempt.trains:
            rewind = results_by_run[run.id].rewind_for(attempt) if run.has_training() else None
            start = replace(
                start,
                role="training",
                iteration=attempt.start,
                max_iteration=attempt.max_iteration,
                rewind=rewind,
            )
            if attempt.name and not attempt.config:
                self.job.note(f"no file has the config of the training of {attempt.name.partition(' #')[0]}.")
        self.writers[attempt.id] = AttemptWriter(run, attempt, start, self._lease)

    def _imported_run(self, attempt: Attempt) -> RunFolder | None:
        return next((run for run in self.place.readable_runs() if segments_of(attempt, run)), None)

    def _was_joined(self, first_row: str, iteration: int) -> bool:
        """Return whether an earlier import has given a step to the attempt that has this first row."""
        attempt = Attempt(first_row=first_row)
        segments = (each for run in self.place.readable_runs() for each in segments_of(attempt, run))
        return any("total_loss" in segment.scalars_at(iteration) for segment in segments)

    def _tracked_run(self, attempt: Attempt) -> RunFolder | None:
        """Return the run that has recorded an attempt by itself."""
        job = self.job
        runs = self.place.readable_runs()
        segments = [(run, each) for run in runs for each in run.segments() if not each.is_imported()]
        for run, segment in segments:
            texts = (each.text for each in segment.records(Log.kind) if isinstance(each, Log))
            if attempt.marks and any(map(re.compile("|".join(attempt.marks)).search, texts)):
                return run
        for run, segment in segments:
            # A job that has just started, or was killed at once, has no lines in its journal.
            is_live = not segment.end() and attempt is job.attempts[-1]
            is_during = is_live or job.began(attempt) <= segment.start.time < job.ended(attempt) + 1
            is_same = attempt.trains and is_during and segment.start.iteration == attempt.start
            # Without a log nothing tells one training from another, and none may be doubled.
            if segment.start.role == "training" and (is_same or not attempt.name):
                return run
        # An evaluation joins the run of its weights, and a `journal_dir` may be on another machine.
        if attempt.mentions_tracking and not (attempt.trains and all(map(Path.exists, pointers(job.path)))):
            return RunFolder(self.place.journal / "0")  # Stands for a run that cannot be seen from here.
        return None

    def _run_to_join(self, attempt: Attempt) -> RunFolder | None:
        """Return the run that an attempt resumes, or whose weights it evaluates."""
        weights = attempt.weights
        earlier = [each for each in self.job.attempts if each.id in self.run_of]
        if attempt.trains and not attempt.start:
            return None
        if weights.save:
            earlier = [each for each in earlier if each is weights.save.attempt]
        elif not weights.is_foreign and (attempt.trains or weights.path.name):
            earlier = [each for each in earlier if each.trains]
        elif not attempt.trains and numbered_iteration(weights.path):
            # Evaluations of another directory's numbered checkpoints make one curve.
            earlier = [
                each
                for each in earlier
                if each.weights.path.parent == weights.path.parent and not each.trains
            ]
        else:
            return None
        for run in (self.run_of[each.id] for each in earlier[-1:]):
            # A run that has been trained on under tracking since must not be rewound to this attempt.
            starts = (
                each.start.time for each in run.trainings() if attempt.trains and not each.is_imported()
            )
            if run.segments() and max(starts, default=0) <= self.job.ended(attempt) + 1:
                return run
        return None

    def _new_run(self, attempt: Attempt) -> RunFolder:
        """Name a run after the job's date, and so that it sorts after the directory's earlier ones."""
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.job.began(attempt)))
        # An id has five digits of microseconds. Chance fills them, since trackers know the run by it.
        id = f"{stamp}-{secrets.randbits(31):08x}"
        latest = max((run.id for run in self.run_of.values()), default="")
        if id <= latest:
            id = f"{latest[:16]}{int(latest[16:], 16) + 1 + os.urandom(1)[0]:08x}"
        return self.place.new_run(id)
