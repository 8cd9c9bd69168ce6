"""One rank's way out, once the job is known to end: who waits for whom and for how long, and the exit."""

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
FAILURE_SECONDS = 20.0  # To end the run after a failure. torchrun and torch's spawn kill after 30.
HANGUP_ADVICE = (
    "The terminal was closed. To keep a job running without one, start it with "
    "`setsid nohup python ... &`, or with sbatch; torchrun needs the `setsid`."
)
_MOMENT = 2.0  # For a main thread that is not stuck to come out by itself.


class MonitoredJob(Protocol):
    """What the monitor needs of `Job`, whose docstrings say more."""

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
        self.unwinding = False  # Whether an exception is taking the main thread out already.
        self.saving = False
        self.released = outcome.status == "failed"  # Whether no checkpoint is awaited any more.
        self._began = self._waited = time.monotonic()
        self.conclude()

    @property
    def deadline(self) -> float:
        """When the wait for delivery ends. The rest of the time is for the process to exit."""
        return self._began + max(0.8 * self.seconds, self.seconds - 3)

    def conclude(self) -> None:
        self._job.conclude(self.outcome, self.deadline)

    def explain(self, rank: int, will_save: bool) -> None:
        outcome = self.outcome
        if hung_up := outcome.code == 128 + signal.SIGHUP:
            drop_dead_terminal()
        if rank == 0 and outcome.status == "stopped":
            plan = f"saving a checkpoint and stopping within {self.seconds:g} s" if will_save else "stopping"
            logger.warning("%s: %s.%s", outcome.reason, plan, f" {HANGUP_ADVICE}" if hung_up else "")
        elif rank == 0 and outcome.rank != 0 and outcome.raised:  # That rank or its launcher shows the error.
            logger.error("Ending the job, since rank %d has raised an error.", outcome.rank)
        elif rank == 0 and outcome.rank != 0:
            logger.error("Ending the job. %s", outcome.reason)

    def hurry(self) -> None:
        """Stop waiting for a checkpoint, as after a second Ctrl-C."""
        self.released, self.seconds = True, 2.0
        self._began = time.monotonic()
        self._waited = self._began - _MOMENT
        self.conclude()

    def is_overdue(self, awaits_step: bool, saving: bool) -> bool:
        """Return whether the main thread has had its time, so that the monitor must end the process."""
        now = time.monotonic()
        if self.unwinding or self.saving or saving:
            self._waited = now
            return now > self._began + max(0.9 * self.seconds, self.seconds - 2)
        if awaits_step:
            self._waited = now
            return now > self._began + max(0.6 * self.seconds, self.seconds - 7)
        return now > self._waited + min(_MOMENT, self.seconds / 2)

    def end_process(self, farewell: Callable[[], None]) -> NoReturn:
        """End the runs by the deadline, call `farewell`, and exit without unwinding any thread."""
        self.conclude()
        # The main thread may be stuck with any lock in its hands, so every part gets a limit.
        seconds_left = max(self.deadline - time.monotonic(), 0)
        call_within(seconds_left + 2, lambda: self._job.end_for_good(self.outcome))
        call_within(3, farewell)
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
