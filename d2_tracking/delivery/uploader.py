"""The loop that delivers one run to one tracker, and the rules for when it ends."""

import enum
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..backends.base import Gone, Unavailable
from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import Progress
from ..journal.records import ProcessId
from ..plumbing.time_limit import call_within
from .boundary import contain
from .delivery import Delivery
from .lane import Lane
from .lease import Lease
from .pending import Goal, bytes_short, goal_now, has_reached, status_mark

_TICK = 0.25
_HURRIED_TICK = 0.02
_SILENT_SECONDS = 15  # A call that takes longer is reported.
_STUCK_SECONDS = 180  # One that takes this long ends the uploader, to be replaced by a new one.
_LAST_CHANCE_SECONDS = 2  # At the end, for a tracker that is known not to answer.
_CLOSE_SECONDS = 3


class ExitCode(enum.IntEnum):
    """How an uploader ended. An uploader process exits with it."""

    DELIVERED = 0
    GAVE_UP = 10
    GONE = 11
    STUCK = 12


@dataclass(frozen=True)
class Assignment:
    """What one uploader is to deliver, and for whom."""

    folder: str
    tracker: str
    parent: ProcessId
    segment: int | None = None  # Follow the run until this one ends. None: deliver what is there now.
    drain_seconds: float = 0
    restarted: bool = False


class _Worker:
    """Steps one lane on a thread of its own, and retries after failures."""

    def __init__(self, delivery: Delivery, lane: Lane, step: Callable[[], bool]) -> None:
        self.lane = lane
        self.gone = False
        self.failures = 0
        self.failed_at = 0.0
        self.busy_since: float | None = None
        self._delivery = delivery
        self._step = step
        self._failing_since = 0.0
        self._hurried_since: float | None = None
        self._stopped = False
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=f"d2_tracking {lane.name}", daemon=True).start()

    def hurry(self) -> None:
        self._hurried_since = time.monotonic()
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._stopped and not self.gone:
            self.busy_since = now = time.monotonic()
            pause = min(30, max(0.5, (now - self._failing_since) / 10)) if self.failures else 0.5
            with contain("deliver", self._failed):
                pause = 0 if self._step() else _pause(self._hurried_since)
                if self._delivery.opened and self.lane.healthy:
                    self.failures = 0
                    self._delivery.set_problem(self.lane.name, None)
            self.busy_since = None
            if self._wake.wait(pause):
                self._wake.clear()

    def _failed(self, error: Exception) -> None:
        self._delivery.fail(self.lane)
        now = time.monotonic()
        if not self.failures:
            self._failing_since = now
        self._delivery.progress.gone |= isinstance(error, Gone)
        # One failure may be a lost reply or a restarting server, which nobody needs to hear of.
        if self.failures or isinstance(error, Gone):
            plain = isinstance(error, Gone | Unavailable)
            self._delivery.set_problem(
                self.lane.name, str(error) if plain else f"{type(error).__name__}: {error}"
            )
        self.failures += 1
        self.failed_at = now
        self.gone = isinstance(error, Gone)


class Uploader:
    """`run` only watches, so that it returns on time whatever the SDK does on the workers' threads."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._folder = RunFolder(Path(assignment.folder))
        self._lease = Lease(self._folder, assignment.tracker)
        self._delivery: Delivery | None = None
        self._workers: list[_Worker] = []
        self._goal: Goal | None = None  # Set when the end begins.
        self._ending_since = 0.0
        self._known_down = False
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
            and has_reached(self._folder, progress, self._goal)
            and self._settings_applied(progress)
        ):
            return ExitCode.DELIVERED
        if self._assignment.segment is None and orphaned:
            return ExitCode.GAVE_UP
        if (
            self._assignment.segment
            and self._goal is not None
            and now - self._ending_since > self._assignment.drain_seconds
        ):
            return ExitCode.GAVE_UP
        if self._delivery:
            return self._check_workers(self._delivery, now)
        if self._lease.acquire():
            self._start_workers()
        elif self._goal is not None and progress.problems and now - self._ending_since > _LAST_CHANCE_SECONDS:
            return ExitCode.GAVE_UP  # Whoever holds the lease is failing too.
        return None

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
        for worker in self._workers:
            worker.hurry()

    def _start_workers(self) -> None:
        in_process = self._assignment.parent["pid"] == os.getpid()
        self._delivery = delivery = Delivery(self._folder, self._assignment.tracker, in_process)
        delivery.progress.gone = False
        if not self._assignment.restarted:
            delivery.progress.problems.clear()  # Another job's trouble may be long over.
        delivery.save()
        self._workers = [
            _Worker(delivery, delivery.points, delivery.step_points),
            _Worker(delivery, delivery.files, delivery.step_files),
        ]
        if self._goal is not None:
            for worker in self._workers:
                worker.hurry()

    def _check_workers(self, delivery: Delivery, now: float) -> ExitCode | None:
        points, files = self._workers
        if points.gone or files.gone:
            return ExitCode.GONE
        silent = now - max(points.busy_since or now, delivery.answered_at)
        if silent > _STUCK_SECONDS:
            return ExitCode.STUCK
        if silent > _SILENT_SECONDS and "points" not in delivery.progress.problems:
            delivery.set_problem(
                "points", f"no answer for {_SILENT_SECONDS} s. Check the server and the network"
            )
        if self._goal is None:
            return None
        self._known_down &= "points" in delivery.progress.problems
        if (
            self._known_down
            and not delivery.points.waiting
            and now - self._ending_since > _LAST_CHANCE_SECONDS
        ):
            return ExitCode.GAVE_UP
        only_files_left = not bytes_short(delivery.progress.cursors["points"], self._goal) and (
            delivery.progress.status == status_mark(self._folder.standing())
        )
        last = files if only_files_left and not points.failures else points
        return ExitCode.GAVE_UP if last.failures > 2 and last.failed_at > self._ending_since else None

    def _let_go(self, patience: float) -> None:
        delivery, self._delivery = self._delivery, None
        for worker in self._workers:
            worker.stop()
        self._workers = []
        if delivery:
            call_within(min(patience, 0.2) if delivery.progress.problems else patience, delivery.close)
            delivery.retire()
        self._lease.release()


def _pause(hurried_since: float | None) -> float:
    """Short when the end begins, then longer: behind a long backlog, polling takes CPU from sending."""
    if hurried_since is None:
        return _TICK
    return min(_TICK, max(_HURRIED_TICK, (time.monotonic() - hurried_since) / 50))
