"""The loop that delivers one run to one tracker, with a thread for each queue, and the rules for its end.

An uploader first follows a live run. When its segment ends or its parent dies, it drains: it takes what the
journal holds then as its goal, and exits once it has reached that or has to give up.
"""

import enum
import os
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends import TRACKERS
from ..backends.base import Busy, Gone, Unavailable
from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import Progress
from ..journal.records import ProcessId
from ..journal.redaction import redact
from ..util import call_within
from .delivery import Delivery
from .faults import log_errors
from .lease import Lease
from .upload_queue import (
    DRAIN_SECONDS,
    Goal,
    Movement,
    UploadQueue,
    bytes_short,
    goal_now,
    has_reached,
    status_mark,
)

_SILENT_SECONDS = 15  # A call that takes longer is reported.
_STUCK_SECONDS = 180  # A call that takes this long ends the uploader, which is then replaced.
_MAX_DOUBLINGS = 3  # Each stall doubles the time that an upload gets, up to this many times.
_LAST_CHANCE_SECONDS = 2  # How long to drain to a tracker that is known to be down.
_CLOSE_SECONDS = 3  # How long to wait for the backend to close.
_PUBLISH_SECONDS = 1  # How often a draining uploader shows that it is making progress.

# The seconds between two rounds of a loop that has nothing to do.
_TICK = 0.25
_HURRIED_TICK = 0.02
_DOCUMENTS_TICK = 5  # Longer, since each round uploads the last part of the log again.


class ExitCode(enum.IntEnum):
    """How an uploader ended. An uploader process exits with it."""

    DELIVERED = 0
    GAVE_UP = 10  # The time ran out, the tracker kept failing, or nobody waits any more.
    GONE = 11  # The run was deleted, in the journal or in the tracker, or the tracker has locked it.
    STUCK = 12  # A call to the tracker never returned, or the uploader itself failed.
    UNSUITABLE = 13  # The SDK cannot be imported, or lacks a name that we use.
    UPLOAD_STALLED = 14  # An upload made no progress for too long.
    UPLOAD_OUTDATED = 15  # Training rewrote or deleted the file being uploaded; see `Transfer.must_end`.


# Ending the uploader is the only way to end an upload. After these exits, a new uploader takes over.
UPLOAD_ENDED = (ExitCode.UPLOAD_STALLED, ExitCode.UPLOAD_OUTDATED)


@dataclass(frozen=True)
class Assignment:
    """What one uploader is to deliver, and for whom."""

    folder: str
    tracker: str
    parent: ProcessId
    segment: int | None = None  # Follow the run until this segment ends. None: deliver what is there now.
    drain_seconds: float | None = 0  # The time limit after that end. None: for as long as delivery moves.
    restarted: bool = False
    stalls: int = 0  # How many earlier uploaders have ended with `UPLOAD_STALLED`.

    def after(self, outcome: int | None) -> "Assignment":
        """Return the assignment of the uploader that replaces one which exited with `outcome`."""
        stalls = self.stalls
        if outcome == ExitCode.UPLOAD_STALLED:
            stalls += 1
        return replace(self, restarted=True, stalls=stalls)


