"""The loop that delivers one run to one tracker, with a thread for each queue, and the rules for its end."""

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
_STUCK_SECONDS = 180  # One that takes this long ends the uploader, to be replaced by a new one.
_MOST_DOUBLINGS = 3  # Of the time that an upload gets, once for each that has stalled.
_LAST_CHANCE_SECONDS = 2  # At the end, for a tracker that is known not to answer.
_CLOSE_SECONDS = 3
_PUBLISH_SECONDS = 1

_TICK = 0.25
_HURRIED_TICK = 0.02
_DOCUMENTS_TICK = 5  # Each round uploads the last part of the log again.


class ExitCode(enum.IntEnum):
    """How an uploader ended. An uploader process exits with it."""

    DELIVERED = 0
    GAVE_UP = 10
    GONE = 11
    STUCK = 12
    UNSUITABLE = 13  # The SDK cannot be imported, or lacks a name that we use.
    UPLOAD_STALLED = 14
    UPLOAD_OUTDATED = 15


# Ending the uploader is the only way to end an upload. After these, a new one goes on.
UPLOAD_ENDED = (ExitCode.UPLOAD_STALLED, ExitCode.UPLOAD_OUTDATED)


@dataclass(frozen=True)
class Assignment:
    """What one uploader is to deliver, and for whom."""

    folder: str
    tracker: str
    parent: ProcessId
    segment: int | None = None  # Follow the run until this one ends. None: deliver what is there now.
    drain_seconds: float | None = 0  # After that segment's end. None: for as long as delivery moves.
    restarted: bool = False
    stalls: int = 0  # How many earlier uploaders have ended with `UPLOAD_STALLED`.

    def after(self, outcome: int | None) -> "Assignment":
        """Return the assignment of the uploader that replaces one which ended so."""
        return replace(self, restarted=True, stalls=self.stalls + (outcome == ExitCode.UPLOAD_STALLED))


class Uploader:
    """`run` only watches, so that it returns on time whatever the SDK does on the workers' threads."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._folder = RunFolder(Path(assignment.folder))
        self._lease = Lease(self._folder, assignment.tracker)
        self._delivery: Delivery | None = None
        self._workers: list[Worker] = []
        self._goal: Goal | None = None  # Set when the end begins.
        self._ending_since = 0.0
        self._movement = Movement(Progress.load(self._folder, assignment.tracker))
        self._published_at = 0.0
        self._known_down = False
        self._modules, self._imported_at = 0, 0.0
        self._stop = threading.Event()

    def stop(self) -> None:
        self._stop.set()

    def run(self) -> ExitCode:
        try:
            while (outcome := self._check()) is None:
                if self._stop.wait(_pause(None if self._goal is None else self._ending_since)):
                    return ExitCode.GAVE_UP
            return outcome
        finally:
            self._let_go(_CLOSE_SECONDS)

    def _check(self) -> ExitCode | None:
        if not self._folder.segments():
            return ExitCode.GONE
        now = time.monotonic()
        orphaned = process.is_alive(self._assignment.parent) is False
        if self._goal is None and (orphaned or self._segment_has_ended()):
            self._begin_the_end(now)
        if self._delivery and not self._lease.renew():
            self._let_go(0)
        progress = (
            self._delivery.progress
            if self._delivery
            else Progress.load(self._folder, self._assignment.tracker)
        )
        if (
            self._goal is not None
            and has_reached(self._folder, self._assignment.tracker, progress, self._goal)
            and self._settings_applied(progress)
        ):
            return ExitCode.DELIVERED
        if self._assignment.segment is None and orphaned:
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
        if self._goal is not None and progress.problems and now - self._ending_since > _LAST_CHANCE_SECONDS:
            return ExitCode.GAVE_UP  # Whoever holds the lease is failing too.
        return None

    def _is_out_of_time(self, now: float) -> bool:
        waited, limit = now - self._ending_since, self._assignment.drain_seconds
        if limit is None:
            return waited > DRAIN_SECONDS and not self._movement.is_recent
        return waited > limit

    def _settings_applied(self, progress: Progress) -> bool:
        return self._folder.trackers().get(self._assignment.tracker, {}).get("id") in (
            None,
            progress.given_id,
        )

    def _segment_has_ended(self) -> bool:
        return self._assignment.segment is None or any(
            segment.number == self._assignment.segment and segment.written_end()
            for segment in self._folder.segments()
        )

    def _begin_the_end(self, now: float) -> None:
        for segment in self._folder.segments():
            owner = segment.start.process
            if owner and process.is_alive(owner) is False and not segment.written_end():
                segment.mark_dead()
        self._goal = goal_now(self._folder)
        self._ending_since = now
        self._known_down = bool(self._delivery and "points" in self._delivery.progress.problems)
        self._hurry()

    def _hurry(self) -> None:
        if self._delivery:
            self._delivery.is_awaited = True
        for worker in self._workers:
            worker.hurry()

    def _start_workers(self) -> None:
        in_process = self._assignment.parent["pid"] == os.getpid()
        self._delivery = delivery = Delivery(self._folder, self._assignment.tracker, in_process)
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
            self._hurry()

    def _cannot_start(self, error: Exception) -> None:
        if isinstance(error, OSError | MemoryError):
            raise error  # That may pass, so another uploader gets to try.
        tracker = self._assignment.tracker
        sdk = TRACKERS[tracker].sdk
        problem = sdk.explain(error) or f"delivery cannot start ({type(error).__name__}: {error})"
        report_problem(self._folder, tracker, problem)

    def _check_workers(self, delivery: Delivery, now: float) -> ExitCode | None:
        points = self._workers[0]
        if any(worker.gone for worker in self._workers):
            return ExitCode.GONE
        if points.unsuitable:
            return ExitCode.UNSUITABLE
        # On a busy machine or a slow disk, an SDK takes longer to import than a server may take to answer.
        if self._modules != (modules := len(sys.modules)):
            self._modules, self._imported_at = modules, now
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
        return self._check_the_end(delivery, self._goal, stalled, now)

    def _stalled_queues(self, delivery: Delivery) -> set[str]:
        """Report each upload that is silent, and return the queues of those that have had their time."""
        doublings = min(self._assignment.stalls, _MOST_DOUBLINGS)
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

    def _check_the_end(
        self, delivery: Delivery, goal: Goal, stalled: set[str], now: float
    ) -> ExitCode | None:
        """Give up once every queue that is short of the goal has failed or stalled."""
        points, *files = self._workers
        progress = delivery.progress
        self._known_down &= "points" in progress.problems
        if (
            self._known_down
            and not delivery.points.waiting
            and now - self._ending_since > _LAST_CHANCE_SECONDS
        ):
            return ExitCode.GAVE_UP

        def has_failed(worker: Worker) -> bool:
            return worker.failures > 2 and worker.failed_at > self._ending_since

        if has_failed(points):
            return ExitCode.GAVE_UP
        short = [worker for worker in files if bytes_short(progress.cursors[worker.queue.name], goal)]
        only_files_left = (
            not bytes_short(progress.cursors["points"], goal)
            and progress.status == status_mark(self._folder.run_status())
            and not points.failures
        )
        if short and only_files_left and all(has_failed(w) or w.queue.name in stalled for w in short):
            return ExitCode.UPLOAD_STALLED if stalled else ExitCode.GAVE_UP
        return None

    def _let_go(self, patience: float) -> None:
        delivery, self._delivery = self._delivery, None
        for worker in self._workers:
            worker.stop()
        self._workers = []
        if delivery:
            call_within(min(patience, 0.2) if delivery.progress.problems else patience, delivery.close)
            delivery.retire()
        self._lease.release()


def report_problem(folder: RunFolder, tracker: str, problem: str) -> None:
    """Leave word of why there is no delivery. Nobody reads an uploader's output."""
    progress = Progress.load(folder, tracker)
    progress.problems = {"points": redact(problem)}
    progress.save(folder, tracker)


