"""Shutting one rank down once the job is known to end: its deadlines, and the forced exit."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from ..upstream import processes
from ..upstream.checkpoints import discard_drafts
from ..util import call_within, logger
from .outcome import Outcome
from .signals import drop_dead_terminal

GRACE_SECONDS = 25.0
FAILURE_SECONDS = 20.0  # The time to end the run after a failure. torchrun and torch's spawn kill after 30.
HANGUP_ADVICE = (
    "The terminal was closed. To keep a job running without one, start it with "
    "`setsid nohup python ... &`, or with sbatch; torchrun needs the `setsid`."
)
_UNWIND_SECONDS = 2.0  # The time for a main thread that is not stuck to start unwinding by itself.


class MonitoredJob(Protocol):
    """The part of `Job` that the monitor uses. `Job` documents each member."""

    @property
    def rank(self) -> int: ...

    @property
    def is_busy(self) -> bool: ...

    @property
    def is_waiting(self) -> bool: ...

    def conclude(self, outcome: Outcome, deadline: float | None) -> None: ...

    def end_for_good(self, outcome: Outcome) -> None: ...


class Shutdown:
    """Holds why the job ends, and the deadlines by which this rank must save, deliver and exit."""

    def __init__(self, outcome: Outcome, grace_seconds: float, job: MonitoredJob) -> None:
        self._job = job
        self.outcome = outcome
        self.seconds = grace_seconds if outcome.status == "stopped" else FAILURE_SECONDS
        self.unwinding = False  # Whether an exception is unwinding the main thread already.
        self.saving = False  # Whether the last checkpoint is being saved.
        self.released = outcome.status == "failed"  # Whether this rank no longer waits for a checkpoint.
        self._began = time.monotonic()
        self._excused_at = self._began  # When the main thread last had a reason to take its time.
        self.conclude()

    @property
    def deadline(self) -> float:
        """The monotonic time at which the wait for delivery ends. It leaves the process time to exit."""
        return self._began + max(0.8 * self.seconds, self.seconds - 3)

    def conclude(self) -> None:
        """Give the job the outcome and the deadline."""
        self._job.conclude(self.outcome, self.deadline)

    def explain(self, rank: int, will_save: bool) -> None:
        """Log on rank 0 why the job ends. After SIGHUP, every rank first lets go of the dead terminal."""
        outcome = self.outcome
        advice = ""
        if outcome.code == 128 + signal.SIGHUP:
            drop_dead_terminal()
            advice = f" {HANGUP_ADVICE}"
        if rank != 0:
            return
        if outcome.status == "stopped":
            plan = "stopping"
            if will_save:
                plan = f"saving a checkpoint and stopping within {self.seconds:g} s"
            logger.warning("%s: %s.%s", outcome.reason, plan, advice)
        elif outcome.rank != 0 and outcome.raised:  # That rank or its launcher shows the error.
            logger.error("Ending the job, since rank %d has raised an error.", outcome.rank)
        elif outcome.rank != 0:
            logger.error("Ending the job. %s", outcome.reason)

    def hurry(self) -> None:
        """Stop waiting for a checkpoint and leave within two seconds, as after a second Ctrl-C."""
        self.released = True
        self.seconds = 2.0
        self._began = time.monotonic()
        self._excused_at = self._began - _UNWIND_SECONDS
        self.conclude()

    def is_overdue(self, awaits_step: bool, saving: bool) -> bool:
        """Return whether the main thread has run out of time, so that the monitor must end the process.

        A thread that is unwinding or saving gets most of the grace period. A step that is awaited gets less,
        which leaves time to end the run. Otherwise the thread gets only a moment.
        """
        now = time.monotonic()
        if self.unwinding or self.saving or saving:
            self._excused_at = now
            return now > self._began + max(0.9 * self.seconds, self.seconds - 2)
        if awaits_step:
            self._excused_at = now
            return now > self._began + max(0.6 * self.seconds, self.seconds - 7)
        return now > self._excused_at + min(_UNWIND_SECONDS, self.seconds / 2)

    def end_process(self, close_channel: Callable[[], None]) -> NoReturn:
        """End the runs by the deadline, clean up, and exit without unwinding any thread."""
        self.conclude()
        # The main thread may be stuck while it holds any lock, so every call gets a time limit.
        seconds_left = max(self.deadline - time.monotonic(), 0)
        call_within(seconds_left + 2, lambda: self._job.end_for_good(self.outcome))
        call_within(3, close_channel)
        call_within(1, _flush)
        call_within(1, discard_drafts)
        call_within(1, processes.release_resources)
        for child in multiprocessing.active_children():
            with suppress(OSError):
                child.kill()
        os._exit(self.outcome.exit_code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