class Uploader:
    """Carries out an `Assignment`: takes the lease, runs a `Worker` for each queue, and decides when to end.

    The workers talk to the tracker, and `run` only watches them. So it returns on time, also if they block.
    While another process holds the lease, `run` watches that process's progress instead.
    """

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._folder = RunFolder(Path(assignment.folder))
        self._tracker = assignment.tracker
        self._lease = Lease(self._folder, self._tracker)
        self._delivery: Delivery | None = None  # Set while this uploader holds the lease.
        self._workers: list[Worker] = []  # The first delivers the points.
        self._goal: Goal | None = None  # Set when draining begins.
        self._draining_since = 0.0
        self._movement = Movement(Progress.load(self._folder, self._tracker))
        self._published_at = 0.0
        self._known_down = False  # Whether the points have been failing since before draining began.
        self._module_count = 0
        self._imported_at = 0.0  # When the number of imported modules last changed.
        self._stop = threading.Event()

    def stop(self) -> None:
        """Make `run` give up. This may be called from any thread."""
        self._stop.set()

    def run(self) -> ExitCode:
        """Deliver until the assignment is done or cannot go on, and return which it was."""
        try:
            while True:
                outcome = self._check()
                if outcome is not None:
                    return outcome
                pause = _TICK if self._goal is None else _hurried_pause(self._draining_since)
                if self._stop.wait(pause):
                    return ExitCode.GAVE_UP
        finally:
            self._let_go(_CLOSE_SECONDS)

    def _check(self) -> ExitCode | None:
        """Do one round of `run`. Return the exit code, or None to go on."""
        if not self._folder.segments():
            return ExitCode.GONE
        now = time.monotonic()
        orphaned = process.is_alive(self._assignment.parent) is False
        if self._goal is None and (orphaned or self._segment_has_ended()):
            self._begin_draining(now)
        if self._delivery and not self._lease.renew():
            self._let_go(0)
        progress = self._delivery.progress if self._delivery else Progress.load(self._folder, self._tracker)
        if self._is_delivered(progress):
            return ExitCode.DELIVERED
        if self._assignment.segment is None and orphaned:  # `sync` has died.
            return ExitCode.GAVE_UP
        self._movement.note(progress)
        if self._assignment.segment and self._goal is not None and self._is_out_of_time(now):
            return ExitCode.GAVE_UP
        if self._delivery:
            return self._check_workers(self._delivery, now)
        if self._lease.acquire():
            with log_errors("start delivering", self._cannot_start):
                self._start_workers()
            return None if self._delivery else ExitCode.UNSUITABLE
        if self._goal is not None and progress.problems and now - self._draining_since > _LAST_CHANCE_SECONDS:
            return ExitCode.GAVE_UP  # Whoever holds the lease is failing too.
        return None

    def _is_out_of_time(self, now: float) -> bool:
        waited = now - self._draining_since
        limit = self._assignment.drain_seconds
        if limit is None:
            return waited > DRAIN_SECONDS and not self._movement.is_recent
        return waited > limit

    def _is_delivered(self, progress: Progress) -> bool:
        """Return whether the goal is reached.

        If the settings name one of the tracker's runs by its id, progress made in another does not count.
        """
        if self._goal is None or not has_reached(self._folder, self._tracker, progress, self._goal):
            return False
        settings = self._folder.trackers().get(self._tracker, {})
        return settings.get("id") in (None, progress.given_id)

    def _segment_has_ended(self) -> bool:
        return self._assignment.segment is None or any(
            segment.number == self._assignment.segment and segment.written_end()
            for segment in self._folder.segments()
        )

    def _begin_draining(self, now: float) -> None:
        """Mark the segments of killed processes as dead, and take what the journal holds as the goal."""
        for segment in self._folder.segments():
            owner = segment.start.process
            if owner and process.is_alive(owner) is False and not segment.written_end():
                segment.mark_dead()
        self._goal = goal_now(self._folder)
        self._draining_since = now
        if self._delivery:
            self._known_down = "points" in self._delivery.progress.problems
        for worker in self._workers:
            worker.hurry()

    def _start_workers(self) -> None:
        in_process = self._assignment.parent["pid"] == os.getpid()
        delivery = Delivery(self._folder, self._tracker, in_process)
        self._delivery = delivery
        delivery.has_no_limit = self._assignment.drain_seconds is None
        delivery.progress.gone = False
        if not self._assignment.restarted:
            delivery.progress.problems.clear()  # Another job's trouble may be long over.
        delivery.save()
        queues = [delivery.points, *delivery.files]
        for queue in queues:
            queue.healthy = queue.name not in delivery.progress.problems
        self._workers = [Worker(delivery, queue) for queue in queues]
        if self._goal is not None:
            for worker in self._workers:
                worker.hurry()

    def _cannot_start(self, error: Exception) -> None:
        """Save the reason why the backend could not be loaded, for the user to see."""
        if isinstance(error, OSError | MemoryError):
            raise error  # Such an error may be temporary, so another uploader gets to try.
        sdk = TRACKERS[self._tracker].sdk
        problem = sdk.explain(error) or f"delivery cannot start ({type(error).__name__}: {error})"
        report_problem(self._folder, self._tracker, problem)

    def _check_workers(self, delivery: Delivery, now: float) -> ExitCode | None:
        """Report calls and uploads that hang. Return the exit code if the workers cannot go on, else None."""
        points = self._workers[0]
        if any(worker.gone for worker in self._workers):
            return ExitCode.GONE
        if points.unsuitable:
            return ExitCode.UNSUITABLE
        # On a busy machine or a slow disk, an SDK takes longer to import than a server may take to answer.
        # So the silence counts from the last import.
        module_count = len(sys.modules)
        if module_count != self._module_count:
            self._module_count = module_count
            self._imported_at = now
        silent = now - max(points.busy_since or now, delivery.answered_at, self._imported_at)
        if silent > max(_STUCK_SECONDS, delivery.request_seconds + _SILENT_SECONDS):
            return ExitCode.STUCK
        if silent > _SILENT_SECONDS and "points" not in delivery.progress.problems:
            delivery.set_problem(
                "points", f"no answer for {_SILENT_SECONDS} s. Check the server and the network"
            )
        if any(transfer.must_end() for transfer in list(delivery.transfers.values())):
            return ExitCode.UPLOAD_OUTDATED
        stalled = self._stalled_queues(delivery)
        if self._goal is None:
            return ExitCode.UPLOAD_STALLED if stalled else None
        if now - self._published_at > _PUBLISH_SECONDS:
            self._published_at = now
            delivery.publish_movement()
        return self._check_draining(delivery, self._goal, stalled, now)

    def _stalled_queues(self, delivery: Delivery) -> set[str]:
        """Report each upload that makes no progress. Return the queues whose upload has run out of time."""
        doublings = min(self._assignment.stalls, _MAX_DOUBLINGS)
        patience = (delivery.request_seconds + _SILENT_SECONDS) * 2**doublings
        stalled = set()
        for queue, transfer in list(delivery.transfers.items()):
            silence = transfer.silence()
            if silence > _SILENT_SECONDS and queue not in delivery.progress.problems:
                problem = f"the upload of {transfer.name} is stuck, and will be tried again"
                delivery.set_problem(queue, f"{problem}. Check the tracker's file store and the network")
            if silence > patience:
                stalled.add(queue)
        return stalled

    def _check_draining(
        self, delivery: Delivery, goal: Goal, stalled: set[str], now: float
    ) -> ExitCode | None:
        """Return an exit code if the points keep failing, or if only failed or stalled files are left."""
        points, *files = self._workers
        progress = delivery.progress
        if "points" not in progress.problems:
            self._known_down = False
        had_last_chance = now - self._draining_since > _LAST_CHANCE_SECONDS
        if self._known_down and not delivery.points.waiting and had_last_chance:
            return ExitCode.GAVE_UP

        def has_failed(worker: Worker) -> bool:
            return worker.failures > 2 and worker.failed_at > self._draining_since

        if has_failed(points):
            return ExitCode.GAVE_UP
        unfinished = [worker for worker in files if bytes_short(progress.cursors[worker.queue.name], goal)]
        points_are_done = (
            not bytes_short(progress.cursors["points"], goal)
            and progress.status == status_mark(self._folder.run_status())
            and not points.failures
        )
        if not unfinished or not points_are_done:
            return None
        if all(has_failed(worker) or worker.queue.name in stalled for worker in unfinished):
            return ExitCode.UPLOAD_STALLED if stalled else ExitCode.GAVE_UP
        return None

    def _let_go(self, patience: float) -> None:
        """Stop the workers, give the backend at most `patience` seconds to close, and release the lease."""
        delivery = self._delivery
        self._delivery = None
        for worker in self._workers:
            worker.stop()
        self._workers = []
        if delivery:
            if delivery.progress.problems:
                patience = min(patience, 0.2)
            call_within(patience, delivery.close)
            delivery.retire()
        self._lease.release()


