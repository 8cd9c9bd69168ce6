"""Ending a rank from the monitor thread, because its main thread cannot."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ..compat import processes
from ..compat.atomic import discard_drafts
from ..delivery.boundary import contain
from ..plumbing.time_limit import call_within
from ..recording.job import job
from ..recording.outcome import Outcome


def leave(outcome: Outcome, deadline: float, farewell: Callable[[], None]) -> NoReturn:
    """End the runs by the monotonic `deadline`, call `farewell`, and exit without unwinding any thread."""
    job.conclude(outcome, deadline)
    # The main thread may be stuck with any lock in its hands, so every part gets a limit.
    call_within(max(deadline - time.monotonic(), 0) + 2, lambda: _end_runs(outcome))
    call_within(3, farewell)
    call_within(1, _flush)
    call_within(1, discard_drafts)
    call_within(1, processes.release_resources)
    for child in multiprocessing.active_children():
        with suppress(OSError):
            child.kill()
    os._exit(outcome.exit_code)


def _end_runs(outcome: Outcome) -> None:
    # For good. The main thread may come free when other ranks go, and would reopen the run.
    job.lock.acquire()
    if loop := job.observer.loops.training:
        with contain("record"):
            job.trainings.begin_before_failing(loop)
        for run in job.trainings.runs_of(loop):
            job.trainings.write(loop.storage, run.directory)
    job.end_all(outcome.exception())


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
