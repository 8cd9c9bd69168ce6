"""Brings an output directory's runs up to date: chooses each attempt's run, and decides how it has ended."""

import re
import secrets
import time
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
from .attempts import Attempt, LoggedError, Stamp, numbered_iteration, stamp_after
from .directory import JobDirectory
from .results import RunResults
from .transcript import lacking_records
from .writing import AttemptWriter, segments_of, take_lease

# The errors that a rank gets because another rank has failed.
_FOLLOW_ON_ERROR = re.compile(r"NCCL|[Gg]loo|Connection (closed|reset)")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(:|$)")  # The line of a traceback that names the exception.
_LONGEST_SILENCE = 3600  # The seconds of silence after which any job counts as ended.
_MOST_TRACEBACK = 7000  # In characters.


@dataclass(frozen=True)
class ImportRequest:
    """The options of `d2-tracking import`."""

    to: tuple[str, ...] = ()
    naming: TrackerSettings = field(default_factory=TrackerSettings)
    journal_dir: str | None = None
    checkpoints: str = "best"

    def trackers(self, run: RunFolder) -> dict[str, TrackerSettings]:
        """Return the trackers for a run's next segment. Those that the run has keep their settings."""
        earlier = run.trackers()
        naming = naming_of(next(iter(earlier.values()), TrackerSettings())) | self.naming
        return dict.fromkeys(self.to or earlier or ["tensorboard"], naming) | earlier