def report_problem(folder: RunFolder, tracker: str, problem: str) -> None:
    """Save in the progress file why delivery is impossible, since an uploader's own output is discarded."""
    progress = Progress.load(folder, tracker)
    progress.problems = {"points": redact(problem)}
    progress.save(folder, tracker)


class Worker:
    """A thread that delivers one queue. After a failure it tries again, less often the longer that lasts."""

    def __init__(self, delivery: Delivery, queue: UploadQueue) -> None:
        self.queue = queue
        self.gone = False  # Whether the tracker's run was deleted or locked.
        self.unsuitable = False  # Whether the SDK lacks something, so that trying again is of no use.
        self.failures = 0  # In a row.
        self.failed_at = 0.0
        self.busy_since: float | None = None  # When the current step began. None between steps.
        self._delivery = delivery
        self._failing_since = 0.0
        self._pause = 0.0
        self._hurried_since: float | None = None
        self._stopped = False
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=f"d2_tracking {queue.name}", daemon=True).start()

    def hurry(self) -> None:
        """Cut the current pause short, and keep the next ones short, since a process is waiting."""
        self._delivery.is_awaited = True
        self._hurried_since = time.monotonic()
        self._wake.set()

    def stop(self) -> None:
        """Let the thread end after its current step, without waiting for that."""
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._stopped and not self.gone:
            self.busy_since = time.monotonic()
            self._pause = self._retry_seconds(self.busy_since)  # This stands if the step fails.
            with log_errors("deliver", self._failed):
                self._pause = 0 if self._step() else self._idle_seconds()
                if self._is_sound():
                    self.failures = 0
                    self._delivery.set_problem(self.queue.name, None)
            self.busy_since = None
            if self._wake.wait(self._pause):
                self._wake.clear()

    def _step(self) -> bool:
        if self.queue is self._delivery.points:
            return self._delivery.step_points()
        return self._delivery.step_files(self.queue)

    def _retry_seconds(self, now: float) -> float:
        """Return the pause after a failure: a tenth of the time spent failing, from 0.5 to 30 seconds."""
        if not self.failures:
            return 0.5
        return min(30, max(0.5, (now - self._failing_since) / 10))

    def _idle_seconds(self) -> float:
        if self._hurried_since is not None:
            return _hurried_pause(self._hurried_since)
        if self.queue.name == "documents" and self._delivery.opened:
            return _DOCUMENTS_TICK
        return _TICK

    def _is_sound(self) -> bool:
        """Return whether the queue has no problem of its own.

        While the points fail and the backend is not connected, a queue of files reports no second problem.
        """
        points = self._delivery.points
        if self._delivery.opened:
            return self.queue.healthy
        return self.queue is not points and not points.healthy

    def _failed(self, error: Exception) -> None:
        """Handle an error of a step: rewind the queue, count the failure, and report it if it matters."""
        delivery = self._delivery
        now = time.monotonic()
        is_gone = isinstance(error, Gone)
        if isinstance(error, Busy):  # The connection is sound, so it stays.
            self.queue.rewind()
            self._pause = max(self._pause, min(60, error.seconds))
        else:
            delivery.fail(self.queue)
        if not self.failures:
            self._failing_since = now
        if is_gone:
            delivery.progress.gone = True
        sdk_problem = TRACKERS[delivery.tracker].sdk.explain(error)
        # One failure may be a lost reply or a restarting server, which nobody needs to hear of.
        if self.failures or sdk_problem or isinstance(error, Gone | Busy):
            problem = sdk_problem or _describe(error)
            upload = delivery.failed_uploads.pop(self.queue.name, None)
            if upload and not is_gone:
                problem = f"the upload of {upload} failed: {problem}"
            delivery.set_problem(self.queue.name, problem)
        self.failures += 1
        self.failed_at = now
        self.gone = is_gone
        self.unsuitable = bool(sdk_problem)


def _describe(error: Exception) -> str:
    if isinstance(error, Gone | Unavailable):  # A backend has written its message for the user.
        return str(error)
    return f"{type(error).__name__}: {error}"


def _hurried_pause(hurried_since: float) -> float:
    """Return the pause between rounds while draining.

    It is short at first and then grows, since behind a long backlog polling takes CPU from sending.
    """
    return min(_TICK, max(_HURRIED_TICK, (time.monotonic() - hurried_since) / 50))
