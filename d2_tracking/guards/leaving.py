"""Ending a rank from the monitor thread, because its main thread cannot."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ..capture import registry
from ..compat import events, processes
from ..delivery.boundary import contain
from .ending import Ending, Stopped


def conclude(ending: Ending, deadline: float | None) -> None:
    """Tell the run how it ends, and until when it may wait for delivery."""
    if follower := registry.current():
        follower.recorder.conclude(ending.status, ending.reason)
        follower.recorder.deadline = deadline


def leave(ending: Ending, deadline: float, farewell: Callable[[], None]) -> NoReturn:
    conclude(ending, deadline)
    # The main thread may be stuck with any lock in its hands, so every part gets a limit.
    _within(max(deadline - time.monotonic(), 0) + 2, lambda: _end_run(ending))
    _within(3, farewell)
    _within(1, _flush)
    _within(1, processes.release_resources)
    for child in multiprocessing.active_children():
        with suppress(OSError):
            child.kill()
    os._exit(ending.code)


def _end_run(ending: Ending) -> None:
    if follower := registry.current():
        # For good. The main thread may come free when other ranks go, and would reopen the run.
        follower.recorder.lock.acquire()
        if (storage := events.current_storage()) is not None and follower.follows(storage):
            follower.read(storage)
        follower.recorder.finish_at_exit(Stopped(ending.code), is_latest=True)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _within(seconds: float, action: Callable[[], None]) -> None:
    def run() -> None:
        with contain("end this rank in good order"):
            action()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