class Importer:
    """Imports one directory. Call `update` as often as wanted, and then `close`."""

    def __init__(self, directory: Path, request: ImportRequest, notify: Callable[[str], None]) -> None:
        self.output_dir = OutputDir(str(directory.resolve()), request.journal_dir)
        # Both are by the attempt's id. An attempt that was tracked while it ran has a run, but no writer.
        self.run_of: dict[str, RunFolder] = {}
        self.writers: dict[str, AttemptWriter] = {}
        # The cache shows each message only once.
        self.job = JobDirectory(directory.resolve(), cache(notify), cache(self._was_joined))
        self._request = request
        self._lease: DirectoryLease | None = None
        self._ends: list[End | None] = []  # Each attempt's, as of the last update. None while it runs.

    @property
    def runs(self) -> list[RunFolder]:
        """The runs that hold imported attempts, oldest first."""
        return oldest_first([writer.folder for writer in self.writers.values()])

    def update(self, settle_seconds: float = 0) -> bool:
        """Append what the runs lack, and return whether there are attempts and all have ended.

        An attempt ends only once it has written nothing for `settle_seconds`.
        """
        job = self.job
        has_changed = job.read()
        ends = [_ending(job, attempt, settle_seconds) for attempt in job.attempts]
        if has_changed or ends != self._ends:
            self._ends = ends
            # Attempts disappear when the job's files are replaced.
            for lost in self.writers.keys() - {attempt.id for attempt in job.attempts}:
                self.writers.pop(lost).close()
                del self.run_of[lost]
            results: dict[str, RunResults] = {}  # By the run's id.
            for attempt, end in zip(job.attempts, ends, strict=True):
                # Wait for an attempt's first write or its end. A tracked job has opened its own run by then.
                if attempt.prints or attempt.rows or (end and (attempt.trains or attempt.has_evaluated)):
                    self._import(attempt, end, results)
        for writer in self.writers.values():
            writer.pulse()
        return bool(ends) and all(ends)

    def close(self) -> None:
        """Close the open segments without ending their runs, and let other imports take over."""
        for writer in self.writers.values():
            writer.close()
        if self._lease:
            self._lease.release()

    def _import(self, attempt: Attempt, end: End | None, results_by_run: dict[str, RunResults]) -> None:
        """Append what an attempt's run lacks of it."""
        if attempt.id not in self.run_of:
            self._choose_run(attempt, results_by_run)
        run = self.run_of[attempt.id]
        results = _results_of(run, results_by_run)
        writer = self.writers.get(attempt.id)
        own = results.add(self.job, attempt, end, is_tracked=writer is None)
        if writer:
            policy = self._request.checkpoints
            writer.add(lacking_records(self.job, attempt, end, writer, own, results, policy), end)
            if writer.added and any(results.test_sets) and results.test_sets != run.test_sets():
                run.note_test_sets(results.test_sets)

    def _choose_run(self, attempt: Attempt, results_by_run: dict[str, RunResults]) -> None:
        """Enter an attempt in `run_of`, and give it a writer unless it was tracked while it ran."""
        tracked = not self._imported_run(attempt) and self._tracked_run(attempt)
        if tracked:
            self.run_of[attempt.id] = tracked
            return
        # Look for the run again under the lease, since another import may have made it just now.
        self._lease = self._lease or take_lease(self.output_dir)
        run = self._imported_run(attempt) or self._run_to_join(attempt) or self._new_run(attempt)
        self.run_of[attempt.id] = run
        run.check_format()
        start = self._start_record(attempt, run, _results_of(run, results_by_run))
        self.writers[attempt.id] = AttemptWriter(run, attempt, start, self._lease)

    def _start_record(self, attempt: Attempt, run: RunFolder, results: RunResults) -> Start:
        """Return the record that opens an attempt's segment. Tell the user if a training has no config."""
        start = Start(
            time=self.job.began(attempt),
            role="evaluation",
            iteration=attempt.weights.iteration,
            trackers=self._request.trackers(run),
            output_dir=self.output_dir.directory,
        )
        if not attempt.trains:
            return start
        if attempt.has_no_step_left and results.is_finished_by(attempt):
            return replace(start, role="training", iteration=attempt.start, max_iteration=attempt.start)
        if attempt.has_no_step_left:
            return replace(start, iteration=attempt.start)
        if attempt.name and not attempt.config:
            self.job.notify(f"no file has the config of the training of {attempt.name.partition(' #')[0]}.")
        rewind = results.rewind_for(attempt) if run.has_training() else None
        return replace(
            start,
            role="training",
            iteration=attempt.start,
            max_iteration=attempt.max_iteration,
            rewind=rewind,
        )

    def _imported_run(self, attempt: Attempt) -> RunFolder | None:
        """Return the run into which an earlier import has put an attempt, or None."""
        return next((run for run in self.output_dir.readable_runs() if segments_of(attempt, run)), None)

    def _was_joined(self, first_row: str, iteration: int) -> bool:
        """Return whether an earlier import has put a step into the attempt that has this first row."""
        for run in self.output_dir.readable_runs():
            segments = segments_of(Attempt(first_row=first_row), run)
            if any("total_loss" in segment.scalars_at(iteration) for segment in segments):
                return True
        return False

    def _tracked_run(self, attempt: Attempt) -> RunFolder | None:
        """Return the run that has tracked an attempt while it ran, or None if it was not tracked."""
        job = self.job
        segments = []
        for run in self.output_dir.readable_runs():
            segments += [(run, each) for each in run.segments() if not each.is_imported()]
        # The best evidence is a line of the attempt's log in a run's journal.
        pattern = "|".join(attempt.line_patterns)
        for run, segment in segments:
            logs = (each for each in segment.records(Log.kind) if isinstance(each, Log))
            if pattern and any(re.search(pattern, log.text) for log in logs):
                return run
        # A job that has just started, or was killed at once, has no lines there. Its start must do.
        for run, segment in segments:
            is_live = not segment.end() and attempt is job.attempts[-1]
            is_during = is_live or job.began(attempt) <= segment.start.time < job.ended(attempt) + 1
            is_same = attempt.trains and is_during and segment.start.iteration == attempt.start
            # Without a log, trainings cannot be told apart, and none may be recorded twice.
            if segment.start.role == "training" and (is_same or not attempt.name):
                return run
        # The log shows tracking, but the run may be out of sight. An evaluation joins the run of its weights,
        # wherever that is, and a training's `journal_dir` may be on another machine.
        if attempt.mentions_tracking and not (attempt.trains and all(map(Path.exists, pointers(job.path)))):
            return RunFolder(self.output_dir.journal / "0")  # Stands for a run that cannot be seen from here.
        return None

    def _run_to_join(self, attempt: Attempt) -> RunFolder | None:
        """Return the run that an attempt resumes, or whose weights it evaluates. None means a new run."""
        if attempt.trains and not attempt.start:
            return None
        earlier = [each for each in self.job.attempts if each.id in self.run_of and _continues(attempt, each)]
        if not earlier:
            return None
        run = self.run_of[earlier[-1].id]
        # A run that has since been trained further under tracking must not be rewound to this attempt.
        starts = (each.start.time for each in run.trainings() if attempt.trains and not each.is_imported())
        if run.segments() and max(starts, default=0) <= self.job.ended(attempt) + 1:
            return run
        return None

    def _new_run(self, attempt: Attempt) -> RunFolder:
        """Make a run whose id has the attempt's date, and sorts after those of the earlier attempts' runs."""
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.job.began(attempt)))
        # A live run's id goes on with microseconds. Here they are random, since trackers need a unique id.
        id = f"{stamp}-{secrets.randbits(31):08x}"
        latest = max((run.id for run in self.run_of.values()), default="")
        if id <= latest:
            id = f"{latest[:16]}{int(latest[16:], 16) + 1 + secrets.randbits(8):08x}"
        return self.output_dir.new_run(id)


def _results_of(run: RunFolder, results_by_run: dict[str, RunResults]) -> RunResults:
    if run.id not in results_by_run:
        results_by_run[run.id] = RunResults(run)
    return results_by_run[run.id]


