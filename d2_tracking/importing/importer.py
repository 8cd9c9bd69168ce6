"""Bringing one output directory's runs up to date with its files, and telling how each attempt has ended."""

import os
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ..delivery.lease import DirectoryLease
from ..journal.folder import RunFolder, oldest_first, pointers
from ..journal.output_dir import OutputDir
from ..journal.records import End, Log, Start, Status, TrackerSettings, naming_of
from ..journal.redaction import redact
from ..journal.segment import JOB_LOG, SILENCE_SECONDS
from .attempts import Attempt, Error, following, numbered_iteration
from .directory import JobDirectory
from .transcript import RunResults, lacking_records
from .writing import AttemptWriter, segments_of, take_lease

# What a rank gets when another has failed.
_FOLLOW_ON_ERROR = re.compile(r"NCCL|[Gg]loo|Connection (closed|reset)")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(:|$)")
_LONGEST_SILENCE = 3600
_MOST_TRACEBACK = 7000


@dataclass(frozen=True)
class ImportRequest:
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

    def __init__(self, directory: Path, request: ImportRequest, note: Callable[[str], None]) -> None:
        self.output_dir = OutputDir(str(directory.resolve()), request.journal_dir)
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
        ends = [_ending(job, attempt, settle_seconds) for attempt in job.attempts]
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
        # Another import may have run until just now.
        self._lease = self._lease or take_lease(self.output_dir)
        run = self._imported_run(attempt) or self._run_to_join(attempt) or self._new_run(attempt)
        self.run_of[attempt.id] = run
        run.check_format()
        start = Start(
            time=self.job.began(attempt),
            role="evaluation",
            iteration=attempt.weights.iteration,
            trackers=self._request.trackers(run),
            output_dir=self.output_dir.directory,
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
        return next((run for run in self.output_dir.readable_runs() if segments_of(attempt, run)), None)

    def _was_joined(self, first_row: str, iteration: int) -> bool:
        """Return whether an earlier import has given a step to the attempt that has this first row."""
        attempt = Attempt(first_row=first_row)
        segments = (each for run in self.output_dir.readable_runs() for each in segments_of(attempt, run))
        return any("total_loss" in segment.scalars_at(iteration) for segment in segments)

    def _tracked_run(self, attempt: Attempt) -> RunFolder | None:
        """Return the run that has recorded an attempt by itself."""
        job = self.job
        runs = self.output_dir.readable_runs()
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
            return RunFolder(self.output_dir.journal / "0")  # Stands for a run that cannot be seen from here.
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
        return self.output_dir.new_run(id)


def _ending(job: JobDirectory, attempt: Attempt, settle_seconds: float) -> End | None:
    """Return None while an attempt may be running, or has written within `settle_seconds`."""
    is_silent = _is_silent(job, attempt)
    status, reason = _outcome(job, attempt, is_silent)
    if status == "running" or not (is_silent or job.quiet_seconds(attempt) >= settle_seconds):
        return None
    iteration = None
    if status == "completed" and attempt.has_hooks:
        iteration = attempt.max_iteration or attempt.iteration  # As in the trainer's storage.
    elif attempt.trains:
        iteration = max(attempt.iteration, attempt.start)
    return End(time=job.ended(attempt), status=status, reason=reason, iteration=iteration)


def _is_silent(job: JobDirectory, attempt: Attempt) -> bool:
    """Return whether an attempt will write no more, as far as that can be told from outside."""
    if attempt is not job.attempts[-1] and (job.later_training(attempt) or not attempt.trains):
        return True
    limit = min(max(SILENCE_SECONDS, 3 * attempt.longest_pause), _LONGEST_SILENCE)
    # Scoring a large data set logs nothing, and before the first write no pause shows the job's pace.
    if attempt.is_evaluating or not (attempt.prints or attempt.rows or attempt.results):
        limit = _LONGEST_SILENCE
    return job.quiet_seconds(attempt) > limit


def _outcome(job: JobDirectory, attempt: Attempt, is_silent: bool) -> tuple[Status, str]:
    errors = _errors(job, attempt)
    if errors:
        error = min(errors, key=lambda each: (bool(_FOLLOW_ON_ERROR.search(_summary(each))), each.stamp))
        traceback = redact("\n".join(error.traceback))[-_MOST_TRACEBACK:]
        where = error.rank and f"rank {error.rank}: "
        return "failed", f"{where}{redact(_summary(error))[:500]}\n\n{traceback}"
    if attempt.has_trained_to_the_end or not attempt.trains:
        if not (is_silent or _has_evaluated_all(attempt)):
            return "running", ""
        # A plain loop's training is over before its last evaluation begins.
        if attempt.is_evaluating and (attempt.has_hooks or not attempt.trains):
            return "failed", f"{JOB_LOG} ends in the middle of an evaluation, and does not say why"
        return "completed", ""
    where = f"iteration {max(attempt.iteration, attempt.start)}"
    if attempt.max_iteration:
        where += f" of {attempt.max_iteration}"
    if attempt.has_left_loop:
        return "stopped", f"training ended at {where} with no error in {JOB_LOG}, as it does after Ctrl-C"
    if not is_silent:
        return "running", ""
    if not attempt.name:
        return "stopped", f"the metrics end at {where}, and there is no log to say why"
    return "failed", f"{JOB_LOG} ends at {where} and does not say why, as when a job is killed"


def _errors(job: JobDirectory, attempt: Attempt) -> list[Error]:
    """Return the exceptions that have left a training, on any rank."""
    found = list(filter(None, [attempt.error]))
    later = job.later_training(attempt)
    until = later.began if later and later.name else attempt.last + _LONGEST_SILENCE
    for rank, log in job.other_ranks.items():
        for error in filter(None, (each.error for each in log.attempts)):
            stamp = following(error.stamp, attempt.began)
            if attempt.name and attempt.trains and attempt.began <= stamp <= until:
                found.append(Error(stamp, error.traceback, rank))
    return found


def _summary(error: Error) -> str:
    """Return the line of the last traceback that names the exception."""
    last = "\n".join(error.traceback).rpartition("Traceback (most recent call last):")[2]
    return next(filter(_EXCEPTION.match, last.splitlines()), "Exception during training")


def _has_evaluated_all(attempt: Attempt) -> bool:
    """Return whether the evaluations that the config asks for after training have all given results."""
    expected = len(attempt.test_sets())
    if not attempt.name:
        return not expected or attempt.rows[-1].iteration == attempt.max_iteration
    if attempt.parameter("TEST.AUG.ENABLED"):
        expected *= 2
    whole = (each.position for each in attempt.results if each.csv[1:])
    final = {position.inferences for position in whole if position.is_after_loop}
    has_all = attempt.lacks_evaluator or len(final) >= max(expected, not attempt.trains)
    return has_all and not attempt.is_evaluating