class Worker:
    """Delivers one queue on a thread, and pauses longer the longer that keeps failing."""

    def __init__(self, delivery: Delivery, queue: UploadQueue) -> None:
        self.queue = queue
        self.gone = False
        self.unsuitable = False  # Whether the SDK lacks something, so that trying again is of no use.
        self.failures = 0
        self.failed_at = 0.0
        self.busy_since: float | None = None
        self._delivery = delivery
        self._failing_since = 0.0
        self._pause = 0.0
        self._hurried_since: float | None = None
        self._stopped = False
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=f"d2_tracking {queue.name}", daemon=True).start()

    def hurry(self) -> None:
        self._hurried_since = time.monotonic()
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        delivery, queue = self._delivery, self.queue
        while not self._stopped and not self.gone:
            self.busy_since = now = time.monotonic()
            self._pause = min(30, max(0.5, (now - self._failing_since) / 10)) if self.failures else 0.5
            with log_errors("deliver", self._failed):
                stepped = delivery.step_points() if queue is delivery.points else delivery.step_files(queue)
                self._pause = 0 if stepped else self._idle_seconds()
                if self._is_sound():
                    self.failures = 0
                    delivery.set_problem(queue.name, None)
            self.busy_since = None
            if self._wake.wait(self._pause):
                self._wake.clear()

    def _idle_seconds(self) -> float:
        if self.queue.name == "documents" and self._delivery.opened and self._hurried_since is None:
            return _DOCUMENTS_TICK
        return _pause(self._hurried_since)

    def _is_sound(self) -> bool:
        """Return whether the queue has no problem. While the points fail, that explains the files too."""
        points = self._delivery.points
        if self._delivery.opened:
            return self.queue.healthy
        return self.queue is not points and not points.healthy

    def _failed(self, error: Exception) -> None:
        delivery, now = self._delivery, time.monotonic()
        if isinstance(error, Busy):  # The connection is sound, so it stays.
            self.queue.rewind()
            self._pause = max(self._pause, min(60, error.seconds))
        else:
            delivery.fail(self.queue)
        if not self.failures:
            self._failing_since = now
        delivery.progress.gone |= isinstance(error, Gone)
        lack = TRACKERS[delivery.tracker].sdk.explain(error)
        # One failure may be a lost reply or a restarting server, which nobody needs to hear of.
        if self.failures or lack or isinstance(error, Gone | Busy):
            plain = isinstance(error, Gone | Unavailable)
            problem = lack or (str(error) if plain else f"{type(error).__name__}: {error}")
            if (name := delivery.failed_uploads.pop(self.queue.name, None)) and not isinstance(error, Gone):
                problem = f"the upload of {name} failed: {problem}"
            delivery.set_problem(self.queue.name, problem)
        self.failures += 1
        self.failed_at = now
        self.gone = isinstance(error, Gone)
        self.unsuitable = bool(lack) and self.queue is delivery.points


def _pause(hurried_since: float | None) -> float:
    """Short when the end begins, then longer: behind a long backlog, polling takes CPU from sending."""
    if hurried_since is None:
        return _TICK
    return min(_TICK, max(_HURRIED_TICK, (time.monotonic() - hurried_since) / 50))