def _continues(attempt: Attempt, earlier: Attempt) -> bool:
    """Return whether the checkpoint that an attempt has loaded puts it into the run of an earlier attempt."""
    weights = attempt.weights
    if weights.save:
        return earlier is weights.save.attempt
    if not weights.is_foreign and (attempt.trains or weights.path.name):
        return earlier.trains  # The log does not say which training saved it.
    if attempt.trains or earlier.trains or not numbered_iteration(weights.path):
        return False
    # Evaluations of the numbered checkpoints in one other directory make one curve.
    return earlier.weights.path.parent == weights.path.parent


def _ending(job: JobDirectory, attempt: Attempt, settle_seconds: float) -> End | None:
    """Return an attempt's `End`, or None while it may be running or has written within `settle_seconds`."""
    is_silent = _is_silent(job, attempt)
    status, reason = _outcome(job, attempt, is_silent)
    if status == "running" or not (is_silent or job.quiet_seconds(attempt) >= settle_seconds):
        return None
    iteration = None
    if status == "completed" and attempt.has_hooks:
        iteration = attempt.max_iteration or attempt.iteration  # A finished trainer's `storage.iter`.
    elif attempt.trains:
        iteration = max(attempt.iteration, attempt.start)
    return End(time=job.ended(attempt), status=status, reason=reason, iteration=iteration)


def _is_silent(job: JobDirectory, attempt: Attempt) -> bool:
    """Return whether an attempt will write no more: it has been superseded, or has long been quiet."""
    if attempt is not job.attempts[-1] and (job.later_training(attempt) or not attempt.trains):
        return True
    limit = min(max(SILENCE_SECONDS, 3 * attempt.longest_pause), _LONGEST_SILENCE)
    # Scoring a large data set logs nothing, and before the first write no pause shows the job's pace.
    if attempt.is_evaluating or not (attempt.prints or attempt.rows or attempt.results):
        limit = _LONGEST_SILENCE
    return job.quiet_seconds(attempt) > limit


def _outcome(job: JobDirectory, attempt: Attempt, is_silent: bool) -> tuple[Status, str]:
    """Return the status that the job's files show for an attempt, and the reason for it."""
    errors = _errors(job, attempt)
    if errors:
        error = min(errors, key=_blame_order)
        traceback = redact("\n".join(error.traceback))[-_MOST_TRACEBACK:]
        where = f"rank {error.rank}: " if error.rank else ""
        return "failed", f"{where}{redact(_summary(error))[:500]}\n\n{traceback}"
    if attempt.has_trained_to_the_end or attempt.has_no_step_left or not attempt.trains:
        if not (is_silent or _has_evaluated_all(attempt)):
            return "running", ""
        # A plain loop's training is complete before its last evaluation begins. A trainer's includes it.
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


def _errors(job: JobDirectory, attempt: Attempt) -> list[LoggedError]:
    """Return the exceptions that have left a training, on any rank."""
    found = [attempt.error] if attempt.error else []
    if not (attempt.name and attempt.trains):
        return found
    # Another rank's error belongs to the training that was running at its time.
    until = attempt.last_stamp + _LONGEST_SILENCE
    later = job.later_training(attempt)
    if later and later.name:
        until = later.first_stamp
    for rank, log in job.other_ranks.items():
        for other in log.attempts:
            if other.error:
                stamp = stamp_after(other.error.stamp, attempt.first_stamp)
                if attempt.first_stamp <= stamp <= until:
                    found.append(LoggedError(stamp, other.error.traceback, rank))
    return found


def _blame_order(error: LoggedError) -> tuple[bool, Stamp]:
    """Return a key that sorts errors by time, with those last that only follow from another rank's."""
    return bool(_FOLLOW_ON_ERROR.search(_summary(error))), error.stamp


def _summary(error: LoggedError) -> str:
    """Return the line that names the exception, from the last traceback of a chain."""
    last = "\n".join(error.traceback).rpartition("Traceback (most recent call last):")[2]
    return next(filter(_EXCEPTION.match, last.splitlines()), "Exception during training")


def _has_evaluated_all(attempt: Attempt) -> bool:
    """Return whether the evaluations that the config asks for after training have all given results."""
    expected = len(attempt.test_sets())
    if not attempt.name:
        return not expected or attempt.rows[-1].iteration == attempt.max_iteration
    if attempt.parameter("TEST.AUG.ENABLED"):
        expected *= 2  # Each test set is evaluated again with test-time augmentation.
    if not attempt.trains:
        expected = max(expected, 1)
    # An evaluation logs a result for each task. A result is whole once the line with its values is there.
    positions = (each.position for each in attempt.results if len(each.csv) > 1)
    final = {position.inferences for position in positions if position.is_after_loop}
    has_all = attempt.lacks_evaluator or len(final) >= expected
    return has_all and not attempt.is_evaluating
